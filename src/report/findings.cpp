#include "report/findings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>
#include <map>
#include <numeric>

#include "report/units.h"

namespace urnic::report {
namespace {

using fabric::PortCounters;

constexpr size_t kMostListed = 4;

std::string format_duration(Time time) { return format_time(time.count()); }

/// Such as "a, b and c", or "a, b, c, d and 9 more".
template <typename Items>
std::string list_of(const Items& items, const auto& describe) {
  std::vector<std::string> parts;
  const size_t shown = items.size() > kMostListed + 1 ? kMostListed : items.size();
  for (size_t i = 0; i < shown; ++i) parts.push_back(describe(items[i]));
  if (shown < items.size()) parts.push_back(format_count(items.size() - shown) + " more");
  if (parts.size() < 2) return parts.empty() ? "" : parts[0];
  return fmt::format("{} and {}", fmt::join(parts.begin(), parts.end() - 1, ", "), parts.back());
}

class Narrator {
 public:
  Narrator(const Record& record, const Analysis& analysis)
      : record_(record), analysis_(analysis), flow_names_(name_flows(record)) {}

  std::vector<Finding> run() && {
    tell_bottleneck();
    tell_shares();
    tell_other_congestion();
    tell_pauses();
    tell_victims();
    tell_marks();
    tell_losses();
    tell_uneven_paths();
    tell_faults();
    tell_pace();
    return std::move(findings_);
  }

 private:
  void begin(std::string_view kind, std::string title) {
    findings_.push_back({kind, std::move(title)});
  }
  /// Adds a sentence to the latest finding.
  template <typename... Values>
  void say(fmt::format_string<Values...> sentence, Values&&... values) {
    std::string& text = findings_.back().text;
    text += (text.empty() ? "" : " ") + fmt::format(sentence, std::forward<Values>(values)...);
  }

  [[nodiscard]] const std::string& name(PortId port) const {
    return record_.layout.ports()[port].name;
  }
  [[nodiscard]] const std::string& node_name(PortId port) const {
    return record_.layout.nodes()[record_.layout.ports()[port].node].name;
  }
  [[nodiscard]] const PortCounters& counters(PortId port) const {
    return record_.status.ports[port].counters;
  }
  [[nodiscard]] Time busy_time() const { return analysis_.busy.size() * record_.history.step; }
  uint64_t total(auto counter) const {
    uint64_t sum = 0;
    for (const auto& port : record_.status.ports) sum += std::invoke(counter, port.counters);
    return sum;
  }
  /// Lists the ports that counted something, from the highest count down.
  std::string ports_by(auto counter) const {
    const auto count = [&](PortId port) { return std::invoke(counter, counters(port)); };
    std::vector<PortId> ports(record_.status.ports.size());
    std::iota(ports.begin(), ports.end(), 0);
    std::erase_if(ports, [&](PortId port) { return count(port) == 0; });
    if (ports.size() == 1) return name(ports[0]);
    std::ranges::stable_sort(ports, std::greater(), count);
    return list_of(ports, [&](PortId port) {
      return fmt::format("{} ({})", name(port), format_count(count(port)));
    });
  }

  void tell_bottleneck() {
    if (!analysis_.bottleneck) return tell_no_bottleneck();
    const PortId port = analysis_.bottleneck->port;
    const PortUse& use = analysis_.ports[port];
    const std::string& peer = node_name(fabric::peer_of(port));
    const double gbps = record_.status.ports[port].link.rate_gbps;
    begin("bottleneck", fmt::format("The bottleneck was {}", name(port)));
    if (!use.is_congested) {
      say("{}'s {} link to {} was full for {} of the {} in which the fabric was busy.",
          node_name(port), format_rate(gbps), peer, format_duration(use.full),
          format_duration(busy_time()));
      say("No switch port was offered more than it could carry.");
      return tell_latency();
    }
    say("More traffic reached {} for {} than the {} link between them could carry.",
        node_name(port), peer, format_rate(gbps));
    const uint64_t peak = record_.status.ports[port].peak_queue_bytes;
    say("The port had a queue for {} of the {} in which the fabric was busy.",
        format_duration(use.queued), format_duration(busy_time()));
    say("The queue reached {}, which takes {} to send.", format_bytes(peak),
        format_time(8 * peak / gbps));
    const size_t rivals = std::ranges::count_if(analysis_.congested, [&](PortId other) {
      return other != port &&
             4 * analysis_.ports[other].sending_while_queued >= 3 * use.sending_while_queued;
    });
    if (rivals == 0) return;
    say("{} had a queue for nearly as long, so a faster link here alone may not help.",
        counted(rivals, "other port"));
  }

