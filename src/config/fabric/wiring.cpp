#include "config/fabric/wiring.h"

#include <map>
#include <numeric>
#include <set>

#include "config/fabric/quantities.h"
#include "config/types/spelling.h"

namespace urnic::config {
namespace {

/// Hosts and switches share one set of names, in which letter case does not count.
class NodeNames {
 public:
  void add_switch(const Value& value) {
    const auto [first, is_new] = add(value, true);
    if (is_new) return;
    value.fail(fmt::format("the switch on line {} is called {:?} too; rename one of them",
                           first.line, first.name));
  }

  /// A host may be added once for each of its switches.
  void add_host(const Value& value) {
    const Use first = add(value, false).first;
    if (first.is_switch) {
      value.fail(
          fmt::format("{:?} is the switch on line {}; put it in `uplinks`, or rename the host",
                      first.name, first.line));
    }
    if (first.name != read_node_name(value)) {
      value.fail(
          fmt::format("{:?} differs only in case from {:?} on line {}; spell them alike, or rename "
                      "one",
                      read_node_name(value), first.name, first.line));
    }
  }

 private:
  struct Use {
    std::string name;
    unsigned line;
    bool is_switch;
  };

  /// The name's first use, and whether this is it.
  std::pair<Use, bool> add(const Value& value, bool is_switch) {
    const std::string& name = read_node_name(value);
    std::string lower = name;
    for (char& letter : lower) letter = static_cast<char>(std::tolower(letter));
    const auto [place, is_new] = uses_.emplace(lower, Use{name, value.origin().line, is_switch});
    return {place->second, is_new};
  }

  std::map<std::string, Use> uses_;
};

void check_nodes(const std::vector<WrittenSwitch>& switches) {
  NodeNames names;
  for (const WrittenSwitch& one : switches) names.add_switch(*one.name);
  size_t nics = 0;
  for (const WrittenSwitch& one : switches) {
    std::set<std::string> own;
    for (const Value& host : one.hosts) {
      names.add_host(host);
      if (!own.insert(read_node_name(host)).second) {
        host.fail(fmt::format("{:?} is listed twice; a host's second NIC goes on another switch",
                              read_node_name(host)));
      }
      if (++nics > kMaxNics) {
        host.fail(fmt::format(
            "a fabric has at most {} NICs, and this is one more; remove some hosts", kMaxNics));
      }
    }
  }
  if (nics == 0) {
    switches.front().name->fail(R"(no switch has a host; add hosts = ["host0", "host1"] to one)");
  }
}

class Wiring {
 public:
  Wiring(const std::vector<WrittenSwitch>& switches, const WrittenLink& defaults)
      : switches_(switches), defaults_(defaults), parts_(switches.size()) {
    std::iota(parts_.begin(), parts_.end(), 0);
  }

  fabric::SwitchSettings wire(size_t lower) {
    const WrittenSwitch& written = switches_[lower];
    fabric::SwitchSettings settings = written.settings;
    if (!written.hosts.empty()) settings.host_link = choose_link({&written.link, &defaults_});
    for (const WrittenUplink& uplink : written.uplinks) {
      const size_t upper = find_upper(lower, uplink.to);
      join(lower, upper, uplink.to);
      settings.uplinks.push_back(
          {name_of(upper), choose_link({&uplink.link, &written.uplink, &switches_[upper].link,
                                        &written.link, &defaults_})});
    }
    return settings;
  }

  void check_joined() const {
    for (size_t at = 0; at < switches_.size(); ++at) {
      if (parts_[at] == parts_.front()) continue;
      switches_[at].name->fail(
          fmt::format("there is no path between {} and {}; name one in the other's `uplinks`, or "
                      "give both an uplink to a third switch",
                      name_of(at), name_of(0)));
    }
  }

