// Verbs objects that free themselves, for tests that run under `urnic run`. A step that must work
// throws if it does not, which fails the test and names the errno. Every wait has a deadline.
//
// The same tests run on Linux's rxe, so they take the devices' names and addresses from
// `device_name` and `ip_address`.
#pragma once

#include <gtest/gtest.h>
#include <infiniband/verbs.h>
#include <poll.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

namespace urnic::verbs {

using namespace std::chrono_literals;
using Bytes = std::vector<uint8_t>;

/// How long to wait for what must happen, and for what must not.
inline constexpr std::chrono::milliseconds kPatience = 20s;
inline constexpr std::chrono::milliseconds kQuietTime = 30ms;

enum GidIndex : uint8_t { kLinkLocal, kIpv4, kIpv6 };
inline constexpr uint8_t kPort = 1;
inline constexpr uint32_t kQkey = 0x11223344;
inline constexpr uint32_t kGrhBytes = sizeof(ibv_grh);
inline constexpr unsigned kRemoteAccess =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr unsigned kFullAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | kRemoteAccess;
inline constexpr ibv_qp_cap kDefaultCap{64, 64, 4, 4, 64};

inline int destroy(ibv_context* object) { return ibv_close_device(object); }
inline int destroy(ibv_pd* object) { return ibv_dealloc_pd(object); }
inline int destroy(ibv_td* object) { return ibv_dealloc_td(object); }
inline int destroy(ibv_xrcd* object) { return ibv_close_xrcd(object); }
inline int destroy(ibv_mr* object) { return ibv_dereg_mr(object); }
inline int destroy(ibv_mw* object) { return ibv_dealloc_mw(object); }
inline int destroy(ibv_dm* object) { return ibv_free_dm(object); }
inline int destroy(ibv_comp_channel* object) { return ibv_destroy_comp_channel(object); }
inline int destroy(ibv_cq* object) { return ibv_destroy_cq(object); }
inline int destroy(ibv_cq_ex* object) { return ibv_destroy_cq(ibv_cq_ex_to_cq(object)); }
inline int destroy(ibv_srq* object) { return ibv_destroy_srq(object); }
inline int destroy(ibv_qp* object) { return ibv_destroy_qp(object); }
inline int destroy(ibv_ah* object) { return ibv_destroy_ah(object); }
inline int destroy(ibv_flow* object) { return ibv_destroy_flow(object); }
inline int destroy(ibv_wq* object) { return ibv_destroy_wq(object); }
inline int destroy(ibv_rwq_ind_table* object) { return ibv_destroy_rwq_ind_table(object); }
inline int destroy(ibv_counters* object) { return ibv_destroy_counters(object); }

struct Destroy {
  void operator()(auto* object) const {
    if (const int error = destroy(object)) ADD_FAILURE() << "destroying: " << std::strerror(error);
  }
};
template <typename Object>
using Owned = std::unique_ptr<Object, Destroy>;

/// For a verb that returns an errno.
inline void must(int error, const char* what = __builtin_FUNCTION(), int line = __builtin_LINE()) {
  if (error == 0) return;
  throw std::system_error(error, std::generic_category(),
                          std::string(what) + ", line " + std::to_string(line));
}

/// For a verb that returns an object.
template <typename Object>
Owned<Object> own(Object* object, const char* what = __builtin_FUNCTION(),
                  int line = __builtin_LINE()) {
  if (object == nullptr) must(errno != 0 ? errno : EIO, what, line);
  return Owned<Object>(object);
}

/// The errno with which a verb refused to make an object, or 0 if it made one.
template <typename Object>
int refusal(Object* object) {
  return Owned<Object>(object) ? 0 : errno;
}

bool eventually(const auto& condition, std::chrono::milliseconds limit = kPatience) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  for (unsigned attempt = 0; !condition(); ++attempt) {
    if (std::chrono::steady_clock::now() > deadline) return condition();
    if (attempt > 100) std::this_thread::sleep_for(50us);
  }
  return true;
}

/// Set URNIC_TEST_DMA=copy to run the tests under `--dma copy`.
inline bool in_mapped_mode() {
  const char* mode = std::getenv("URNIC_TEST_DMA");
  return mode == nullptr || std::string_view(mode) != "copy";
}

