// The commands that say where a region's bytes are. They run on the connection's thread, which
// checks the lists and maps the files, and leave only the change of the region to the loop.
#pragma once

#include <span>

#include "abi/memory_commands.h"
#include "ctrl/services.h"
#include "ctrl/verbs/context.h"

namespace urnic::ctrl {

/// `file` holds the shared extents, and may be empty. Throws abi::Error and changes nothing.
abi::RegisterExtents::Reply register_region(const Services& services, Context& context,
                                            const abi::RegisterRegion& region,
                                            std::span<const abi::RegionExtent> extents = {},
                                            const abi::Fd& file = {});

/// Throws abi::Error and changes nothing.
abi::RegisterFile::Reply register_file(const Services& services, Context& context,
                                       const abi::RegisterFile& command, const abi::Fd& file);

/// Throws abi::Error, having lost the region if it is one of the context's own.
abi::SetExtents::Reply set_extents(const Services& services, Context& context,
                                   const abi::SetExtents& command, const abi::Fd& file);

/// The extents that are in use. Throws abi::Error if the count is too high.
std::span<const abi::RegionExtent> extents_in(const abi::ExtentList& list);

}  // namespace urnic::ctrl
