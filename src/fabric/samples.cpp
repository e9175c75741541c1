#include "fabric/samples.h"

#include <algorithm>
#include <utility>

namespace urnic::fabric {
namespace {

void add_to(PortSample& sum, const PortSample& more) {
  sum.tx_bytes += more.tx_bytes;
  sum.tx_busy_ns += more.tx_busy_ns;
  sum.peak_queue_bytes = std::max(sum.peak_queue_bytes, more.peak_queue_bytes);
  sum.ecn_marked += more.ecn_marked;
  sum.tx_pause_frames += more.tx_pause_frames;
  sum.paused_ns += more.paused_ns;
  sum.drops += more.drops;
}

void add_to(FlowSample& sum, const FlowSample& more) { sum.bytes += more.bytes; }

template <typename Sample>
size_t append_or_add(std::vector<Sample>& series, const Sample& sample) {
  if (series.empty() || series.back().step != sample.step) {
    series.push_back(sample);
    return 1;
  }
  add_to(series.back(), sample);
  return 0;
}

template <typename Sample>
size_t halve(std::vector<Sample>& series) {
  for (Sample sample : std::exchange(series, {})) {
    sample.step /= 2;
    append_or_add(series, sample);
  }
  return series.size();
}

}  // namespace

size_t append(std::vector<PortSample>& series, const PortSample& sample) {
  return append_or_add(series, sample);
}

size_t append(std::vector<FlowSample>& series, const FlowSample& sample) {
  return append_or_add(series, sample);
}

size_t double_step(History& history) {
  history.step *= 2;
  size_t samples = 0;
  for (std::vector<PortSample>& series : history.ports) samples += halve(series);
  for (Flow& flow : history.flows) samples += halve(flow.samples);
  return samples;
}

}  // namespace urnic::fabric