/// The name of device 0 or 1. URNIC_TEST_DEVICE0 and URNIC_TEST_DEVICE1 choose another NIC's.
inline std::string device_name(int device) {
  const char* name = std::getenv(("URNIC_TEST_DEVICE" + std::to_string(device)).c_str());
  return name != nullptr ? name : "urnic" + std::to_string(device);
}

/// The IPv4 address of device 0 or 1, which `urnic run` puts in the environment.
inline const char* ip_address(int device) {
  const char* address = std::getenv(device == 0 ? "URNIC0_ADDR" : "URNIC1_ADDR");
  if (address == nullptr) must(ENOENT, "reading URNIC0_ADDR and URNIC1_ADDR");
  return address;
}

inline bool is_readable(int fd, std::chrono::milliseconds limit = kPatience) {
  pollfd watched{fd, POLLIN};
  return ::poll(&watched, 1, static_cast<int>(limit.count())) == 1;
}

inline Bytes random_bytes(size_t size, unsigned seed = 1) {
  std::minstd_rand random(seed);
  Bytes bytes(size);
  for (uint8_t& byte : bytes) byte = random() >> 8;
  return bytes;
}

inline uint64_t address_of(const void* memory) { return reinterpret_cast<uintptr_t>(memory); }

inline ibv_sge sge_of(const Owned<ibv_mr>& mr) {
  return {address_of(mr->addr), static_cast<uint32_t>(mr->length), mr->lkey};
}

/// Registered heap memory.
struct Buffer {
  [[nodiscard]] uint64_t address(size_t offset = 0) const { return address_of(mr->addr) + offset; }
  [[nodiscard]] ibv_sge sge() const { return sge_of(mr); }
  [[nodiscard]] ibv_sge sge(size_t offset, uint32_t length) const {
    return {address(offset), length, mr->lkey};
  }
  [[nodiscard]] Bytes slice(size_t offset, size_t length) const {
    return {bytes.data() + offset, bytes.data() + offset + length};
  }

  Bytes bytes;
  Owned<ibv_mr> mr;
};

inline Owned<ibv_context> open_device(const std::string& name) {
  ibv_device** list = ibv_get_device_list(nullptr);
  ibv_context* context = nullptr;
  int error = ENODEV;
  for (ibv_device** device = list; list != nullptr && *device != nullptr; ++device) {
    if (name != ibv_get_device_name(*device)) continue;
    context = ibv_open_device(*device);
    error = errno;
  }
  if (list != nullptr) ibv_free_device_list(list);
  if (context == nullptr) must(error, "opening a device; the test must run under `urnic run`");
  return own(context);
}

/// An open device with a protection domain.
struct Device {
  explicit Device(const std::string& name)
      : context(open_device(name)), pd(own(ibv_alloc_pd(context.get()))) {}

  [[nodiscard]] ibv_device_attr_ex limits() const {
    ibv_device_attr_ex attributes{};
    must(ibv_query_device_ex(context.get(), nullptr, &attributes));
    return attributes;
  }
  [[nodiscard]] ibv_gid gid(GidIndex index) const {
    ibv_gid_entry entry{};
    must(ibv_query_gid_ex(context.get(), kPort, index, &entry, 0));
    return entry.gid;
  }
  /// How any device reaches this one.
  [[nodiscard]] ibv_ah_attr address(GidIndex index = kIpv4) const {
    return {.grh = {.dgid = gid(index), .sgid_index = index}, .is_global = 1, .port_num = kPort};
  }

  [[nodiscard]] Owned<ibv_mr> region(void* memory, size_t size,
                                     unsigned access = kFullAccess) const {
    return own(ibv_reg_mr(pd.get(), memory, size, access));
  }
  [[nodiscard]] Buffer buffer(Bytes bytes, unsigned access = kFullAccess) const {
    Owned<ibv_mr> mr = region(bytes.data(), bytes.size(), access);
    return {std::move(bytes), std::move(mr)};
  }
  [[nodiscard]] Owned<ibv_cq> cq(int entries = 256, ibv_comp_channel* channel = nullptr) const {
    return own(ibv_create_cq(context.get(), entries, nullptr, channel, 0));
  }
  [[nodiscard]] Owned<ibv_srq> srq(uint32_t entries) const {
    ibv_srq_init_attr attributes{.attr = {entries, 1}};
    return own(ibv_create_srq(pd.get(), &attributes));
  }
  [[nodiscard]] Owned<ibv_ah> ah(ibv_ah_attr address) const {
    return own(ibv_create_ah(pd.get(), &address));
  }
  /// Both halves complete on `cq`, and can send through both posting interfaces.
  [[nodiscard]] ibv_qp_init_attr_ex qp_attributes(ibv_qp_type type, ibv_cq* cq,
                                                  ibv_qp_cap cap = kDefaultCap) const {
    return {.send_cq = cq,
            .recv_cq = cq,
            .cap = cap,
            .qp_type = type,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            .pd = pd.get(),
            .send_ops_flags = IBV_QP_EX_WITH_SEND};
  }
  [[nodiscard]] Owned<ibv_qp> qp(ibv_qp_init_attr_ex attributes) const {
    return own(ibv_create_qp_ex(context.get(), &attributes));
  }
  [[nodiscard]] Owned<ibv_qp> qp(ibv_qp_type type, ibv_cq* cq, ibv_qp_cap cap = kDefaultCap) const {
    return qp(qp_attributes(type, cq, cap));
  }

