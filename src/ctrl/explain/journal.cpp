#include "ctrl/explain/journal.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace urnic::ctrl {
namespace {

/// How long a program has to poll the completion or read the event, and so print the line itself.
constexpr std::chrono::seconds kGraceToAsk{2};

/// A refusal can quote a program, and it goes to the operator's terminal.
void make_printable(std::string& text) {
  std::ranges::replace_if(text, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
}

/// Such as "process 12: ", if the process is known.
std::string process_prefix(const transport::Recipient& recipient) {
  return recipient.pid != 0 ? fmt::format("process {}: ", recipient.pid) : "";
}

bool withholds(const transport::Recipient& recipient, bool is_minor) {
  return is_minor && recipient.verbosity != abi::Verbosity::kEverything;
}

}  // namespace

void Journal::add(Entry entry) {
  make_printable(entry.text);
  const std::scoped_lock lock(mutex_);
  entry.id = ++last_id_;
  entry.time = std::chrono::system_clock::now();
  entry.due = Clock::now() + kGraceToAsk;
  // Nothing tells a program of a drop, so it would not ask. It does ask about each refusal.
  const bool is_for_log = logged_ == config::LoggedExplanations::kOnly
                              ? entry.kind != Kind::kRefusal
                              : entry.kind == Kind::kDrop;
  const bool is_unwanted = entry.recipient.verbosity == abi::Verbosity::kNothing;
  if (is_shown_twice() || (is_for_log && !is_unwanted)) log(entry);
  entry.is_shown = !is_shown_twice() && (is_for_log || is_unwanted);
  if (entries_.size() == kCapacity) {
    const Entry& oldest = entries_.front();
    if (!is_shown_twice() && oldest.kind == Kind::kError && !oldest.is_shown) log(oldest);
    entries_.pop_front();
  }
  entries_.push_back(std::move(entry));
}

std::vector<Journal::Entry> Journal::after(uint64_t id) const {
  const std::scoped_lock lock(mutex_);
  return {std::ranges::upper_bound(entries_, id, {}, &Entry::id), entries_.end()};
}

Journal::Reader Journal::new_reader(std::string device) {
  const std::scoped_lock lock(mutex_);
  return {++last_context_, std::move(device), last_id_};
}

Journal::Line Journal::next_for(Reader& reader) {
  const std::scoped_lock lock(mutex_);
  for (auto next = std::ranges::upper_bound(entries_, reader.last_id, {}, &Entry::id);
       next != entries_.end(); ++next) {
    reader.last_id = next->id;
    const bool is_theirs = next->kind == Kind::kDevice ? next->device == reader.device
                                                       : next->recipient.context == reader.context;
    if (!is_theirs || next->is_shown) continue;
    next->is_shown = !is_shown_twice();
    return {next->device + ": " + (next->own_text.empty() ? next->text : next->own_text),
            next->is_minor ? abi::Weight::kMinor : abi::Weight::kOrdinary};
  }
  return {};
}

abi::Ruling Journal::rule_on(Line line, const transport::Recipient& recipient) {
  using enum abi::Ruling;
  if (!serves_one_run()) return kNone;
  if (recipient.verbosity == abi::Verbosity::kNothing) return kWithhold;
  make_printable(line.text);
  const std::scoped_lock lock(mutex_);
  if (withholds(recipient, line.weight == abi::Weight::kMinor)) {
    withheld_.add(line.text);
    return kWithhold;
  }
  if (line.weight == abi::Weight::kRecalled) {
    withheld_.remove(line.text);
    line.text = abi::recalled(line.text);
  }
  const bool program_prints = logged_ == config::LoggedExplanations::kOnce;
  if (program_prints && recipient.verbosity == abi::Verbosity::kUnset) return kWithhold;
  if (recipient.verbosity != abi::Verbosity::kEverything && !tally_.add(line.text))
    return kWithhold;
  if (program_prints) return kPrint;
  spdlog::warn("{}{}", process_prefix(recipient), line.text);
  return kWithhold;
}

std::deque<std::string> Journal::withheld() const {
  const std::scoped_lock lock(mutex_);
  return withheld_.lines();
}

std::optional<Journal::Clock::time_point> Journal::log_overdue(Clock::time_point now,
                                                               uint64_t closed) {
  if (is_shown_twice()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  std::optional<Clock::time_point> next;
  for (Entry& entry : entries_) {
    if (entry.kind != Kind::kError || entry.is_shown) continue;
    entry.is_shown = entry.due <= now || entry.recipient.context == closed;
    if (entry.is_shown) {
      log(entry);
    } else if (!next) {
      next = entry.due;
    }
  }
  return next;
}

void Journal::log_counts() const {
  const std::scoped_lock lock(mutex_);
  for (const std::string& line : tally_.counts()) spdlog::warn("{}", line);
}

void Journal::log(const Entry& entry) {
  const std::string device = entry.names_device ? entry.device + ": " : "";
  if (withholds(entry.recipient, entry.is_minor)) {
    withheld_.add(device + entry.text);
    return;
  }
  const bool counts_repeats =
      serves_one_run() && entry.recipient.verbosity != abi::Verbosity::kEverything;
  if (counts_repeats && !tally_.add(device + entry.text)) return;
  if (!serves_one_run() && !limit_.admit()) return;
  if (const uint64_t withheld = limit_.take_withheld()) {
    spdlog::warn("{} explanations came too fast to log; `urnic events` has the newest", withheld);
  }
  spdlog::warn("{}{}{}", device, process_prefix(entry.recipient), entry.text);
}

}  // namespace urnic::ctrl
