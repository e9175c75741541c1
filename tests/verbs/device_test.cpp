// The device as a whole: what it reports, how much it holds, and how processes share it.

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>
#include <set>

#include "verbs/child_process.h"
#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

/// The default-version public symbols of the library that defines `function`, as NAME@@VERSION.
std::set<std::string> exports_of_library_with(const char* function) {
  Dl_info library{};
  if (::dladdr(::dlsym(RTLD_DEFAULT, function), &library) == 0) must(ENOENT);
  ::setenv("LIBRARY", library.dli_fname, 1);
  const std::unique_ptr<FILE, int (*)(FILE*)> listing(
      ::popen("nm --dynamic --defined-only \"$LIBRARY\"", "r"), ::pclose);
  std::set<std::string> symbols;
  char kind = 0;
  std::array<char, 1024> name{};
  while (std::fscanf(listing.get(), "%*s %c %1023s", &kind, name.data()) == 2) {
    const std::string symbol = name.data();
    const bool is_old = symbol.find('@') != symbol.find("@@");
    if (kind != 'A' && !is_old && symbol.find("_PRIVATE_") == std::string::npos) {
      symbols.insert(symbol);
    }
  }
  return symbols;
}

TEST(Exports, TheShimReplacesEveryStockFunctionThatNeedsPrivateState) {
  // clang-format off
  const std::set<std::string> safe_to_leave{
      "ibv_ack_async_event", "ibv_ack_cq_events", "ibv_copy_ah_attr_from_kern",
      "ibv_copy_path_rec_from_kern", "ibv_copy_path_rec_to_kern", "ibv_copy_qp_attr_from_kern",
      "ibv_dofork_range", "ibv_dontfork_range", "ibv_event_type_str", "ibv_fork_init",
      "ibv_get_device_name", "ibv_get_sysfs_path", "ibv_is_fork_initialized", "ibv_node_type_str",
      "ibv_port_state_str", "ibv_rate_to_mbps", "ibv_rate_to_mult", "ibv_read_sysfs_file",
      "ibv_wc_status_str", "mbps_to_ibv_rate", "mult_to_ibv_rate"};
  // clang-format on
  std::set<std::string> expected = exports_of_library_with("ibv_wc_status_str");
  std::erase_if(expected, [&](const std::string& symbol) {
    return safe_to_leave.contains(symbol.substr(0, symbol.find('@')));
  });
  expected.insert({"ibv_query_gid_type", "ibv_reg_mr_ex@@IBVERBS_1.15",
                   "ibv_query_port_speed@@IBVERBS_1.16", "ibv_alloc_buf@@IBVERBS_1.17",
                   "ibv_free_buf@@IBVERBS_1.17", "ibv_reg_buf_mr@@IBVERBS_1.17",
                   "ibv_export_buf_dmabuf_fd@@IBVERBS_1.18"});
  // clang-format off
  // The C library's ways to the kernel's RDMA files, to libibverbs and to interfaces.
  expected.insert({
      "__fxstat", "__fxstat64", "__fxstatat", "__fxstatat64", "__lxstat", "__lxstat64", "__xstat",
      "__xstat64",
      "__open64_2", "__open_2", "__openat64_2", "__openat_2", "__realpath_chk", "access",
      "canonicalize_file_name", "close", "closedir", "dirfd", "dlsym", "dlvsym", "eaccess",
      "euidaccess",
      "faccessat", "fdopendir", "fopen", "fopen64", "fstat", "fstat64", "fstatat", "fstatat64",
      "getifaddrs", "getxattr", "ioctl", "lgetxattr", "lstat", "lstat64", "open", "open64",
      "openat", "openat64", "opendir", "read", "readdir", "readdir64", "readdir64_r", "readdir_r",
      "readlink", "readlinkat", "realpath", "rewinddir", "scandir", "scandir64", "seekdir", "stat",
      "stat64", "statx", "telldir", "write"});
  // Its ways to move and search among those files.
  expected.insert({
      "__getcwd_chk", "__readlink_chk", "__readlinkat_chk", "chdir", "fchdir", "fts64_children",
      "fts64_close", "fts64_open", "fts64_read", "fts_children", "fts_close", "fts_open",
      "fts_read", "ftw", "ftw64", "get_current_dir_name", "getcwd", "glob64@@GLIBC_2.27",
      "glob@@GLIBC_2.27", "listxattr", "llistxattr", "nftw", "nftw64", "scandirat", "scandirat64"});
  // Its ways to change mappings and to fork.
  expected.insert({
      "_Fork", "brk", "clone", "madvise", "mmap", "mmap64", "mprotect", "mremap", "munmap",
      "pkey_mprotect", "posix_madvise", "process_madvise", "process_vm_readv", "process_vm_writev",
      "sbrk", "shmat", "shmdt", "syscall"});
  // Its other calls on descriptors and sockets.
  expected.insert({
      "__read_chk", "__recv_chk", "__recvfrom_chk", "close_range", "closefrom", "dup", "dup2",
      "dup3", "fclose", "fcntl", "fcntl64", "getpeername", "getsockname", "getsockopt", "readv",
      "recv", "recvfrom", "recvmsg", "send", "sendmsg", "sendto", "setsockopt", "shutdown",
      "socket", "writev"});
  // Those by which a program gives up rights.
  expected.insert({
      "chroot", "initgroups", "mount", "pivot_root", "prctl", "setegid", "seteuid", "setfsgid",
      "setfsuid", "setgid", "setgroups", "setns", "setregid", "setresgid", "setresuid", "setreuid",
      "setuid", "unshare"});
  // The calls in which a thread waits, and the one that says where its signals are handled.
  expected.insert({
      "__poll_chk", "__ppoll_chk", "accept", "accept4", "clock_nanosleep", "epoll_pwait",
      "epoll_pwait2", "epoll_wait", "nanosleep", "pause", "poll", "ppoll", "pselect",
      "pthread_barrier_wait", "pthread_cond_clockwait", "pthread_join", "select", "sem_clockwait",
      "sem_timedwait", "sem_wait", "sigaltstack", "sigsuspend", "sigtimedwait", "sigwait",
      "sigwaitinfo", "sleep", "thrd_sleep", "usleep", "waitpid"});
#ifdef __x86_64__
  expected.insert({"pthread_cond_timedwait@@GLIBC_2.3.2", "pthread_cond_wait@@GLIBC_2.3.2"});
#else
  expected.insert({"pthread_cond_timedwait@@GLIBC_2.17", "pthread_cond_wait@@GLIBC_2.17"});
#endif
  // clang-format on

  std::vector<std::string> missing_or_extra;
  std::ranges::set_symmetric_difference(expected, exports_of_library_with("ibv_open_device"),
                                        std::back_inserter(missing_or_extra));
  EXPECT_EQ(missing_or_extra, std::vector<std::string>());
}

