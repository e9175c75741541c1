// Where each byte of a region is now. A byte is known by the address at which it was registered,
// and lies in an extent that is copied from the program, or in one that is shared with the daemon.
// A byte in no extent is lost. Packets only look the map up; commands change it, between passes.
#pragma once

#include <map>
#include <memory>

#include "transport/memory/address_space.h"
#include "transport/memory/region_bytes.h"

namespace urnic::transport {

class ExtentMap {
 public:
  struct Entry {
    [[nodiscard]] uint64_t end() const { return address + length; }
    [[nodiscard]] bool is_direct() const { return kind == ExtentKind::kShared && guard == nullptr; }

    uint64_t address = 0;
    uint64_t length = 0;
    uint64_t source = 0;  ///< in the program for a copied extent, and here for a shared one
    ExtentKind kind = ExtentKind::kCopied;
    abi::CopyReason reason{};
    /// What makes the copies for a shared extent whose pages may vanish. Null if they cannot.
    AddressSpace* guard = nullptr;
    std::shared_ptr<const void> mapping;  ///< keeps a shared extent mapped
    bool is_lasting = false;              ///< it stays right when no shim watches over the region
  };

  /// Bytes that lie in one extent, and how to reach them.
  struct Piece {
    [[nodiscard]] bool is_direct() const { return space == nullptr; }
    /// Requires a direct piece.
    [[nodiscard]] uint8_t* memory() const { return reinterpret_cast<uint8_t*>(source); }

    AddressSpace* space;  ///< what `source` is in; null if loads and stores reach it
    uint64_t source;
    uint64_t address;  ///< as registered
    uint32_t length;
    ExtentKind kind;
  };

  ExtentMap() = default;
  /// A region that is all copied at its own address.
  ExtentMap(uint64_t address, uint64_t length, abi::CopyReason reason);

  /// Replaces those bytes, which must lie in the region. The time taken is logarithmic in the
  /// number of extents, and linear in the number that go.
  void set(const Entry& entry);
  void lose_all();
  void lose_all_but_lasting();

  /// Null unless all of the bytes lie in one extent that loads and stores reach.
  [[nodiscard]] uint8_t* find_direct(uint64_t address, uint32_t length) const {
    const uint64_t offset = address - likely_.address;
    if (offset >= likely_.length)
      return bytes_.shared != 0 ? search_direct(address, length) : nullptr;
    return length <= likely_.length - offset ? likely_.memory + offset : nullptr;
  }
  /// As many of the bytes as lie in the first one's extent. `program` is the region's address
  /// space. Lost bytes are given a space in which every copy fails.
  [[nodiscard]] Piece first_piece(AddressSpace& program, uint64_t address, uint32_t length) const;

  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] RegionBytes bytes() const;

 private:
  /// By the end of each extent, so that upper_bound() finds the one that holds an address.
  using Entries = std::map<uint64_t, Entry>;

  struct DirectRange {
    uint8_t* memory = nullptr;
    uint64_t address = 0;
    uint64_t length = 0;
  };

  [[nodiscard]] uint8_t* search_direct(uint64_t address, uint32_t length) const;
  void split_at(uint64_t address);
  void join_at(uint64_t address);
  void update_likely(uint64_t start, uint64_t end);
  uint64_t& tally_of(const Entry& entry);

  /// A large direct extent, which most packets find without a search.
  DirectRange likely_;
  Entries entries_;
  uint64_t length_ = 0;
  RegionBytes bytes_;  ///< but for the lost ones
};

}  // namespace urnic::transport