  /// The next asynchronous event, already acknowledged.
  [[nodiscard]] ibv_async_event next_event() const {
    ibv_async_event event{};
    if (!is_readable(context->async_fd)) must(ETIMEDOUT);
    if (ibv_get_async_event(context.get(), &event) != 0) must(errno);
    ibv_ack_async_event(&event);
    return event;
  }
  [[nodiscard]] bool has_no_event() const { return !is_readable(context->async_fd, kQuietTime); }

  Owned<ibv_context> context;
  Owned<ibv_pd> pd;
};

inline void move_to(ibv_qp* qp, ibv_qp_state state, ibv_qp_attr attributes = {}, int mask = 0) {
  attributes.qp_state = state;
  must(ibv_modify_qp(qp, &attributes, mask | IBV_QP_STATE));
}

/// Takes a UD or raw packet QP from RESET to RTS.
inline void activate(ibv_qp* qp) {
  const bool is_ud = qp->qp_type == IBV_QPT_UD;
  move_to(qp, IBV_QPS_INIT, {.qkey = kQkey, .port_num = kPort},
          IBV_QP_PORT | (is_ud ? IBV_QP_PKEY_INDEX | IBV_QP_QKEY : 0));
  move_to(qp, IBV_QPS_RTR);
  move_to(qp, IBV_QPS_RTS, {}, is_ud ? IBV_QP_SQ_PSN : 0);
}

