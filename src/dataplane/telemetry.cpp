#include "dataplane/telemetry.h"

#include <rte_telemetry.h>
#include <rte_version.h>

#include <mutex>

#include "dataplane/dpdk/eal.h"

namespace urnic::dataplane {
namespace {

static_assert(transport::kCounterNames.size() <= RTE_TEL_MAX_DICT_ENTRIES);

/// DPDK gives a command no argument of ours, never forgets one, and never stops the threads that
/// run them. So they find the data plane here, or find that it has gone.
struct TelemetrySource {
  std::mutex mutex;
  std::span<const std::unique_ptr<Device>> devices;
  ControlThread* control = nullptr;
};

TelemetrySource& telemetry_source() {
  static TelemetrySource source;
  return source;
}

void add_count(rte_tel_data* reply, const std::string& name, uint64_t count) {
#if RTE_VERSION >= RTE_VERSION_NUM(23, 3, 0, 0)
  rte_tel_data_add_dict_uint(reply, name.c_str(), count);
#else
  rte_tel_data_add_dict_u64(reply, name.c_str(), count);
#endif
}

int answer_list(const char* /*command*/, const char* /*parameter*/, rte_tel_data* reply) {
  TelemetrySource& source = telemetry_source();
  const std::scoped_lock lock(source.mutex);
  rte_tel_data_start_array(reply, RTE_TEL_STRING_VAL);
  for (const auto& device : source.devices) {
    rte_tel_data_add_array_string(reply, device->settings().name.c_str());
  }
  return 0;
}

int answer_stats(const char* /*command*/, const char* name, rte_tel_data* reply) {
  TelemetrySource& source = telemetry_source();
  const std::scoped_lock lock(source.mutex);
  for (const auto& device : source.devices) {
    if (name == nullptr || device->settings().name != name) continue;
    const transport::Counters counters = source.control->call([&] { return device->counters(); });
    rte_tel_data_start_dict(reply);
    for (size_t i = 0; i < counters.values.size(); ++i) {
      add_count(reply, std::string(transport::kCounterNames[i]), counters.values[i]);
    }
    return 0;
  }
  return -EINVAL;
}

void offer_command(const std::string& name, telemetry_cb answer, const char* help) {
  if (const int result = rte_telemetry_register_cmd(name.c_str(), answer, help); result != 0) {
    throw dpdk_error("cannot add the telemetry command " + name, -result);
  }
}

}  // namespace

Telemetry::Telemetry(std::span<const std::unique_ptr<Device>> devices, ControlThread& control) {
  TelemetrySource& source = telemetry_source();
  const std::scoped_lock lock(source.mutex);
  offer_command("/urnic/list", answer_list, "Returns the RDMA devices. Takes no parameters");
  offer_command("/urnic/stats", answer_stats, "Returns a device's counters. Parameters: its name");
  source.devices = devices;
  source.control = &control;
}

Telemetry::~Telemetry() {
  TelemetrySource& source = telemetry_source();
  const std::scoped_lock lock(source.mutex);
  source.devices = {};
}

}  // namespace urnic::dataplane
