// Makes and destroys an RC QP and a 64 KiB region on urnic0, without pause, until its input ends.
//
// It prints "ready" after the first such pair, and at the end how many pairs it did in a second.

#include "queue_pairs.h"

namespace bench {
namespace {

constexpr size_t kRegionBytes = 64 << 10;

void make_and_destroy(const End& end, const Buffer& buffer) {
  ibv_mr* region = buffer.register_with(end.device);
  ibv_qp* qp = end.make_qp();
  connect_to(qp, end.gid, qp->qp_num);
  check_status(ibv_destroy_qp(qp), "destroy a QP");
  check_status(ibv_dereg_mr(region), "deregister a region");
}

}  // namespace
}  // namespace bench

int main() {
  using namespace bench;
  const End end("urnic0");
  const Buffer buffer(kRegionBytes);
  make_and_destroy(end, buffer);
  std::puts("ready");
  std::fflush(stdout);
  const Stopwatch watch;
  double pairs = 0;
  for (; !has_input(0); ++pairs) make_and_destroy(end, buffer);
  std::printf("rate %.1f\n", pairs / watch.seconds());
}