  void tell_no_bottleneck() {
    if (record_.history.flows.empty()) {
      begin("no_traffic", "No RoCE traffic crossed the fabric");
      say("No QP sent data to a QP on another NIC.");
      if (const uint64_t frames = total(&PortCounters::tx_packets)) {
        say("The ports sent {} of other kinds, such as ARP, management and multicast.",
            counted(frames, "frame"));
      }
      return say("If the program should have used RDMA, it may have used TCP or shared memory.");
    }
    begin("no_bottleneck", "No link was full");
    const auto busiest = std::ranges::max_element(analysis_.ports, std::less(), &PortUse::load);
    say("The busiest port, {}, was sending for {} of the {} in which the fabric was busy.",
        name(busiest - analysis_.ports.begin()), format_share(busiest->load),
        format_duration(busy_time()));
    tell_latency();
  }

  void tell_latency() {
    Time least = fabric::kNever;
    Time most{};
    for (const fabric::Flow& flow : record_.history.flows) {
      least = std::min(least, flow.min_latency);
      most = std::max(most, flow.max_latency);
    }
    if (least > most) return;
    const std::string low = format_duration(least);
    const std::string high = format_duration(most);
    say("A packet took {} from NIC to NIC.", low == high ? low : low + " to " + high);
  }

  void tell_shares() {
    if (!analysis_.bottleneck || analysis_.bottleneck->shares.empty()) return;
    const Bottleneck& bottleneck = *analysis_.bottleneck;
    const std::vector<Share>& shares = bottleneck.shares;
    const Share& fastest = shares.front();
    const Share& slowest = shares.back();
    if (shares.size() == 1) {
      begin("shares", "One flow used it");
      return say("{} got {} of payload.", flow_names_[fastest.flow], format_rate(fastest.gbps));
    }
    double sum = 0;
    for (const Share& share : shares) sum += share.gbps;
    const auto describe = [&](const Share& share) {
      return fmt::format("{} got {} ({})", flow_names_[share.flow], format_rate(share.gbps),
                         format_share(sum > 0 ? share.gbps / sum : 0));
    };
    const bool is_even = fastest.gbps <= 1.25 * slowest.gbps;
    begin("shares", fmt::format("{} shared it {}", counted(shares.size(), "flow"),
                                is_even ? "evenly" : "unevenly"));
    if (is_even) {
      say("Each got about {} of payload.", format_rate(sum / shares.size()));
    } else if (shares.size() <= kMostListed + 1) {
      say("{}.", list_of(shares, describe));
    } else {
      say("{}, the median flow {}, and {}.", describe(fastest),
          format_rate(shares[shares.size() / 2].gbps), describe(slowest));
    }
    say("That is over the {} in which they competed, when the link was {} used.",
        format_duration(bottleneck.window.size() * record_.history.step),
        format_share(bottleneck.load));
    if (!is_even && bottleneck.is_divided_by_port) {
      say("PFC divides a link among the ports that feed it, so flows that arrive on one port "
          "split one share.");
    }
  }

  void tell_other_congestion() {
    if (analysis_.congested.size() < 2) return;
    const std::span others = std::span(analysis_.congested).subspan(1);
    begin("congestion", fmt::format("{} had a queue too", counted(others.size(), "other port")));
    say("More arrived than the link could carry at {}.", list_of(others, [&](PortId port) {
          return fmt::format("{} (for {})", name(port),
                             format_duration(analysis_.ports[port].queued));
        }));
  }

