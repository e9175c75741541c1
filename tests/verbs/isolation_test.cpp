// A client that misbehaves harms only itself. Beside each test, another process moves checked data.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <csignal>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "abi/doorbell.h"
#include "abi/import_commands.h"
#include "abi/management_commands.h"
#include "abi/socket.h"
#include "child.h"
#include "raw_commands.h"

namespace urnic::verbs {
namespace {

/// Writes, reads back and sends new data each time, and counts the times.
void transfer_for_ever(std::atomic<unsigned>& rounds) {
  constexpr uint32_t kBytes = 20000;
  const Device local("urnic0");
  const Device remote("urnic1");
  const Connection connection(local, remote);
  Buffer here = local.buffer(Bytes(size_t{2} * kBytes));
  const Buffer there = remote.buffer(Bytes(size_t{2} * kBytes));
  for (;; ++rounds) {
    const Bytes data = random_bytes(kBytes, rounds + 1);
    std::ranges::copy(data, here.bytes.begin());
    post_receive(connection.responder.get(), {there.sge(kBytes, kBytes)});
    must(connection.run(write(here.sge(0, kBytes)).at(there)));
    must(connection.run(read(here.sge(kBytes, kBytes)).at(there)));
    must(connection.run(send({here.sge(kBytes, kBytes)})));
    next_success(connection.responder_cq.get());
    if (there.slice(kBytes, kBytes) != data) throw std::runtime_error("wrong data");
  }
}

/// The daemon's counts of objects.
nlohmann::json usage() {
  nlohmann::json counts = ask_json({{"command", "usage"}});
  counts.erase("mbufs");
  return counts;
}

/// The start of each mapping that holds this process's doorbells or queues.
std::vector<std::span<uint8_t>> shared_with_daemon() {
  std::vector<std::span<uint8_t>> found;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (!line.ends_with("/memfd:urnic (deleted)")) continue;
    const uintptr_t start = std::stoul(line, nullptr, 16);
    const uintptr_t end = std::stoul(line.substr(line.find('-') + 1), nullptr, 16);
    found.emplace_back(reinterpret_cast<uint8_t*>(start), std::min<size_t>(end - start, 64 << 10));
  }
  if (found.empty()) must(ENOENT);
  return found;
}

class Isolation : public testing::Test {
 protected:
  void SetUp() override {
    before_ = usage();
    bystander_.emplace([this] { transfer_for_ever(rounds_); });
    expect_bystander_goes_on();
  }
  void TearDown() override {
    expect_bystander_goes_on();
    // The daemon frees a killed client's objects later, and the next test must not count them.
    bystander_.reset();
    EXPECT_TRUE(eventually([&] { return usage() == before_; })) << usage() << before_;
  }
  void expect_bystander_goes_on() {
    const unsigned goal = rounds_ + 3;
    ASSERT_TRUE(eventually([&] { return rounds_ >= goal; }));
  }

