#include "report/timeline.h"

#include <set>

namespace urnic::report {
namespace {

void merge_sample(fabric::PortSample& into, const fabric::PortSample& next) {
  into.tx_bytes += next.tx_bytes;
  into.tx_busy_ns += next.tx_busy_ns;
  into.peak_queue_bytes = std::max(into.peak_queue_bytes, next.peak_queue_bytes);
  into.ecn_marked += next.ecn_marked;
  into.tx_pause_frames += next.tx_pause_frames;
  into.paused_ns += next.paused_ns;
  into.drops += next.drops;
}

void merge_sample(fabric::FlowSample& into, const fabric::FlowSample& next) {
  into.bytes += next.bytes;
}

template <typename Sample>
void halve_steps(std::vector<Sample>& samples) {
  size_t kept = 0;
  for (Sample sample : samples) {
    sample.step /= 2;
    if (kept > 0 && samples[kept - 1].step == sample.step) {
      merge_sample(samples[kept - 1], sample);
    } else {
      samples[kept++] = sample;
    }
  }
  samples.resize(kept);
}

void for_each_series(fabric::History& history, const auto& visit) {
  for (auto& samples : history.ports) visit(samples);
  for (fabric::Flow& flow : history.flows) visit(flow.samples);
}

}  // namespace

void coarsen(fabric::History& history, size_t max_numbers) {
  while (true) {
    size_t numbers = 0;
    size_t longest = 0;
    for_each_series(history, [&]<typename Sample>(const std::vector<Sample>& samples) {
      numbers += samples.size() * (sizeof(Sample) / sizeof(uint64_t));
      longest = std::max(longest, samples.size());
    });
    if (numbers <= max_numbers || longest <= 1) return;
    for_each_series(history, [](auto& samples) { halve_steps(samples); });
    history.step *= 2;
  }
}

Steps find_busy_steps(const fabric::History& history) {
  uint64_t peak_ns = 1;
  for (const auto& samples : history.ports) {
    for (const fabric::PortSample& sample : samples) peak_ns = std::max(peak_ns, sample.tx_busy_ns);
  }
  std::set<uint64_t> busy;
  for (const auto& samples : history.ports) {
    for (const fabric::PortSample& sample : samples) {
      if (50 * sample.tx_busy_ns >= peak_ns || sample.paused_ns != 0 || sample.drops != 0) {
        busy.insert(sample.step);
      }
    }
  }
  return {busy.begin(), busy.end()};
}

}  // namespace urnic::report
