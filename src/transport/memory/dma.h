// Copies between packets and programs' memory. They are queued while a burst is processed and made
// together, so that a burst costs one system call for each program, not one for each packet.
// Shared memory needs no call, and is copied at once unless something queued must come first.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "transport/diagnostics/counters.h"
#include "transport/memory/address_space.h"
#include "transport/memory/blocking.h"
#include "transport/memory/extent_map.h"
#include "wire/packet.h"

namespace urnic::transport {

class QueuePair;

/// Copies into memory that a program shares, so that the bytes land after every earlier store. Of
/// eight bytes or fewer, the last lands after the others, or with them.
void store_in_order(uint8_t* destination, const uint8_t* source, size_t length);

/// Checked bytes of a region. They may lie in several of its extents. It is valid only until the
/// end of the pass, since a command may then change the region.
struct Extent {
  /// Some of the bytes, which may be direct though the whole is not.
  [[nodiscard]] Extent part(uint32_t offset, uint32_t bytes) const {
    const uint64_t start = address + offset;
    return {space, start, bytes, map != nullptr ? map->find_direct(start, bytes) : nullptr, map};
  }

  AddressSpace* space;  ///< the region's; null for the null region
  uint64_t address;     ///< where the bytes were registered; only `map` knows where they are now
  uint32_t length;
  uint8_t* direct;  ///< the same bytes here, if they are adjacent and no access can fail
  const ExtentMap* map;
};

/// Whom to blame if a copy fails.
struct Origin {
  enum class Role : uint8_t {
    kRequestData,   ///< `marker` is the send entry
    kResponseData,  ///< the result of a READ or an atomic
    kReceiveData,   ///< `marker` is the PSN
    kTargetData,    ///< what a peer's request reads or writes; `marker` is the PSN
  };

  [[nodiscard]] bool is_responder() const {
    return role == Role::kReceiveData || role == Role::kTargetData;
  }

  QueuePair* qp;
  Role role;
  uint32_t marker;
  uint32_t completions_before;  ///< how many were staged when the copy was queued
  uint32_t frame;               ///< in the batch being built, for copies from the program
};

struct FailedCopy : Origin {
  uint64_t address;
  uint32_t length;
  bool program_has_ended;
  ExtentKind kind;
};

class DmaQueue {
 public:
  /// It counts the bytes that it is asked to move, and tells `watch` of each call that may wait.
  explicit DmaQueue(Counters& counters, BlockingWatch* watch = nullptr);

  /// Whether the caller may load from `source.direct` now, in place of read(). A queued write might
  /// be to the same bytes. A queued read that fails takes the later frames with it anyway.
  [[nodiscard]] bool can_read_now(const Extent& source) const {
    return source.direct != nullptr && !has_writes_ && small_count_ == 0;
  }

  // The local bytes must stay in place until flush().
  void read(const Extent& source, uint8_t* destination, const Origin& origin);
  /// If this `ends_message`, its last bytes land after all the others, as programs poll on them.
  void write(const Extent& destination, const uint8_t* source, const Origin& origin,
             bool ends_message = false);

  /// The same, if it can be done at once. Otherwise it does nothing, and returns false.
  bool try_write(const Extent& destination, const uint8_t* source, bool ends_message);
  /// Like try_write(), for the last few cache lines of a message that the program is to read.
  /// The program's core has those lines from its last use of the buffer. So such messages are
  /// stored together, ahead of the next other access, and the waits for their lines overlap.
  bool try_write_small(const Extent& destination, const uint8_t* source);
  /// Where to write the packet's payload from. A lent payload does not last as long as a queued
  /// copy may, so it is first copied into its frame unless all of it can be written at once.
  [[nodiscard]] const uint8_t* source_for(const wire::RocePacket& packet,
                                          std::span<const Extent> destinations) const;

  /// Where the next packet will probably be written, if that is mapped. It is only for prefetching.
  [[nodiscard]] const uint8_t* next_landing() const { return next_landing_; }

