#include "dataplane/dpdk/eal.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_log.h>
#include <sched.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <utility>

#include "dataplane/dpdk/interrupt_gate.h"
#include "dataplane/dpdk/machine.h"
#include "dataplane/dpdk/zero_copy.h"

namespace urnic::dataplane {
namespace {

struct Complaint {
  std::mutex mutex;
  std::string text;
};

Complaint& last_complaint() {
  static Complaint complaint;
  return complaint;
}

ssize_t take_log_line(void* /*cookie*/, const char* bytes, size_t size) {
  std::string_view line(bytes, size);
  if (line.ends_with('\n')) line.remove_suffix(1);
  spdlog::debug("DPDK: {}", line);
  if (rte_log_cur_msg_loglevel() <= static_cast<int>(RTE_LOG_ERR)) {
    const std::scoped_lock lock(last_complaint().mutex);
    if (last_complaint().text.empty()) last_complaint().text = line;
  }
  return static_cast<ssize_t>(size);
}

std::string take_complaint() {
  const std::scoped_lock lock(last_complaint().mutex);
  return std::exchange(last_complaint().text, {});
}

/// An lcore that is not pinned may run wherever the process may.
std::string lcore_map(const config::Settings& settings) {
  cpu_set_t allowed;
  abi::checked(sched_getaffinity(0, sizeof(allowed), &allowed), "cannot read the CPU affinity");
  std::vector<int> numbers;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) numbers.push_back(cpu);
  }
  const std::string cpus = fmt::to_string(fmt::join(numbers, ","));
  std::string map = fmt::format("0@({})", cpus);
  for (unsigned index = 0; index < settings.lcores; ++index) {
    const bool is_pinned = index < settings.cpus.size();
    if (is_pinned && !CPU_ISSET(settings.cpus[index], &allowed)) {
      throw abi::Error(
          EINVAL, fmt::format("cannot pin an lcore to CPU {}: this process may use only CPUs {}",
                              settings.cpus[index], cpus));
    }
    map +=
        fmt::format(",{}@({})", index + 1, is_pinned ? std::to_string(settings.cpus[index]) : cpus);
  }
  return map;
}

bool uses_huge_pages(const config::Settings& settings, size_t megabytes) {
  const size_t free = free_huge_page_bytes() >> 20;
  if (settings.huge_pages == config::HugePages::kAlways && free < megabytes) {
    throw abi::Error(ENOMEM,
                     fmt::format("{} MiB of huge pages are needed and {} are free; run "
                                 "`sysctl vm.nr_hugepages={}`, or set huge_pages = \"auto\"",
                                 megabytes, free, megabytes));
  }
  const bool has_dpdk_device = std::ranges::any_of(
      settings.devices, [](const config::DeviceSettings& device) { return !device.dpdk.empty(); });
  return settings.huge_pages == config::HugePages::kAlways ||
         (settings.huge_pages == config::HugePages::kAuto && has_dpdk_device && free >= megabytes);
}

}  // namespace

std::string fresh_dpdk_name(const char* kind) {
  static unsigned count = 0;
  return kind + std::to_string(count++);
}

abi::Error dpdk_error(const std::string& what, int code) {
  const std::string complaint = take_complaint();
  return {code, fmt::format("{}: {}", what, complaint.empty() ? rte_strerror(code) : complaint)};
}

Eal::Eal(const config::Settings& settings, size_t memory_bytes) {
  constexpr size_t kBaseMegabytes = 16;
  const size_t megabytes = kBaseMegabytes + (memory_bytes >> 20);
  arguments_ = {"urnicd", "--lcores", lcore_map(settings)};
  const auto add = [&](std::initializer_list<std::string> words) {
    arguments_.insert(arguments_.end(), words);
  };
  if (settings.telemetry.empty()) {
    add({"--no-telemetry"});
    // DPDK makes a runtime directory even with nothing to put there, but carries on if it can't.
    ::setenv("RUNTIME_DIRECTORY", "/dev/null", 1);
  } else {
    add({"--file-prefix=" + settings.telemetry});
  }
  const bool shares_memory = uses_zero_copy(settings);
  if (shares_memory) {
    spdlog::info("memif is in zero-copy mode, so its peer can read and write all of DPDK's memory");
    add({"--single-file-segments"});
  }
  if (!shares_memory && uses_huge_pages(settings, megabytes)) {
    spdlog::info("packet buffers are in huge pages");
    add({"--in-memory"});
  } else {
    add({"--no-huge", "--no-shconf", "-m", std::to_string(megabytes)});
  }
  // Naming the PCI devices keeps DPDK off all the others, and lets it choose how they address
  // memory.
  const size_t before_devices = arguments_.size();
  for (const config::DeviceSettings& device : settings.devices) {
    if (pci_address_in(device.dpdk)) add({"--allow", device.dpdk});
  }
  if (arguments_.size() == before_devices) add({"--no-pci", "--iova-mode=va"});

  std::vector<char*> argv;
  argv.reserve(arguments_.size() + 1);
  for (std::string& argument : arguments_) argv.push_back(argument.data());
  argv.push_back(nullptr);

  rte_openlog_stream(fopencookie(nullptr, "w", {.write = take_log_line}));
  if (rte_eal_init(static_cast<int>(arguments_.size()), argv.data()) < 0) {
    throw abi::Error(rte_errno, fmt::format("cannot start DPDK: {} (log level debug has details)",
                                            rte_strerror(rte_errno)));
  }
  take_complaint();
}

Eal::~Eal() {
  // The interrupt thread outlives the memory that its handlers use, so the gate stays shut.
  interrupt_gate.lock();
  rte_eal_cleanup();
}

}  // namespace urnic::dataplane
