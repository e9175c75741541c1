#include "cli/report/topology_map.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>

#include "cli/report/report_data.h"
#include "report/units.h"

namespace urnic::cli {
namespace {

// Heights are in pixels. Across the map, places are percentages of its width.
constexpr double kTierHeight = 135;
constexpr double kBoxHeight = 26;
constexpr double kLetterWidth = 7.5;
constexpr size_t kMostLetters = 20;
/// With more hosts, their names stand on end.
constexpr size_t kMostHostBoxes = 12;
constexpr size_t kMostLabelledPorts = 48;

struct LoadClass {
  double from;
  const char* name;
};
/// The style sheet gives each a colour and a width.
constexpr std::array<LoadClass, 5> kLoadClasses{{{0, "under 1%"},
                                                 {0.01, "1 to 30%"},
                                                 {0.3, "30 to 60%"},
                                                 {0.6, "60 to 90%"},
                                                 {0.9, "over 90%"}}};

size_t class_of_load(double load) {
  return std::ranges::count_if(kLoadClasses, [&](const auto& one) { return load >= one.from; }) - 1;
}

struct MapPoint {
  double x;
  double y;

  [[nodiscard]] MapPoint toward(MapPoint other, double share) const {
    return {x + share * (other.x - x), y + share * (other.y - y)};
  }
};

class TopologyMap {
 public:
  explicit TopologyMap(const Json& data) : data_(data) {
    collect_nodes();
    assign_tiers();
    for (const std::vector<Node*>& tier : tiers_) place(tier);
  }

  [[nodiscard]] Markup draw() const {
    Markup arrows;
    for (size_t load = 1; load < kLoadClasses.size(); ++load) {
      arrows.add(R"(<marker id="arrow{0}" class="load{0}" viewBox="0 0 8 8" refX="1" refY="4" )"
                 R"(markerUnits="userSpaceOnUse" markerWidth="{1}" markerHeight="{1}" )"
                 R"(orient="auto"><path d="M0 0L8 4L0 8Z"/></marker>)",
                 load, is_dense() ? 4 + load : 6 + 2 * load);
    }
    // The busiest ports are drawn last, on top.
    std::vector<const Json*> ports;
    for (const Json& port : data_.at("ports")) ports.push_back(&port);
    std::ranges::stable_sort(ports, std::less(), [&](const Json* port) {
      return std::pair(is_bottleneck(data_, *port), number_at(*port, "load"));
    });
    Markup wires;
    Markup loads;
    Markup labels;
    for (const Json* port : ports) draw_port(*port, wires, loads, labels);
    Markup boxes;
    for (const Node& node : nodes_) boxes.add("{}", draw_node(node));
    const double foot = is_dense() ? kLetterWidth * longest_label(tiers_[0]) : 0;
    return Markup(
        R"(<div class="scroll" tabindex="0"><svg class="map{}" role="img" )"
        R"(aria-label="The topology, with the load of each port" )"
        R"(style="min-width:{:.0f}px;height:{:.0f}px"><defs>{}</defs>{}{}{}{}</svg></div>)"
        "\n{}",
        is_dense() ? " dense" : "", least_width(), height_of(0) + kBoxHeight + foot, arrows, wires,
        loads, boxes, labels, draw_legend());
  }

 private:
  struct Node {
    std::string name;
    bool is_host = false;
    std::vector<Node*> neighbours;
    std::optional<size_t> tier;
    double x = 0;
  };

  /// A host is one node, however many NICs it has.
  void collect_nodes() {
    const Json& topology = data_.at("topology");
    std::map<std::string, Node*> hosts;
    for (const Json& settings : topology.at("switches")) {
      const std::string& name = text_at(settings, "name");
      by_name_[name] = &nodes_.emplace_back(Node{name});
      for (const Json& nic : topology.at("nics")) {
        if (text_at(nic, "switch") != name) continue;
        Node*& host = hosts[text_at(nic, "host")];
        if (host == nullptr) host = &nodes_.emplace_back(Node{text_at(nic, "host"), true});
        by_name_[text_at(nic, "name")] = host;
      }
    }
    for (const Json& port : data_.at("ports")) {
      node_at(port, "node").neighbours.push_back(&node_at(port, "peer"));
    }
  }

