// The commands of the checker in the shim.

#include <fmt/format.h>

#include "abi/check_commands.h"
#include "ctrl/verbs/commands/commands.h"
#include "dataplane/memory/mapped_pages.h"

namespace urnic::ctrl {
namespace {

using transport::ContextCheck;

/// Maps the first `bytes` of the file only if no access to them can fault or wait on the program.
ContextCheck::Memory map_for_check(const abi::Fd& file, uint64_t bytes, std::string_view what) {
  const auto kind = dataplane::MemoryFile::examine(file);
  if (!kind || !kind->is_dependable || kind->size < bytes) {
    throw abi::Error(EINVAL,
                     fmt::format("{} must be a memfd of {} bytes that cannot shrink", what, bytes));
  }
  const auto pages = dataplane::MappedPages::map(file, *kind, 0, bytes);
  if (!pages) {
    const int error = errno;
    throw abi::system_error(fmt::format("cannot map {}", what), error);
  }
  if (!pages->is_writable()) throw abi::Error(EINVAL, fmt::format("{} must be writable", what));
  return {pages->memory(), pages};
}

const std::shared_ptr<ContextCheck>& check_of(const Context& context) {
  if (!context.check()) throw abi::Error(EPROTO, "the context is not being checked");
  return context.check();
}

abi::Done start_check(Session& session, const abi::StartCheck& command) {
  Context& context = session.context();
  const auto check = std::make_shared<ContextCheck>(
      map_for_check(session.fds.take(0), abi::kTallyBytes, "the checker's tally"),
      command.reorders_writes != 0);
  session.locked([&] { context.start_check(check); });
  return {};
}

/// Only this connection adds segments, and no lcore takes part, so it needs no lock.
abi::Done add_shadow_segment(Session& session, const abi::AddShadowSegment& command) {
  ContextCheck& check = *check_of(session.context());
  abi::check_range("the shadow segment", command.segment, 0, abi::kShadowSegments - 1);
  check.add_segment(command.segment,
                    map_for_check(session.fds.take(0), abi::shadow_segment_bytes(command.segment),
                                  "a shadow segment"));
  return {};
}

abi::Done mark_freed(Context& context, const abi::MarkFreed& command) {
  const std::shared_ptr<ContextCheck>& check = check_of(context);
  transport::MemoryKey& region = *context.get<transport::MemoryKey>(command.region);
  if (region.kind() != transport::MemoryKey::Kind::kRegion) {
    throw abi::Error(EINVAL, "only a plain region has memory that can be freed");
  }
  if (!context.has_registered(region)) {
    throw abi::Error(EPERM, "only the context that registered a region can mark it");
  }
  region.watch(check).set(command.address, command.length, command.finding);
  return {};
}

}  // namespace

std::span<const VerbCommand> check_verbs() {
  static constexpr VerbCommand kRows[] = {
      command_row<start_check>("open_device"),
      command_row<add_shadow_segment>("the checker"),
      command_row<mark_freed>(""),
  };
  return kRows;
}

}  // namespace urnic::ctrl