  void check_overrides_used() const {
    for (const WrittenSwitch& one : switches_) {
      check_used(one.link,
                 "each link of this switch takes its value from `uplinks`, `uplink` or "
                 "the switch above; remove one of the two");
      check_used(one.uplink,
                 one.uplinks.empty()
                     ? "this switch has no `uplinks`; move it to the switch below"
                     : "each of the `uplinks` has its own value; remove one of the two");
    }
  }

 private:
  [[nodiscard]] const std::string& name_of(size_t index) const {
    return switches_[index].settings.name;
  }

  [[nodiscard]] size_t find_upper(size_t lower, const Value& value) const {
    const std::string& name = value.text("a switch's name");
    if (name == name_of(lower)) value.fail("a switch cannot be its own uplink; name another");
    std::vector<std::string> others;
    for (size_t at = 0; at < switches_.size(); ++at) {
      if (name_of(at) == name) return at;
      if (std::ranges::count(switches_[at].settings.hosts, name) != 0) {
        value.fail(fmt::format("{:?} is a host, not a switch; put it in `hosts`", name));
      }
      if (at != lower) others.push_back(name_of(at));
    }
    const std::string nearest =
        others.empty() ? ""
                       : fmt::format("the nearest is {:?}, or else ", nearest_word(name, others));
    value.fail(fmt::format("no switch is called {:?}; {}add a [[switch]] table with that name",
                           name, nearest));
  }

  void join(size_t lower, size_t upper, const Value& value) {
    if (const auto other = link_lines_.find({upper, lower}); other != link_lines_.end()) {
      value.fail(fmt::format("{} names this link too, on line {}; name it only at its lower end",
                             name_of(upper), other->second));
    }
    if (!link_lines_.emplace(std::pair(lower, upper), value.origin().line).second) {
      value.fail(
          fmt::format("{} is listed twice, but two switches share at most one link; raise "
                      "its rate instead",
                      name_of(upper)));
    }
    const size_t absorbed = parts_[lower];
    const size_t kept = parts_[upper];
    std::ranges::replace(parts_, absorbed, kept);
  }

  /// The rate and the delay each come from the first of the `places` that has one.
  fabric::LinkSettings choose_link(std::initializer_list<const WrittenLink*> places) {
    WrittenLink chosen;
    for (const WrittenLink* place : places) {
      if (!chosen.rate) chosen.rate = place->rate;
      if (!chosen.delay) chosen.delay = place->delay;
    }
    fabric::LinkSettings link;
    if (chosen.rate) {
      used_.insert(&chosen.rate->origin());
      link.rate_gbps = read_rate(*chosen.rate);
    }
    // The default delay suits every rate.
    if (chosen.delay) {
      used_.insert(&chosen.delay->origin());
      link.delay = read_delay(*chosen.delay);
      chosen.delay->blame([&] { check_bytes_in_flight(link); });
    }
    return link;
  }

  void check_used(const WrittenLink& link, std::string_view why) const {
    for (const std::optional<Value>& value : {link.rate, link.delay}) {
      if (value && !used_.contains(&value->origin())) {
        value->fail(fmt::format("this has no effect, since {}", why));
      }
    }
  }

  const std::vector<WrittenSwitch>& switches_;
  const WrittenLink& defaults_;
  /// A number for each switch. Two have the same one if there is a path between them.
  std::vector<size_t> parts_;
  std::map<std::pair<size_t, size_t>, unsigned> link_lines_;  ///< by lower and upper switch
  std::set<const Origin*> used_;  ///< of the rates and delays that some link has taken
};

}  // namespace

std::vector<fabric::SwitchSettings> wire_switches(const std::vector<WrittenSwitch>& switches,
                                                  const WrittenLink& defaults) {
  check_nodes(switches);
  Wiring wiring(switches, defaults);
  std::vector<fabric::SwitchSettings> wired;
  for (size_t at = 0; at < switches.size(); ++at) wired.push_back(wiring.wire(at));
  wiring.check_joined();
  wiring.check_overrides_used();
  return wired;
}

}  // namespace urnic::config
