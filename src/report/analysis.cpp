#include "report/analysis.h"

#include <deque>
#include <functional>
#include <map>
#include <set>

namespace urnic::report {
namespace {

using fabric::Flow;
using fabric::FlowSample;
using fabric::PortSample;

/// About four of the largest frames. Fewer can meet at a port by chance.
constexpr uint64_t kQueueBytes = 16 << 10;
constexpr double kFullLoad = 0.9;
/// The share of time below which something, such as a pause, explains nothing.
constexpr double kNotableShare = 0.1;

bool has_queue(const PortSample& sample) {
  return sample.peak_queue_bytes >= kQueueBytes || sample.ecn_marked != 0;
}

/// Tail drop can lock a flow out. It still competes then, though little or nothing of it arrives.
bool is_starved(const Flow& flow) { return flow.dropped > flow.packets; }

class Analyser {
 public:
  explicit Analyser(const Record& record)
      : layout_(record.layout), status_(record.status), history_(record.history) {}

  Analysis run() && {
    result_.busy = find_busy_steps(history_);
    for (PortId port = 0; port < layout_.ports().size(); ++port) measure_port(port);
    for (FlowId flow = 0; flow < history_.flows.size(); ++flow) measure_flow(flow);
    rank_congested_ports();
    std::ranges::stable_sort(result_.paused, std::greater(),
                             [&](PortId port) { return use(port).paused; });
    if (const std::optional<PortId> port = choose_bottleneck()) measure_bottleneck(*port);
    find_victims();
    find_uneven_paths();
    return std::move(result_);
  }

 private:
  [[nodiscard]] const PortUse& use(PortId port) const { return result_.ports[port]; }
  [[nodiscard]] NodeId node_of(PortId port) const { return layout_.ports()[port].node; }
  [[nodiscard]] uint64_t step_of(Time time) const { return time / history_.step; }
  /// Never zero, so that it can divide.
  [[nodiscard]] double nanoseconds_in(size_t steps) const {
    return 1.0 * std::max<size_t>(steps, 1) * history_.step.count();
  }
  [[nodiscard]] double share_in(PortId port, uint64_t PortSample::* time,
                                const Steps& steps) const {
    return std::min(1.0, sum_in(history_.ports[port], time, steps) / nanoseconds_in(steps.size()));
  }
  [[nodiscard]] double gbps_in(const Flow& flow, const Steps& steps) const {
    return 8 * sum_in(flow.samples, &FlowSample::bytes, steps) / nanoseconds_in(steps.size());
  }
  [[nodiscard]] Steps during(const Flow& flow, const Steps& steps) const {
    return steps_between(steps, step_of(flow.first_sent), step_of(flow.last_arrived));
  }

  void measure_port(PortId port) {
    PortUse& use = result_.ports.emplace_back();
    use.load = share_in(port, &PortSample::tx_busy_ns, result_.busy);
    use.paused = share_in(port, &PortSample::paused_ns, result_.busy);
    uint64_t paused_while_queued_ns = 0;
    for (const PortSample& sample : history_.ports[port]) {
      if (sample.tx_busy_ns >= kFullLoad * history_.step.count()) use.full += history_.step;
      if (!has_queue(sample)) continue;
      use.queued += history_.step;
      use.sending_while_queued += Time(sample.tx_busy_ns);
      paused_while_queued_ns += sample.paused_ns;
    }
    // What waits in a NIC has not entered the network yet.
    if (!layout_.is_nic(node_of(port)) &&
        paused_while_queued_ns < kNotableShare * use.queued.count()) {
      result_.congested.push_back(port);
    }
    if (use.paused > 0) result_.paused.push_back(port);
  }

  void measure_flow(FlowId id) {
    const Flow& flow = history_.flows[id];
    for (const auto& path : flow.paths) {
      for (const PortId port : path) {
        std::vector<FlowId>& flows = result_.ports[port].flows;
        if (flows.empty() || flows.back() != id) flows.push_back(id);
      }
    }
    if (flow.packets == 0) return result_.flow_gbps.push_back(0);
    const size_t steps = std::max(during(flow, result_.busy).size(), flow.samples.size());
    const double life_ns = std::max<int64_t>((flow.last_arrived - flow.first_sent).count(), 1);
    result_.flow_gbps.push_back(8 * flow.bytes / std::min(life_ns, nanoseconds_in(steps)));
  }

  void rank_congested_ports() {
    std::vector<PortId>& ports = result_.congested;
    if (ports.empty()) return;
    std::ranges::stable_sort(ports, std::greater(), [&](PortId port) {
      return std::pair(use(port).sending_while_queued, use(port).flows.size());
    });
    // Between pauses, a faster link sends bursts that queue for a moment at a port with time to
    // spare. Long steps make every port seem to have some, so the measure is the bottleneck's.
    const auto load_while_queued = [&](PortId port) {
      return 1.0 * use(port).sending_while_queued.count() / use(port).queued.count();
    };
    const double least_load = 0.75 * load_while_queued(ports.front());
    std::erase_if(ports, [&](PortId port) { return load_while_queued(port) < least_load; });
    for (const PortId port : ports) result_.ports[port].is_congested = true;
  }

