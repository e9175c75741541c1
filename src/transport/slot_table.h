// Finds an object by a number in one probe. The low bits of the number are its slot, which works
// because whoever adds an object chooses the number, and can try another if that slot is taken.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace urnic::transport {

template <typename Object>
class SlotTable {
 public:
  /// False if the number's slot is taken. At least half of them are free.
  bool try_add(uint32_t number, Object& object) {
    if (2 * size_ >= slots_.size()) grow();
    Slot& slot = slots_[number & mask_];
    if (slot.object != nullptr) return false;
    slot = {number, &object};
    ++size_;
    return true;
  }
  /// Requires that it was added.
  void remove(uint32_t number) {
    slots_[number & mask_] = {};
    --size_;
  }

  [[nodiscard]] Object* find(uint32_t number) const {
    const Slot& slot = slots_[number & mask_];
    return slot.number == number ? slot.object : nullptr;
  }
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const Slot& slot : slots_) {
      if (slot.object != nullptr) visit(*slot.object);
    }
  }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  struct Slot {
    uint32_t number = 0;
    Object* object = nullptr;
  };

  /// Numbers that differ in their low bits still differ in more of them.
  void grow() {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
    mask_ = slots_.size() - 1;
    for (const Slot& slot : old) {
      if (slot.object != nullptr) slots_[slot.number & mask_] = slot;
    }
  }

  std::vector<Slot> slots_{256};
  uint32_t mask_ = 255;
  size_t size_ = 0;
};

}  // namespace urnic::transport