  void tell_pauses() {
    if (analysis_.paused.empty()) return;
    begin("pauses", fmt::format("PFC paused {}", counted(analysis_.paused.size(), "port")));
    say("Switches sent {}.", counted(total(&PortCounters::tx_pause_frames), "pause frame"));
    say("They stopped {}.", list_of(analysis_.paused, [&](PortId port) {
          return fmt::format("{} ({}{})", name(port), format_share(analysis_.ports[port].paused),
                             port == analysis_.paused.front() ? " of the busy period" : "");
        }));
    std::vector<PortId> held = analysis_.paused;
    std::erase_if(held, [&](PortId port) {
      const PortUse& use = analysis_.ports[port];
      return use.is_congested || use.queued == Time{} || use.paused < 0.01 ||
             record_.layout.is_nic(record_.layout.ports()[port].node);
    });
    if (held.empty()) return;
    say("The pauses spread the queue back to {}, but the cause is further on.",
        list_of(held, [&](PortId port) { return name(port); }));
  }

  void tell_victims() {
    const std::vector<Victim>& victims = analysis_.victims;
    if (victims.empty()) return;
    begin("victims", fmt::format("The pauses held up {}", counted(victims.size(), "victim flow")));
    const Victim& worst = victims.front();
    say("{} does not cross {}, but shares {} with traffic that does.", flow_names_[worst.flow],
        analysis_.congested.size() == 1 ? "the bottleneck" : "a badly congested port",
        name(worst.paused_port));
    const bool was_faster = worst.gbps_otherwise > 1.1 * worst.gbps;
    say("That port was paused for {} of the time, and the flow got {}{}.",
        format_share(worst.paused), format_rate(worst.gbps),
        was_faster ? ", against " + format_rate(*worst.gbps_otherwise) + " at other times" : "");
    if (victims.size() == 1) return;
    say("Likewise {}.", list_of(std::span(victims).subspan(1), [&](const Victim& victim) {
          return fmt::format("{} got {}", flow_names_[victim.flow], format_rate(victim.gbps));
        }));
  }

  void tell_marks() {
    const uint64_t marks = total(&PortCounters::ecn_marked);
    if (marks == 0) return;
    begin("marks", fmt::format("ECN marked {}", counted(marks, "packet")));
    say("The marks were made at {}.", ports_by(&PortCounters::ecn_marked));
    if (record_.nics.cnps_handled != 0) {
      say("The senders acted on {} by cutting their rates.",
          counted(record_.nics.cnps_handled, "CNP"));
    } else {
      say("No sender cut its rate{}.",
          record_.nics.cnps_ignored != 0 ? ", because they ignored the CNPs" : "");
    }
  }

  void tell_losses() {
    const NicReactions& nics = record_.nics;
    const uint64_t drops = total(&PortCounters::drops);
    const bool has_resent = nics.naks + nics.timeouts + nics.probes != 0;
    if (drops == 0 && !has_resent) {
      if (record_.history.flows.empty()) return;
      begin("lossless", "Nothing was lost");
      return say(
          "The fabric dropped no frame, and no NIC had a sequence NAK, a timeout or a probe.");
    }
    if (drops == 0) {
      begin("resends", "NICs sent packets again, though the fabric dropped none");
    } else {
      begin("drops", fmt::format("The fabric dropped {}", counted(drops, "frame")));
    }
    for (const auto& [counter, cause] :
         {std::pair(&PortCounters::drop_buffer_full, "A full buffer"),
          std::pair(&PortCounters::drop_link_down, "A link that was down"),
          std::pair(&PortCounters::drop_by_fault, "An injected loss"),
          std::pair(&PortCounters::drop_no_route, "The lack of a route")}) {
      if (const uint64_t count = total(counter)) {
        say("{} cost {} at {}.", cause, counted(count, "frame"), ports_by(counter));
      }
    }
    if (!has_resent) return say("No NIC had a sequence NAK, a timeout or a probe.");
    say("The NICs resent {}, for {}, {} and {}.", counted(nics.resent, "packet"),
        counted(nics.naks, "NAK"), counted(nics.timeouts, "timeout"),
        counted(nics.probes, "loss probe"));
    if (nics.given_up != 0) say("{} ran out of retries and failed.", counted(nics.given_up, "QP"));
    if (nics.discarded == 0) return;
    say("Receivers discarded {} that came after a gap or came twice, which the flows' rates "
        "include.",
        counted(nics.discarded, "packet"));
  }

