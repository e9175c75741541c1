// Memory regions, for the verbs that make them from something other than the program's memory.
#pragma once

#include "provider/verbs/domains.h"

namespace urnic::provider {

struct Mr : ibv_mr {
  enum class Source : uint8_t { kProgram, kDeviceMemory, kFile, kImport };

  abi::RegisterRegion registration;
  Source source = Source::kProgram;
  UseCount::Reference domain;
  LiveObject live{"memory region"};
};

// These three throw abi::Error.

/// Registers the program's memory.
Mr* create_region(ibv_pd* pd, const abi::RegisterRegion& command);
/// Describes a region that the daemon already has, and whose pages are not the shim's to keep.
Mr* adopt_region(ibv_pd* pd, Mr::Source source, const abi::RegisterRegion& registration,
                 const abi::Created& created);
/// As ibv_reg_dmabuf_mr.
ibv_mr* create_file_region(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                           uint32_t access);

/// Frees what the shim keeps for a region that the daemon no longer has.
void release_pages(const Mr& mr);
void delete_region(Mr* mr);

}  // namespace urnic::provider
