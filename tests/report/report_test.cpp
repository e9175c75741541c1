// What real runs cannot be relied on to reach. tests/system/test_fabric_report.py has the rest.
#include <gmock/gmock.h>

#include "report/findings.h"
#include "report/units.h"

namespace urnic::report {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

TEST(Coarsen, DoublesTheStepUntilTheSamplesFitAndKeepsSumsAndPeaks) {
  fabric::History history{.ports = {{}}, .flows = {{}}};
  for (uint64_t step = 2; step < 10; ++step) {
    history.ports[0].push_back({step, 1, 2, 100 - step, 3, 4, 5, 6});
    history.flows[0].samples.push_back({step, 7});
  }
  coarsen(history, 80);
  EXPECT_EQ(history.step, 10us);
  coarsen(history, 30);
  EXPECT_EQ(history.step, 40us);
  EXPECT_THAT(history.ports[0], ElementsAre(FieldsAre(0, 2, 4, 98, 6, 8, 10, 12),
                                            FieldsAre(1, 4, 8, 96, 12, 16, 20, 24),
                                            FieldsAre(2, 2, 4, 92, 6, 8, 10, 12)));
  coarsen(history, 0);
  EXPECT_THAT(history.flows[0].samples, ElementsAre(FieldsAre(0, 56)));
}

TEST(BusyPeriod, LeavesOutATrickleButNotAPauseOrADrop) {
  const fabric::History history{.ports = {{{.step = 1, .tx_busy_ns = 10},
                                           {.step = 5, .tx_busy_ns = 10'000},
                                           {.step = 6, .paused_ns = 1},
                                           {.step = 9, .drops = 1}}}};
  EXPECT_THAT(find_busy_steps(history), ElementsAre(5, 6, 9));
}

TEST(Shares, IncludeAFlowThatDropsHaveLockedOut) {
  const fabric::Layout layout(fabric::single_switch({"host0", "host1", "host2"}));
  const PortId root = fabric::peer_of(fabric::port_of_nic(0));
  Record record{layout};
  record.status.ports.resize(layout.ports().size());
  record.history.ports.resize(layout.ports().size());
  fabric::Flow winner{.source = 1, .packets = 300, .last_arrived = 100us, .paths = {{2, root}}};
  for (uint64_t step = 0; step < 10; ++step) {
    record.history.ports[root].push_back(
        {.step = step, .tx_busy_ns = 10'000, .peak_queue_bytes = 1 << 20});
    winner.samples.push_back({step, 120'000});
  }
  record.history.flows = {winner, {.source = 2, .dropped = 300, .paths = {{4, root}}}};
  const Analysis analysis = analyse(record);
  ASSERT_TRUE(analysis.bottleneck);
  EXPECT_THAT(analysis.bottleneck->shares, ElementsAre(FieldsAre(0, 96), FieldsAre(1, 0)));
  EXPECT_THAT(find_words(record, analysis)[1].title, HasSubstr("2 flows shared it unevenly"));
}

TEST(Units, RoundIntoTheNextUnitAndNeverUseAnExponent) {
  EXPECT_EQ(format_time(999.6), "1\u00a0µs");
  EXPECT_EQ(format_bytes(1010), "1,010\u00a0B");
  EXPECT_EQ(format_rate(1600), "1,600\u00a0Gb/s");
  EXPECT_EQ(format_rate(0.0123), "12.3\u00a0Mb/s");
  EXPECT_EQ(format_share(0.001), "under 1%");
  EXPECT_EQ(counted(1'002'003, "flow"), "1,002,003 flows");
}

}  // namespace
}  // namespace urnic::report
