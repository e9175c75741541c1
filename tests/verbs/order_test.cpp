// A receive is in memory before any later request of its QP acts, whatever its size, and however
// late its completion is polled.

#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

/// The receiver's CQ is polled only when a test says so. The parameter is how far into a page the
/// receiver's region starts: the daemon can share a whole page, but copies to a partial one.
struct ReceiveOrder : TwoDevices, testing::WithParamInterface<uint32_t> {
  static constexpr uint32_t kLongest = 4097;
  static constexpr uint32_t kRegionBytes = 8192;

  static std::vector<uint32_t> sizes() {
    std::vector<uint32_t> all{255, 256, 257, 1024, 4096, kLongest};
    for (uint32_t size = 1; size <= 130; ++size) all.push_back(size);
    return all;
  }

  [[nodiscard]] uint8_t* box() const { return pages.data() + GetParam(); }
  [[nodiscard]] Bytes in_box(uint32_t size) const { return {box(), box() + size}; }
  [[nodiscard]] Owned<ibv_mr> register_empty_box() const {
    std::memset(box(), 0, kRegionBytes);
    return remote.region(box(), kRegionBytes);
  }
  /// Posts a receive in the region, and an unsignalled SEND of `first` for it.
  void start_send(const Owned<ibv_mr>& region, uint32_t size) const {
    post_receive(connection.responder.get(), {sge_of(region)});
    must(send({first.sge(0, size)}).unsignalled().post(connection.requester.get()));
  }
  void poll_receive(uint32_t size) const {
    EXPECT_EQ(next_success(connection.responder_cq.get()).byte_len, size);
  }

  Pages pages;
  Buffer first = local.buffer(Bytes(kLongest, 'F'));
  Buffer second = local.buffer(Bytes(kLongest, 'S'));
  Connection connection{local, remote};
};

TEST_P(ReceiveOrder, ALaterReadSeesTheMessage) {
  const Owned<ibv_mr> region = register_empty_box();
  for (const uint32_t size : sizes()) {
    std::memset(box(), 0, size);
    std::ranges::fill(second.bytes, 'S');
    start_send(region, size);
    ASSERT_EQ(connection.run(read(second.sge(0, size)).at(address_of(box()), region->rkey)),
              IBV_WC_SUCCESS);
    ASSERT_EQ(second.slice(0, size), first.slice(0, size)) << size << " bytes";
    poll_receive(size);
  }
}

TEST_P(ReceiveOrder, ALaterWriteReplacesTheMessage) {
  const Owned<ibv_mr> region = register_empty_box();
  for (const uint32_t size : sizes()) {
    start_send(region, size);
    ASSERT_EQ(connection.run(write(second.sge(0, size)).at(address_of(box()), region->rkey)),
              IBV_WC_SUCCESS);
    poll_receive(size);
    ASSERT_EQ(in_box(size), second.slice(0, size)) << size << " bytes";
  }
}

TEST_P(ReceiveOrder, ALaterAtomicActsOnTheMessage) {
  constexpr uint64_t kSent = 0x4646464646464646;
  const Owned<ibv_mr> region = register_empty_box();
  start_send(region, sizeof(kSent));
  Request add(IBV_WR_ATOMIC_FETCH_AND_ADD, {second.sge(0, sizeof(kSent))});
  add.wr.wr.atomic = {address_of(box()), 1, 0, region->rkey};
  ASSERT_EQ(connection.run(add), IBV_WC_SUCCESS);
  poll_receive(sizeof(kSent));
  EXPECT_EQ(second.slice(0, sizeof(kSent)), first.slice(0, sizeof(kSent)));
  uint64_t sum = 0;
  std::memcpy(&sum, box(), sizeof(sum));
  EXPECT_EQ(sum, kSent + 1);
}

TEST_P(ReceiveOrder, ALaterMessageToTheSameBufferReplacesIt) {
  const Owned<ibv_mr> region = register_empty_box();
  for (const uint32_t size : sizes()) {
    start_send(region, size);
    post_receive(connection.responder.get(), {sge_of(region)});
    ASSERT_EQ(connection.run(send({second.sge()})), IBV_WC_SUCCESS);
    poll_receive(size);
    poll_receive(kLongest);
    ASSERT_EQ(in_box(kLongest), second.bytes) << size << " bytes";
  }
}

TEST_P(ReceiveOrder, AnAcknowledgedMessageOutlastsItsRegionAndIsNotPlacedAgain) {
  for (const uint32_t size : sizes()) {
    Owned<ibv_mr> region = register_empty_box();
    post_receive(connection.responder.get(), {sge_of(region)});
    ASSERT_EQ(connection.run(send({first.sge(0, size)})), IBV_WC_SUCCESS);
    region.reset();
    ASSERT_EQ(in_box(size), first.slice(0, size)) << size << " bytes";

    region = register_empty_box();
    poll_receive(size);
    ASSERT_EQ(in_box(size), Bytes(size)) << size << " bytes";
  }
}

INSTANTIATE_TEST_SUITE_P(PageOffset, ReceiveOrder, testing::Values(0, 64));

}  // namespace
}  // namespace urnic::verbs
