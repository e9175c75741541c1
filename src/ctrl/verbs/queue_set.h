// The queues of one context that one lcore serves, with the page of doorbells through which they
// reach it and the hold that keeps it from their memory. A set moves between lcores only as a
// whole, so a queue's doorbell never changes.
#pragma once

#include <memory>
#include <optional>

#include "dataplane/lcore/doorbells.h"
#include "transport/memory/memory_hold.h"

namespace urnic::ctrl {

struct QueueSet {
  QueueSet(uint32_t page_index, std::shared_ptr<abi::Mapping> page, abi::DoorbellPage& first_page)
      : page_index(page_index), doorbells(std::move(page), first_page) {}

  const uint32_t page_index;
  abi::Fd page_file;              ///< of a page that the daemon made, which is any but the first
  std::optional<unsigned> lcore;  ///< nothing until it has had a queue
  unsigned cqs = 0;               ///< its share of that lcore's load
  bool has_peer = false;          ///< one of its queue pairs has been connected

  // These two are for the lcore.
  dataplane::Doorbells doorbells;
  std::shared_ptr<transport::MemoryHold> hold = std::make_shared<transport::MemoryHold>();
};

}  // namespace urnic::ctrl
