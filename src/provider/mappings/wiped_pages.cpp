#include "provider/mappings/wiped_pages.h"

namespace urnic::provider {
namespace {

struct WipedPart {
  uint64_t inode;
  Range offsets;
};

/// Never destroyed, as a program may fork from its own exit handlers.
constinit BareVector<WipedPart>* wiped_parts = nullptr;

void forget_wiping(const Area& pages) {
  BareVector<WipedPart> rest;
  for (const auto& [inode, offsets] : *wiped_parts) {
    const Range kept = inode == pages.inode ? pages.offsets() : Range{};
    for (const Range side : {Range{0, kept.start}, Range{kept.end, UINT64_MAX}}) {
      if (offsets.overlaps(side)) rest.push_back({inode, offsets.within(side)});
    }
  }
  wiped_parts->swap(rest);
}

}  // namespace

void wipe_on_fork(const Area& pages) {
  if (wiped_parts == nullptr) wiped_parts = bare_new<BareVector<WipedPart>>();
  forget_wiping(pages);
  wiped_parts->push_back({pages.inode, pages.offsets()});
}

void keep_on_fork(Range addresses) {
  if (wiped_parts == nullptr) return;
  for (AreaReader areas(addresses); const Area* area = areas.next();) {
    if (area->backing == Area::Backing::kPageFile) forget_wiping(area->within(addresses));
  }
}

BareVector<Area> areas_to_wipe() {
  BareVector<Area> found;
  if (wiped_parts == nullptr || wiped_parts->empty()) return found;
  BareVector<WipedPart> still_mapped;
  AreaReader areas(AreaReader::kEverything);
  while (const Area* area = areas.next()) {
    if (area->backing != Area::Backing::kPageFile) continue;
    for (const auto& [inode, offsets] : *wiped_parts) {
      const Range common = offsets.within(area->offsets());
      if (inode != area->inode || common.is_empty()) continue;
      const uint64_t start = area->range.start + (common.start - area->offset);
      found.push_back(area->within({start, start + common.length()}));
      still_mapped.push_back({inode, common});
    }
  }
  if (!areas.has_failed()) wiped_parts->swap(still_mapped);
  return found;
}

}  // namespace urnic::provider
