// `urnic top`: the rates of a fabric's ports, of devices and of queue pairs, from the difference
// between two samples.
#include <fmt/format.h>
#include <unistd.h>

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "abi/error.h"
#include "cli/client/control_client.h"
#include "cli/commands/commands.h"
#include "cli/output/port_rates.h"
#include "cli/output/screen.h"
#include "cli/output/table.h"

namespace urnic::cli {
namespace {

using TopClock = std::chrono::steady_clock;

struct TopOptions {
  std::string device;  ///< or a switch or a port; empty for all
  std::optional<uint32_t> qp;
  double interval_seconds = 1;
  std::optional<uint32_t> count;
  std::optional<uint32_t> limit;
};

// clang-format off
constexpr Column kDeviceRateColumns[] = {
    {"DEVICE", "device"}, {"TX_BIT/S", "tx_bits_per_s"}, {"RX_BIT/S", "rx_bits_per_s"},
    {"TX_PKT/S", "tx_packets_per_s"}, {"RX_PKT/S", "rx_packets_per_s"}, {"DROPS/S", "drops_per_s"}};
constexpr Column kQpRateColumns[] = {
    {"DEVICE", "device"}, {"QP", "qp"}, {"TX_BIT/S", "tx_bits_per_s"},
    {"RX_BIT/S", "rx_bits_per_s"}, {"TX_PKT/S", "tx_packets_per_s"},
    {"RX_PKT/S", "rx_packets_per_s"}, {"RESENT/S", "retransmissions_per_s"}, {"PROGRAM", "program"},
    {"PID", "pid"}, {"TYPE", "type"}, {"STATE", "state"}, {"PEER", "peer"}};
constexpr Column kPortRateColumns[] = {
    {"PORT", "port"}, {"STATE", "state"}, {"TX_BIT/S", "tx_bits_per_s"},
    {"RX_BIT/S", "rx_bits_per_s"}, {"BUSY%", "busy_percent"}, {"QUEUE_BYTES", "queue_bytes"},
    {"MARKS/S", "marks_per_s"}, {"PAUSES/S", "pauses_per_s"}, {"PAUSED%", "paused_percent"},
    {"DROPS/S", "drops_per_s"}};
// clang-format on

/// Turns successive readings of devices or of QPs into rates, and keeps the busiest.
class RateMeter {
 public:
  /// `error_key` names the rate of drops or retransmissions in each row.
  explicit RateMeter(const char* error_key) : error_key_(error_key) {}

  /// Starts a sample, in which each device or QP is read once. A new one counts from zero.
  /// On a fabric, rates are for each of the `fabric_seconds` since the previous sample.
  void begin(size_t limit, std::optional<double> fabric_seconds) {
    const TopClock::time_point now = TopClock::now();
    seconds_ = std::chrono::duration<double>(now - std::exchange(began_, now)).count();
    divisor_ = fabric_seconds.value_or(seconds_);
    before_ = std::exchange(current_, {});
    busiest_.clear();
    limit_ = limit;
  }

  /// `labels` are the members of `source` that its row repeats.
  void read(const Json& source, uint64_t errors, std::initializer_list<const char*> labels) {
    const Subject subject{source.at("device").get<std::string>(), source.value("qp", 0U)};
    const auto count = [&](const char* key) { return source.at(key).get<uint64_t>(); };
    const Totals now{count("tx_bytes"), count("rx_bytes"), count("tx_packets"), count("rx_packets"),
                     errors};
    current_[subject] = now;
    const Totals& then = before_[subject];
    const auto rate = [&](uint64_t Totals::* member) {
      return static_cast<double>(now.*member - std::min(now.*member, then.*member)) / divisor_;
    };

    const double load = rate(&Totals::tx_bytes) + rate(&Totals::rx_bytes);
    if (busiest_.size() == limit_) {
      if (limit_ == 0 || load <= busiest_.rbegin()->first) return;
      busiest_.erase(std::prev(busiest_.end()));
    }
    Json& row = busiest_.emplace(load, Json::object())->second;
    for (const char* label : labels) row[label] = source.at(label);
    row["tx_bits_per_s"] = 8 * rate(&Totals::tx_bytes);
    row["rx_bits_per_s"] = 8 * rate(&Totals::rx_bytes);
    row["tx_packets_per_s"] = rate(&Totals::tx_packets);
    row["rx_packets_per_s"] = rate(&Totals::rx_packets);
    row[error_key_] = rate(&Totals::errors);
  }

  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] size_t subjects() const { return current_.size(); }
  [[nodiscard]] Json rows() const {
    Json list = Json::array();
    for (const auto& [load, row] : busiest_) list.push_back(row);
    return list;
  }

