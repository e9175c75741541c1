#include "dataplane/links/hardware_roce.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

namespace urnic::dataplane {
namespace {

using SysfsPath = std::filesystem::path;

/// None if the folder is missing.
std::vector<SysfsPath> entries_of(const SysfsPath& folder) {
  std::error_code ignored;
  return {std::filesystem::directory_iterator(folder, ignored), {}};
}

std::string name_behind(const SysfsPath& link) {
  std::error_code ignored;
  return std::filesystem::read_symlink(link, ignored).filename();
}

/// With RoCE off, mlx5 still has an RDMA device for raw Ethernet, but no GID table.
bool has_roce_v2_gid(const SysfsPath& rdma_device) {
  const auto is_roce_v2 = [](const SysfsPath& file) {
    std::string type;
    std::getline(std::ifstream(file), type);
    return type == "RoCE v2";
  };
  return std::ranges::any_of(entries_of(rdma_device / "ports"), [&](const SysfsPath& port) {
    return std::ranges::any_of(entries_of(port / "gid_attrs/types"), is_roce_v2);
  });
}

std::string way_to_switch_roce_off(const SysfsPath& nic) {
  const std::string driver = name_behind(nic / "driver");
  if (!driver.starts_with("mlx5_core")) {
    return fmt::format("switch RoCE off in its driver, {}, or unload its RDMA module", driver);
  }
  std::error_code ignored;
  return fmt::format(
      "run `devlink dev param set {0}/{1} name enable_roce value false cmode driverinit` and "
      "`devlink dev reload {0}/{1}`",
      name_behind(nic / "subsystem"), std::filesystem::canonical(nic, ignored).filename().string());
}

}  // namespace

void warn_of_hardware_roce(const std::string& interface) {
  std::vector<SysfsPath> pending{SysfsPath("/sys/class/net") / interface};
  while (!pending.empty()) {
    const SysfsPath netdev = pending.back();
    pending.pop_back();
    for (const SysfsPath& rdma_device : entries_of(netdev / "device/infiniband")) {
      if (!has_roce_v2_gid(rdma_device)) continue;
      spdlog::warn(
          "no RoCE packet will arrive on {}, because its NIC has RoCE on as {} and keeps UDP port "
          "4791 for itself; {}",
          interface, rdma_device.filename().string(), way_to_switch_roce_off(netdev / "device"));
    }
    for (const SysfsPath& entry : entries_of(netdev)) {
      if (entry.filename().string().starts_with("lower_")) pending.push_back(entry);
    }
  }
}

}  // namespace urnic::dataplane
