// The actions of verbs: making and dropping keys, and moving data through them.
#pragma once

#include "pinning/model.h"

namespace urnic::pinning {

inline constexpr uint32_t kMostRequests = 96;

/// A device, with a connection to the other one, and a buffer for the far end of each transfer.
struct Side {
  Side(const Device& device, const Device& other)
      : device(device),
        staging(device.buffer(Bytes(kMostPages * kPageBytes))),
        outward(device, other, {kMostRequests, kMostRequests, 1, 1, 0}) {}

  const Device& device;
  Buffer staging;
  Connection outward;
};
using Sides = std::array<Side, 2>;

class Keys {
 public:
  Keys(AddressSpace& space, Sides& sides) : space_(space), random_(space.random), sides_(sides) {}

  [[nodiscard]] size_t count() const { return keys_.size(); }

  void add() {
    if (const auto range = space_.pick(is_readable)) add(*range);
  }

  void add(const Range& range) {
    Key key = key_for(range, random_.below(2));
    if (random_.one_in(6)) key.iova = (uint64_t{1} << 40) + offset_in_page(key.start);
    note("register {}", describe(key));
    key.region = own(ibv_reg_mr_iova2(pd_of(key), key.start, key.size, key.iova, access_of(key)));
    keys_.push_back(std::move(key));
  }

  /// An explicit region, or an implicit one that is used for these addresses alone.
  void add_on_demand() {
    const auto range =
        space_.pick([](const Slot& slot, const Slot&) { return slot.backing != Backing::kHeap; });
    if (!range) return;
    Key key = key_for(*range, random_.below(2));
    key.pinned.clear();
    const bool is_implicit = random_.one_in(4);
    note("register {}, on demand{}", describe(key), is_implicit ? ", implicit" : "");
    key.region = own(ibv_reg_mr(pd_of(key), is_implicit ? nullptr : key.start,
                                is_implicit ? SIZE_MAX : key.size,
                                (access_of(key) & ~IBV_ACCESS_MW_BIND) | IBV_ACCESS_ON_DEMAND));
    keys_.push_back(std::move(key));
  }

  /// A registration that must fail, and change nothing.
  void add_forbidden() {
    const auto range = space_.pick([](const Slot&, const Slot&) { return true; });
    if (!range || all_allow(*range, kReadWrite)) return;
    note("register {} + {:#x} in vain", fmt::ptr(range->start()), range->size());
    const int error =
        refusal(ibv_reg_mr(sides_[0].device.pd.get(), range->start(), range->size(), kFullAccess));
    require(error == EFAULT, "registering pages that are not writable gave errno {}", error);
  }

  void remove() {
    if (keys_.empty()) return;
    const auto key = random_.any_of(keys_);
    note("deregister {}", describe(*key));
    key->window.reset();
    must(ibv_dereg_mr(key->region.release()));
    keys_.erase(key);
  }