  /// Spreads consecutive bytes over several extents.
  void scatter(std::span<const Extent> destinations, const uint8_t* source, const Origin& origin,
               bool ends_message);
  /// Like scatter(), for bytes that reach the program by another way. They are counted, and those
  /// for lost memory fail, but none is written.
  void pass_over(std::span<const Extent> destinations, const uint8_t* source, const Origin& origin);
  /// Whether the newest queued copy is a write whose source ends there.
  [[nodiscard]] bool newest_write_ends_at(const uint8_t* source_end) const {
    return has_writes_ && !copies_.empty() &&
           copies_.back().local + copies_.back().piece.length == source_end;
  }
  /// Keeps a word that is in no packet until the next flush(), as the source of a write.
  const uint8_t* hold(uint64_t word);

  /// Keeps every other atomic operation in the process off the word, whichever program maps it.
  [[nodiscard]] std::unique_lock<std::mutex> lock_word(const Extent& word);
  /// Copies the first eight bytes at once, ahead of the queue. Requires an extent with a `space`.
  bool copy_word(const Extent& extent, Direction direction, uint64_t& word);
  /// Reads at once, ahead of the queue and uncounted. Returns how many bytes came before the first
  /// that could not be read. Requires an extent with a `space`.
  uint32_t inspect(const Extent& source, uint8_t* destination);
  /// For after a failed copy. Like a copy, the question may wait for the program.
  bool program_has_ended(const AddressSpace& space);

  /// Makes the queued copies. While one is among the failures, later ones for the same half of its
  /// queue pair are skipped. The other half's are made, as they may already be acknowledged.
  void flush();
  /// Whether a copy for that work would be skipped.
  [[nodiscard]] bool skips(const Origin& origin) const;
  /// Whether no failure can still come to light.
  [[nodiscard]] bool is_settled() const { return copies_.empty() && failures_.empty(); }
  /// Whether flush() would have nothing to do, and there is no failure to deal with.
  [[nodiscard]] bool is_empty() const { return is_settled() && small_count_ == 0 && held_.empty(); }

  /// The copies that failed. The caller deals with them and clears the list.
  std::vector<FailedCopy>& failures() { return failures_; }

 private:
  struct Copy {
    ExtentMap::Piece piece;
    uint8_t* local;
    Direction direction;
    Origin origin;
    uint8_t tail_bytes = 0;     ///< so many at its end must land after the others
    bool starts_range = false;  ///< it must not be merged with the copy before it
  };

  struct SmallWrite {
    uint8_t* destination;
    const uint8_t* source;
    uint32_t length;
  };

  void store_small_writes();
  Copy& enqueue(const ExtentMap::Piece& piece, uint8_t* local, Direction direction,
                const Origin& origin);
  void add_local_ranges(const Copy& copy, bool continues_range);
  void count(const ExtentMap::Piece& piece, Direction direction);
  void make_copies();
  size_t flush_run(size_t first);
  size_t copy_in_space(AddressSpace& space, Direction direction, std::span<const iovec> local,
                       std::span<const iovec> program);
  void drop_skipped(size_t first);

  // A suspended burst is moved aside while a copy reads its vectors, so they alone hold its data.
  Counters* counters_;
  BlockingWatch* watch_;
  std::vector<Copy> copies_;
  bool has_writes_ = false;
  /// These come before all of `copies_`, and none is left while a copy can wait.
  std::array<SmallWrite, 64> small_writes_{};
  uint32_t small_count_ = 0;
  const uint8_t* next_landing_ = nullptr;
  std::vector<iovec> local_;
  std::vector<iovec> program_;
  std::vector<uint8_t> bounce_buffer_;
  std::vector<iovec> bounced_;  ///< where the reads into the bounce buffer belong, in its order
  size_t bounced_bytes_ = 0;
  std::vector<FailedCopy> failures_;
  std::vector<uint64_t> held_;
};

}  // namespace urnic::transport