/// Calls a function of glibc before 2.33, which its headers no longer declare.
template <typename... Arguments>
int call_old_stat(const std::string& name, Arguments... arguments) {
  constexpr int kVersion = 0;
  void* function = ::dlsym(RTLD_DEFAULT, name.c_str());
  return reinterpret_cast<int (*)(int, Arguments...)>(function)(kVersion, arguments...);
}

TEST(Exports, TheOldStatCallsSeeTheShimsFilesAndTheKernels) {
  const std::map<std::string, mode_t> types{{"/sys/class/infiniband/urnic0/ports", S_IFDIR},
                                            {"/dev/infiniband/rdma_cm", S_IFCHR},
                                            {"/proc/version", S_IFREG}};
  for (const auto& [path, type] : types) {
    const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    for (const std::string suffix : {"", "64"}) {
      std::array<struct stat, 4> found{};
      EXPECT_EQ(call_old_stat("__xstat" + suffix, path.c_str(), found.data()), 0);
      EXPECT_EQ(call_old_stat("__lxstat" + suffix, path.c_str(), &found[1]), 0);
      EXPECT_EQ(call_old_stat("__fxstatat" + suffix, AT_FDCWD, path.c_str(), &found[2], 0), 0);
      EXPECT_EQ(call_old_stat("__fxstat" + suffix, fd, &found[3]), 0);
      for (const struct stat& status : found) EXPECT_EQ(status.st_mode & S_IFMT, type) << path;
    }
    ::close(fd);
  }
}

using Port = TwoDevices;

