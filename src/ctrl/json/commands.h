// The commands of docs/reference/control-protocol.md. Each runs on its connection's thread,
// borrows the loop only to read or change a device, and returns the reply's result or throws.
#pragma once

#include "ctrl/json/request.h"

namespace urnic::ctrl {

// json_devices.cpp
Json list_devices(const Request& request);
Json list_counters(const Request& request);
Json count_usage(const Request& request);
Json count_history(const Request& request);

// json_objects.cpp
Json list_qps(const Request& request);
Json list_cqs(const Request& request);
Json list_regions(const Request& request);

// json_connections.cpp
Json list_connections(const Request& request);

// json_management.cpp
Json list_neighbours(const Request& request);
Json get_path(const Request& request);
Json list_groups(const Request& request);
Json join_group(const Request& request);
Json leave_group(const Request& request);

// json_capture.cpp
Json start_capture(const Request& request);

// json_faults.cpp
Json list_events(const Request& request);
Json list_withheld(const Request& request);
Json fault_port(const Request& request);
Json fault_qp(const Request& request);
Json fault_completion(const Request& request);
Json fault_verb(const Request& request);
Json fault_device(const Request& request);
Json clear_faults(const Request& request);

// json_flows.cpp
Json add_flow(const Request& request);
Json list_flows(const Request& request);
Json delete_flow(const Request& request);
Json load_flows(const Request& request);
Json trace_flows(const Request& request);

}  // namespace urnic::ctrl
