// How the commands that list objects make a reply. Each slice is copied as plain data under the
// control lock, and described once the lock is free again. A reply is one page, which bounds the
// daemon's memory.
#pragma once

#include <map>
#include <optional>

#include "ctrl/json/request.h"
#include "ctrl/verbs/object_walk.h"

namespace urnic::ctrl {

class Listing {
 public:
  /// Starts at the request's "after". Throws EINVAL or ENODEV.
  explicit Listing(const Request& request);

  /// The request's filter, if it has one.
  [[nodiscard]] std::optional<uint32_t> qp() const { return qp_; }

  /// Under the control lock, `copy(adapter, place, records)` takes one slice and says whether it
  /// reached the end. Off it, `describe(record, row)` fills in a row. A record has its owner's
  /// `pid`.
  template <typename Record, typename Copy, typename Describe>
  Json page(Copy copy, Describe describe) {
    Json rows = Json::array();
    std::vector<Record> records;
    records.reserve(kSliceObjects);
    for (; device_ < request_.adapters.size(); ++device_, place_ = {}) {
      Adapter& adapter = *request_.adapters[device_];
      if (only_ != nullptr && only_ != &adapter) continue;
      for (bool ended = false; !ended; records.clear()) {
        if (rows.size() >= kPageRows) return {{"items", std::move(rows)}, {"next", bookmark()}};
        ended = request_.control.call([&] { return copy(adapter, place_, records); });
        for (const Record& record : records) {
          describe(record, rows.emplace_back(start_row(adapter, record.pid)));
        }
      }
    }
    return {{"items", std::move(rows)}, {"next", nullptr}};
  }

 private:
  static constexpr size_t kPageRows = 2048;

  [[nodiscard]] std::string bookmark() const;
  Json start_row(const Adapter& adapter, pid_t pid);

  const Request& request_;
  const Adapter* only_;
  std::optional<uint32_t> qp_;
  size_t device_ = 0;
  WalkPlace place_;
  std::map<pid_t, Json> programs_;
};

}  // namespace urnic::ctrl