TEST_F(Port, TheOldQueryWritesOnlyTheOldStructure) {
  constexpr size_t kOldBytes = offsetof(ibv_port_attr, port_cap_flags2);
  Bytes bytes(2 * sizeof(ibv_port_attr), 0xee);
  // The parentheses bypass the header's macro.
  must((ibv_query_port)(local.context.get(), kPort,
                        reinterpret_cast<_compat_ibv_port_attr*>(bytes.data())));
  const auto* port = reinterpret_cast<const ibv_port_attr*>(bytes.data());
  EXPECT_EQ(port->state, IBV_PORT_ACTIVE);
  EXPECT_EQ(port->link_layer, IBV_LINK_LAYER_ETHERNET);
  EXPECT_EQ(port->lid, 0);
  EXPECT_EQ(Bytes(bytes.begin() + kOldBytes, bytes.end()), Bytes(bytes.size() - kOldBytes, 0xee));
}

TEST_F(Port, TheGidTableHasLinkLocalThenIpv4ThenIpv6) {
  std::array<ibv_gid_entry, 8> table{};
  ASSERT_EQ(ibv_query_gid_table(local.context.get(), table.data(), table.size(), 0), 3);
  for (uint32_t i = 0; i < 3; ++i) {
    ibv_gid gid{};
    ASSERT_EQ(ibv_query_gid(local.context.get(), kPort, i, &gid), 0);
    EXPECT_TRUE(std::ranges::equal(gid.raw, table[i].gid.raw));
    EXPECT_EQ(table[i].gid_index, i);
    EXPECT_EQ(table[i].gid_type, IBV_GID_TYPE_ROCE_V2);
  }
  EXPECT_EQ(be64toh(table[kLinkLocal].gid.global.subnet_prefix), 0xfe80ULL << 48);
  EXPECT_EQ(table[kLinkLocal].gid.global.interface_id, ibv_get_device_guid(local.context->device));
  EXPECT_EQ(be64toh(table[kIpv4].gid.global.interface_id),
            0xffffULL << 32 | ntohl(::inet_addr(ip_address(0))));
  EXPECT_EQ(table[kIpv6].gid.raw[0], 0xfd);
  EXPECT_EQ(ibv_query_gid_ex(local.context.get(), kPort, 3, table.data(), 0), ENODATA);
  EXPECT_EQ(ibv_query_gid_ex(local.context.get(), kPort + 1, 0, table.data(), 0), EINVAL);
  EXPECT_EQ(ibv_query_gid_table(local.context.get(), table.data(), 2, 0), -EINVAL);
}