  [[nodiscard]] std::optional<PortId> choose_bottleneck() const {
    if (!result_.congested.empty()) return result_.congested.front();
    // Every link of one rate on a lone flow's path is equally full. The first sets the pace.
    const auto weight = [&](PortId port) {
      return use(port).load * (layout_.is_nic(node_of(port)) ? 1.05 : 1);
    };
    std::optional<PortId> fullest;
    for (PortId port = 0; port < result_.ports.size(); ++port) {
      if (use(port).full.count() < kNotableShare * nanoseconds_in(result_.busy.size())) continue;
      if (!fullest || weight(port) > weight(*fullest)) fullest = port;
    }
    return fullest;
  }

  /// The steps in which the port did notable work, from its first queue to its last if it had one.
  [[nodiscard]] Steps loaded_steps(PortId port) const {
    Steps queued;
    Steps loaded;
    for (const PortSample& sample : history_.ports[port]) {
      if (has_queue(sample)) queued.push_back(sample.step);
      if (has_queue(sample) || sample.tx_busy_ns >= kNotableShare * history_.step.count()) {
        loaded.push_back(sample.step);
      }
    }
    return use(port).is_congested ? steps_between(loaded, queued.front(), queued.back()) : loaded;
  }

  /// Leaves out the flows of control messages, which compete for nothing.
  [[nodiscard]] std::vector<FlowId> notable_flows(PortId port, const Steps& steps) const {
    std::vector<Share> all;
    double fastest = 0;
    for (const FlowId flow : use(port).flows) {
      all.push_back({flow, gbps_in(history_.flows[flow], steps)});
      fastest = std::max(fastest, all.back().gbps);
    }
    std::vector<FlowId> notable;
    for (const Share& one : all) {
      const Flow& flow = history_.flows[one.flow];
      const bool was_losing =
          is_starved(flow) || (flow.dropped != 0 && !during(flow, steps).empty());
      if (one.gbps > fastest / 1000 || was_losing) notable.push_back(one.flow);
    }
    return notable;
  }

  /// Those of `steps` in which the most of these flows had begun and not yet ended.
  [[nodiscard]] Steps most_shared(const std::vector<FlowId>& flows, const Steps& steps) const {
    Steps best;
    ptrdiff_t most = 0;
    for (const uint64_t step : steps) {
      const ptrdiff_t alive = std::ranges::count_if(flows, [&](FlowId id) {
        const Flow& flow = history_.flows[id];
        return step_of(flow.first_sent) <= step &&
               (step <= step_of(flow.last_arrived) || is_starved(flow));
      });
      if (alive > most) best.clear();
      most = std::max(most, alive);
      if (alive == most) best.push_back(step);
    }
    // A flow begins within the first step, and one ends within the last.
    return best.size() > 2 ? Steps(best.begin() + 1, best.end() - 1) : best;
  }

  void measure_bottleneck(PortId port) {
    const Steps loaded = loaded_steps(port);
    Bottleneck found{port, most_shared(notable_flows(port, loaded), loaded)};
    found.load = share_in(port, &PortSample::tx_busy_ns, found.window);
    std::map<PortId, size_t> flows_by_feeder;
    for (const FlowId id : notable_flows(port, found.window)) {
      found.shares.push_back({id, gbps_in(history_.flows[id], found.window)});
      for (const auto& path : history_.flows[id].paths) {
        const auto hop = std::ranges::find(path, port);
        if (hop != path.begin() && hop != path.end()) ++flows_by_feeder[*std::prev(hop)];
      }
    }
    std::ranges::stable_sort(found.shares, std::greater(), &Share::gbps);
    std::set<size_t> paused_counts;
    for (const auto& [feeder, count] : flows_by_feeder) {
      if (share_in(feeder, &PortSample::paused_ns, found.window) >= kNotableShare) {
        paused_counts.insert(count);
      }
    }
    found.is_divided_by_port = paused_counts.size() > 1;
    result_.bottleneck = std::move(found);
  }

