// For tests that provoke a failure and read its explanation.
#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstdio>

#include "fixture.h"

namespace urnic::verbs {

/// What `urnic ARGUMENTS` prints on both streams. It must end with `status`.
inline std::string urnic(const std::string& arguments, int status = 0) {
  FILE* pipe = ::popen(("\"$URNIC_CLI\" " + arguments + " 2>&1").c_str(), "r");
  if (pipe == nullptr) must(errno);
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  const int result = ::pclose(pipe);
  EXPECT_EQ(WEXITSTATUS(result), status) << output;
  return output;
}

/// One end of a connection, whose settings a test can get wrong before it brings the QP up.
struct End {
  End(const Device& device, ibv_qp_type type = IBV_QPT_RC, int completions = 256)
      : device(device),
        cq(device.cq(completions)),
        qp(device.qp(type, cq.get())),
        memory(device.buffer(Bytes(4096))) {}

  [[nodiscard]] uint32_t number() const { return qp->qp_num; }
  void aim_at(const End& peer) {
    settings.ah_attr = peer.device.address();
    settings.dest_qp_num = peer.number();
  }
  void bring_to(ibv_qp_state last) const {
    const bool is_rc = qp->qp_type == IBV_QPT_RC;
    move_to(qp.get(), IBV_QPS_INIT, settings,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (last == IBV_QPS_INIT) return;
    move_to(qp.get(), IBV_QPS_RTR, settings,
            kPeerMask | (is_rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
    move_to(qp.get(), IBV_QPS_RTS, settings, IBV_QP_SQ_PSN | (is_rc ? kRetryMask : 0));
  }
  [[nodiscard]] ibv_wc_status run(Request request) const {
    must(request.post(qp.get()));
    return next_completion(cq.get()).status;
  }

  static constexpr int kPeerMask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  static constexpr int kRetryMask =
      IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

  const Device& device;
  Owned<ibv_cq> cq;
  Owned<ibv_qp> qp;
  Buffer memory;
  ibv_qp_attr settings{.path_mtu = IBV_MTU_1024,
                       .rq_psn = 0x100,
                       .sq_psn = 0x100,
                       .qp_access_flags = kRemoteAccess,
                       .max_rd_atomic = 1,
                       .max_dest_rd_atomic = 1,
                       .min_rnr_timer = 1,
                       .port_num = kPort,
                       .timeout = 18,
                       .retry_cnt = 7,
                       .rnr_retry = 2};
};

/// Two RC QPs in RESET that are aimed at each other, and a hold on standard error.
struct Explained : TwoDevices {
  Explained() {
    here.aim_at(there);
    there.aim_at(here);
    testing::internal::CaptureStderr();
  }
  Explained(const Explained&) = delete;
  Explained& operator=(const Explained&) = delete;
  ~Explained() override { testing::internal::GetCapturedStderr(); }

  void connect_both() const {
    here.bring_to(IBV_QPS_RTS);
    there.bring_to(IBV_QPS_RTS);
  }
  /// For a test in which no answer will come.
  void give_up_soon() {
    here.settings.timeout = 10;
    here.settings.retry_cnt = 2;
  }

  /// What has been printed since this was last asked.
  static std::string printed() {
    std::string text = testing::internal::GetCapturedStderr();
    testing::internal::CaptureStderr();
    return text;
  }

  /// One line has been printed, it has this in it, and `urnic events` has it too.
  template <typename... Values>
  static void expect_line(fmt::format_string<Values...> format, Values&&... values) {
    const std::string wanted = fmt::format(format, std::forward<Values>(values)...);
    const std::string text = printed();
    EXPECT_THAT(text, testing::HasSubstr(wanted));
    EXPECT_THAT(text, testing::MatchesRegex("urnic: [^\n]*\n"));
    EXPECT_THAT(urnic("events"), testing::HasSubstr(wanted));
  }

  static std::string address(int node) {
    return std::getenv(node == 0 ? "URNIC0_ADDR" : "URNIC1_ADDR");
  }

  End here{local};
  End there{remote};
};

}  // namespace urnic::verbs
