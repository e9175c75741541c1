// What the ledgers of queues work with.
#pragma once

#include "provider/check/requests/buffer_table.h"

namespace urnic::provider::check {

struct Services {
  Findings& findings;
  RegionTable& regions;
  BufferTable& buffers;
  std::pmr::memory_resource* heap;
  bool diverts;  ///< whether targets hold a pattern until their completions
};

}  // namespace urnic::provider::check
