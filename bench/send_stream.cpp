// Usage: send_stream BYTES SECONDS
//
// Streams SENDs from urnic1 to urnic0. Unlike perftest, it gives each request a buffer of its own,
// so the checker compares every one. It prints the rate, and the peak memory after the warm-up and
// at the end.
#include <array>
#include <string>

#include "queue_pairs.h"

namespace bench {
namespace {

/// One end of the stream, which keeps its queue full.
class StreamEnd {
 public:
  StreamEnd(const char* device, uint32_t message_bytes)
      : end_(device),
        message_bytes_(message_bytes),
        region_(Buffer(size_t{message_bytes} * kQueueDepth).register_with(end_.device)) {
    check_status(ibv_resize_cq(end_.cq, kQueueDepth), "resize a completion queue");
  }

  void connect(const StreamEnd& peer) const { connect_to(qp_, peer.end_.gid, peer.qp_->qp_num); }

  void send(uint64_t slot) const {
    ibv_sge entry = buffer_of(slot);
    ibv_send_wr request{.wr_id = slot,
                        .sg_list = &entry,
                        .num_sge = 1,
                        .opcode = IBV_WR_SEND,
                        .send_flags = IBV_SEND_SIGNALED};
    ibv_send_wr* bad = nullptr;
    check_status(ibv_post_send(qp_, &request, &bad), "post a send");
  }

  void receive(uint64_t slot) const {
    ibv_sge entry = buffer_of(slot);
    ibv_recv_wr request{.wr_id = slot, .sg_list = &entry, .num_sge = 1};
    ibv_recv_wr* bad = nullptr;
    check_status(ibv_post_recv(qp_, &request, &bad), "post a receive");
  }

  /// Posts each completed request again, and returns how many there were.
  size_t repost(void (StreamEnd::*post)(uint64_t) const) const {
    std::array<ibv_wc, 16> done{};
    const int count = ibv_poll_cq(end_.cq, done.size(), done.data());
    check(count >= 0, "poll");
    for (int i = 0; i < count; ++i) {
      if (done.at(i).status != IBV_WC_SUCCESS) fail("send", ibv_wc_status_str(done.at(i).status));
      (this->*post)(done.at(i).wr_id);
    }
    return count;
  }

 private:
  [[nodiscard]] ibv_sge buffer_of(uint64_t slot) const {
    return {reinterpret_cast<uintptr_t>(region_->addr) + slot * message_bytes_, message_bytes_,
            region_->lkey};
  }

  End end_;
  uint32_t message_bytes_;
  ibv_mr* region_;
  ibv_qp* qp_ = end_.make_qp();
};

double peak_mib() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  if (argc != 3) fail("start", "give a size in bytes and a time in seconds");
  const uint32_t bytes = std::stoul(argv[1]);
  const double seconds = std::stod(argv[2]);
  const StreamEnd sender("urnic1", bytes);
  const StreamEnd receiver("urnic0", bytes);
  sender.connect(receiver);
  receiver.connect(sender);
  for (uint64_t slot = 0; slot < kQueueDepth; ++slot) receiver.receive(slot);
  // With half as many sends, none finds the receiver without a receive.
  for (uint64_t slot = 0; slot < kQueueDepth / 2; ++slot) sender.send(slot);
  const auto step = [&] {
    size_t received = 0;
    while (const size_t count = receiver.repost(&StreamEnd::receive)) received += count;
    sender.repost(&StreamEnd::send);
    return received;
  };
  rate_of(seconds / 20, step);
  const double early_mib = peak_mib();
  const double rate = rate_of(seconds, step);
  std::printf("rate %.6f\nearly_mib %.3f\nmib %.3f\n", rate / 1e6, early_mib, peak_mib());
}
