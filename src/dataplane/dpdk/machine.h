// What the kernel says about the things that DPDK needs from the machine, so that an error can name
// the fix.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace urnic::dataplane {

/// Over all page sizes.
size_t free_huge_page_bytes();

/// Whether this process may lock that much more memory.
bool can_lock_memory(size_t bytes);

/// "; what to do" for a device that must lock that much memory and may not.
std::string advice_for_locking(size_t bytes);

/// The whole address, such as 0000:03:00.0, if these are the arguments of a PCI device.
std::optional<std::string> pci_address_in(const std::string& device_arguments);

/// The names of the DPDK drivers that are linked into this program, which then loads no others.
/// It is empty unless the link replaces this function, as the tarball's does.
std::string_view built_in_drivers();

/// "; what to do", or nothing, for a device that failed to open with that errno.
std::string advice_for_device(const std::string& device_arguments, int code);

}  // namespace urnic::dataplane
