#include "ctrl/json/listing.h"

#include <fmt/format.h>

#include <fstream>
#include <sstream>

namespace urnic::ctrl {
namespace {

/// Null if the process has gone, or is hidden from the daemon.
Json program_name_of(pid_t pid) {
  std::string name;
  const bool found = !std::getline(std::ifstream(fmt::format("/proc/{}/comm", pid)), name).fail();
  return or_null(found, name);
}

}  // namespace

Listing::Listing(const Request& request)
    : request_(request), only_(request.has("device") ? &request.adapter() : nullptr) {
  if (request.has("qp")) qp_ = request.number("qp");
  if (!request.has("after")) return;
  std::istringstream text(request.text("after"));
  if (!(text >> device_ >> place_.owner >> place_.object) || !text.eof()) {
    throw abi::Error(EINVAL, R"("after" must be the "next" of the page before)");
  }
}

std::string Listing::bookmark() const {
  return fmt::format("{} {} {}", device_, place_.owner, place_.object);
}

Json Listing::start_row(const Adapter& adapter, pid_t pid) {
  constexpr size_t kMostMembers = 32;
  const auto [program, is_new] = programs_.try_emplace(pid);
  if (is_new) program->second = program_name_of(pid);
  Json row = Json::object();
  // An ordered object copies its members when it grows.
  row.get_ref<Json::object_t&>().reserve(kMostMembers);
  row["device"] = adapter.name();
  row["pid"] = or_null(pid != 0, pid);
  row["program"] = program->second;
  return row;
}

}  // namespace urnic::ctrl