  /// A node's tier is its distance from the nearest host.
  void assign_tiers() {
    std::deque<Node*> pending;
    for (Node& node : nodes_) {
      if (!node.is_host) continue;
      node.tier = 0;
      pending.push_back(&node);
    }
    for (; !pending.empty(); pending.pop_front()) {
      for (Node* next : pending.front()->neighbours) {
        if (next->tier) continue;
        next->tier = *pending.front()->tier + 1;
        pending.push_back(next);
      }
    }
    for (Node& node : nodes_) {
      node.tier = node.tier.value_or(1);
      tiers_.resize(std::max(tiers_.size(), *node.tier + 1));
      tiers_[*node.tier].push_back(&node);
    }
  }

  /// Puts each node above the middle of those below it, or spreads the tier if two would collide.
  static void place(std::vector<Node*> tier) {
    for (Node* node : tier) {
      std::vector<double> below;
      for (const Node* other : node->neighbours) {
        if (other->tier < node->tier) below.push_back(other->x);
      }
      node->x = below.empty() ? 50 : std::reduce(below.begin(), below.end()) / below.size();
    }
    std::ranges::stable_sort(tier, std::less(),
                             [](const Node* node) { return std::lround(node->x); });
    const double slot = 100.0 / tier.size();
    const auto collide = [&](const Node* left, const Node* right) {
      return right->x - left->x < 0.8 * slot;
    };
    if (std::ranges::adjacent_find(tier, collide) == tier.end()) return;
    for (size_t i = 0; i < tier.size(); ++i) tier[i]->x = (i + 0.5) * slot;
  }

  [[nodiscard]] Node& node_at(const Json& port, const char* end) const {
    return *by_name_.at(text_at(port, end));
  }
  [[nodiscard]] bool is_dense() const { return tiers_[0].size() > kMostHostBoxes; }
  [[nodiscard]] double height_of(size_t tier) const {
    const bool has_top_links = std::ranges::any_of(tiers_.back(), [](const Node* node) {
      return std::ranges::count(node->neighbours, node->tier, &Node::tier) != 0;
    });
    return (has_top_links ? 3 : 1) * kBoxHeight + (tiers_.size() - 1 - tier) * kTierHeight;
  }
  static std::string label_of(const Node& node) {
    return node.name.size() <= kMostLetters ? node.name
                                            : node.name.substr(0, kMostLetters - 1) + "…";
  }
  static size_t longest_label(const std::vector<Node*>& tier) {
    size_t longest = 0;
    for (const Node* node : tier) longest = std::max(longest, node->name.size());
    return std::min(longest, kMostLetters);
  }
  static double box_width(size_t letters) { return kLetterWidth * letters + 14; }

  /// In a narrower window the map scrolls.
  [[nodiscard]] double least_width() const {
    constexpr double kUprightNameWidth = 14;
    double width = 0;
    for (size_t tier = 0; tier < tiers_.size(); ++tier) {
      const double each =
          tier == 0 && is_dense() ? kUprightNameWidth : box_width(longest_label(tiers_[tier])) + 8;
      width = std::max(width, each * tiers_[tier].size());
    }
    return width;
  }

  [[nodiscard]] Markup draw_node(const Node& node) const {
    Markup shape;
    if (node.is_host && is_dense()) {
      shape.add(R"(<rect x="-5" y="-13" width="10" height="12" rx="2"/>)"
                R"svg(<text class="end" transform="rotate(-90)" x="-3" y="4">{}</text>)svg",
                label_of(node));
    } else {
      const double width = box_width(label_of(node).size());
      shape.add(R"(<rect x="{:.0f}" y="{:.0f}" width="{:.0f}" height="{:.0f}" rx="{}"/>)"
                R"(<text y="4">{}</text>)",
                -width / 2, -kBoxHeight / 2, width, kBoxHeight, node.is_host ? 13 : 3,
                label_of(node));
    }
    return Markup(R"(<svg class="{}" x="{:.2f}%" y="{:.0f}"><title>{}</title>{}</svg>)",
                  node.is_host ? "host" : "switch", node.x, height_of(*node.tier), node.name,
                  shape);
  }