 private:
  using Subject = std::pair<std::string, uint32_t>;
  struct Totals {
    uint64_t tx_bytes, rx_bytes, tx_packets, rx_packets, errors;
  };

  const char* error_key_;
  TopClock::time_point began_;
  double seconds_ = 0;
  double divisor_ = 0;
  size_t limit_ = 0;
  std::map<Subject, Totals> before_;
  std::map<Subject, Totals> current_;
  std::multimap<double, Json, std::greater<>> busiest_;
};

class RateSampler {
 public:
  /// Takes the first readings, and so throws if there is no such daemon or device.
  RateSampler(const QueryOptions& query, const TopOptions& options)
      : socket_(query.socket), options_(options) {
    snapshot(0);
  }

  /// The rates since the previous snapshot.
  Json snapshot(size_t limit) {
    Json stats = ask_daemon(socket_, request_for("stats", options_.device));
    const bool has_devices = stats.empty() || is_device(stats.front());
    Json ports;
    std::optional<double> fabric_seconds;
    if (const Json* fabric = fabric_in(stats)) {
      // Few enough to leave room on the screen for the other tables.
      constexpr size_t kPortsAboveDevices = 12;
      ports = port_rates(fabric_.is_null() ? *fabric : fabric_, *fabric,
                         options_.limit.value_or(has_devices ? kPortsAboveDevices : SIZE_MAX),
                         !options_.device.empty());
      fabric_ = *fabric;
      fabric_seconds = ports.at("seconds").get<double>();
    }
    devices_.begin(SIZE_MAX, fabric_seconds);
    qps_.begin(options_.limit.value_or(limit), fabric_seconds);
    if (has_devices) {
      read_devices(stats);
      read_qps();
    } else if (options_.qp) {
      throw abi::Error(EINVAL, "a switch has no queue pairs; leave out --qp, or name a device");
    }
    Json result{{"seconds", devices_.seconds()},
                {"devices", devices_.rows()},
                {"active_qps", qps_.subjects()},
                {"qps", qps_.rows()}};
    if (fabric_seconds) result["fabric"] = std::move(ports);
    return result;
  }

 private:
  void read_devices(Json& stats) {
    for (Json& device : stats) {
      Json& counters = device.at("counters");
      uint64_t drops = 0;
      for (const auto& counter : counters.items()) {
        if (counter.key().starts_with("drop_")) drops += counter.value().get<uint64_t>();
      }
      counters["device"] = device.at("name");
      devices_.read(counters, drops, {"device"});
    }
  }

  void read_qps() {
    Json request = request_for("qp.list", options_.device);
    request["active"] = true;
    if (options_.qp) request["qp"] = *options_.qp;
    for_each_item(socket_, request, [&](const Json& qp) {
      qps_.read(qp, qp.at("retransmissions").get<uint64_t>(),
                {"device", "qp", "pid", "program", "type", "state", "peer"});
    });
  }

