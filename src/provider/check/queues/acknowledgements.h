// The events that the program has been given. libibverbs counts their acknowledgements in each
// object, where the checker reads them.
#pragma once

#include <unordered_map>

#include "provider/check/findings/findings.h"

namespace urnic::provider::check {

/// An object's events of one sort are known by the address of that count.
class Acknowledgements {
 public:
  Acknowledgements(Findings& findings, std::pmr::memory_resource* heap)
      : findings_(findings), given_(heap) {}

  void note_event(const ibv_context& context, const uint32_t& acknowledged, const char* what,
                  const Stack* stack);
  [[nodiscard]] bool is_any_owed(const uint32_t& acknowledged) const;
  /// Of the context's objects, or of all if it is null.
  [[nodiscard]] bool is_any_owed(const ibv_context* context) const;

  // These report what is still owed, and forget the events.
  void close(const uint32_t& acknowledged, Place end);
  void close(const ibv_context* context, Place end);

 private:
  struct Given {
    const ibv_context* context;
    const char* what;
    const Stack* last_stack;
    uint32_t count = 0;
  };
  using Entry = std::pair<const uint32_t* const, Given>;

  static uint32_t owed_of(const Entry& entry);
  void report(const Entry& entry, Place end);

  Findings& findings_;
  std::pmr::unordered_map<const uint32_t*, Given> given_;
};

}  // namespace urnic::provider::check