  void draw_port(const Json& port, Markup& wires, Markup& loads, Markup& labels) const {
    const Node& node = node_at(port, "node");
    const Node& peer = node_at(port, "peer");
    const auto socket_of = [&](const Node& end, const Node& other) {
      return MapPoint{end.x,
                      height_of(*end.tier) + (other.tier < end.tier ? 1 : -1) * kBoxHeight / 2};
    };
    const MapPoint start = socket_of(node, peer);
    MapPoint middle = start.toward(socket_of(peer, node), 0.5);
    // A link within a tier passes over the nodes between its ends.
    if (node.tier == peer.tier) middle.y -= 2 * kBoxHeight;
    const auto line_to = [&](MapPoint end) {
      return Markup(R"(x1="{:.2f}%" y1="{:.0f}" x2="{:.2f}%" y2="{:.0f}")", start.x, start.y, end.x,
                    end.y);
    };
    const auto label = [&](MapPoint at, const char* style, std::string_view text) {
      labels.add(R"(<text class="halo {}" x="{:.2f}%" y="{:.0f}" dy="4">{}</text>)", style, at.x,
                 at.y, text);
    };

    const double load = number_at(port, "load");
    const bool is_paused = number_at(port, "paused") >= 0.1;
    wires.add(R"(<line class="wire" {}><title>{}</title></line>)", line_to(middle), describe(port));
    if (is_bottleneck(data_, port)) {
      loads.add(R"(<line class="glow" {}/>)", line_to(start.toward(middle, 0.85)));
    }
    if (const size_t style = class_of_load(load); style != 0 || is_paused) {
      loads.add(R"svg(<line class="load{0}{1}" marker-end="url(#arrow{0})" {2}>)svg"
                "<title>{3}</title></line>",
                std::max<size_t>(style, 1), is_paused ? " paused" : "",
                line_to(start.toward(middle, 0.8)), describe(port));
    }
    if (is_bottleneck(data_, port)) {
      // The word goes beyond the tip of a steep arrow, and above a shallow one.
      const bool is_steep = std::abs(middle.x - start.x) < 8;
      MapPoint at = start.toward(middle, is_steep ? 1.25 : 0.6);
      if (!is_steep) at.y -= 24;
      label(at, "culprit", "bottleneck");
    }
    if (!port.at("up").get<bool>()) {
      label(start.toward(middle, 0.45), "down", "×");
    } else if (load >= 0.05 && data_.at("ports").size() <= kMostLabelledPorts) {
      label(start.toward(middle, 0.45), "share", report::format_share(load));
    }
  }

  static std::string describe(const Json& port) {
    return fmt::format("{}, {}{}\nsending {}, paused {}\npeak queue {}\n{}, {}",
                       text_at(port, "name"), report::format_rate(number_at(port, "rate_gbps")),
                       port.at("up").get<bool>() ? "" : ", down",
                       report::format_share(number_at(port, "load")),
                       report::format_share(number_at(port, "paused")),
                       report::format_bytes(number_at(port, "peak_queue_bytes")),
                       report::counted(counter_at(port, "ecn_marked"), "mark"),
                       report::counted(drops_at(port), "drop"));
  }

  static Markup draw_legend() {
    Markup items;
    for (size_t load = 0; load < kLoadClasses.size(); ++load) {
      items.add(R"(<li><svg><line class="load{}" x2="30" y1="6" y2="6"/></svg>{}</li>)", load,
                kLoadClasses[load].name);
    }
    return Markup(R"(<ul class="legend">{}<li><svg><line class="load2 paused plain" x2="30" )"
                  R"(y1="6" y2="6"/></svg>paused for 10% or more</li>)"
                  R"(<li><b class="down">×</b>down at the end</li></ul>)",
                  items);
  }

  const Json& data_;
  std::deque<Node> nodes_;
  std::map<std::string, Node*> by_name_;  ///< by the name of a switch or a NIC
  std::vector<std::vector<Node*>> tiers_;
};

}  // namespace

Markup draw_topology(const Json& data) { return TopologyMap(data).draw(); }

}  // namespace urnic::cli