  void tell_uneven_paths() {
    if (analysis_.uneven.empty()) return;
    begin("uneven_paths", "ECMP spread the flows unevenly");
    const auto describe = [&](PortId port) {
      return fmt::format("{} ({})", counted(analysis_.ports[port].flows.size(), "flow"),
                         format_bytes(counters(port).tx_bytes));
    };
    const UnevenPaths& worst = analysis_.uneven.front();
    say("{} carried {} and had a queue, while {}, on an equally short path, carried {}.",
        name(worst.heavy), describe(worst.heavy), name(worst.light), describe(worst.light));
    if (analysis_.uneven.size() == 1) return;
    say("The same happened at {}.",
        list_of(std::span(analysis_.uneven).subspan(1),
                [&](const UnevenPaths& paths) { return name(paths.heavy); }));
  }

  [[nodiscard]] std::string when(Time time) const {
    const Steps& busy = analysis_.busy;
    const uint64_t step = time / record_.history.step;
    if (busy.empty() || step < busy.front()) return "before the traffic began";
    if (step > busy.back()) return "after the traffic ended";
    return format_duration(time - busy.front() * record_.history.step) + " after the traffic began";
  }

  void tell_faults() {
    const std::vector<fabric::FaultChange>& faults = record_.history.faults;
    if (faults.empty()) return;
    begin("faults", fmt::format("Faults changed the fabric {}",
                                faults.size() == 1 ? "once" : counted(faults.size(), "time")));
    say("{}.", list_of(faults, [&](const fabric::FaultChange& change) {
          return fmt::format("{} {} {}", subject_of(record_.layout, change),
                             describe_change(change.fault), when(change.time));
        }));
    const auto moved = std::ranges::count_if(
        record_.history.flows, [](const fabric::Flow& flow) { return flow.paths.size() > 1; });
    if (moved != 0) say("{} moved to another path.", counted(moved, "flow"));
  }

  void tell_pace() {
    const Pace& pace = record_.pace;
    if (!pace.is_slowed()) {
      begin("time", "Fabric time kept up with the wall clock");
      return say("It ran at most a fifth slower than the clock that programs read.");
    }
    begin("time", fmt::format("Fabric time ran {:.1f} times slower", pace.slowdown()));
    say("This machine took {} to carry {} of traffic.", format_duration(pace.wall),
        format_duration(pace.fabric));
    say("Every figure here is in fabric time. A program reads the wall clock, so the rates that it "
        "prints are lower by about that factor.");
  }

  const Record& record_;
  const Analysis& analysis_;
  std::vector<std::string> flow_names_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> find_words(const Record& record, const Analysis& analysis) {
  return Narrator(record, analysis).run();
}

std::vector<std::string> name_flows(const Record& record) {
  std::map<std::pair<NodeId, NodeId>, size_t> flows_of_pair;
  for (const fabric::Flow& flow : record.history.flows) {
    ++flows_of_pair[{flow.source, flow.destination}];
  }
  std::vector<std::string> names;
  for (const fabric::Flow& flow : record.history.flows) {
    std::string& name =
        names.emplace_back(fmt::format("{}\u00a0→\u00a0{}", record.layout.nodes()[flow.source].name,
                                       record.layout.nodes()[flow.destination].name));
    if (flows_of_pair[{flow.source, flow.destination}] == 1) continue;
    name += flow.qp ? fmt::format(" QP\u00a0{:#x}", *flow.qp) : " other\u00a0QPs";
  }
  return names;
}

const std::string& subject_of(const fabric::Layout& layout, const fabric::FaultChange& change) {
  return change.is_switch ? layout.nodes()[change.subject].name
                          : layout.ports()[2 * change.subject].name;
}

std::string describe_change(const fabric::Fault& fault) {
  if (fault.is_down) return "went down";
  std::vector<std::string> effects;
  if (fault.rate_gbps) effects.push_back("was limited to " + format_rate(*fault.rate_gbps));
  if (fault.added_delay != Time{}) {
    effects.push_back(fmt::format("gained {} of delay", format_duration(fault.added_delay)));
  }
  if (fault.loss != 0) {
    effects.push_back(fmt::format("began to lose {}% of frames", format_number(100 * fault.loss)));
  }
  return effects.empty() ? "was restored" : list_of(effects, std::identity());
}

std::string explain_slowdown(double slowdown) {
  return fmt::format(
      "fabric time ran {:.1f} times slower than the wall clock, so the rates that "
      "programs print are lower than the fabric's by about that factor",
      slowdown);
}

}  // namespace urnic::report
