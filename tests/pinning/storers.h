// Threads that keep storing to pages while those are registered, deregistered and forked. One
// counts with stores and one with read(2), and each checks that its last value is still there.
#pragma once

#include <sys/epoll.h>

#include <atomic>

#include "pinning/keys.h"

namespace urnic::pinning {

enum class Pace : uint8_t { kAbsent, kAsleep, kDozing, kBusy };

class Storers {
 public:
  Storers(Random& random, Sides& sides) : random_(random), sides_(sides) {
    void* const pages =
        ::mmap(nullptr, kPages * kPageBytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require_call(pages != MAP_FAILED, "mmap");
    pages_ = static_cast<uint8_t*>(pages);
    require_call(::pipe(numbers_.data()) == 0 && ::pipe(alarm_.data()) == 0, "pipe");
    epoll_event event{EPOLLIN};
    require_call(::epoll_ctl(epoll_, EPOLL_CTL_ADD, alarm_[0], &event) == 0, "epoll_ctl");
  }
  Storers(const Storers&) = delete;
  Storers& operator=(const Storers&) = delete;
  ~Storers() {
    set_pace(Pace::kAbsent);
    regions_.clear();
    ::munmap(pages_, kPages * kPageBytes);
    for (const int file : {numbers_[0], numbers_[1], alarm_[0], alarm_[1], epoll_}) ::close(file);
  }

  void set_pace(Pace pace) {
    static constexpr std::array kNames{"absent", "asleep", "dozing", "busy"};
    note("threads are {}", kNames[static_cast<size_t>(pace)]);
    if (pace_ != Pace::kAbsent) stop();
    pace_ = pace;
    is_stopping_ = false;
    if (pace == Pace::kAbsent) return;
    threads_ = {std::thread([this] { store(); }), std::thread([this] { read(); })};
  }

  void change_regions() {
    if (regions_.size() > random_.below(4)) {
      const auto region = random_.any_of(regions_);
      note("deregister the threads' {} + {:#x}", region->mr->addr, region->mr->length);
      regions_.erase(region);
      return;
    }
    const size_t first = random_.below(kPages);
    const size_t count = random_.between(1, kPages - first);
    const size_t head = random_.below(2) * kMargin;
    const size_t size = count * kPageBytes - head - random_.below(2) * kMargin;
    uint8_t* const start = pages_ + first * kPageBytes + head;
    const size_t side = random_.below(2);
    note("register the threads' {} + {:#x} on device {}", fmt::ptr(start), size, side);
    regions_.push_back({sides_[side].device.region(start, size), side, first, count});
  }

  /// Each key reaches the pages that the threads are using.
  void check() {
    for (const Region& region : regions_) {
      const size_t page = region.first + random_.below(region.count);
      const uint64_t before = word(page, kStored);
      const uint64_t seen = fetch(region, page, kStored, IBV_WR_RDMA_READ);
      require(before <= seen && seen <= word(page, kStored),
              "a key read {} at {}, where a thread had stored {}", seen, address(page, kStored),
              before);
      require(fetch(region, page, kAdded, IBV_WR_ATOMIC_FETCH_AND_ADD) == additions_[page]++,
              "a key missed an addition at {}", address(page, kAdded));
    }
    for (size_t page = 0; page < kPages; ++page) {
      require(word(page, kAdded) == additions_[page], "the program missed an addition at {}",
              address(page, kAdded));
    }
  }

  /// In a forked child: the pages are as they were at one moment, in the middle of one sweep.
  void check_snapshot() const {
    const uint64_t sweeps = sweeps_;
    uint64_t previous = sweeps + 1;
    for (size_t page = 0; page < kPages; ++page) {
      const uint64_t value = word(page, kStored);
      require(sweeps <= value && value <= previous,
              "the child has {} at {}, after {} in the page before and {} whole sweeps", value,
              address(page, kStored), previous, sweeps);
      previous = value;
    }
  }

 private:
  static constexpr size_t kPages = 24;
  /// What a region may leave out at each end of a page. The words come after it.
  static constexpr size_t kMargin = 1000;
  enum Word : uint8_t { kStored, kRead, kAdded };

  struct Region {
    Owned<ibv_mr> mr;
    size_t side;
    size_t first;
    size_t count;
  };

  [[nodiscard]] void* address(size_t page, Word which) const {
    return pages_ + page * kPageBytes + kMargin + which * sizeof(uint64_t);
  }
  [[nodiscard]] std::atomic_ref<uint64_t> word(size_t page, Word which) const {
    return std::atomic_ref(*static_cast<uint64_t*>(address(page, which)));
  }

  uint64_t fetch(const Region& region, size_t page, Word which, ibv_wr_opcode opcode) {
    const Side& peer = sides_[1 - region.side];
    const uint64_t target = address_of(address(page, which));
    Request request(opcode, {peer.staging.sge(0, sizeof(uint64_t))});
    request.wr.wr.atomic = {target, 1, 0, region.mr->rkey};
    if (opcode == IBV_WR_RDMA_READ) request.at(target, region.mr->rkey);
    const ibv_wc_status status = peer.outward.run(request);
    require(status == IBV_WC_SUCCESS, "at {:#x}: {}", target, ibv_wc_status_str(status));
    uint64_t value = 0;
    std::memcpy(&value, peer.staging.bytes.data(), sizeof(value));
    return value;
  }

  void doze() const {
    const timespec pause{0, 300'000};
    if (pace_ == Pace::kDozing) require_call(::nanosleep(&pause, nullptr) == 0, "nanosleep");
  }

  void store() {
    epoll_event event{};
    if (pace_ == Pace::kAsleep)
      require_call(::epoll_wait(epoll_, &event, 1, -1) == 1, "epoll_wait");
    do {
      for (size_t page = 0; page < kPages; ++page) {
        const uint64_t found = word(page, kStored).exchange(sweeps_ + 1);
        require(found == sweeps_, "a thread's store at {} was lost", address(page, kStored));
      }
      ++sweeps_;
      doze();
    } while (!is_stopping_);
  }

  void send_number() {
    const uint64_t number = reads_ + 1;
    require_call(::write(numbers_[1], &number, sizeof(number)) > 0, "write");
  }

  /// Asleep, it waits inside a read(2) whose buffer is in the pages.
  void read() {
    do {
      const size_t page = reads_ % kPages;
      require(word(page, kRead) == (reads_ < kPages ? 0 : reads_ + 1 - kPages),
              "what a thread read into {} was lost", address(page, kRead));
      if (pace_ != Pace::kAsleep) send_number();
      require_call(::read(numbers_[0], address(page, kRead), sizeof(uint64_t)) > 0, "read");
      ++reads_;
      doze();
    } while (!is_stopping_);
  }

  void stop() {
    is_stopping_ = true;
    if (pace_ == Pace::kAsleep) send_number();
    char byte = 0;
    require_call(::write(alarm_[1], &byte, 1) == 1, "write");
    for (std::thread& thread : threads_) thread.join();
    require_call(::read(alarm_[0], &byte, 1) == 1, "read");
  }

  Random& random_;
  Sides& sides_;
  uint8_t* pages_;
  std::list<Region> regions_;
  std::array<uint64_t, kPages> additions_{};
  std::array<int, 2> numbers_{};
  std::array<int, 2> alarm_{};
  int epoll_ = ::epoll_create1(0);
  Pace pace_ = Pace::kAbsent;
  std::array<std::thread, 2> threads_;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<uint64_t> sweeps_ = 0;
  std::atomic<uint64_t> reads_ = 0;
};

}  // namespace urnic::pinning