 private:
  abi::Mapping shared_{[] {
                         abi::Fd file(::memfd_create("rounds", 0));
                         must(::ftruncate(file.get(), 4096));
                         return file;
                       }(),
                       4096};
  std::atomic<unsigned>& rounds_ = *new (shared_.bytes().data()) std::atomic<unsigned>;
  std::optional<Child> bystander_;
  nlohmann::json before_;
};

TEST_F(Isolation, GarbageInQueuesAndDoorbells) {
  for (unsigned seed = 1; seed <= 12; ++seed) {
    const Child vandal([&] {
      const Device device("urnic0");
      const Buffer memory = device.buffer(Bytes(1 << 16));
      const ibv_qp_cap cap{16, 16, 2, 2, 64};
      const auto srq = device.srq(16);
      const auto channel = own(ibv_create_comp_channel(device.context.get()));
      const Connection plain(device, device, device.cq(16, channel.get()), cap);
      const Connection shared(device, device, device.cq(16), cap, srq.get());
      const auto datagrams = device.qp(IBV_QPT_UD, plain.requester_cq.get(), cap);
      activate(datagrams.get());
      // These wait for receives, so the daemon goes on reading them.
      for (int i = 0; i < 8; ++i) {
        for (const Connection* each : {&plain, &shared}) {
          must(send({memory.sge()}).post(each->requester.get()));
        }
      }
      std::minstd_rand random(seed);
      const std::vector<std::span<uint8_t>> areas = shared_with_daemon();
      for (int round = 0; round < 40; ++round) {
        for (const std::span<uint8_t> area : areas) {
          // Small numbers get past the first checks.
          for (unsigned i = 0; i < 8U << seed; ++i) {
            area[random() % area.size()] = seed % 2 == 0 ? random() : random() % 4;
          }
          if (area.size() < 64 << 10) {
            auto& page = *reinterpret_cast<abi::DoorbellPage*>(area.data());
            for (uint32_t slot = 0; slot < 16; ++slot) std::ignore = page.ring(slot);
          }
        }
        must(ask(device, abi::QueryPort{}));
      }
      ::raise(SIGSTOP);
    });
    vandal.await_stop();
    expect_bystander_goes_on();
  }
}

TEST_F(Isolation, GarbageOnTheControlSocket) {
  for (unsigned seed = 1; seed <= 100; ++seed) {
    Bytes message = random_bytes(size_t{seed} * 37, seed);
    if (seed % 3 == 0) message = framed(static_cast<abi::Op>(seed / 2), message);
    if (seed % 3 == 1) message.front() = '{', message.back() = '\n';
    const abi::Fd socket = connect_to_daemon();
    ::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL);
    ::shutdown(socket.get(), SHUT_WR);
    EXPECT_TRUE(is_readable(socket.get())) << "neither refused nor closed";
  }
  const Device device("urnic0");
  const auto expect_refused = [&]<typename... Commands>(Commands... commands) {
    for (unsigned seed = 1; seed <= 10; ++seed) {
      (std::ranges::copy(random_bytes(sizeof(commands), seed),
                         abi::writable_bytes_of(commands).begin()),
       ...);
      for (const int error : {ask(device, commands)...}) EXPECT_NE(error, 0);
    }
  };
  expect_refused(abi::Open{}, abi::RegisterRegion{}, abi::CreateCq{}, abi::ResizeCq{},
                 abi::CreateSrq{}, abi::CreateQp{}, abi::ModifyQp{}, abi::CreateFlow{},
                 abi::CreateIndirectionTable{}, abi::ImportContext{}, abi::ImportDeviceMemory{},
                 abi::CmCommand{}, abi::SendMad{});
  EXPECT_EQ(Connection(device, device).run(Request(IBV_WR_RDMA_WRITE)), IBV_WC_SUCCESS);
}

TEST_F(Isolation, QueueMemoryThatCouldShrinkIsRefused) {
  const Device device("urnic0");
  const abi::Fd file(::memfd_create("unsealed", 0));
  must(::ftruncate(file.get(), 1 << 20));
  EXPECT_EQ(ask(device, abi::AddSegment{}, std::array{file.get()}), EINVAL);
}

TEST_F(Isolation, ATruncatedRegionFailsOnlyItsOwnWork) {
  constexpr size_t kBytes = 1 << 18;
  const Device device("urnic0");
  const Buffer sound = device.buffer(Bytes(kBytes));
  const abi::Fd file(::memfd_create("region", 0));
  must(::ftruncate(file.get(), kBytes));
  const abi::Mapping mapping(file, kBytes);
  const Connection as_source(device, device);
  const Connection as_target(device, device);
  const auto region = device.region(mapping.bytes().data(), kBytes);
  must(::ftruncate(file.get(), kBytes / 2));
  EXPECT_EQ(as_source.run(write(sge_of(region)).at(sound)), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(as_target.run(write(sound.sge()).at(address_of(region->addr), region->rkey)),
            IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Isolation, AClientThatReadsNoRepliesOrSendsHalfACommand) {
  const Bytes command = framed(abi::Op::kListDevices, abi::bytes_of(abi::ListDevices{}));
  const std::string json = "{\"command\": \"stats\"}\n";
  for (const Bytes& message : {command, Bytes(json.begin(), json.end())}) {
    const abi::Fd halting = connect_to_daemon();
    abi::send_all(halting, std::span(message).first(message.size() - 1));
    const abi::Fd deaf = connect_to_daemon();
    // Until the daemon has stopped taking them, because its replies are stuck.
    for (pollfd room{deaf.get(), POLLOUT}; ::poll(&room, 1, 100) == 1;)
      abi::send_all(deaf, message);
    expect_bystander_goes_on();
    EXPECT_EQ(Device("urnic0").limits().phys_port_cnt_ex, 1);
  }
}

TEST_F(Isolation, AClientThatReadsNoEventsOrClosesItsChannel) {
  const Device device("urnic0");
  const auto channel = own(ibv_create_comp_channel(device.context.get()));
  const auto cq = device.cq(16, channel.get());
  const auto qp = device.qp(IBV_QPT_UD, cq.get());
  activate(qp.get());
  const auto ah = device.ah(device.address());
  move_to(qp.get(), IBV_QPS_ERR);
  const auto raise_events = [&](int count) {
    for (int i = 0; i < count; ++i) {
      must(ibv_req_notify_cq(cq.get(), 0));
      must(send().to(ah.get(), qp->qp_num).post(qp.get()));
      ASSERT_EQ(next_completion(cq.get()).status, IBV_WC_WR_FLUSH_ERR);
    }
  };
  const int full = ::fcntl(channel->fd, F_SETPIPE_SZ, 4096);
  raise_events(full / static_cast<int>(sizeof(abi::Event)) * 2);
  expect_bystander_goes_on();
  const abi::Fd null(::open("/dev/null", O_RDONLY));
  ::dup2(null.get(), channel->fd);
  raise_events(3);
}

TEST_F(Isolation, AStoppedClientsWorkGoesOnWithoutIt) {
  const Child sleeper([] {
    const Device device("urnic0");
    const Buffer memory = device.buffer(Bytes(1 << 20));
    const Connection overrun(device, device, device.cq(1));
    const Connection waiting(device, device);
    for (int i = 0; i < 32; ++i) {
      post_receive(overrun.responder.get(), {memory.sge()});
      must(send({memory.sge()}).post(waiting.requester.get()));
    }
    for (int i = 0; i < 32; ++i) must(send({memory.sge()}).post(overrun.requester.get()));
    ::raise(SIGSTOP);
  });
  sleeper.await_stop();
  expect_bystander_goes_on();
}

TEST_F(Isolation, ClientsKilledAtRandomMoments) {
  std::minstd_rand random(1);
  for (int round = 0; round < 60; ++round) {
    const Child doomed([] {
      for (;;) {
        const Device local("urnic0");
        const Device remote("urnic1");
        const Buffer here = local.buffer(Bytes(1 << 18));
        const Buffer there = remote.buffer(Bytes(1 << 18));
        const Connection connection(local, remote);
        for (int i = 0; i < 8; ++i) {
          must(write(here.sge()).at(there).unsignalled().post(connection.requester.get()));
        }
        must(connection.run(read(here.sge()).at(there)));
      }
    });
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20000));
  }
}