/// Takes an RC, UC or XRC QP from RESET to RTS. It waits for a receive for as long as it takes.
inline void connect(ibv_qp* qp, const ibv_ah_attr& peer, uint32_t peer_number,
                    ibv_mtu mtu = IBV_MTU_4096, uint8_t timeout = 17) {
  constexpr uint32_t kPsnNearWrap = 0xfffffa;
  const ibv_qp_attr attributes{.path_mtu = mtu,
                               .rq_psn = kPsnNearWrap,
                               .sq_psn = kPsnNearWrap,
                               .dest_qp_num = peer_number,
                               .qp_access_flags = kRemoteAccess,
                               .ah_attr = peer,
                               .max_rd_atomic = 16,
                               .max_dest_rd_atomic = 16,
                               .min_rnr_timer = 12,
                               .port_num = kPort,
                               .timeout = timeout,
                               .retry_cnt = 7,
                               .rnr_retry = 7};
  const bool requests = qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_XRC_SEND;
  const bool responds = qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_XRC_RECV;
  move_to(qp, IBV_QPS_INIT, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  move_to(qp, IBV_QPS_RTR, attributes,
          IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
              (responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
  move_to(qp, IBV_QPS_RTS, attributes,
          IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0) |
              (requests ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0));
}

/// A signalled work request that owns its scatter list.
struct Request {
  explicit Request(ibv_wr_opcode opcode, std::vector<ibv_sge> list = {})
      : wr{.opcode = opcode, .send_flags = IBV_SEND_SIGNALED}, list(std::move(list)) {}

  Request& id(uint64_t wr_id) { return wr.wr_id = wr_id, *this; }
  Request& flag(unsigned flags) { return wr.send_flags |= flags, *this; }
  Request& unsignalled() { return wr.send_flags &= ~IBV_SEND_SIGNALED, *this; }
  /// The immediate data, or the key to invalidate.
  Request& operand(uint32_t value) { return wr.imm_data = value, *this; }
  Request& at(uint64_t address, uint32_t rkey) { return wr.wr.rdma = {address, rkey}, *this; }
  Request& at(const Buffer& target, size_t offset = 0) {
    return at(target.address(offset), target.mr->rkey);
  }
  Request& atomic(const Buffer& target, uint64_t compare_or_add, uint64_t swap = 0) {
    return wr.wr.atomic = {target.address(), compare_or_add, swap, target.mr->rkey}, *this;
  }
  Request& to(ibv_ah* ah, uint32_t qp_number) { return wr.wr.ud = {ah, qp_number, kQkey}, *this; }

  /// Through ibv_post_send. Returns the errno.
  int post(ibv_qp* qp) {
    wr.sg_list = list.data();
    wr.num_sge = static_cast<int>(list.size());
    ibv_send_wr* bad = nullptr;
    return ibv_post_send(qp, &wr, &bad);
  }

  ibv_send_wr wr;
  std::vector<ibv_sge> list;
};

inline Request send(std::vector<ibv_sge> list = {}) {
  return Request(IBV_WR_SEND, std::move(list));
}
inline Request write(ibv_sge source) { return Request(IBV_WR_RDMA_WRITE, {source}); }
inline Request read(ibv_sge destination) { return Request(IBV_WR_RDMA_READ, {destination}); }

inline void post_receive(ibv_qp* qp, std::vector<ibv_sge> list = {}, uint64_t wr_id = 0) {
  ibv_recv_wr request{wr_id, nullptr, list.data(), static_cast<int>(list.size())};
  ibv_recv_wr* bad = nullptr;
  must(ibv_post_recv(qp, &request, &bad));
}

inline void post_receive(ibv_srq* srq, std::vector<ibv_sge> list = {}, uint64_t wr_id = 0) {
  ibv_recv_wr request{wr_id, nullptr, list.data(), static_cast<int>(list.size())};
  ibv_recv_wr* bad = nullptr;
  must(ibv_post_srq_recv(srq, &request, &bad));
}

inline ibv_wc next_completion(ibv_cq* cq, std::chrono::milliseconds limit = kPatience) {
  ibv_wc completion{};
  if (!eventually([&] { return ibv_poll_cq(cq, 1, &completion) == 1; }, limit)) must(ETIMEDOUT);
  return completion;
}

inline ibv_wc next_success(ibv_cq* cq) {
  const ibv_wc completion = next_completion(cq);
  if (completion.status != IBV_WC_SUCCESS) {
    throw std::runtime_error(std::string("a completion: ") + ibv_wc_status_str(completion.status));
  }
  return completion;
}

inline bool stays_empty(ibv_cq* cq) {
  ibv_wc completion{};
  return !eventually([&] { return ibv_poll_cq(cq, 1, &completion) != 0; }, kQuietTime);
}

/// Two QPs that are connected to each other. Each completes on a CQ of its own.
struct Connection {
  Connection(const Device& from, const Device& to, ibv_qp_cap cap = kDefaultCap)
      : Connection(from, to, to.cq(2 * cap.max_recv_wr), cap) {}
  /// With a responder's CQ that the test has made.
  Connection(const Device& from, const Device& to, Owned<ibv_cq> cq, ibv_qp_cap cap = kDefaultCap,
             ibv_srq* srq = nullptr)
      : requester_cq(from.cq(2 * cap.max_send_wr)),
        responder_cq(std::move(cq)),
        requester(from.qp(IBV_QPT_RC, requester_cq.get(), cap)) {
    ibv_qp_init_attr_ex attributes = to.qp_attributes(IBV_QPT_RC, responder_cq.get(), cap);
    attributes.srq = srq;
    responder = to.qp(attributes);
    connect(requester.get(), to.address(), responder->qp_num);
    connect(responder.get(), from.address(), requester->qp_num);
  }

  /// Posts the request and waits for its end.
  [[nodiscard]] ibv_wc_status run(Request request) const {
    must(request.post(requester.get()));
    return next_completion(requester_cq.get()).status;
  }

  Owned<ibv_cq> requester_cq;
  Owned<ibv_cq> responder_cq;
  Owned<ibv_qp> requester;
  Owned<ibv_qp> responder;
};

/// Two devices that reach each other.
struct TwoDevices : testing::Test {
  Device local{device_name(0)};
  Device remote{device_name(1)};
};

}  // namespace urnic::verbs
