// A device's flow rules. Equal rules share one entry in the classifier, as they do on mlx5.
//
// One thread at a time changes the table, while others look frames up without a lock. For that the
// table keeps two rule sets. A change is made to the one that nobody reads, which is then published
// whole. Once every reader has left the other set, the same change is made there. So a frame never
// sees half a change, and a change takes time in proportion to its own size.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "steering/rule_set.h"

namespace urnic::steering {

struct ListedRule {
  RuleId id;
  const Rule* rule;  ///< valid until the rule is removed
  Hits hits;
};

class FlowTable {
 public:
  static constexpr size_t kMaxRules = 131072;

  struct Setup {
    unsigned readers = 1;
    /// Returns once no RuleReader that was made before the call is in use. Empty if the thread that
    /// changes the table is its only reader.
    std::function<void()> wait_for_readers;
    /// Keeps devices with the same fault rules from losing the same packets.
    uint64_t fault_salt = 0;
  };

  FlowTable() : FlowTable(Setup{}) {}
  explicit FlowTable(Setup setup);
  FlowTable(const FlowTable&) = delete;
  FlowTable& operator=(const FlowTable&) = delete;
  ~FlowTable();

  /// For any thread. No two threads may use one index at once.
  [[nodiscard]] RuleReader reader(unsigned index = 0) const {
    // Acquire: pairs with the release in publish().
    return {*published_.load(std::memory_order_acquire), index};
  }

  /// Throws RuleError and changes nothing if the rule is invalid, conflicts with an equal one
  /// (EEXIST) or does not fit (ENOSPC).
  RuleId add(const Rule& rule);
  /// Replaces all of `owner`'s rules by `rules`, which become that owner's, and returns their ids.
  /// If one is refused, throws RefusedRule and changes nothing.
  std::vector<RuleId> replace(uint64_t owner, std::span<const Rule> rules);

  // These throw ENOENT for an unknown id.
  void remove(RuleId id) { remove({&id, 1}); }
  void remove(std::span<const RuleId> ids);
  [[nodiscard]] const Rule& rule(RuleId id) const;
  [[nodiscard]] Hits hits(RuleId id) const;

  [[nodiscard]] bool empty() const { return records_.empty(); }
  [[nodiscard]] size_t size() const { return records_.size(); }
  /// In lookup order: by chain, then stage, then age.
  [[nodiscard]] std::vector<ListedRule> list() const;

 private:
  class EqualRules;

  struct Record {
    Rule rule;
    uint64_t serial;  ///< its place in the order of arrival
    std::shared_ptr<EqualRules> equals;
    Hits before;                              ///< the hits of its equals that are not this rule's
    std::shared_ptr<FaultRules::Item> fault;  ///< in place of the equals
  };

  [[nodiscard]] const Record& record(RuleId id) const;
  [[nodiscard]] std::shared_ptr<EqualRules> equals_of(const Rule& rule);
  [[nodiscard]] Hits hits_at(uint32_t counter) const;
  // These three change only the set that is not published.
  RuleId add_unpublished(const Rule& rule);
  void attach(RuleId id, Record record);
  Record detach(RuleId id);
  void note_change(const std::shared_ptr<EqualRules>& equals);
  void update_draft();
  void publish();

  Setup setup_;
  std::array<RuleSet, 2> sets_;
  std::atomic<RuleSet*> published_ = sets_.data();
  unsigned draft_ = 1;  ///< the index of the other set
  FaultRules faults_;
  uint32_t counters_ = 0;  ///< how many places each reader's hits need
  std::vector<uint32_t> free_counters_;
  size_t most_deliveries_ = 0;  ///< that one set of equal rules has ever had
  std::unordered_map<RuleId, Record> records_;
  std::vector<std::shared_ptr<EqualRules>> changed_;  ///< since the last publish()
  uint64_t last_serial_ = 0;
};

/// Why `FlowTable::replace` changed nothing.
class RefusedRule : public RuleError {
 public:
  RefusedRule(const RuleError& cause, size_t index) : RuleError(cause), index_(index) {}

  /// The rule's place among those given.
  [[nodiscard]] size_t index() const { return index_; }

 private:
  size_t index_;
};

}  // namespace urnic::steering