TEST_F(Isolation, AnothersHandlesAndKeysAreUseless) {
  const Device owner("urnic0");
  const Buffer secret = owner.buffer(random_bytes(64));
  const Connection owned(owner, owner);
  const Device thief("urnic0");
  const Buffer loot = thief.buffer(Bytes(64));
  const uint32_t qp = owned.requester->handle;
  for (const uint32_t handle :
       {owner.pd->handle, secret.mr->handle, owned.requester_cq->handle, qp}) {
    EXPECT_EQ(ask(thief, abi::Destroy{handle}), ENOENT);
  }
  EXPECT_EQ(ask(thief, abi::QueryQp{qp}), ENOENT);
  EXPECT_EQ(ask(thief, abi::ModifyQp{qp, IBV_QP_STATE, {.qp_state = IBV_QPS_ERR}}), ENOENT);
  EXPECT_EQ(ask(thief, abi::RegisterRegion{.pd = owner.pd->handle, .length = 1}), ENOENT);
  EXPECT_EQ(ask(thief, abi::RegisterRegion{secret.mr->handle, thief.pd->handle}), ENOENT);
  EXPECT_EQ(ask(thief, abi::AllocWindow{owner.pd->handle, IBV_MW_TYPE_1}), ENOENT);
  EXPECT_EQ(refusal(ibv_import_pd(thief.context.get(), owner.pd->handle)), ENOENT);
  EXPECT_EQ(refusal(ibv_import_mr(thief.pd.get(), secret.mr->handle)), ENOENT);

  const auto attempt = [&](const Request& request) {
    return Connection(thief, thief).run(request);
  };
  EXPECT_EQ(attempt(write(secret.sge()).at(loot)), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(attempt(read(secret.sge()).at(loot)), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(attempt(read(loot.sge()).at(secret)), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(attempt(write(loot.sge()).at(secret)), IBV_WC_REM_ACCESS_ERR);
  EXPECT_NE(attempt(Request(IBV_WR_LOCAL_INV).operand(secret.mr->rkey)), IBV_WC_SUCCESS);
  EXPECT_EQ(loot.bytes, Bytes(64));
  EXPECT_EQ(secret.bytes, random_bytes(64));
  EXPECT_EQ(owned.run(read(secret.sge(0, 8)).at(secret)), IBV_WC_SUCCESS);
}

TEST_F(Isolation, RemoteKeysFollowNoPattern) {
  const Device device("urnic0");
  std::set<uint32_t> steps;
  std::array<int, 32> ones{};
  uint32_t last = 0;
  for (int i = 0; i < 256; ++i) {
    const uint32_t key = device.buffer(Bytes(1)).mr->rkey;
    steps.insert(key - std::exchange(last, key));
    for (size_t bit = 0; bit < ones.size(); ++bit) ones.at(bit) += static_cast<int>(key >> bit & 1);
  }
  EXPECT_GT(steps.size(), 250U);
  // Eight standard deviations.
  for (const int count : ones) EXPECT_NEAR(count, 128, 64);
}

}  // namespace
}  // namespace urnic::verbs
