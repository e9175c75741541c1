#include "report/timeline.h"

#include <set>

#include "fabric/samples.h"

namespace urnic::report {
namespace {

/// More than any plot can show.
constexpr size_t kMaxBusySteps = 1024;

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
    if (longest <= 1) return;
    if (numbers <= max_numbers && find_busy_steps(history).size() <= kMaxBusySteps) return;
    fabric::double_step(history);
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