  /// A new translation pins the pages that are there now. New rights keep the old pages.
  void reregister() {
    const auto range = space_.pick(is_readable);
    if (keys_.empty() || !range) return;
    Key& key = *random_.any_of(keys_);
    if (key.is_on_demand() || key.iova != address_of(key.start)) return;
    key.window.reset();
    int changes = IBV_REREG_MR_CHANGE_ACCESS;
    note("reregister {}", describe(key));
    if (random_.one_in(3)) {
      key.is_writable = key.is_writable && random_.one_in(2);
    } else {
      changes |= IBV_REREG_MR_CHANGE_TRANSLATION;
      Key next = key_for(*range, key.side);
      next.region = std::move(key.region);
      key = std::move(next);
      note("  as {}", describe(key));
    }
    const bool moves = (changes & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
    require_call(ibv_rereg_mr(key.region.get(), changes, nullptr, moves ? key.start : nullptr,
                              moves ? key.size : 0, static_cast<int>(access_of(key))) == 0,
                 "ibv_rereg_mr");
  }

  void bind_window() {
    if (keys_.empty()) return;
    Key& key = *random_.any_of(keys_);
    if (key.is_on_demand() || !key.is_writable) return;
    const size_t offset = random_.below(key.size);
    key.window_part = {offset, random_.between(1, key.size - offset)};
    note("bind a window at {:#x} + {:#x} of {}", offset, key.window_part.size, describe(key));
    key.window = own(ibv_alloc_mw(pd_of(key), IBV_MW_TYPE_1));
    ibv_mw_bind bind{.send_flags = IBV_SEND_SIGNALED,
                     .bind_info = {key.region.get(), key.iova + offset, key.window_part.size,
                                   access_of(key) & kRemoteAccess}};
    const Connection& connection = sides_[key.side].outward;
    must(ibv_bind_mw(connection.requester.get(), key.window.get(), &bind));
    next_success(connection.requester_cq.get());
  }

  /// Posts requests through one key, and calls `meanwhile` before it waits for them. That may do
  /// anything but use the bytes or post requests: the pinned pages stay the same.
  void transfer(const std::function<void()>& meanwhile = nullptr) {
    if (keys_.empty()) return;
    std::list<Key> busy;
    busy.splice(busy.end(), keys_, random_.any_of(keys_));
    const Key& key = busy.front();
    const Batch batch = any_batch(key);
    note("{} in {} parts through {}{}{}", kOperationNames[static_cast<size_t>(batch.operation)],
         batch.parts.size(), batch.uses_window ? "the window of " : "", describe(key),
         meanwhile ? ", and meanwhile:" : "");
    post(key, batch);
    if (meanwhile && !key.is_on_demand()) {
      for (const PagePointer& page : key.pinned) page->is_in_flight = true;
      meanwhile();
      for (const PagePointer& page : key.pinned) page->is_in_flight = false;
    }
    complete(key, batch);
    keys_.splice(keys_.end(), busy);
  }

  /// Every key reads exactly its pages.
  void check() {
    for (const Key& key : keys_) {
      Batch batch{Operation::kRead, pages_of(key, PROT_READ)};
      batch.parts = reachable_parts(key, batch, {0, key.size}, key.size);
      post(key, batch);
      complete(key, batch);
    }
  }

 private:
  /// What happens to the key's memory. Those from kWrite on change it.
  enum class Operation : uint8_t { kRead, kGather, kWrite, kScatter, kReceive, kAdd, kSwap };
  static constexpr std::array kOperationNames{
      "remote READ", "local WRITE", "remote WRITE", "local READ", "receive", "add", "swap"};
  static constexpr uint64_t kOperand = 0x0101010101010101;

  /// Bytes of a key. The same offsets of the staging buffer are the other end of a transfer.
  struct Part {
    size_t offset;
    size_t size;
  };

  struct Key {
    [[nodiscard]] bool is_on_demand() const { return pinned.empty(); }

    size_t side;
    uint8_t* start;
    size_t size;
    uint64_t iova;
    bool is_writable;
    std::vector<PagePointer> pinned;
    Owned<ibv_mr> region;
    Owned<ibv_mw> window;
    Part window_part;
  };

  /// Requests of one kind, for parts that do not overlap.
  struct Batch {
    [[nodiscard]] bool writes() const { return operation >= Operation::kWrite; }
    [[nodiscard]] bool is_atomic() const { return operation >= Operation::kAdd; }
    [[nodiscard]] bool is_local() const {
      return operation == Operation::kGather || operation == Operation::kScatter;
    }

    Operation operation;
    std::vector<PagePointer> pages;  ///< null where an on-demand key reaches nothing
    bool uses_window = false;
    std::vector<Part> parts;
  };

  static bool is_readable(const Slot& slot, const Slot&) { return slot.allows(PROT_READ); }
  static bool all_allow(const Range& range, int access) {
    return std::all_of(range.slots().begin(), range.slots().end(),
                       [&](const Slot& slot) { return slot.allows(access); });
  }
  /// Linux pins pages for writing if a window may be bound to them.
  static unsigned access_of(const Key& key) {
    return key.is_writable ? kFullAccess : unsigned{IBV_ACCESS_REMOTE_READ};
  }
  static std::string describe(const Key& key) {
    return fmt::format("{} + {:#x} on device {}{}", fmt::ptr(key.start), key.size, key.side,
                       key.is_writable ? "" : ", read-only");
  }
  [[nodiscard]] ibv_pd* pd_of(const Key& key) const { return sides_[key.side].device.pd.get(); }

  /// Either end may be inside its page.
  Key key_for(const Range& range, size_t side) {
    uint8_t* start = std::max(range.start(), range.area->start);
    uint8_t* end = std::min(range.start() + range.size(), range.area->start + range.area->size);
    if (random_.one_in(2)) start += random_.below(std::min<size_t>(end - start, kPageBytes));
    if (random_.one_in(2)) end -= random_.below(std::min<size_t>(end - start, kPageBytes));
    Key key{side, start, static_cast<size_t>(end - start), address_of(start),
            all_allow(range, kReadWrite) && !random_.one_in(8)};
    for (const Slot& slot : range.slots().subspan((start - range.start()) / kPageBytes,
                                                  pages_spanned(start, key.size))) {
      key.pinned.push_back(slot.page);
    }
    return key;
  }

  [[nodiscard]] std::vector<PagePointer> pages_of(const Key& key, int access) const {
    if (!key.is_on_demand()) return key.pinned;
    std::vector<PagePointer> pages(pages_spanned(key.start, key.size));
    for (size_t i = 0; i < pages.size(); ++i) {
      pages[i] = space_.page_at(key.start - offset_in_page(key.start) + i * kPageBytes, access);
    }
    return pages;
  }

  /// Cuts `whole` into parts of up to `longest` bytes, around the pages that the batch may not use.
  static std::vector<Part> reachable_parts(const Key& key, const Batch& batch, Part whole,
                                           size_t longest) {
    const auto is_usable = [&](size_t offset) {
      const PagePointer& page = batch.pages[(offset_in_page(key.start) + offset) / kPageBytes];
      return page && !(batch.writes() && page->is_recycled);
    };
    const auto next_page = [&](size_t offset) {
      return offset + kPageBytes - offset_in_page(key.start + offset);
    };
    std::vector<Part> parts;
    const size_t end = whole.offset + whole.size;
    for (size_t offset = whole.offset; offset < end && parts.size() < kMostRequests;) {
      const size_t limit = std::min(end, offset + longest);
      size_t stop = offset;
      while (stop < limit && is_usable(stop)) stop = std::min(limit, next_page(stop));
      if (stop != offset) parts.push_back({offset, stop - offset});
      offset = stop != offset ? stop : next_page(offset);
    }
    return parts;
  }

  Batch any_batch(const Key& key) {
    Batch batch{
        static_cast<Operation>(random_.below(key.is_writable ? kOperationNames.size() : 2))};
    batch.pages = pages_of(key, batch.writes() ? kReadWrite : PROT_READ);
    batch.uses_window = key.window && !batch.is_local() && batch.operation != Operation::kReceive;
    Part whole = batch.uses_window ? key.window_part : Part{0, key.size};
    if (random_.one_in(3)) {
      const size_t skipped = random_.below(whole.size);
      whole = {whole.offset + skipped, random_.between(1, std::min(whole.size - skipped, 200UL))};
    }
    const size_t count = random_.one_in(4) ? 1 : random_.between(1, kMostRequests);
    batch.parts = reachable_parts(key, batch, whole, whole.size / count + 1);
    if (!batch.is_atomic()) return batch;
    std::vector<Part> words;
    for (const Part& part : batch.parts) {
      const size_t padding = -address_of(key.start + part.offset) % sizeof(uint64_t);
      if (padding + sizeof(uint64_t) > part.size) continue;
      words.push_back({part.offset + padding, sizeof(uint64_t)});
    }
    batch.parts = words;
    return batch;
  }

  static uint8_t* model_bytes(const Key& key, const Batch& batch, size_t offset) {
    offset += offset_in_page(key.start);
    return &batch.pages[offset / kPageBytes]->bytes[offset % kPageBytes];
  }

  [[nodiscard]] const Connection& connection_for(const Key& key, const Batch& batch) const {
    return sides_[batch.is_local() ? key.side : 1 - key.side].outward;
  }

  void post(const Key& key, const Batch& batch) {
    Buffer& staging = sides_[1 - key.side].staging;
    for (const Part& part : batch.parts) {
      const std::span bytes(&staging.bytes[part.offset], part.size);
      // What is left from the last check must not pass for an answer.
      batch.writes() ? random_.fill(bytes) : std::fill(bytes.begin(), bytes.end(), 0xee);
    }
    for (const Part& part : batch.parts) {
      must(request_for(key, batch, part).post(connection_for(key, batch).requester.get()));
    }
  }

  /// For a SEND, it also posts the receive.
  Request request_for(const Key& key, const Batch& batch, Part part) {
    const Buffer& staging = sides_[1 - key.side].staging;
    const ibv_sge far = staging.sge(part.offset, part.size);
    const ibv_sge near{key.iova + part.offset, far.length, key.region->lkey};
    const uint32_t rkey = batch.uses_window ? key.window->rkey : key.region->rkey;
    switch (batch.operation) {
      case Operation::kRead: return read(far).at(near.addr, rkey);
      case Operation::kGather: return write(near).at(staging, part.offset);
      case Operation::kWrite: return write(far).at(near.addr, rkey);
      case Operation::kScatter: return read(near).at(staging, part.offset);
      case Operation::kReceive:
        post_receive(connection_for(key, batch).responder.get(), {near});
        return send({far});
      default:
        const bool adds = batch.operation == Operation::kAdd;
        Request request(adds ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP, {far});
        request.wr.wr.atomic = {near.addr, kOperand, kOperand, rkey};
        if (!adds) {
          std::memcpy(&request.wr.wr.atomic.compare_add, model_bytes(key, batch, part.offset),
                      part.size);
        }
        return request;
    }
  }

  /// Waits for the batch, compares what it read with the model, and enters what it wrote.
  void complete(const Key& key, const Batch& batch) {
    const Connection& connection = connection_for(key, batch);
    for (size_t i = 0; i < batch.parts.size(); ++i) {
      const ibv_wc_status status = next_completion(connection.requester_cq.get()).status;
      require(status == IBV_WC_SUCCESS, "at offset {:#x} of the key for {}: {}",
              batch.parts[i].offset, describe(key), ibv_wc_status_str(status));
      if (batch.operation == Operation::kReceive) next_success(connection.responder_cq.get());
    }
    const std::string name = "the key for " + describe(key);
    for (const Part& part : batch.parts) {
      const uint8_t* const far = &sides_[1 - key.side].staging.bytes[part.offset];
      for_each_part(offset_in_page(key.start) + part.offset, part.size,
                    [&](size_t index, size_t first, size_t count, size_t done) {
                      Page& page = *batch.pages[index];
                      if (batch.writes() && !batch.is_atomic()) {
                        std::memcpy(&page.bytes[first], far + done, count);
                      } else if (!page.is_recycled) {
                        require_same(far + done, &page.bytes[first], count, name.c_str(),
                                     key.start + part.offset + done);
                      }
                    });
      if (!batch.is_atomic()) continue;
      uint64_t word = 0;
      if (batch.operation == Operation::kAdd) std::memcpy(&word, far, sizeof(word));
      word += kOperand;
      std::memcpy(model_bytes(key, batch, part.offset), &word, sizeof(word));
    }
  }

  AddressSpace& space_;
  Random& random_;
  Sides& sides_;
  std::list<Key> keys_;
};

}  // namespace urnic::pinning
