// Regions, windows and domains: what they open to the device, and when that ends.

#include <fcntl.h>
#include <sys/mman.h>

#include <array>

#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

constexpr uint32_t kSize = Pages::kUsualSize;
constexpr unsigned kOnDemand = IBV_ACCESS_LOCAL_WRITE | kRemoteAccess | IBV_ACCESS_ON_DEMAND;

struct Memory : TwoDevices {
  ibv_wc_status write_to(uint64_t address, uint32_t rkey, uint32_t length = kSize) const {
    return connection.run(write(source.sge(0, length)).at(address, rkey));
  }
  /// The pattern is written to the region, and reads back.
  void expect_usable(const Owned<ibv_mr>& mr, uint64_t address) const {
    const Buffer copy = local.buffer(Bytes(kSize));
    ASSERT_EQ(write_to(address, mr->rkey), IBV_WC_SUCCESS);
    ASSERT_EQ(connection.run(read(copy.sge()).at(address, mr->rkey)), IBV_WC_SUCCESS);
    EXPECT_EQ(copy.bytes, source.bytes);
  }
  int try_region(void* address, size_t length, unsigned access) const {
    return refusal(ibv_reg_mr(remote.pd.get(), address, length, access));
  }

  Connection connection{local, remote};
  Buffer source = local.buffer(random_bytes(kSize));
};

TEST_F(Memory, TheStackCanBeRegistered) {
  std::array<uint8_t, kSize> stack{};
  expect_usable(remote.region(stack.data(), kSize), address_of(stack.data()));
  EXPECT_EQ(Bytes(stack.begin(), stack.end()), source.bytes);
}

TEST_F(Memory, AWriteToAMappedFileReachesTheFile) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  ASSERT_EQ(::ftruncate(::fileno(file.get()), kSize), 0);
  const Pages pages(kSize, ::fileno(file.get()));
  expect_usable(remote.region(pages.data(), kSize), address_of(pages.data()));
  Bytes stored(kSize);
  ASSERT_EQ(std::fread(stored.data(), 1, kSize, file.get()), kSize);
  EXPECT_EQ(stored, source.bytes);
}

TEST_F(Memory, RegistrationNeedsPagesWithTheRightsAskedFor) {
  const Pages pages;
  EXPECT_EQ(try_region(pages.data(), kSize, IBV_ACCESS_REMOTE_WRITE), EINVAL);
  EXPECT_EQ(try_region(pages.data(), kSize, kFullAccess | IBV_ACCESS_RELAXED_ORDERING), 0);
  pages.protect(PROT_READ);
  EXPECT_EQ(try_region(pages.data(), kSize, IBV_ACCESS_REMOTE_READ), 0);
  EXPECT_EQ(try_region(pages.data(), kSize, IBV_ACCESS_LOCAL_WRITE), EFAULT);
  pages.discard();
  EXPECT_EQ(try_region(pages.data(), kSize, 0), EFAULT);
  EXPECT_EQ(try_region(nullptr, kSize, 0), EFAULT);
}

