// What counts as news for a program that polls a CQ.

#include "harness.h"

namespace urnic::test {
namespace {

/// How many of the responder's two CQs have news after one request.
size_t cqs_with_news_after(ibv_wr_opcode opcode, uint32_t length) {
  transport::CompletionQueue::NewsList news;
  Connection link;
  link.b.send_cq.queue->report_news_to(&news);
  link.b.receive_cq.queue->report_news_to(&news);
  link.b.post_receive(0, length);
  link.a.post({.opcode = opcode, .list = {link.first.sge(0, length)}});
  link.run();
  EXPECT_EQ(link.a.send_cq.statuses(), Statuses{IBV_WC_SUCCESS});
  return news.size();
}

TEST(News, AChangeToMemoryIsNewsForBothCqs) {
  EXPECT_EQ(cqs_with_news_after(IBV_WR_RDMA_WRITE, 8), 2);
  EXPECT_EQ(cqs_with_news_after(IBV_WR_RDMA_WRITE, 65536), 2);
  EXPECT_EQ(cqs_with_news_after(IBV_WR_ATOMIC_FETCH_AND_ADD, 8), 2);
}

TEST(News, AReceiveIsNewsForItsOwnCq) { EXPECT_EQ(cqs_with_news_after(IBV_WR_SEND, 65536), 1); }

TEST(News, AReadIsNone) { EXPECT_EQ(cqs_with_news_after(IBV_WR_RDMA_READ, 65536), 0); }

}  // namespace
}  // namespace urnic::test
