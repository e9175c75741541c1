// The fixture of the moving_*_test.cpp files, which check when a region's pages move to be shared
// with the daemon, and what that must not break. Copy mode runs them too, and moves nothing.
#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "verbs/pages.h"

namespace urnic::verbs {

inline const size_t kPage = ::getpagesize();
inline const size_t kSpan = 16 * kPage;

struct MapsLine {
  uint64_t start;
  uint64_t end;
  std::string text;

  [[nodiscard]] bool is_moved() const {
    return text.find("s ") == text.find(' ') + 4 && text.find("urnic-pages") != std::string::npos;
  }
};

inline std::vector<MapsLine> maps_of(pid_t process = ::getpid()) {
  std::ifstream file("/proc/" + std::to_string(process) + "/maps");
  std::vector<MapsLine> lines;
  for (std::string text; std::getline(file, text);) {
    size_t dash = 0;
    const uint64_t start = std::stoull(text, &dash, 16);
    lines.push_back({start, std::stoull(text.substr(dash + 1), nullptr, 16), text});
  }
  return lines;
}

inline size_t moved_pages(const void* memory = nullptr, size_t size = SIZE_MAX,
                          pid_t in = ::getpid()) {
  size_t bytes = 0;
  for (const MapsLine& line : maps_of(in)) {
    const uint64_t start = std::max(line.start, address_of(memory));
    const uint64_t end = std::min(line.end, address_of(memory) + size);
    if (line.is_moved() && start < end) bytes += end - start;
  }
  return bytes / kPage;
}

inline size_t if_mapped(size_t count) { return in_mapped_mode() ? count : 0; }

/// The shim's descriptor for the moved pages, or -1.
inline int page_file() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    if (read_symlink(entry, ignored).string().find("urnic-pages") != std::string::npos) {
      return std::stoi(entry.path().filename());
    }
  }
  return -1;
}

inline size_t pages_in_file() {
  struct stat status{};
  return ::fstat(page_file(), &status) == 0 ? status.st_blocks * 512 / kPage : 0;
}

inline bool exits_well(pid_t child) {
  int status = -1;
  return ::waitpid(child, &status, 0) == child && status == 0;
}

/// A thread lingers in the kernel for a moment after it has been joined.
inline void wait_until_alone() {
  EXPECT_TRUE(eventually([] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task")) == 1;
  }));
}

struct Moving : TwoDevices {
  Moving() {
    std::ranges::copy(before, pages.data());
    wait_until_alone();
  }

  [[nodiscard]] uint8_t* page(size_t index) const { return pages.data() + index * kPage; }
  [[nodiscard]] size_t moved() const { return moved_pages(pages.data(), kSpan); }
  [[nodiscard]] pid_t daemon() const {
    ucred peer{};
    socklen_t size = sizeof(peer);
    ::getsockopt(remote.context->cmd_fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer.pid;
  }
  [[nodiscard]] size_t mapped_by_daemon() const { return moved_pages(nullptr, SIZE_MAX, daemon()); }
  [[nodiscard]] ibv_wc_status fill(const Owned<ibv_mr>& mr) const {
    return connection.run(write(source.sge(0, mr->length)).at(address_of(mr->addr), mr->rkey));
  }
  /// The device and the program see each other's stores.
  void expect_live(const Owned<ibv_mr>& mr) {
    const std::span memory(static_cast<uint8_t*>(mr->addr), mr->length);
    std::ranges::fill(memory, 0x5a);
    EXPECT_EQ(fetch(mr), Bytes(memory.size(), 0x5a));
    ASSERT_EQ(fill(mr), IBV_WC_SUCCESS);
    EXPECT_EQ(Bytes(memory.begin(), memory.end()), source.slice(0, memory.size()));
  }
  Bytes fetch(const Owned<ibv_mr>& mr) {
    EXPECT_EQ(connection.run(read(sink.sge(0, mr->length)).at(address_of(mr->addr), mr->rkey)),
              IBV_WC_SUCCESS);
    return sink.slice(0, mr->length);
  }
  /// On demand, so that only the pages under test move.
  Buffer unmoved(Bytes bytes) const {
    return local.buffer(std::move(bytes), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND);
  }

  Connection connection{local, remote};
  Buffer source = unmoved(random_bytes(kSpan));
  Buffer sink = unmoved(Bytes(kSpan));
  Bytes before = random_bytes(kSpan, 2);
  Pages pages{kSpan};
};

/// Counts in each of the first `count` pages, and has the kernel store to them too.
class Counter {
 public:
  Counter(uint8_t* pages, size_t count) : pages_(pages), count_(count) {
    std::memset(pages, 0, count * kPage);
  }
  ~Counter() { stop(); }

  /// It sleeps for `nap` after each lap.
  void start(std::chrono::microseconds nap = {}) {
    thread_ = std::jthread([this, nap](const std::stop_token& stop) {
      const int zero = ::open("/dev/zero", O_RDONLY);
      for (; !stop.stop_requested(); ++laps) {
        for (size_t i = 0; i < count_; ++i) ++at(i);
        failed_reads_ += ::read(zero, pages_ + laps % count_ * kPage + 8, 8) != 8 ? 1 : 0;
        if (nap.count() != 0) ::usleep(nap.count());
      }
      ::close(zero);
    });
    ASSERT_TRUE(eventually([&] { return laps != 0; }));
  }
  void stop() {
    thread_ = {};
    wait_until_alone();
    for (size_t i = 0; i < count_; ++i) EXPECT_EQ(at(i), laps);
    EXPECT_EQ(failed_reads_, 0);
    count_ = 0;
  }
  [[nodiscard]] std::atomic_ref<uint64_t> at(size_t page) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(pages_ + page * kPage));
  }

  std::atomic<uint64_t> laps = 0;

 private:
  uint8_t* pages_;
  size_t count_;
  int failed_reads_ = 0;
  std::jthread thread_;
};

}  // namespace urnic::verbs
