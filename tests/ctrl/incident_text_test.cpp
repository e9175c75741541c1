// What an explanation may say of another program, and of a peer that the daemon cannot see.
#include "ctrl/explain/incident_text.h"

#include <gmock/gmock.h>

namespace urnic::ctrl {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using transport::Fault;
using Problem = transport::KeyFinding::Problem;

struct TwoPrograms : testing::Test {
  TwoPrograms() {
    theirs.evidence.key = {Problem::kOutOfRange, 0xabcd01, 0, 0x7f1ff0, 32, 0x7f1000, 4096};
    around.peer_port = {"urnic1"};
    around.peer = theirs.qp;
  }

  transport::Incident mine{
      .fault = Fault::kPeerAccessError,
      .qp = {.number = wire::Qpn{0x11}, .recipient = {1, 100}, .peer_number = wire::Qpn{0x12}}};
  transport::Incident theirs{.fault = Fault::kRemoteKey,
                             .qp = {.number = wire::Qpn{0x12},
                                    .state = IBV_QPS_RTS,
                                    .recipient = {2, 200},
                                    .peer_number = wire::Qpn{0x11},
                                    .first_receive_psn = wire::Psn(0x4242)}};
  Surroundings around;
};

TEST_F(TwoPrograms, OnlyAnOperatorOfThePeersSocketLearnsItsRegion) {
  around.peer_incident = theirs;
  const std::string generic(info_of(Fault::kRemoteKey).explanation);
  EXPECT_THAT(explain(mine, around, Reader::kOperator), HasSubstr("4096 bytes at 0x7f1000"));
  EXPECT_THAT(explain(mine, around, Reader::kOwner), EndsWith("QP 0x12: " + generic));
  around.peer_is_foreign = true;
  EXPECT_THAT(explain(mine, around, Reader::kOperator), EndsWith("QP 0x12: " + generic));
}

TEST_F(TwoPrograms, AProcessLearnsOfItsOwnOtherContext) {
  theirs.qp.recipient.pid = mine.qp.recipient.pid;
  around.peer_incident = theirs;
  EXPECT_THAT(explain(mine, around, Reader::kOwner), HasSubstr("0x7f1000"));
}

TEST_F(TwoPrograms, ProcessesWithoutAPidAreNotTakenForOne) {
  theirs.qp.recipient.pid = mine.qp.recipient.pid = 0;
  around.peer_incident = theirs;
  EXPECT_THAT(explain(mine, around, Reader::kOwner), Not(HasSubstr("0x7f1000")));
}

TEST_F(TwoPrograms, ThePeersPsnIsWithheld) {
  mine.fault = Fault::kRetriesExhausted;
  EXPECT_THAT(explain(mine, around, Reader::kOperator), EndsWith("rq_psn is 0x4242"));
  EXPECT_THAT(explain(mine, around, Reader::kOwner), EndsWith("rq_psn is another"));
}

TEST_F(TwoPrograms, AnotherProgramsKeyLooksLikeNoKey) {
  mine.fault = Fault::kLocalKey;
  mine.evidence.key = {Problem::kNoSuchKey, 0xabcd01};
  const std::string unknown = explain(mine, around, Reader::kOwner);
  mine.evidence.key.problem = Problem::kOtherContext;
  EXPECT_EQ(explain(mine, around, Reader::kOwner), unknown);
  EXPECT_THAT(explain(mine, around, Reader::kOperator), HasSubstr("another context"));
}

TEST_F(TwoPrograms, ADistantPeersNakGivesTheRequest) {
  mine.evidence = {
      .operation = wire::Operation::kRead, .key = {.key = 0x55}, .address = 0x900, .actual = 64};
  EXPECT_THAT(explain(mine, {}, Reader::kOwner), HasSubstr("rkey 0x55 covers 64 bytes at 0x900"));
}

TEST_F(TwoPrograms, AWorkRequestIsNamedEvenIfItSendsNoPacket) {
  mine.fault = Fault::kBindRefused;
  mine.evidence.opcode = IBV_WR_LOCAL_INV;
  EXPECT_THAT(explain(mine, {}, Reader::kOwner), HasSubstr("0x11 LOCAL_INV failed"));
  mine.fault = Fault::kBadEntry;
  mine.evidence.opcode = UINT8_MAX;
  EXPECT_THAT(explain(mine, {}, Reader::kOwner), HasSubstr("0x11 request failed"));
}

}  // namespace
}  // namespace urnic::ctrl
