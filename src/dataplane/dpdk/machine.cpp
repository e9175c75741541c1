#include "dataplane/dpdk/machine.h"

#include <fmt/format.h>
#include <rte_pci.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace urnic::dataplane {
namespace {

namespace fs = std::filesystem;

/// Ends a list of things to check.
std::string driver_check() {
  if (built_in_drivers().empty()) return "that its librte-net package is installed";
  return fmt::format(
      "that its driver is among this urnicd's ({}); the Debian package and a build from source "
      "can use any DPDK driver",
      built_in_drivers());
}

std::string advice_for_pci(const std::string& address) {
  const fs::path device = fs::path("/sys/bus/pci/devices") / address;
  std::error_code ignored;
  if (!fs::exists(device, ignored)) {
    return "; there is no such PCI device, and `dpdk-devbind.py --status` lists those there are";
  }
  const std::string driver = fs::read_symlink(device / "driver", ignored).filename();
  // Mellanox NICs stay with their kernel driver.
  if (driver == "vfio-pci" || driver.find("uio") != std::string::npos ||
      driver.starts_with("mlx")) {
    return "; check that huge pages are free, that `ulimit -l` covers them, that this user may "
           "open the device, and " +
           driver_check();
  }
  return fmt::format("; it is bound to {}, so run `dpdk-devbind.py --bind=vfio-pci {}`",
                     driver.empty() ? "no driver" : driver, address);
}

}  // namespace

size_t free_huge_page_bytes() {
  constexpr std::string_view kPrefix = "hugepages-";
  size_t total = 0;
  std::error_code ignored;
  for (const auto& size : fs::directory_iterator("/sys/kernel/mm/hugepages", ignored)) {
    size_t pages = 0;
    std::ifstream(size.path() / "free_hugepages") >> pages;
    total += pages * 1024 * std::stoul(size.path().filename().string().substr(kPrefix.size()));
  }
  return total;
}

/// The kernel weighs the limit, the capability and what is locked already. It fills no page of a
/// mapping that cannot be read.
bool can_lock_memory(size_t bytes) {
  void* trial = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  return trial != MAP_FAILED && ::munmap(trial, bytes) == 0;
}

std::string advice_for_locking(size_t bytes) {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  return fmt::format(
      "; it must lock {} KiB of memory and `ulimit -l` is {}, so raise that limit or give the "
      "daemon CAP_IPC_LOCK",
      bytes >> 10, limit.rlim_cur >> 10);
}

std::optional<std::string> pci_address_in(const std::string& device_arguments) {
  rte_pci_addr address{};
  const std::string name = device_arguments.substr(0, device_arguments.find(','));
  if (rte_pci_addr_parse(name.c_str(), &address) != 0) return std::nullopt;
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", address.domain, address.bus, address.devid,
                     address.function);
}

[[gnu::weak]] std::string_view built_in_drivers() { return {}; }

std::string advice_for_device(const std::string& device_arguments, int code) {
  if (const auto address = pci_address_in(device_arguments)) return advice_for_pci(*address);
  if (code != ENODEV && code != EPERM) return "";
  return fmt::format("; check the driver's name and arguments, {}and {}",
                     ::geteuid() == 0 ? "" : "whether it needs root, ", driver_check());
}

}  // namespace urnic::dataplane
