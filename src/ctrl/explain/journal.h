// The recent explanations, and who has been shown which. Thread-safe, and never used by an lcore.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "abi/causes.h"
#include "abi/explanation.h"
#include "config/logged_explanations.h"
#include "ctrl/explain/line_limit.h"
#include "transport/diagnostics/incident.h"

namespace urnic::ctrl {

class Journal {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr size_t kCapacity = 1024;
  /// In the file of `urnic run --log`, which a failing loop would otherwise grow without end.
  static constexpr uint64_t kLoggedLinesPerCause = 1000;

  enum class Kind : uint8_t {
    kRefusal,  ///< of a verb, which gives the caller the reason too
    kError,    ///< a QP stopped
    kDrop,
    kDevice,  ///< for every program on the device
    kNotice,  ///< for no program
  };

  struct Entry {
    Kind kind;
    std::string device;
    bool names_device = true;  ///< or else `device` only says which operators may read it
    transport::Recipient recipient;
    std::optional<wire::Qpn> qp;
    std::string text;
    std::string own_text;   ///< for the recipient, if it may not know all of `text`
    bool is_minor = false;  ///< working programs cause it too, so it is withheld unless they fail
    // The journal fills in the rest.
    uint64_t id = 0;
    std::chrono::system_clock::time_point time;
    Clock::time_point due;  ///< when it is logged, unless a program has taken it
    bool is_shown = false;
  };

  struct Line {
    std::string text;
    abi::Weight weight = abi::Weight::kOrdinary;
  };

  /// A device context's place in the journal.
  struct Reader {
    uint64_t context = 0;
    std::string device;
    uint64_t last_id = 0;
  };

  explicit Journal(config::LoggedExplanations logged)
      : logged_(logged),
        tally_(logged == config::LoggedExplanations::kOnly ? kLoggedLinesPerCause : 1) {}

  [[nodiscard]] bool serves_one_run() const { return logged_ >= config::LoggedExplanations::kOnce; }

  void add(Entry entry);
  [[nodiscard]] std::vector<Entry> after(uint64_t id) const;

  Reader new_reader(std::string device);
  /// The next line for that context's standard error, or an empty one.
  Line next_for(Reader& reader);
  /// For a line that a program has to print. It counts the line, or logs it in the program's place.
  abi::Ruling rule_on(Line line, const transport::Recipient& recipient);
  /// The last minor lines of the run that no program has recalled.
  [[nodiscard]] std::deque<std::string> withheld() const;

  /// Logs the lines that have waited in vain for their program to ask, and all those of the context
  /// `closed`. Returns when the next will have.
  std::optional<Clock::time_point> log_overdue(Clock::time_point now, uint64_t closed = 0);
  /// For the end of the run.
  void log_counts() const;

 private:
  [[nodiscard]] bool is_shown_twice() const { return logged_ == config::LoggedExplanations::kAll; }
  /// Puts the entry in the log, or among the withheld lines.
  void log(const Entry& entry);

  const config::LoggedExplanations logged_;
  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
  uint64_t last_id_ = 0;
  uint64_t last_context_ = 0;
  abi::CauseTally tally_;
  abi::WithheldLines withheld_;
  LineLimit limit_{64, std::chrono::milliseconds(200)};
};

}  // namespace urnic::ctrl
