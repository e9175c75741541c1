// How fast one core can do the part of a 64 KiB WRITE that no design avoids, in each DMA mode. With
// offloads, that is one copy of each payload, or the two system calls. Without them, it is to copy
// each payload in, write its ICRC, check it, and copy the payload out. Prints Gb/s.

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "program.h"
#include "wire/icrc.h"
#include "wire/net_headers.h"
#include "wire/roce_headers.h"

namespace bench {
namespace {

namespace wire = urnic::wire;

constexpr size_t kPayloadBytes = 4096;
constexpr size_t kMessageBytes = 65536;
constexpr size_t kHeaderBytes =
    sizeof(wire::Ipv4Header) + sizeof(wire::UdpHeader) + sizeof(wire::Bth);
/// Short bursts stay in the cache, and long ones save system calls.
constexpr std::array<size_t, 3> kBursts = {4, 16, 64};
constexpr size_t kMaxBurst = kBursts.back();

struct alignas(64) Packet {
  static constexpr size_t kPayloadOffset = 64;

  uint8_t* payload() { return &bytes[kPayloadOffset]; }
  wire::MutableBytes datagram() {
    return {payload() - kHeaderBytes, kHeaderBytes + kPayloadBytes + wire::kIcrcBytes};
  }
  void check_icrc() {
    if (!wire::icrc_is_valid(datagram())) fail("go on", "an ICRC is wrong");
  }

  std::array<uint8_t, kPayloadOffset + kPayloadBytes + wire::kIcrcBytes> bytes{};
};

/// Small pages in shared memory, as the daemon reaches them.
class Buffers {
 public:
  explicit Buffers(size_t bytes)
      : bytes_(static_cast<uint8_t*>(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                            MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0)),
               bytes) {
    check(bytes_.data() != MAP_FAILED, "map buffers");
  }
  Buffers(const Buffers&) = delete;
  Buffers& operator=(const Buffers&) = delete;
  ~Buffers() { ::munmap(bytes_.data(), bytes_.size()); }

  [[nodiscard]] wire::MutableBytes all() const { return bytes_; }

 private:
  wire::MutableBytes bytes_;
};

/// Like perftest, it sends each QP's buffer again and again. Each move takes one burst of packets.
class Transfer {
 public:
  explicit Transfer(size_t qps) : sources_(qps * kMessageBytes), targets_(qps * kMessageBytes) {
    std::iota(sources_.all().begin(), sources_.all().end(), 1);
    for (size_t i = 0; i < kMaxBurst; ++i) payloads_[i] = {packets_[i].payload(), kPayloadBytes};
  }

  void move_once(size_t burst) {
    for (size_t i = 0; i < burst; ++i) {
      std::memcpy(place(targets_, i), place(sources_, i), payloads_[i].iov_len);
    }
    advance(burst);
  }

  void move_with_icrc(size_t burst) {
    for (size_t i = 0; i < burst; ++i) {
      wire::copy_payload_and_write_icrc(packets_[i].datagram(), packets_[i].payload(),
                                        {place(sources_, i), kPayloadBytes});
    }
    for (size_t i = 0; i < burst; ++i) {
      packets_[i].check_icrc();
      std::memcpy(place(targets_, i), packets_[i].payload(), payloads_[i].iov_len);
    }
    advance(burst);
  }

  void move_by_system_calls(size_t burst) {
    copy_by(process_vm_readv, sources_, burst);
    copy_by(process_vm_writev, targets_, burst);
    advance(burst);
  }

  void move_by_system_calls_with_icrc(size_t burst) {
    copy_by(process_vm_readv, sources_, burst);
    for (size_t i = 0; i < burst; ++i) wire::write_icrc(packets_[i].datagram());
    for (size_t i = 0; i < burst; ++i) packets_[i].check_icrc();
    copy_by(process_vm_writev, targets_, burst);
    advance(burst);
  }

  [[nodiscard]] bool has_arrived() const {
    const size_t bytes = std::min(moved_, sources_.all().size());
    return std::memcmp(sources_.all().data(), targets_.all().data(), bytes) == 0;
  }

 private:
  /// Of that packet of the next burst.
  [[nodiscard]] uint8_t* place(const Buffers& buffers, size_t packet) const {
    return &buffers.all()[(moved_ + packet * kPayloadBytes) & (buffers.all().size() - 1)];
  }
  void advance(size_t burst) { moved_ += burst * kPayloadBytes; }

  void copy_by(decltype(process_vm_readv) call, const Buffers& buffers, size_t burst) {
    constexpr size_t kMessagePackets = kMessageBytes / kPayloadBytes;
    std::array<iovec, kMaxBurst / kMessagePackets> ranges{};
    size_t count = 0;
    for (size_t i = 0; i < burst; i += kMessagePackets) {
      ranges[count++] = {place(buffers, i), std::min(burst, kMessagePackets) * kPayloadBytes};
    }
    check(call(self_, payloads_.data(), burst, ranges.data(), count, 0) ==
              static_cast<ssize_t>(burst * kPayloadBytes),
          "copy with process_vm_readv and process_vm_writev");
  }

  Buffers sources_;
  Buffers targets_;
  std::vector<Packet> packets_{kMaxBurst};
  std::array<iovec, kMaxBurst> payloads_{};
  size_t moved_ = 0;
  pid_t self_ = getpid();
};

/// `qps` is a power of two.
void print_best(const char* name, double seconds, void (Transfer::*move)(size_t), size_t qps = 1) {
  Transfer transfer(qps);
  double best = 0;
  for (const size_t burst : kBursts) {
    best = std::max(best, rate_of(seconds / kBursts.size(), [&] {
                      for (size_t i = 0; i < kMaxBurst; i += burst) (transfer.*move)(burst);
                      return kMaxBurst * kPayloadBytes;
                    }));
  }
  if (!transfer.has_arrived()) fail("go on", "the copy differs from its source");
  std::printf("%s %f\n", name, best * 8e-9);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  constexpr size_t kManyQps = 1024;
  const double seconds = positive_argument(argc, argv, "SECONDS");
  print_best("mapped", seconds, &Transfer::move_once);
  print_best("mapped_many_qps", seconds, &Transfer::move_once, kManyQps);
  print_best("mapped_no_offloads", seconds, &Transfer::move_with_icrc);
  print_best("copy", seconds, &Transfer::move_by_system_calls);
  print_best("copy_many_qps", seconds, &Transfer::move_by_system_calls, kManyQps);
  print_best("copy_no_offloads", seconds, &Transfer::move_by_system_calls_with_icrc);
}
