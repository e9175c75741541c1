// Every operation moves the right bytes, on each transport and through both posting interfaces.

#include <fcntl.h>

#include <array>

#include "verbs/fixture.h"

namespace urnic::verbs {
namespace {

constexpr uint8_t kGuard = 0xee;
constexpr uint32_t kImmediate = 0x01020304;
constexpr std::array<uint32_t, 12> kSizes{1,    2,    3,    5,    128,  129,
                                          4095, 4096, 4097, 8192, 8193, 65537};

constexpr ibv_qp_cap kTransferCap{64, 64, 30, 30, 512};
constexpr uint64_t kSends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
constexpr uint64_t kWrites = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;

enum class Api { kPostSend, kBuilders };

void start_entry(ibv_qp_ex* qp, const Request& request) {
  const ibv_send_wr& wr = request.wr;
  const auto [address, rkey] = wr.wr.rdma;
  const auto& atomic = wr.wr.atomic;
  switch (wr.opcode) {
    case IBV_WR_SEND: return ibv_wr_send(qp);
    case IBV_WR_SEND_WITH_IMM: return ibv_wr_send_imm(qp, wr.imm_data);
    case IBV_WR_SEND_WITH_INV: return ibv_wr_send_inv(qp, wr.invalidate_rkey);
    case IBV_WR_LOCAL_INV: return ibv_wr_local_inv(qp, wr.invalidate_rkey);
    case IBV_WR_RDMA_WRITE: return ibv_wr_rdma_write(qp, rkey, address);
    case IBV_WR_RDMA_WRITE_WITH_IMM: return ibv_wr_rdma_write_imm(qp, rkey, address, wr.imm_data);
    case IBV_WR_RDMA_READ: return ibv_wr_rdma_read(qp, rkey, address);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return ibv_wr_atomic_cmp_swp(qp, atomic.rkey, address, atomic.compare_add, atomic.swap);
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return ibv_wr_atomic_fetch_add(qp, atomic.rkey, address, atomic.compare_add);
    case IBV_WR_ATOMIC_WRITE:
      return ibv_wr_atomic_write(qp, rkey, address, reinterpret_cast<void*>(request.list[0].addr));
    case IBV_WR_BIND_MW:
      return ibv_wr_bind_mw(qp, wr.bind_mw.mw, wr.bind_mw.rkey, &wr.bind_mw.bind_info);
    default: FAIL() << "no builder for opcode " << wr.opcode;
  }
}

int post_through(Api api, ibv_qp* plain, Request request) {
  if (api == Api::kPostSend) return request.post(plain);
  const ibv_send_wr& wr = request.wr;
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(plain);
  ibv_wr_start(qp);
  qp->wr_id = wr.wr_id;
  qp->wr_flags = wr.send_flags;
  start_entry(qp, request);
  if (plain->qp_type == IBV_QPT_XRC_SEND) ibv_wr_set_xrc_srqn(qp, wr.qp_type.xrc.remote_srqn);
  if (plain->qp_type == IBV_QPT_UD) {
    ibv_wr_set_ud_addr(qp, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
  }
  if ((wr.send_flags & IBV_SEND_INLINE) != 0) {
    std::vector<ibv_data_buf> buffers;
    buffers.reserve(request.list.size());
    for (const ibv_sge& sge : request.list) {
      buffers.push_back({reinterpret_cast<void*>(sge.addr), sge.length});
    }
    ibv_wr_set_inline_data_list(qp, buffers.size(), buffers.data());
  } else if (!request.list.empty() && wr.opcode != IBV_WR_ATOMIC_WRITE) {
    ibv_wr_set_sge_list(qp, request.list.size(), request.list.data());
  }
  return ibv_wr_complete(qp);
}

/// Entries of `size` bytes that cover the start of a buffer from back to front.
std::vector<ibv_sge> backwards(const Buffer& buffer, uint32_t count, uint32_t size) {
  std::vector<ibv_sge> list;
  while (count-- != 0) list.push_back(buffer.sge(count * size, size));
  return list;
}

Bytes gathered(const std::vector<ibv_sge>& list) {
  Bytes bytes;
  for (const ibv_sge& sge : list) {
    const auto* start = reinterpret_cast<const uint8_t*>(sge.addr);
    bytes.insert(bytes.end(), start, start + sge.length);
  }
  return bytes;
}

Bytes guarded(Bytes bytes) {
  bytes.insert(bytes.begin(), kGuard);
  bytes.push_back(kGuard);
  return bytes;
}

Bytes bytes_of(uint64_t word) {
  Bytes bytes(sizeof(word));
  std::memcpy(bytes.data(), &word, sizeof(word));
  return bytes;
}

/// A QP that has the builders for `operations`. A provider may leave the others null.
Owned<ibv_qp> qp_with(uint64_t operations, const Device& device, ibv_qp_type type, ibv_cq* cq) {
  ibv_qp_init_attr_ex attributes = device.qp_attributes(type, cq, kTransferCap);
  attributes.send_ops_flags = operations;
  return device.qp(attributes);
}

using Variant = std::tuple<ibv_qp_type, Api>;

struct Connected : TwoDevices, testing::WithParamInterface<Variant> {
  /// The QPs have the builders for SEND and WRITE, and for `more_operations`.
  explicit Connected(uint64_t more_operations = 0) {
    const ibv_qp_type type = std::get<ibv_qp_type>(GetParam());
    const uint64_t operations =
        kSends | kWrites | (std::get<Api>(GetParam()) == Api::kBuilders ? more_operations : 0);
    requester = qp_with(operations, local, type, send_cq.get());
    responder = type == IBV_QPT_XRC_SEND ? make_xrc_target()
                                         : qp_with(operations, remote, type, receive_cq.get());
    connect(requester.get(), remote.address(), responder->qp_num);
    connect(responder.get(), local.address(), requester->qp_num);
  }

  Owned<ibv_qp> make_xrc_target() {
    ibv_xrcd_init_attr domain{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    xrcd = own(ibv_open_xrcd(remote.context.get(), &domain));
    ibv_srq_init_attr_ex queue{.attr = {kTransferCap.max_recv_wr, kTransferCap.max_recv_sge},
                               .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                            IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                               .srq_type = IBV_SRQT_XRC,
                               .pd = remote.pd.get(),
                               .xrcd = xrcd.get(),
                               .cq = receive_cq.get()};
    srq = own(ibv_create_srq_ex(remote.context.get(), &queue));
    must(ibv_get_srq_num(srq.get(), &srq_number));
    return remote.qp(
        {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd.get()});
  }

  void post(Request request) const {
    request.wr.qp_type.xrc.remote_srqn = srq_number;
    must(post_through(std::get<Api>(GetParam()), requester.get(), std::move(request)));
  }
  ibv_wc_opcode run(Request request) const {
    post(request.id(77));
    const ibv_wc completion = next_success(send_cq.get());
    EXPECT_EQ(completion.wr_id, 77U);
    EXPECT_EQ(completion.qp_num, requester->qp_num);
    return completion.opcode;
  }
  void expect(std::vector<ibv_sge> list = {}) const {
    srq ? post_receive(srq.get(), std::move(list)) : post_receive(responder.get(), std::move(list));
  }
  ibv_wc received() const { return next_success(receive_cq.get()); }
  /// On UC, a completion says only that the message has left.
  void await_delivery() const {
    expect();
    run(send());
    received();
  }

  Owned<ibv_comp_channel> channel = own(ibv_create_comp_channel(remote.context.get()));
  Owned<ibv_cq> send_cq = local.cq();
  Owned<ibv_cq> receive_cq = remote.cq(256, channel.get());
  Owned<ibv_xrcd> xrcd;
  Owned<ibv_srq> srq;
  uint32_t srq_number = 0;
  Owned<ibv_qp> requester;
  Owned<ibv_qp> responder;
};

struct Reliable : Connected {
  Reliable()
      : Connected(IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
                  IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD) {}
};
struct AtomicWrite : Connected {
  AtomicWrite() : Connected(IBV_QP_EX_WITH_ATOMIC_WRITE) {}
};
struct Invalidation : Connected {
  Invalidation() : Connected(IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV) {}
};
struct LocalInvalidation : Connected {
  LocalInvalidation() : Connected(IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV) {}
};

std::string name_of(const testing::TestParamInfo<Variant>& info) {
  const auto [type, api] = info.param;
  const char* transport = type == IBV_QPT_RC ? "Rc" : type == IBV_QPT_UC ? "Uc" : "Xrc";
  return std::string(transport) + (api == Api::kPostSend ? "PostSend" : "Builders");
}

auto on(auto... types) {
  return testing::Combine(testing::Values(types...),
                          testing::Values(Api::kPostSend, Api::kBuilders));
}

INSTANTIATE_TEST_SUITE_P(, Connected, on(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_XRC_SEND), name_of);
INSTANTIATE_TEST_SUITE_P(, Reliable, on(IBV_QPT_RC, IBV_QPT_XRC_SEND), name_of);
INSTANTIATE_TEST_SUITE_P(, AtomicWrite, on(IBV_QPT_RC, IBV_QPT_XRC_SEND), name_of);
INSTANTIATE_TEST_SUITE_P(, Invalidation, on(IBV_QPT_RC), name_of);
INSTANTIATE_TEST_SUITE_P(, LocalInvalidation, on(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_XRC_SEND),
                         name_of);

TEST_P(Connected, SendFillsExactlyItsBytes) {
  for (const uint32_t size : kSizes) {
    const Buffer source = local.buffer(random_bytes(size, size));
    const Buffer target = remote.buffer(Bytes(size + 2, kGuard));
    expect({target.sge(1, size + 1)});
    EXPECT_EQ(run(send({source.sge()})), IBV_WC_SEND);
    const ibv_wc completion = received();
    EXPECT_EQ(completion.opcode, IBV_WC_RECV);
    EXPECT_EQ(completion.byte_len, size);
    EXPECT_EQ(completion.qp_num, responder->qp_num);
    EXPECT_EQ(completion.wc_flags, 0U);
    EXPECT_EQ(target.bytes, guarded(source.bytes)) << size;
  }
}

TEST_P(Connected, WriteFillsExactlyItsBytes) {
  for (const uint32_t size : kSizes) {
    const Buffer source = local.buffer(random_bytes(size, size));
    const Buffer target = remote.buffer(Bytes(size + 2, kGuard));
    EXPECT_EQ(run(write(source.sge()).at(target, 1)), IBV_WC_RDMA_WRITE);
    await_delivery();
    EXPECT_EQ(target.bytes, guarded(source.bytes)) << size;
  }
}

TEST_P(Connected, ImmediateDataArrivesWithAndWithoutPayload) {
  const Buffer source = local.buffer(random_bytes(5000));
  for (const ibv_wr_opcode opcode : {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM}) {
    for (const uint32_t size : {0, 5000}) {
      const Buffer target = remote.buffer(Bytes(5000));
      expect({target.sge()});
      run(Request(opcode, {source.sge(0, size)}).at(target).operand(kImmediate));
      const ibv_wc completion = received();
      EXPECT_EQ(completion.opcode,
                opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
      EXPECT_EQ(completion.wc_flags, IBV_WC_WITH_IMM);
      EXPECT_EQ(completion.imm_data, kImmediate);
      EXPECT_EQ(completion.byte_len, size);
      EXPECT_EQ(target.slice(0, size), source.slice(0, size));
    }
  }
}

TEST_P(Connected, EmptyMessagesNeedNoKeys) {
  EXPECT_EQ(run(Request(IBV_WR_RDMA_WRITE)), IBV_WC_RDMA_WRITE);
  expect();
  run(send());
  EXPECT_EQ(received().byte_len, 0U);
}

TEST_P(Connected, ThirtyEntriesGatherAndScatter) {
  const Buffer source = local.buffer(random_bytes(30 * 301));
  const Buffer target = remote.buffer(Bytes(30 * 333));
  expect(backwards(target, 30, 333));
  run(send(backwards(source, 30, 301)));
  EXPECT_EQ(received().byte_len, source.bytes.size());
  Bytes expected = gathered(backwards(source, 30, 301));
  expected.resize(target.bytes.size());
  EXPECT_EQ(gathered(backwards(target, 30, 333)), expected);
}

TEST_P(Connected, InlineDataIsCopiedAtThePost) {
  const Bytes original = random_bytes(512);
  Bytes source = original;
  const Buffer target = remote.buffer(Bytes(512));
  expect({target.sge()});
  post(send({{address_of(source.data()), 13}, {address_of(&source[13]), 499}})
           .flag(IBV_SEND_INLINE));
  std::ranges::fill(source, 0);
  EXPECT_EQ(received().byte_len, 512U);
  EXPECT_EQ(target.bytes, original);
}

TEST_P(Connected, OnlyASolicitedMessageWakesAReceiverThatAskedSo) {
  must(ibv_req_notify_cq(receive_cq.get(), 1));
  await_delivery();
  EXPECT_FALSE(is_readable(channel->fd, kQuietTime));
  expect();
  run(send().flag(IBV_SEND_SOLICITED));
  EXPECT_TRUE(is_readable(channel->fd));
}

TEST_P(Reliable, ReadFillsExactlyItsBytes) {
  for (const uint32_t size : kSizes) {
    const Buffer source = remote.buffer(random_bytes(size, size));
    const Buffer target = local.buffer(Bytes(size + 2, kGuard));
    EXPECT_EQ(run(read(target.sge(1, size)).at(source)), IBV_WC_RDMA_READ);
    EXPECT_EQ(target.bytes, guarded(source.bytes)) << size;
  }
  EXPECT_EQ(run(Request(IBV_WR_RDMA_READ)), IBV_WC_RDMA_READ);
}

TEST_P(Reliable, ReadScattersOverThirtyEntries) {
  const Buffer source = remote.buffer(random_bytes(30 * 301));
  const Buffer target = local.buffer(Bytes(30 * 301));
  run(Request(IBV_WR_RDMA_READ, backwards(target, 30, 301)).at(source));
  EXPECT_EQ(gathered(backwards(target, 30, 301)), source.bytes);
}

TEST_P(Reliable, MoreReadsThanMayBeInFlightEndInOrder) {
  constexpr uint32_t kCount = 48;
  constexpr uint32_t kSize = 8192;
  const Buffer source = remote.buffer(random_bytes(kCount * kSize));
  const Buffer target = local.buffer(Bytes(kCount * kSize));
  for (uint32_t i = 0; i < kCount; ++i) {
    post(read(target.sge(i * kSize, kSize)).at(source, i * kSize).id(i));
  }
  for (uint32_t i = 0; i < kCount; ++i) EXPECT_EQ(next_success(send_cq.get()).wr_id, i);
  EXPECT_EQ(target.bytes, source.bytes);
}

TEST_P(Reliable, AtomicsReturnTheOldValue) {
  constexpr uint64_t kStart = 0x01020304ffffffff;
  const Buffer word = remote.buffer(bytes_of(kStart));
  const Buffer old = local.buffer(bytes_of(0));
  EXPECT_EQ(run(Request(IBV_WR_ATOMIC_FETCH_AND_ADD, {old.sge()}).atomic(word, 2)),
            IBV_WC_FETCH_ADD);
  EXPECT_EQ(old.bytes, bytes_of(kStart));

  Request swap(IBV_WR_ATOMIC_CMP_AND_SWP, {old.sge()});
  EXPECT_EQ(run(swap.atomic(word, kStart, 9)), IBV_WC_COMP_SWAP);
  EXPECT_EQ(old.bytes, bytes_of(kStart + 2));
  EXPECT_EQ(word.bytes, bytes_of(kStart + 2));
  run(swap.atomic(word, kStart + 2, 9));
  EXPECT_EQ(word.bytes, bytes_of(9));
}

TEST_P(AtomicWrite, StoresEightBytes) {
  const Buffer source = local.buffer(random_bytes(8));
  const Buffer word = remote.buffer(Bytes(16));
  EXPECT_EQ(run(Request(IBV_WR_ATOMIC_WRITE, {source.sge()}).at(word)), IBV_WC_ATOMIC_WRITE);
  EXPECT_EQ(word.slice(0, 8), source.bytes);
  EXPECT_EQ(word.slice(8, 8), Bytes(8));
}

TEST_P(Reliable, FencedWriteSendsWhatTheReadBeforeItFetched) {
  const Buffer source = remote.buffer(random_bytes(300'000));
  const Buffer relay = local.buffer(Bytes(300'000));
  const Buffer target = remote.buffer(Bytes(300'000));
  post(read(relay.sge()).at(source).unsignalled());
  run(write(relay.sge()).at(target).flag(IBV_SEND_FENCE));
  EXPECT_EQ(target.bytes, source.bytes);
}

Request bind(ibv_mw* window, uint32_t key, const Buffer& buffer) {
  Request request(IBV_WR_BIND_MW);
  request.wr.bind_mw = {
      window, key, {buffer.mr.get(), buffer.address(), buffer.bytes.size(), kRemoteAccess}};
  return request;
}

TEST_P(Invalidation, SendWithInvalidateClosesAType2Window) {
  const Buffer source = local.buffer(random_bytes(64));
  const Buffer target = remote.buffer(Bytes(64));
  const auto window = own(ibv_alloc_mw(remote.pd.get(), IBV_MW_TYPE_2));
  const uint32_t key = ibv_inc_rkey(window->rkey);
  must(post_through(std::get<Api>(GetParam()), responder.get(), bind(window.get(), key, target)));
  EXPECT_EQ(received().opcode, IBV_WC_BIND_MW);
  run(write(source.sge()).at(target.address(), key));
  EXPECT_EQ(target.bytes, source.bytes);

  expect();
  run(Request(IBV_WR_SEND_WITH_INV).operand(key));
  const ibv_wc completion = received();
  EXPECT_EQ(completion.wc_flags, IBV_WC_WITH_INV);
  EXPECT_EQ(completion.invalidated_rkey, key);
  post(write(source.sge()).at(target.address(), key));
  EXPECT_EQ(next_completion(send_cq.get()).status, IBV_WC_REM_ACCESS_ERR);
}

TEST_P(LocalInvalidation, FreesAWindowsRegion) {
  Buffer buffer = local.buffer(Bytes(64));
  const auto window = own(ibv_alloc_mw(local.pd.get(), IBV_MW_TYPE_2));
  const uint32_t key = ibv_inc_rkey(window->rkey);
  EXPECT_EQ(run(bind(window.get(), key, buffer)), IBV_WC_BIND_MW);
  const int error = ibv_dereg_mr(buffer.mr.get());
  ASSERT_NE(error, 0);
  EXPECT_EQ(error, EBUSY);
  EXPECT_EQ(run(Request(IBV_WR_LOCAL_INV).operand(key)), IBV_WC_LOCAL_INV);
  EXPECT_EQ(ibv_dereg_mr(buffer.mr.release()), 0);
}

using Loopback = TwoDevices;

TEST_F(Loopback, ADeviceReachesItself) {
  const Device again(device_name(0));
  for (const Device* peer : {&std::as_const(local), &again}) {
    const Connection connection(local, *peer);
    const Buffer source = local.buffer(random_bytes(100'000));
    const Buffer target = peer->buffer(Bytes(100'000));
    EXPECT_EQ(connection.run(write(source.sge()).at(target)), IBV_WC_SUCCESS);
    EXPECT_EQ(target.bytes, source.bytes);
  }
}

struct Datagram : TwoDevices, testing::WithParamInterface<std::tuple<GidIndex, Api>> {
  Datagram() {
    activate(client.get());
    activate(server.get());
  }
  void post(ibv_qp* qp, const Request& request) const {
    must(post_through(std::get<Api>(GetParam()), qp, Request(request).unsignalled()));
  }

  GidIndex family = std::get<GidIndex>(GetParam());
  Owned<ibv_cq> client_cq = local.cq();
  Owned<ibv_cq> server_cq = remote.cq();
  Owned<ibv_qp> client = qp_with(kSends, local, IBV_QPT_UD, client_cq.get());
  Owned<ibv_qp> server = qp_with(kSends, remote, IBV_QPT_UD, server_cq.get());
  Owned<ibv_ah> to_server = local.ah(remote.address(family));
};

INSTANTIATE_TEST_SUITE_P(, Datagram,
                         testing::Combine(testing::Values(kLinkLocal, kIpv4, kIpv6),
                                          testing::Values(Api::kPostSend, Api::kBuilders)));

TEST_P(Datagram, HeaderAndPayloadSpanTinyEntries) {
  const Buffer source = local.buffer(random_bytes(30));
  const Buffer target = remote.buffer(Bytes(90, kGuard));
  post_receive(server.get(), backwards(target, 30, 3));
  post(client.get(), Request(IBV_WR_SEND_WITH_IMM, backwards(source, 30, 1))
                         .operand(kImmediate)
                         .to(to_server.get(), server->qp_num));
  const ibv_wc completion = next_success(server_cq.get());
  EXPECT_EQ(completion.byte_len, kGrhBytes + 30);
  EXPECT_EQ(completion.wc_flags, unsigned{IBV_WC_GRH | IBV_WC_WITH_IMM});
  EXPECT_EQ(completion.imm_data, kImmediate);
  EXPECT_EQ(completion.src_qp, client->qp_num);
  EXPECT_EQ(completion.sl & 7, family == kIpv4 ? 2 : 1);

  // In both families the header ends with the destination address.
  const ibv_gid gid = remote.gid(family);
  const int address_bytes = family == kIpv4 ? 4 : 16;
  Bytes expected(std::end(gid.raw) - address_bytes, std::end(gid.raw));
  expected.insert(expected.end(), source.bytes.rbegin(), source.bytes.rend());
  expected.resize(address_bytes + 50, kGuard);
  const Bytes arrived = gathered(backwards(target, 30, 3));
  EXPECT_EQ(Bytes(arrived.begin() + kGrhBytes - address_bytes, arrived.end()), expected);
}

TEST_P(Datagram, ReplyFindsTheSenderWhateverTheBufferHeld) {
  for (const uint32_t size : {0, 8, 4096}) {
    constexpr uint8_t kLooksLikeIpv6 = 0x60;
    const Buffer question = local.buffer(random_bytes(4096));
    Buffer inbox = remote.buffer(Bytes(kGrhBytes + size, kLooksLikeIpv6));
    const Buffer answer = local.buffer(Bytes(kGrhBytes + size));
    post_receive(server.get(), {inbox.sge()});
    post_receive(client.get(), {answer.sge()});
    post(client.get(), send({question.sge(0, size)}).to(to_server.get(), server->qp_num));

    ibv_wc completion = next_success(server_cq.get());
    auto* header = reinterpret_cast<ibv_grh*>(inbox.bytes.data());
    const auto back = own(ibv_create_ah_from_wc(remote.pd.get(), &completion, header, kPort));
    post(server.get(), send({inbox.sge(kGrhBytes, size)}).to(back.get(), completion.src_qp));
    EXPECT_EQ(next_success(client_cq.get()).src_qp, server->qp_num);
    EXPECT_EQ(answer.slice(kGrhBytes, size), question.slice(0, size));
  }
}

}  // namespace
}  // namespace urnic::verbs