  void find_victims() {
    if (result_.congested.empty()) return;
    // A port that queued for a moment did not cause the pauses of a whole run.
    const auto is_root = [&](PortId port) {
      return use(port).is_congested && 4 * use(port).queued >= use(result_.congested[0]).queued;
    };
    std::vector<wire::PrioritySet> bound_for_root(result_.ports.size());
    std::vector<FlowId> bystanders;
    for (FlowId id = 0; id < history_.flows.size(); ++id) {
      bool crosses_root = false;
      for (const auto& path : history_.flows[id].paths) {
        const auto root = std::find_if(path.rbegin(), path.rend(), is_root);
        crosses_root |= root != path.rend();
        std::for_each(root, path.rend(), [&](PortId port) {
          bound_for_root[port] |= wire::set_of(history_.flows[id].priority);
        });
      }
      if (!crosses_root) bystanders.push_back(id);
    }
    for (const FlowId id : bystanders) {
      const Flow& flow = history_.flows[id];
      std::optional<Victim> worst;
      for (const auto& path : flow.paths) {
        for (const PortId port : path) {
          if ((bound_for_root[port] & wire::set_of(flow.priority)) == 0) continue;
          const std::optional<Victim> victim = as_victim(id, port);
          if (victim && (!worst || victim->paused > worst->paused)) worst = victim;
        }
      }
      if (worst) result_.victims.push_back(*worst);
    }
    std::ranges::stable_sort(result_.victims, std::less(), &Victim::gbps);
  }

  [[nodiscard]] std::optional<Victim> as_victim(FlowId id, PortId port) const {
    const Flow& flow = history_.flows[id];
    Steps pauses;
    for (const PortSample& sample : history_.ports[port]) {
      if (sample.paused_ns != 0) pauses.push_back(sample.step);
    }
    if (pauses.empty()) return std::nullopt;
    const Steps life = during(flow, result_.busy);
    const Steps held = steps_between(life, pauses.front(), pauses.back());
    const double paused = share_in(port, &PortSample::paused_ns, held);
    const double gbps = gbps_in(flow, held);
    if (paused < kNotableShare || gbps == 0 || held.size() < kNotableShare * life.size()) {
      return std::nullopt;
    }
    Steps free;
    std::ranges::set_difference(life, held, std::back_inserter(free));
    Victim victim{id, port, paused, gbps};
    if (free.size() >= 4) victim.gbps_otherwise = gbps_in(flow, free);
    return victim;
  }

  /// How many links lie between each switch and the NIC.
  [[nodiscard]] std::map<NodeId, unsigned> distances_to(NodeId nic) const {
    std::map<NodeId, unsigned> distances{{nic, 0}};
    for (std::deque<NodeId> pending{nic}; !pending.empty(); pending.pop_front()) {
      for (const PortId port : layout_.nodes()[pending.front()].ports) {
        const NodeId next = layout_.neighbour(port);
        if (distances.emplace(next, distances[pending.front()] + 1).second) pending.push_back(next);
      }
    }
    return distances;
  }

  [[nodiscard]] bool has_been_down(PortId port) const {
    return std::ranges::any_of(history_.faults, [&](const fabric::FaultChange& change) {
      return change.fault.is_down &&
             change.subject == (change.is_switch ? layout_.neighbour(port) : fabric::link_of(port));
    });
  }

  void find_uneven_paths() {
    const auto bytes = [&](PortId port) { return status_.ports[port].counters.tx_bytes; };
    for (NodeId node = layout_.nics().size(); node < layout_.nodes().size(); ++node) {
      const std::vector<PortId>& ports = layout_.nodes()[node].ports;
      std::optional<UnevenPaths> worst;
      for (const PortId heavy : ports) {
        if (use(heavy).flows.size() < 2 || use(heavy).queued == Time{} ||
            layout_.is_nic(layout_.neighbour(heavy)) ||
            (worst && bytes(heavy) <= bytes(worst->heavy))) {
          continue;
        }
        const FlowId largest = std::ranges::max(
            use(heavy).flows, std::less(), [&](FlowId id) { return history_.flows[id].bytes; });
        auto distances = distances_to(history_.flows[largest].destination);
        PortId light = heavy;
        for (const PortId other : ports) {
          if (distances[layout_.neighbour(other)] == distances[layout_.neighbour(heavy)] &&
              !layout_.is_nic(layout_.neighbour(other)) && !has_been_down(other) &&
              bytes(other) < bytes(light)) {
            light = other;
          }
        }
        // With one flow more, no hash could have done better.
        if (3 * bytes(light) <= 2 * bytes(heavy) &&
            use(heavy).flows.size() > use(light).flows.size() + 1) {
          worst = {heavy, light};
        }
      }
      if (worst) result_.uneven.push_back(*worst);
    }
    std::ranges::stable_sort(result_.uneven, std::greater(),
                             [&](const UnevenPaths& paths) { return bytes(paths.heavy); });
  }

  const fabric::Layout& layout_;
  const fabric::Status& status_;
  const fabric::History& history_;
  Analysis result_;
};

}  // namespace

Analysis analyse(const Record& record) { return Analyser(record).run(); }

}  // namespace urnic::report
