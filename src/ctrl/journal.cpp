#include "ctrl/journal.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace urnic::ctrl {
namespace {

/// How long a program has to poll the completion or read the event, and so print the line itself.
constexpr std::chrono::seconds kGraceToAsk{2};

}  // namespace

void Journal::add(Entry entry) {
  // A refusal can quote a program, and it goes to the operator's terminal.
  std::ranges::replace_if(
      entry.text, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  const std::scoped_lock lock(mutex_);
  entry.id = ++last_id_;
  entry.time = std::chrono::system_clock::now();
  entry.due = Clock::now() + kGraceToAsk;
  // Nothing tells a program of a drop, so it would not ask.
  const bool is_wanted = entry.kind == Kind::kDrop && !entry.audience.wants_silence;
  if (!logs_only_unseen_ || is_wanted) log(entry);
  entry.is_shown = logs_only_unseen_ && (is_wanted || entry.audience.wants_silence);
  if (entries_.size() == kCapacity) entries_.pop_front();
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

std::string Journal::next_for(Reader& reader) {
  const std::scoped_lock lock(mutex_);
  for (auto next = std::ranges::upper_bound(entries_, reader.last_id, {}, &Entry::id);
       next != entries_.end(); ++next) {
    reader.last_id = next->id;
    const bool is_theirs = next->kind == Kind::kDevice ? next->device == reader.device
                                                       : next->audience.context == reader.context;
    if (!is_theirs || next->is_shown) continue;
    next->is_shown = logs_only_unseen_;
    return next->device + ": " + (next->own_text.empty() ? next->text : next->own_text);
  }
  return {};
}

std::optional<Journal::Clock::time_point> Journal::log_overdue(Clock::time_point now,
                                                               uint64_t closed) {
  if (!logs_only_unseen_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  std::optional<Clock::time_point> next;
  for (Entry& entry : entries_) {
    if (entry.kind != Kind::kError || entry.is_shown) continue;
    entry.is_shown = entry.due <= now || entry.audience.context == closed;
    if (entry.is_shown) {
      log(entry);
    } else if (!next) {
      next = entry.due;
    }
  }
  return next;
}

void Journal::log(const Entry& entry) {
  if (!limit_.admit()) return;
  if (const uint64_t withheld = limit_.take_withheld()) {
    spdlog::warn("{} explanations came too fast to log; `urnic events` has the newest", withheld);
  }
  spdlog::warn("{}{}{}", entry.names_device ? entry.device + ": " : "",
               entry.audience.pid != 0 ? fmt::format("process {}: ", entry.audience.pid) : "",
               entry.text);
}

}  // namespace urnic::ctrl
