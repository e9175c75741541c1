// Finds an object by a 24-bit number in one probe. The low bits of the number are its slot, which
// works because whoever adds an object chooses the number, and can try another if that slot is
// taken.
//
// One thread at a time changes a table, while any number of engines look things up. The table never
// frees what they may be reading: its owner frees a removed object, and the arrays that
// take_retired() gives, once every engine has been between bursts.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace urnic::transport {

/// What has left a table, and awaits the end of its readers' bursts.
using Retired = std::vector<std::shared_ptr<void>>;

template <typename Object>
class SlotTable {
 public:
  SlotTable() { rebuild(kFewestSlots); }

  /// False if the number's slot is taken. At least half of them are free. `owner` is the index of
  /// the only engine that may use the object, for objects that have one.
  bool try_add(uint32_t number, Object& object, uint8_t owner = 0) {
    if (2 * size_ >= array_->slots.size()) {
      // Numbers that differ in their low bits still differ in more of them, so this cannot fail.
      rebuild(2 * array_->slots.size());
      may_shrink_ = true;
    }
    if (!array_->try_put(tag_of(number, owner), &object)) return false;
    ++size_;
    return true;
  }
  /// Requires that it was added.
  void remove(uint32_t number) {
    Slot& slot = array_->slot(number);
    slot.tag.store(0, std::memory_order_relaxed);
    slot.object.store(nullptr, std::memory_order_relaxed);
    if (--size_ <= kFewObjects && std::exchange(may_shrink_, false)) shrink();
  }
  /// Requires that it was added, and that both owners are between bursts.
  void set_owner(uint32_t number, uint8_t owner) {
    array_->slot(number).tag.store(tag_of(number, owner), std::memory_order_release);
  }
  void take_retired(Retired& taken) {
    taken.insert(taken.end(), retired_.begin(), retired_.end());
    retired_.clear();
  }

  /// Null if there is no such object, or it has another owner. An object without an owner can be
  /// replaced during the call, so the caller must check that it got the right one.
  [[nodiscard]] Object* find(uint32_t number, uint8_t owner = 0) const {
    const Slot& slot = live().slot(number);
    // Acquire, twice: pairs with try_put(), which follows the making of the object.
    if (slot.tag.load(std::memory_order_acquire) != tag_of(number, owner)) return nullptr;
    return slot.object.load(std::memory_order_acquire);
  }
  [[nodiscard]] std::optional<uint8_t> owner_of(uint32_t number) const {
    const uint32_t tag = live().slot(number).tag.load(std::memory_order_relaxed);
    if (tag == 0 || tag >> kOwnerBits != number) return std::nullopt;
    return static_cast<uint8_t>(tag);
  }

  // For the thread that may change the table.

  template <typename Visit>
  void for_each(uint8_t owner, const Visit& visit) const {
    for (const Slot& slot : array_->slots) {
      if (slot.tag != 0 && static_cast<uint8_t>(slot.tag) == owner) visit(*slot.object.load());
    }
  }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  static constexpr unsigned kOwnerBits = 8;
  static constexpr size_t kFewestSlots = 256;
  static constexpr size_t kFewObjects = 32;

  struct Slot {
    /// The number and the owner, so that other engines need not touch the object. Zero if free.
    std::atomic<uint32_t> tag = 0;
    std::atomic<Object*> object = nullptr;
  };

  struct Array {
    explicit Array(size_t size) : mask(size - 1), slots(size) {}

    [[nodiscard]] Slot& slot(uint32_t number) { return slots[number & mask]; }
    bool try_put(uint32_t tag, Object* object) {
      Slot& place = slot(tag >> kOwnerBits);
      if (place.tag.load(std::memory_order_relaxed) != 0) return false;
      place.object.store(object, std::memory_order_release);
      place.tag.store(tag, std::memory_order_release);
      return true;
    }

    uint32_t mask;
    std::vector<Slot> slots;
  };

  /// A number of more than 24 bits gets a tag that no slot has.
  static uint64_t tag_of(uint32_t number, uint8_t owner) {
    return uint64_t{number} << kOwnerBits | owner;
  }
  /// Acquire: pairs with the release in rebuild().
  [[nodiscard]] Array& live() const { return *live_.load(std::memory_order_acquire); }

  /// False, with nothing changed, if two objects would share a slot.
  bool rebuild(size_t size) {
    auto fresh = std::make_shared<Array>(size);
    if (array_) {
      for (const Slot& slot : array_->slots) {
        if (slot.tag != 0 && !fresh->try_put(slot.tag, slot.object)) return false;
      }
      retired_.push_back(array_);
    }
    array_ = std::move(fresh);
    live_.store(array_.get(), std::memory_order_release);
    return true;
  }

  void shrink() {
    // With this many slots, a few random numbers seldom collide.
    constexpr size_t kRoomySlots = 4 * kFewObjects * kFewObjects;
    for (size_t size = kRoomySlots; size < array_->slots.size() && !rebuild(size);) size *= 2;
  }

  std::atomic<Array*> live_ = nullptr;
  std::shared_ptr<Array> array_;
  Retired retired_;
  size_t size_ = 0;
  bool may_shrink_ = false;
};

}  // namespace urnic::transport
