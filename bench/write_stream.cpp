// Streams WRITEs from urnic1 to urnic0 until its input ends. Each newline on the input ends
// a period, for which it prints the bandwidth and the longest gap between two completions.
//
// The figures are the lcore's even if this program shares a busy core: the send queue is deep
// enough to last while the program waits for the CPU, and the lcore puts the time on each
// completion.

#include <string>
#include <vector>

#include "gap_meter.h"
#include "queue_pairs.h"

namespace bench {
namespace {

constexpr uint32_t kStreamDepth = 16384;  // of 64 KiB, 86 ms of work at 100 Gb/s
constexpr int kSleepMilliseconds = 1;

ibv_cq_ex* make_timestamping_cq(const Device& device) {
  ibv_cq_init_attr_ex init{.cqe = kStreamDepth, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
  ibv_cq_ex* cq = ibv_create_cq_ex(device.context, &init);
  check(cq != nullptr, "create a completion queue");
  return cq;
}

class Stream {
 public:
  Stream(const char* schedstat, uint32_t message_bytes, bool keeps_ends_apart)
      : message_bytes_(message_bytes), gaps_(schedstat) {
    // The daemon moves both ends of a connection to one lcore, unless one has a memory window.
    if (keeps_ends_apart) {
      check(ibv_alloc_mw(sender_.device.pd, IBV_MW_TYPE_1) != nullptr, "allocate a window");
    }
    ibv_qp* responder = receiver_.make_qp();
    connect_to(qp_, receiver_.gid, responder->qp_num);
    connect_to(responder, sender_.gid, qp_->qp_num);
  }

  void fill_queue() {
    ibv_sge source{reinterpret_cast<uintptr_t>(source_->addr), message_bytes_, source_->lkey};
    ibv_send_wr request{.sg_list = &source,
                        .num_sge = 1,
                        .opcode = IBV_WR_RDMA_WRITE,
                        .send_flags = IBV_SEND_SIGNALED,
                        .wr = {.rdma = {reinterpret_cast<uintptr_t>(sink_->addr), sink_->rkey}}};
    // One list has one doorbell, so the lcore is not woken for each small WRITE.
    std::vector<ibv_send_wr> requests(kStreamDepth - posted_at_.size(), request);
    if (requests.empty()) return;
    for (size_t i = 1; i < requests.size(); ++i) requests[i - 1].next = &requests[i];
    ibv_send_wr* bad = nullptr;
    check_status(ibv_post_send(qp_, requests.data(), &bad), "post a write");
    posted_at_.resize(kStreamDepth, now());
  }

  void take_completions() {
    const std::vector<Time> timestamps = poll_timestamps();
    gaps_.sample();
    for (const Time completed_at : timestamps) {
      // If the queue did run empty, the time before the next post is not the lcore's doing.
      gaps_.add_gap(std::max(last_completed_at_, posted_at_.front()), completed_at);
      posted_at_.pop_front();
      last_completed_at_ = completed_at;
    }
    messages_ += timestamps.size();
  }

  void end_period() {
    using Milliseconds = std::chrono::duration<double, std::milli>;
    const GapMeter::Longest longest = gaps_.take_longest();
    const double bits = 8.0 * message_bytes_ * static_cast<double>(std::exchange(messages_, 0));
    const double seconds = std::exchange(period_watch_, {}).seconds();
    std::printf("period %d: gbps %.4f elapsed_ms %.6f own_ms %.6f\n", periods_++,
                bits / seconds / 1e9, Milliseconds(longest.elapsed).count(),
                Milliseconds(longest.own).count());
    std::fflush(stdout);
  }

 private:
  std::vector<Time> poll_timestamps() {
    std::vector<Time> timestamps;
    ibv_poll_cq_attr attr{};
    int status = ibv_start_poll(cq_, &attr);
    for (; status == 0; status = ibv_next_poll(cq_)) {
      if (cq_->status != IBV_WC_SUCCESS) fail("write", ibv_wc_status_str(cq_->status));
      timestamps.emplace_back(ibv_wc_read_completion_ts(cq_));
    }
    if (status != ENOENT) check_status(status, "poll");
    if (!timestamps.empty()) ibv_end_poll(cq_);
    return timestamps;
  }

  uint32_t message_bytes_;
  /// Whole pages, so that they can be shared with the daemon.
  uint32_t buffer_bytes_ = std::max<uint32_t>(message_bytes_, 64 << 10);
  End sender_{"urnic1"};
  End receiver_{"urnic0"};
  ibv_mr* source_ = Buffer(buffer_bytes_).register_with(sender_.device);
  ibv_mr* sink_ = Buffer(buffer_bytes_).register_with(receiver_.device);
  ibv_cq_ex* cq_ = make_timestamping_cq(sender_.device);
  ibv_qp* qp_ = sender_.make_qp(ibv_cq_ex_to_cq(cq_), kStreamDepth);

  GapMeter gaps_;
  std::deque<Time> posted_at_;  ///< for each WRITE that has not completed
  Time last_completed_at_{};
  size_t messages_ = 0;  ///< completed in this period
  Stopwatch period_watch_;
  int periods_ = 0;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  if (argc != 4)
    fail("start", "give the lcore's schedstat file, a size, and `apart` or `together`");
  Stream stream(argv[1], std::stoul(argv[2]), std::string_view(argv[3]) == "apart");
  stream.fill_queue();
  std::puts("ready");
  std::fflush(stdout);
  for (;;) {
    const bool is_told = has_input(kSleepMilliseconds);
    stream.take_completions();
    if (is_told) {
      // Reading through stdio would hide a second newline from has_input().
      char character = 0;
      if (::read(STDIN_FILENO, &character, 1) != 1) return 0;
      if (character == '\n') stream.end_period();
    }
    stream.fill_queue();
  }
}