TEST_F(Memory, AnEmptyRegionServesEmptyRequestsUnlessItStartsAPage) {
  const Pages pages;
  EXPECT_EQ(try_region(pages.data(), 0, kFullAccess), EINVAL);
  const auto from = local.region(pages.data() + 8, 0);
  const auto to = remote.region(pages.data() + 16, 0);
  post_receive(connection.responder.get(), {sge_of(to)});
  EXPECT_EQ(connection.run(send({sge_of(from)})), IBV_WC_SUCCESS);
  EXPECT_EQ(next_success(connection.responder_cq.get()).byte_len, 0U);
  EXPECT_EQ(write_to(address_of(to->addr), to->rkey, 1), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(pages.bytes(), Bytes(kSize));
}

TEST_F(Memory, ARegionMayAllowAFlushForVisibilityButNotForPersistence) {
  // IBV_ACCESS_FLUSH_GLOBAL and IBV_ACCESS_FLUSH_PERSISTENT, which rdma-core 44's header lacks.
  EXPECT_EQ(try_region(source.bytes.data(), kSize, kFullAccess | 1U << 8), 0);
  EXPECT_EQ(try_region(source.bytes.data(), kSize, kFullAccess | 1U << 9), EOPNOTSUPP);
}

TEST_F(Memory, NothingIsWrittenAfterDeregistrationUnderTraffic) {
  for (int round = 0; round < 20; ++round) {
    const Connection busy(local, remote);
    Buffer target = remote.buffer(Bytes(kSize));
    for (int i = 0; i < 64; ++i) must(write(source.sge()).at(target).post(busy.requester.get()));
    next_success(busy.requester_cq.get());
    target.mr.reset();
    std::ranges::fill(target.bytes, 0);
    for (int i = 1; i < 64; ++i) next_completion(busy.requester_cq.get());
    ASSERT_EQ(target.bytes, Bytes(kSize));
  }
}

TEST_F(Memory, ARegionCanHaveAnyAddress) {
  constexpr uint64_t kIova = 0x1234'0000'0000;
  const Pages pages;
  const auto mr = own(ibv_reg_mr_iova(remote.pd.get(), pages.data(), kSize, kIova, kFullAccess));
  expect_usable(mr, kIova);
  EXPECT_EQ(pages.bytes(), source.bytes);
  EXPECT_EQ(write_to(address_of(pages.data()), mr->rkey), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Memory, AnIovaNeedsThePageOffsetOfItsAddress) {
  const Pages pages;
  const auto try_iova = [&](uint64_t iova) {
    return refusal(ibv_reg_mr_iova(remote.pd.get(), pages.data() + 8, 64, iova, kFullAccess));
  };
  EXPECT_EQ(try_iova(0), EINVAL);
  EXPECT_EQ(try_iova(address_of(pages.data())), EINVAL);
  EXPECT_EQ(try_iova(8), 0);
}

TEST_F(Memory, ReregistrationMustChangeSomething) {
  EXPECT_EQ(ibv_rereg_mr(source.mr.get(), 0, nullptr, nullptr, 0, 0), IBV_REREG_MR_ERR_CMD);
  EXPECT_EQ(errno, EINVAL);
}

TEST_F(Memory, AZeroBasedRegionIsAddressedByOffset) {
  const Buffer target = remote.buffer(Bytes(kSize), kFullAccess | IBV_ACCESS_ZERO_BASED);
  expect_usable(target.mr, 0);
  EXPECT_EQ(target.bytes, source.bytes);
  EXPECT_EQ(write_to(1, target.mr->rkey), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Memory, ReregistrationChangesPlaceRightsAndDomain) {
  const auto other_pd = own(ibv_alloc_pd(remote.context.get()));
  const Pages first;
  const Pages second;
  const auto mr = own(ibv_reg_mr(other_pd.get(), first.data(), 1, 0));
  must(ibv_rereg_mr(mr.get(), IBV_REREG_MR_FLAGS_SUPPORTED, remote.pd.get(), second.data(), kSize,
                    kFullAccess));
  EXPECT_EQ(mr->pd, remote.pd.get());
  first.discard();
  EXPECT_NE(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, {}, first.data(), kSize, 0), 0);
  expect_usable(mr, address_of(second.data()));
  EXPECT_EQ(second.bytes(), source.bytes);
  must(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_ACCESS, {}, {}, 0, IBV_ACCESS_LOCAL_WRITE));
  EXPECT_EQ(write_to(address_of(second.data()), mr->rkey), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Memory, TheNullRegionGivesZerosAndSwallowsData) {
  const auto null = own(ibv_alloc_null_mr(local.pd.get()));
  const Buffer target = remote.buffer(Bytes(kSize, 1));
  const ibv_sge anywhere{source.address(), kSize, null->lkey};
  EXPECT_EQ(connection.run(read(anywhere).at(target)), IBV_WC_SUCCESS);
  EXPECT_EQ(source.bytes, random_bytes(kSize));
  EXPECT_EQ(connection.run(write(anywhere).at(target)), IBV_WC_SUCCESS);
  EXPECT_EQ(target.bytes, Bytes(kSize));
}

TEST_F(Memory, AMessageMayHaveTwoGibibytesAndNoMore) {
  ibv_port_attr port{};
  must(ibv_query_port(local.context.get(), kPort, &port));
  ASSERT_EQ(port.max_msg_sz, 1U << 31);
  const auto zeros = own(ibv_alloc_null_mr(local.pd.get()));
  const auto sink = own(ibv_alloc_null_mr(remote.pd.get()));
  const Buffer tail = remote.buffer(Bytes(kSize));
  const uint32_t bulk = port.max_msg_sz - kSize;
  post_receive(connection.responder.get(), {{0, bulk, sink->lkey}, tail.sge()});
  must(send({{0, bulk, zeros->lkey}, source.sge()}).post(connection.requester.get()));
  ASSERT_EQ(next_completion(connection.requester_cq.get(), 6 * kPatience).status, IBV_WC_SUCCESS);
  EXPECT_EQ(next_success(connection.responder_cq.get()).byte_len, port.max_msg_sz);
  EXPECT_EQ(tail.bytes, source.bytes);
  EXPECT_EQ(connection.run(send({{0, bulk + 1, zeros->lkey}, source.sge()})), IBV_WC_LOC_LEN_ERR);
}

TEST_F(Memory, AnOnDemandRegionFollowsTheMapping) {
  const Pages pages;
  pages.discard();
  const auto mr = remote.region(pages.data(), kSize, kOnDemand);
  pages.protect(PROT_READ | PROT_WRITE);
  expect_usable(mr, address_of(pages.data()));
  pages.discard();
  post_receive(connection.responder.get(), {sge_of(mr)});
  EXPECT_EQ(connection.run(send({source.sge(0, 16)})), IBV_WC_REM_OP_ERR);
  EXPECT_EQ(next_completion(connection.responder_cq.get()).status, IBV_WC_LOC_PROT_ERR);
}

TEST_F(Memory, AnImplicitRegionCoversWhatIsMappedLater) {
  const auto everything = remote.region(nullptr, SIZE_MAX, kOnDemand);
  const Pages pages;
  expect_usable(everything, address_of(pages.data()));
  EXPECT_EQ(pages.bytes(), source.bytes);
}

TEST_F(Memory, AdviceBringsPagesIn) {
  const Pages pages;
  const auto mr = local.region(pages.data(), kSize, kOnDemand);
  const auto is_resident = [&] {
    uint8_t state = 0;
    return ::mincore(pages.data(), 1, &state) == 0 && (state & 1) != 0;
  };
  const auto advise = [&](ibv_sge range) {
    return ibv_advise_mr(local.pd.get(), IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
                         IBV_ADVISE_MR_FLAG_FLUSH, &range, 1);
  };
  EXPECT_FALSE(is_resident());
  EXPECT_EQ(advise(sge_of(mr)), 0);
  const bool kernel_can_populate = ::madvise(nullptr, 0, MADV_POPULATE_WRITE) == 0;
  EXPECT_EQ(is_resident(), kernel_can_populate);
  EXPECT_EQ(advise({address_of(pages.data()), kSize + 1, mr->lkey}), EFAULT);
  EXPECT_EQ(advise(source.sge()), EINVAL);
}

TEST_F(Memory, DeviceMemoryIsReachedByOffset) {
  ibv_alloc_dm_attr attributes{.length = kSize + 64};
  const auto dm = own(ibv_alloc_dm(remote.context.get(), &attributes));
  const auto mr =
      own(ibv_reg_dm_mr(remote.pd.get(), dm.get(), 64, kSize, kFullAccess | IBV_ACCESS_ZERO_BASED));
  expect_usable(mr, 0);
  Bytes copy(kSize);
  must(ibv_memcpy_from_dm(copy.data(), dm.get(), 64, kSize));
  EXPECT_EQ(copy, source.bytes);
  must(ibv_memcpy_to_dm(dm.get(), 64, Bytes(kSize, 7).data(), kSize));
  EXPECT_EQ(connection.run(read(source.sge()).at(0, mr->rkey)), IBV_WC_SUCCESS);
  EXPECT_EQ(source.bytes, Bytes(kSize, 7));
  EXPECT_EQ(ibv_memcpy_to_dm(dm.get(), 65, copy.data(), kSize), EFAULT);
  EXPECT_EQ(ibv_free_dm(dm.get()), EBUSY);
}

struct Window : Memory {
  ibv_mw_bind_info middle() const {
    return {target.mr.get(), target.address(100), 100, IBV_ACCESS_REMOTE_WRITE};
  }
  ibv_wc_status bind_type1(const ibv_mw_bind_info& info) const {
    ibv_mw_bind bind{.send_flags = IBV_SEND_SIGNALED, .bind_info = info};
    must(ibv_bind_mw(connection.responder.get(), window.get(), &bind));
    return next_completion(connection.responder_cq.get()).status;
  }

  Buffer target = remote.buffer(Bytes(300), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
  Owned<ibv_mw> window = own(ibv_alloc_mw(remote.pd.get(), IBV_MW_TYPE_1));
};

TEST_F(Window, Type1OpensOnlyItsRange) {
  ASSERT_EQ(bind_type1(middle()), IBV_WC_SUCCESS);
  EXPECT_EQ(write_to(target.address(100), window->rkey, 100), IBV_WC_SUCCESS);
  EXPECT_EQ(target.slice(100, 100), source.slice(0, 100));
  EXPECT_EQ(ibv_dereg_mr(target.mr.get()), EBUSY);
  EXPECT_EQ(write_to(target.address(100), window->rkey, 101), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Window, BindingAgainRetiresTheOldKey) {
  ASSERT_EQ(bind_type1(middle()), IBV_WC_SUCCESS);
  const uint32_t old_key = window->rkey;
  ASSERT_EQ(bind_type1(middle()), IBV_WC_SUCCESS);
  EXPECT_EQ(write_to(target.address(100), window->rkey, 1), IBV_WC_SUCCESS);
  EXPECT_EQ(write_to(target.address(100), old_key, 1), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Window, CannotReachPastItsRegion) {
  EXPECT_EQ(bind_type1({target.mr.get(), target.address(), 301}), IBV_WC_MW_BIND_ERR);
}

TEST_F(Window, Type1CannotBeZeroBased) {
  ibv_mw_bind bind{.bind_info = middle()};
  bind.bind_info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
  EXPECT_EQ(ibv_bind_mw(connection.responder.get(), window.get(), &bind), EINVAL);
}

struct Type2Window : Window {
  Type2Window() { window = own(ibv_alloc_mw(remote.pd.get(), IBV_MW_TYPE_2)); }

  void bind(uint32_t key) const {
    Request request(IBV_WR_BIND_MW);
    request.wr.bind_mw = {window.get(), key, middle()};
    must(request.post(connection.responder.get()));
    next_success(connection.responder_cq.get());
  }
};

TEST_F(Type2Window, ServesOnlyTheQpThatBoundIt) {
  const uint32_t key = ibv_inc_rkey(window->rkey);
  bind(key);
  EXPECT_EQ(write_to(target.address(100), key, 100), IBV_WC_SUCCESS);
  EXPECT_EQ(Connection(local, remote).run(write(source.sge(0, 1)).at(target.address(100), key)),
            IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Type2Window, ABindTakesOnlyTheLowByteOfItsKey) {
  const uint32_t key = ibv_inc_rkey(window->rkey);
  bind(key & 0xff);
  EXPECT_EQ(write_to(target.address(100), key, 100), IBV_WC_SUCCESS);
}

TEST_F(Type2Window, OnlyTheQpThatBoundItCanInvalidateIt) {
  const uint32_t key = ibv_inc_rkey(window->rkey);
  bind(key);
  ASSERT_EQ(Connection(remote, local).run(Request(IBV_WR_LOCAL_INV).operand(key)),
            IBV_WC_MW_BIND_ERR);
  EXPECT_EQ(write_to(target.address(100), key, 100), IBV_WC_SUCCESS);
}

struct Domains : Memory {
  Owned<ibv_pd> parent_domain(ibv_td* td = nullptr) const {
    ibv_parent_domain_init_attr attributes{.pd = remote.pd.get(), .td = td};
    return own(ibv_alloc_parent_domain(remote.context.get(), &attributes));
  }
};

TEST_F(Domains, AParentDomainSharesItsProtection) {
  ibv_td_init_attr td_attributes{};
  const auto td = own(ibv_alloc_td(remote.context.get(), &td_attributes));
  const auto parent = parent_domain(td.get());
  EXPECT_EQ(ibv_dealloc_td(td.get()), EBUSY);

  Connection mixed(local, remote);
  ibv_qp_init_attr_ex attributes = remote.qp_attributes(IBV_QPT_RC, mixed.responder_cq.get());
  attributes.pd = parent.get();
  mixed.responder = remote.qp(attributes);
  move_to(mixed.requester.get(), IBV_QPS_RESET);
  connect(mixed.requester.get(), remote.address(), mixed.responder->qp_num);
  connect(mixed.responder.get(), local.address(), mixed.requester->qp_num);
  const Buffer target = remote.buffer(Bytes(kSize));
  post_receive(mixed.responder.get(), {target.sge()});
  EXPECT_EQ(mixed.run(send({source.sge()})), IBV_WC_SUCCESS);
  EXPECT_EQ(target.bytes, source.bytes);
}

bool is_held_by(ibv_pd* pd, auto* object) {
  const auto owned = own(object);
  return ibv_dealloc_pd(pd) == EBUSY;
}

void expect_each_kind_of_object_holds(ibv_pd* pd, ibv_cq* cq, ibv_ah_attr address) {
  uint8_t memory = 0;
  ibv_qp_init_attr qp{.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC};
  ibv_srq_init_attr srq{.attr = {1, 1}};
  ASSERT_TRUE(is_held_by(pd, ibv_reg_mr(pd, &memory, 1, 0)));
  ASSERT_TRUE(is_held_by(pd, ibv_alloc_mw(pd, IBV_MW_TYPE_1)));
  ASSERT_TRUE(is_held_by(pd, ibv_create_ah(pd, &address)));
  ASSERT_TRUE(is_held_by(pd, ibv_create_qp(pd, &qp)));
  ASSERT_TRUE(is_held_by(pd, ibv_create_srq(pd, &srq)));
}

TEST_F(Domains, EachKindOfObjectKeepsItsDomainBusy) {
  expect_each_kind_of_object_holds(own(ibv_alloc_pd(remote.context.get())).get(),
                                   connection.responder_cq.get(), local.address());
}

TEST_F(Domains, AParentDomainIsKeptBusyAndKeepsItsDomainBusy) {
  expect_each_kind_of_object_holds(parent_domain().get(), connection.responder_cq.get(),
                                   local.address());
  for (const auto& domain : {own(ibv_alloc_pd(remote.context.get())), parent_domain()}) {
    ibv_parent_domain_init_attr parent{.pd = domain.get()};
    ASSERT_TRUE(is_held_by(domain.get(), ibv_alloc_parent_domain(domain->context, &parent)));
  }
}

TEST_F(Domains, AnRssQpKeepsItsParentDomainBusy) {
  ibv_wq_init_attr queue_attributes{
      .max_wr = 1, .pd = remote.pd.get(), .cq = connection.responder_cq.get()};
  const auto queue = own(ibv_create_wq(remote.context.get(), &queue_attributes));
  ibv_wq* entry = queue.get();
  ibv_rwq_ind_table_init_attr layout{0, &entry};
  const auto table = own(ibv_create_rwq_ind_table(remote.context.get(), &layout));
  const auto parent = parent_domain();
  Bytes key(40);
  const auto spreader = remote.qp(
      {.qp_type = IBV_QPT_RAW_PACKET,
       .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
       .pd = parent.get(),
       .rwq_ind_tbl = table.get(),
       .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, 40, key.data(), IBV_RX_HASH_SRC_IPV4}});
  EXPECT_EQ(ibv_dealloc_pd(parent.get()), EBUSY);
}

TEST_F(Domains, QueuesAndChannelsInUseAreBusy) {
  const auto channel = own(ibv_create_comp_channel(remote.context.get()));
  const auto srq = remote.srq(1);
  const Connection user(local, remote, remote.cq(1, channel.get()), kDefaultCap, srq.get());
  EXPECT_EQ(ibv_destroy_comp_channel(channel.get()), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(user.responder_cq.get()), EBUSY);
  EXPECT_EQ(ibv_destroy_srq(srq.get()), EBUSY);
}

TEST_F(Domains, DestroyingAnUnknownHandleSaysThatThereIsNone) {
  const auto with_wrong_handle = [](const auto& object) {
    constexpr uint32_t kDamage = 0x5555'0000;
    object->handle ^= kDamage;
    const int error = destroy(object.get());
    object->handle ^= kDamage;
    return error;
  };
  EXPECT_EQ(with_wrong_handle(own(ibv_alloc_pd(local.context.get()))), ENOENT);
  EXPECT_EQ(with_wrong_handle(source.mr), ENOENT);
  EXPECT_EQ(with_wrong_handle(local.cq()), ENOENT);
  EXPECT_EQ(with_wrong_handle(local.srq(1)), ENOENT);
  EXPECT_EQ(with_wrong_handle(connection.requester), ENOENT);
  EXPECT_EQ(with_wrong_handle(local.ah(remote.address())), ENOENT);
}

TEST_F(Domains, AFileSharesAnXrcDomainAndItsQps) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  const auto open_domain = [](const Device& device, int fd, int flags) {
    ibv_xrcd_init_attr attributes{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    return ibv_open_xrcd(device.context.get(), &attributes);
  };
  const int fd = ::fileno(file.get());
  const Device other(device_name(1));
  EXPECT_NE(refusal(open_domain(other, fd, 0)), 0);
  const auto first = own(open_domain(remote, fd, O_CREAT));
  EXPECT_NE(refusal(open_domain(other, fd, O_CREAT | O_EXCL)), 0);
  const auto second = own(open_domain(other, fd, 0));
  const auto unrelated = own(open_domain(other, -1, O_CREAT));

  auto created = remote.qp(
      {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = first.get()});
  EXPECT_EQ(ibv_close_xrcd(first.get()), EBUSY);
  const auto open_qp = [&, number = created->qp_num](const Owned<ibv_xrcd>& domain) {
    ibv_qp_open_attr attributes{
        IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, number, domain.get(),
        nullptr, IBV_QPT_XRC_RECV};
    return ibv_open_qp(other.context.get(), &attributes);
  };
  EXPECT_EQ(refusal(open_qp(unrelated)), EINVAL);
  auto opened = own(open_qp(second));
  created.reset();
  connect(opened.get(), local.address(), 2);
  EXPECT_EQ(refusal(open_qp(second)), 0);
  opened.reset();
  EXPECT_EQ(refusal(open_qp(second)), EINVAL);
}

}  // namespace
}  // namespace urnic::verbs
