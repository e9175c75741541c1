// Prometheus's text exposition format, with no timestamps, which node_exporter's textfile collector
// refuses. The names of devices and ports need no escaping.
#pragma once

#include "cli/client/control_client.h"

namespace urnic::cli {

/// Takes the results of the commands "device.list" and "stats".
void print_prometheus_metrics(const Json& devices, const Json& stats);

/// Takes the member "fabric" of the result of "stats".
void print_prometheus_fabric(const Json& fabric);

}  // namespace urnic::cli
