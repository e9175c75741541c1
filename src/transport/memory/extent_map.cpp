#include "transport/memory/extent_map.h"

#include <algorithm>

namespace urnic::transport {
namespace {

class LostMemory final : public AddressSpace {
 public:
  size_t copy(Direction /*direction*/, std::span<const iovec> /*local*/,
              std::span<const iovec> /*program*/) override {
    return 0;
  }
};

LostMemory lost_memory;

bool continues(const ExtentMap::Entry& first, const ExtentMap::Entry& second) {
  return first.end() == second.address && first.source + first.length == second.source &&
         first.kind == second.kind && first.reason == second.reason &&
         first.guard == second.guard && first.mapping == second.mapping;
}

}  // namespace

ExtentMap::ExtentMap(uint64_t address, uint64_t length, abi::CopyReason reason) : length_(length) {
  set({address, length, address, ExtentKind::kCopied, reason});
}

void ExtentMap::set(const Entry& entry) {
  if (entry.length == 0) return;
  split_at(entry.address);
  split_at(entry.end());
  auto next = entries_.upper_bound(entry.address);
  for (; next != entries_.end() && next->first <= entry.end(); next = entries_.erase(next)) {
    tally_of(next->second) -= next->second.length;
  }
  if (entry.address < likely_.address + likely_.length && likely_.address < entry.end()) {
    likely_ = {};
  }
  if (entry.kind != ExtentKind::kLost) {
    entries_.emplace_hint(next, entry.end(), entry);
    tally_of(entry) += entry.length;
    join_at(entry.address);
    join_at(entry.end());
  }
  update_likely(entry.address, entry.end());
}

void ExtentMap::lose_all() {
  likely_ = {};
  entries_.clear();
  bytes_ = {};
}

void ExtentMap::lose_all_but_lasting() {
  std::erase_if(entries_, [&](const auto& item) {
    const Entry& entry = item.second;
    if (!entry.is_lasting) tally_of(entry) -= entry.length;
    return !entry.is_lasting;
  });
  likely_ = {};
  update_likely(0, UINT64_MAX);
}

void ExtentMap::split_at(uint64_t address) {
  const auto found = entries_.upper_bound(address);
  if (found == entries_.end() || found->second.address >= address) return;
  Entry& second = found->second;
  Entry& first = entries_.emplace_hint(found, address, second)->second;
  first.length = address - first.address;
  second.address = address;
  second.source += first.length;
  second.length -= first.length;
}

void ExtentMap::join_at(uint64_t address) {
  const auto first = entries_.find(address);
  if (first == entries_.end() || std::next(first) == entries_.end()) return;
  Entry& second = std::next(first)->second;
  if (!continues(first->second, second)) return;
  second.address = first->second.address;
  second.source = first->second.source;
  second.length += first->second.length;
  entries_.erase(first);
}

/// Considers the extents that touch a range which has just changed.
void ExtentMap::update_likely(uint64_t start, uint64_t end) {
  for (auto next = entries_.lower_bound(start);
       next != entries_.end() && next->second.address <= end; ++next) {
    const Entry& entry = next->second;
    if (entry.is_direct() && entry.length > likely_.length) {
      likely_ = {reinterpret_cast<uint8_t*>(entry.source), entry.address, entry.length};
    }
  }
}

uint64_t& ExtentMap::tally_of(const Entry& entry) {
  if (entry.kind == ExtentKind::kShared) return bytes_.shared;
  return bytes_.copied_because[static_cast<size_t>(entry.reason)];
}

RegionBytes ExtentMap::bytes() const {
  // An on-demand region may cover the whole address space, which would make any sum meaningless.
  constexpr uint64_t kLargestAddressSpace = uint64_t{1} << 56;
  if (length_ > kLargestAddressSpace) return {};
  RegionBytes bytes = bytes_;
  bytes.lost = length_ - bytes.shared - bytes.copied();
  return bytes;
}

uint8_t* ExtentMap::search_direct(uint64_t address, uint32_t length) const {
  const auto found = entries_.upper_bound(address);
  if (found == entries_.end()) return nullptr;
  const Entry& entry = found->second;
  if (!entry.is_direct() || address < entry.address || length > entry.end() - address) {
    return nullptr;
  }
  return reinterpret_cast<uint8_t*>(entry.source + (address - entry.address));
}

ExtentMap::Piece ExtentMap::first_piece(AddressSpace& program, uint64_t address,
                                        uint32_t length) const {
  const auto up_to = [&](uint64_t end) {
    return static_cast<uint32_t>(std::min<uint64_t>(length, end - address));
  };
  const auto found = entries_.upper_bound(address);
  if (found == entries_.end()) return {&lost_memory, address, address, length, ExtentKind::kLost};
  const Entry& entry = found->second;
  if (address < entry.address) {
    return {&lost_memory, address, address, up_to(entry.address), ExtentKind::kLost};
  }
  return {entry.kind == ExtentKind::kCopied ? &program : entry.guard,
          entry.source + (address - entry.address), address, up_to(entry.end()), entry.kind};
}

}  // namespace urnic::transport
