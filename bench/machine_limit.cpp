// How fast one core can do the part of a 64 KiB WRITE that no design avoids: copy each packet's
// payload in, write its ICRC, check it, and copy the payload out. Prints Gb/s for each DMA mode.

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>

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

/// Like perftest, it sends one buffer again and again. Each move returns the bytes that it moved.
class Transfer {
 public:
  Transfer() {
    std::iota(source_.begin(), source_.end(), 1);
    for (size_t i = 0; i < kMaxBurst; ++i) payloads_[i] = {packets_[i].payload(), kPayloadBytes};
  }

  size_t move_by_system_calls(size_t burst) {
    const size_t bytes = burst * kPayloadBytes;
    const auto copy = [&](auto call, Message& message) {
      std::array<iovec, kMaxBurst * kPayloadBytes / kMessageBytes> ranges;
      ranges.fill({&message[offset_], std::min(bytes, kMessageBytes)});
      const size_t count = std::max<size_t>(bytes / kMessageBytes, 1);
      check(call(self_, payloads_.data(), burst, ranges.data(), count, 0) == ssize_t(bytes),
            "copy with process_vm_readv and process_vm_writev");
    };
    copy(process_vm_readv, source_);
    for (size_t i = 0; i < burst; ++i) wire::write_icrc(packets_[i].datagram());
    for (size_t i = 0; i < burst; ++i) packets_[i].check_icrc();
    copy(process_vm_writev, destination_);
    return advance(bytes);
  }

  size_t move_mapped(size_t burst) {
    const auto offset = [&](size_t i) { return (offset_ + i * kPayloadBytes) % kMessageBytes; };
    for (size_t i = 0; i < burst; ++i) {
      wire::copy_payload_and_write_icrc(packets_[i].datagram(), packets_[i].payload(),
                                        {&source_[offset(i)], kPayloadBytes});
    }
    for (size_t i = 0; i < burst; ++i) {
      packets_[i].check_icrc();
      std::memcpy(&destination_[offset(i)], packets_[i].payload(), payloads_[i].iov_len);
    }
    return advance(burst * kPayloadBytes);
  }

  [[nodiscard]] bool has_arrived() const { return source_ == destination_; }

 private:
  using Message = std::array<uint8_t, kMessageBytes>;

  size_t advance(size_t bytes) {
    offset_ = (offset_ + bytes) % kMessageBytes;
    return bytes;
  }

  alignas(4096) Message source_{};
  Message destination_{};
  std::array<Packet, kMaxBurst> packets_;
  std::array<iovec, kMaxBurst> payloads_{};
  size_t offset_ = 0;
  pid_t self_ = getpid();
};

double best_gbps(double seconds, size_t (Transfer::*move)(size_t)) {
  double best = 0;
  for (const size_t burst : kBursts) {
    const auto transfer = std::make_unique<Transfer>();
    best = std::max(best, rate_of(seconds / kBursts.size(), [&] {
                      size_t bytes = 0;
                      while (bytes < kMaxBurst * kPayloadBytes) bytes += (*transfer.*move)(burst);
                      return bytes;
                    }));
    if (!transfer->has_arrived()) fail("go on", "the copy differs from its source");
  }
  return best * 8e-9;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  const double seconds = positive_argument(argc, argv, "SECONDS");
  std::printf("copy %f\n", best_gbps(seconds, &Transfer::move_by_system_calls));
  std::printf("mapped %f\n", best_gbps(seconds, &Transfer::move_mapped));
}