  const std::string& socket_;
  const TopOptions& options_;
  Json fabric_;  ///< the previous reading
  RateMeter devices_{"drops_per_s"};
  RateMeter qps_{"retransmissions_per_s"};
};

std::string top_headline(const Json& snapshot) {
  const std::string qps =
      snapshot.at("devices").empty()
          ? ""
          : fmt::format(" Active QPs: {}.", snapshot.at("active_qps").get<size_t>());
  if (!snapshot.contains("fabric")) {
    return fmt::format("Rates over {:.2f} s.{}", snapshot.at("seconds").get<double>(), qps);
  }
  const Json& fabric = snapshot.at("fabric");
  const auto slowdown = fabric.at("slowdown").get<double>();
  return fmt::format("Rates over {:.3g} s of fabric time, {}. Active ports: {}.{}",
                     fabric.at("seconds").get<double>(),
                     slowdown < 1.05 ? "not slowed" : fmt::format("slowed {:.1f} times", slowdown),
                     fabric.at("active_ports").get<size_t>(), qps);
}

std::vector<Screen::Line> lay_out(const Json& snapshot, std::string_view hint) {
  std::vector<Screen::Line> lines{{top_headline(snapshot).append(hint)}};
  const auto add_table = [&](std::span<const Column> columns, const Json& rows) {
    if (lines.size() > 1) lines.emplace_back();
    Table table(columns);
    for (const Json& row : rows) table.add(row);
    for (size_t i = 0; i < table.lines(); ++i) lines.push_back({table.line(i), i == 0});
  };
  if (snapshot.contains("fabric")) add_table(kPortRateColumns, snapshot.at("fabric").at("ports"));
  if (snapshot.at("devices").empty()) return lines;
  add_table(kDeviceRateColumns, snapshot.at("devices"));
  add_table(kQpRateColumns, snapshot.at("qps"));
  return lines;
}

void fill_screen(RateSampler& sampler, TopClock::duration interval) {
  // More QPs than fit, so that a window that grows is filled at once.
  constexpr size_t kKeptQps = 500;
  constexpr TopClock::duration kFirstWait = std::chrono::milliseconds(250);
  Screen screen;
  std::vector<Screen::Line> lines;
  auto next = TopClock::now() + std::min(interval, kFirstWait);
  for (Screen::Event event{}; (event = screen.wait_until(next)) != Screen::Event::kQuit;) {
    if (event == Screen::Event::kTimeout) {
      next = TopClock::now() + interval;
      lines = lay_out(sampler.snapshot(kKeptQps), " Press q to quit.");
    }
    Screen::draw(lines);
  }
}

void print_snapshot(const Json& snapshot, bool json) {
  if (json) {
    fmt::print("{}\n", snapshot.dump());
  } else {
    for (const Screen::Line& line : lay_out(snapshot, "")) fmt::print("{}\n", line.text);
    fmt::print("\n");
  }
  if (std::fflush(stdout) != 0) throw abi::system_error("cannot write the output");
}

void show_top(const QueryOptions& query, const TopOptions& options) {
  constexpr size_t kPrintedQps = 20;
  const auto interval = std::chrono::duration_cast<TopClock::duration>(
      std::chrono::duration<double>(options.interval_seconds));
  RateSampler sampler(query, options);
  if (!query.json && !options.count && ::isatty(STDOUT_FILENO) != 0) {
    return fill_screen(sampler, interval);
  }
  auto next = TopClock::now() + interval;
  for (uint32_t printed = 0; printed != options.count; ++printed) {
    std::this_thread::sleep_until(next);
    next = TopClock::now() + interval;
    print_snapshot(sampler.snapshot(kPrintedQps), query.json);
  }
}

/// CLI::Range would let "nan" through.
std::string check_top_interval(const std::string& text) {
  const double seconds = std::strtod(text.c_str(), nullptr);
  return seconds >= 0.01 && seconds <= 3600 ? "" : "expected 0.01 to 3600 seconds, found " + text;
}

}  // namespace

void add_top_commands(CommandLine& line) {
  auto& options = line.make_options<TopOptions>();
  CLI::App& top =
      line.add_query("top", "Watch the rates of ports, devices and queue pairs, busiest first",
                     [&options](const QueryOptions& query) { show_top(query, options); });
  add_device_and_qp_filters(top, options.device, options.qp, "Only this queue pair");
  top.get_option("DEVICE")->description(
      "Only this device's, or a switch's or port's such as leaf0:spine0");
  top.add_option("--interval", options.interval_seconds, "Seconds between updates (default: 1)")
      ->type_name("S")
      ->check(check_top_interval);
  top.add_option("--count", options.count, "Print this many snapshots, and exit")
      ->type_name("N")
      ->check(CLI::Range(1, INT32_MAX));
  top.add_option("--limit", options.limit,
                 "The most queue pairs (default: 20) and ports (default: 12)")
      ->type_name("N")
      ->check(CLI::Range(0, INT32_MAX));
  top.footer(
      "On a terminal it fills the screen until q or Ctrl-C. Otherwise, or with --count or --json,\n"
      "it prints one snapshot after another.");
}

}  // namespace urnic::cli