TEST_F(Port, AnAddressNeedsAGrh) {
  ibv_ah_attr address = remote.address();
  address.is_global = 0;
  EXPECT_EQ(refusal(ibv_create_ah(local.pd.get(), &address)), EINVAL);

  const auto cq = local.cq();
  const auto qp = local.qp(IBV_QPT_UC, cq.get());
  move_to(qp.get(), IBV_QPS_INIT, {.port_num = kPort},
          IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  ibv_qp_attr attributes{.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .ah_attr = address};
  constexpr int kMask =
      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  EXPECT_EQ(ibv_modify_qp(qp.get(), &attributes, kMask), EINVAL);
  attributes.ah_attr.is_global = 1;
  EXPECT_EQ(ibv_modify_qp(qp.get(), &attributes, kMask), 0);
}

TEST_F(Port, AnAddressThatNobodyHasTimesOut) {
  ibv_ah_attr address = remote.address();
  address.grh.dgid.raw[15] = 200;
  EXPECT_EQ(refusal(ibv_create_ah(local.pd.get(), &address)), ETIMEDOUT);
}

TEST_F(Port, MulticastGidsMapToMacAddresses) {
  const auto mac_of = [&](ibv_gid group, GidIndex source) {
    ibv_ah_attr address{
        .grh = {.dgid = group, .sgid_index = source}, .is_global = 1, .port_num = kPort};
    Bytes mac(ETHERNET_LL_SIZE);
    must(-ibv_resolve_eth_l2_from_gid(local.context.get(), &address, mac.data(), nullptr));
    return mac;
  };
  EXPECT_EQ(mac_of({{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, 129, 2, 3}}, kIpv4),
            (Bytes{0x01, 0x00, 0x5e, 1, 2, 3}));
  EXPECT_EQ(mac_of({{0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9, 0x81, 2, 3, 4}}, kIpv6),
            (Bytes{0x33, 0x33, 0x81, 2, 3, 4}));
}

using Capacity = TwoDevices;

TEST_F(Capacity, MissingVerbsSaySo) {
  ibv_context* context = local.context.get();
  const auto cq = local.cq();
  const auto qp = local.qp(IBV_QPT_RC, cq.get());
  ibv_ece ece{};
  EXPECT_EQ(ibv_query_ece(qp.get(), &ece), EOPNOTSUPP);
  EXPECT_EQ(ibv_set_ece(qp.get(), &ece), EOPNOTSUPP);
  ibv_srq_init_attr_ex tagged{.attr = {1, 1},
                              .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                           IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM,
                              .srq_type = IBV_SRQT_TM,
                              .pd = local.pd.get(),
                              .cq = cq.get(),
                              .tm_cap = {1, 1}};
  EXPECT_EQ(refusal(ibv_create_srq_ex(context, &tagged)), EOPNOTSUPP);
  ibv_qp_init_attr_ex datagram_reads = local.qp_attributes(IBV_QPT_UD, cq.get());
  datagram_reads.send_ops_flags = IBV_QP_EX_WITH_RDMA_READ;
  EXPECT_EQ(refusal(ibv_create_qp_ex(context, &datagram_reads)), EOPNOTSUPP);
}

void expect_traffic(const Connection& connection, const Device& from, const Device& to) {
  const Buffer source = from.buffer(random_bytes(20'000));
  const Buffer target = to.buffer(Bytes(20'000));
  post_receive(connection.responder.get(), {target.sge()});
  EXPECT_EQ(connection.run(send({source.sge()})), IBV_WC_SUCCESS);
  next_success(connection.responder_cq.get());
  EXPECT_EQ(target.bytes, source.bytes);
}

TEST_F(Capacity, Holds65536QpsCqsAndRegionsAndStillWorks) {
  constexpr size_t kCount = 65536;
  // Closing the device frees them all at once, which saves as many calls again.
  const auto context = open_device(device_name(0));
  ibv_pd* pd = own(ibv_alloc_pd(context.get())).release();
  const size_t page = ::getpagesize();
  const Pages memory(kCount * page);
  std::set<uint32_t> numbers;
  std::set<uint32_t> keys;
  for (size_t i = 0; i < kCount; ++i) {
    ibv_cq* cq = own(ibv_create_cq(context.get(), 1, nullptr, nullptr, 0)).release();
    ibv_qp_init_attr attributes{.send_cq = cq, .recv_cq = cq, .cap = {1, 1}, .qp_type = IBV_QPT_RC};
    numbers.insert(own(ibv_create_qp(pd, &attributes)).release()->qp_num);
    keys.insert(own(ibv_reg_mr(pd, memory.data() + i * page, page, 0)).release()->lkey);
  }
  EXPECT_EQ(numbers.size(), kCount);
  EXPECT_EQ(keys.size(), kCount);
  expect_traffic(Connection(local, remote), local, remote);
}

void on_threads(int count, const auto& body) {
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, body, i));
  for (auto& thread : threads) thread.get();
}

using Threads = TwoDevices;

TEST_F(Threads, ShareOneQpAndOneCq) {
  constexpr int kThreads = 6;
  constexpr int kEach = 2000;
  const Connection connection(local, remote);
  const Buffer counter = remote.buffer(Bytes(sizeof(uint64_t)));
  std::vector<uint64_t> old_values(kThreads * kEach);
  const auto results = local.region(old_values.data(), old_values.size() * sizeof(uint64_t));
  std::vector<std::atomic<int>> completions(old_values.size());
  on_threads(kThreads, [&](int thread) {
    for (int id = thread * kEach; id < (thread + 1) * kEach; ++id) {
      Request add(IBV_WR_ATOMIC_FETCH_AND_ADD, {{address_of(&old_values[id]), 8, results->lkey}});
      must(add.atomic(counter, 1).id(id).post(connection.requester.get()));
      ++completions.at(next_success(connection.requester_cq.get()).wr_id);
    }
  });
  std::ranges::sort(old_values);
  for (uint64_t i = 0; i < old_values.size(); ++i) {
    ASSERT_EQ(old_values[i], i);
    ASSERT_EQ(completions[i], 1);
  }
}

TEST_F(Threads, CreateUseAndDestroyAtOnce) {
  on_threads(8, [&](int /*thread*/) {
    for (int i = 0; i < 25; ++i) expect_traffic(Connection(local, remote), local, remote);
  });
}

int wait_status(pid_t child, int options = 0) {
  int status = -1;
  ::waitpid(child, &status, options);
  return status;
}

void use_own_devices() {
  const Device from(device_name(0));
  const Device to(device_name(1));
  expect_traffic(Connection(from, to), from, to);
}

using Processes = TwoDevices;

TEST_F(Processes, AChildCannotDisturbItsParent) {
  Connection connection(local, remote);
  post_receive(connection.responder.get(), {}, 42);
  ASSERT_EQ(connection.run(send()), IBV_WC_SUCCESS);
  const pid_t child = start_process([&] {
    ibv_wc completion{};
    ibv_qp_attr error{.qp_state = IBV_QPS_ERR};
    EXPECT_LT(ibv_poll_cq(connection.responder_cq.get(), 1, &completion), 0);
    EXPECT_EQ(send().post(connection.requester.get()), EPERM);
    EXPECT_NE(ibv_modify_qp(connection.requester.get(), &error, IBV_QP_STATE), 0);
    EXPECT_NE(ibv_resize_cq(connection.responder_cq.get(), 1000), 0);
    connection.responder.reset();
    connection.responder_cq.reset();
    remote.context.reset();
    use_own_devices();
  });
  EXPECT_EQ(wait_status(child), 0);
  EXPECT_EQ(next_success(connection.responder_cq.get()).wr_id, 42U);
  expect_traffic(connection, local, remote);
}

TEST_F(Processes, DataReachesAParentWhosePagesAChildShares) {
  const Connection connection(local, remote);
  const Buffer source = local.buffer(random_bytes(100'000));
  const Buffer target = remote.buffer(Bytes(100'000));
  const pid_t child = start_process([&] {
    ::raise(SIGSTOP);
    EXPECT_EQ(target.bytes, Bytes(100'000));
  });
  ASSERT_TRUE(WIFSTOPPED(wait_status(child, WUNTRACED)));
  EXPECT_EQ(connection.run(write(source.sge()).at(target)), IBV_WC_SUCCESS);
  EXPECT_EQ(target.bytes, source.bytes);
  ::kill(child, SIGCONT);
  EXPECT_EQ(wait_status(child), 0);
}

TEST_F(Processes, AChildIsRefusedItsParentsCmChannelWithoutWaiting) {
  rdma_event_channel* channel = rdma_create_event_channel();
  ASSERT_NE(channel, nullptr);
  const pid_t child = start_process([&] {
    rdma_cm_event* event = nullptr;
    EXPECT_EQ(rdma_get_cm_event(channel, &event), -1);
    EXPECT_EQ(errno, EACCES);
  });
  EXPECT_EQ(wait_status(child), 0);
  rdma_destroy_event_channel(channel);
}

TEST_F(Processes, WhatAKilledClientHeldIsFreed) {
  ibv_alloc_dm_attr all_of_it{.length = local.limits().max_dm_size};
  const pid_t child = start_process([&] {
    const Device device(device_name(0));
    const auto dm = own(ibv_alloc_dm(device.context.get(), &all_of_it));
    const Connection connection(device, device);
    must(send().post(connection.requester.get()));
    ::raise(SIGSTOP);
  });
  ASSERT_TRUE(WIFSTOPPED(wait_status(child, WUNTRACED)));
  const auto allocate = [&] { return refusal(ibv_alloc_dm(local.context.get(), &all_of_it)); };
  EXPECT_EQ(allocate(), ENOMEM);
  ::kill(child, SIGKILL);
  EXPECT_TRUE(WIFSIGNALED(wait_status(child)));
  EXPECT_TRUE(eventually([&] { return allocate() == 0; }));
}

TEST_F(Processes, AnotherUsersMemoryIsReachedThroughProc) {
  constexpr uid_t kNobody = 65534;
  const auto become_another_user = [] {
    if (::geteuid() != 0 || ::seteuid(kNobody) != 0) return false;
    // The daemon goes by the effective user, but its socket is a file that only root may open.
    ::setfsuid(0);
    return true;
  };
  if (wait_status(start_process([&] { ::_exit(become_another_user() ? 0 : 1); })) != 0) {
    GTEST_SKIP() << "only root can run a client as another user";
  }
  const pid_t child = start_process([&] {
    ASSERT_TRUE(become_another_user());
    use_own_devices();
  });
  EXPECT_EQ(wait_status(child), 0);
}

}  // namespace
}  // namespace urnic::verbs
