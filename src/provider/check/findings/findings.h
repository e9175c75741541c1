// The process's end of abi/findings.h. Each finding is put into words and sent the first time, and
// after that it is only counted.
#pragma once

#include <infiniband/verbs.h>

#include <cstdarg>
#include <map>
#include <optional>

#include "provider/check/findings/stacks.h"
#include "provider/daemon/connection.h"

namespace urnic::provider::check {

using Kind = abi::FindingKind;

/// A stack, and what happened there. It is left out if the stack is null.
struct Place {
  const char* title = nullptr;
  const Stack* stack = nullptr;
};

/// What a finding is about.
struct Subject {
  const ibv_context* context = nullptr;
  uint32_t qp_number = 0;
  std::optional<uint64_t> wr_id;
  Range bytes{};
  ibv_qp_type qp_type{};  ///< 0 if it is not known
};

struct Description {
  Kind kind;
  Subject subject;
  std::array<Place, 4> places;
  /// How many of the first places, up to two, tell this finding from others of its kind.
  uint8_t identifying_places = 1;
  abi::Finding::When when = abi::Finding::When::kNow;
  uint32_t replaces = abi::Finding::kNone;
};

/// All but the constructor need the checker's lock.
class Findings {
 public:
  /// Connects to the socket. Throws abi::Error.
  Findings(const char* socket_path, Stacks& stacks, std::pmr::memory_resource* heap);

  /// Counts an occurrence.
  [[gnu::format(printf, 3, 4)]] void report(const Description& finding, const char* format, ...);
  /// For a finding that somebody else counts. Returns its index in the tally, or Finding::kNone.
  uint32_t describe(const Description& finding, const char* text);
  /// Whether a suppression would take a finding that this stack identifies. The first question
  /// about a stack waits for the answer.
  bool would_suppress(Kind kind, ibv_qp_type qp_type, const Stack* stack);

  [[nodiscard]] std::atomic<uint64_t>& count_of(uint32_t index) const {
    return reinterpret_cast<abi::FindingCount*>(tally_.bytes().data())[index].count;
  }
  [[nodiscard]] const PrivateFd& tally_file() const { return tally_file_; }

 private:
  using Key = std::tuple<Kind, abi::Finding::When, ibv_qp_type, const Stack*, const Stack*>;

  /// The finding's index, and whether it is new.
  std::pair<uint32_t, bool> index_of(const Description& finding);
  /// These two return false if nothing could be sent.
  bool send_finding(const Description& finding, uint32_t index, const char* text);
  bool send(std::span<const uint8_t> message);
  void send_new_modules();

  Stacks& stacks_;
  PrivateFd socket_;
  PrivateFd tally_file_;
  abi::Mapping tally_;
  std::pmr::map<Key, uint32_t> indices_;
  std::pmr::map<std::tuple<Kind, ibv_qp_type, const Stack*>, bool> suppressed_;
  uint32_t modules_sent_ = 0;
  bool is_full_ = false;
  bool has_lost_socket_ = false;
};

}  // namespace urnic::provider::check
