// Memory for queues, shared with the daemon. Queues are carved from a few large, sparse segments,
// because a mapping for each would exhaust the kernel's limit long before the device's.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "provider/daemon/connection.h"

namespace urnic::provider {

/// Whether this process may give a file that size. A signal would end it if it tried to go beyond.
bool is_within_file_limit(size_t bytes);

/// Sets the size of an empty memfd, whatever the process's RLIMIT_FSIZE. Throws abi::Error.
void grow_file(Connection& connection, int file, size_t bytes);

/// A zeroed memfd that cannot shrink, so that the daemon can map it without risk.
abi::Fd make_shared_file(Connection& connection, size_t bytes);

class Arena {
 private:
  struct Piece {
    abi::Placement placement{};
    uint8_t* memory = nullptr;
    size_t size = 0;
  };

 public:
  /// Starts zeroed. The daemon must be done with it before it is destroyed.
  class Block {
   public:
    Block() = default;
    Block(Arena& arena, Piece piece) : arena_(&arena), piece_(piece) {}
    Block(Block&& other) noexcept { *this = std::move(other); }
    Block& operator=(Block&& other) noexcept {
      std::swap(arena_, other.arena_);
      std::swap(piece_, other.piece_);
      return *this;
    }
    ~Block() {
      if (arena_ != nullptr) arena_->release(piece_);
    }

    [[nodiscard]] const abi::Placement& placement() const { return piece_.placement; }
    [[nodiscard]] uint8_t* memory() const { return piece_.memory; }

   private:
    Arena* arena_ = nullptr;
    Piece piece_;
  };

  explicit Arena(Connection& connection) : connection_(connection) {}

  /// Gives the ring its memory. Thread-safe.
  template <typename Ring>
  Block place(Ring& ring) {
    Block block = allocate(ring.bytes());
    ring.place_at(block.memory());
    return block;
  }

 private:
  Block allocate(size_t bytes);
  Piece add_segment(size_t bytes);
  void release(const Piece& piece);

  Connection& connection_;
  std::mutex mutex_;
  std::list<abi::Mapping> segments_;
  Piece unused_;  ///< the rest of the newest segment
  std::map<size_t, std::vector<Piece>> free_;
};

}  // namespace urnic::provider
