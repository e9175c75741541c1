// A program that ends with very many objects holds up neither the daemon nor its peers.
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sys/resource.h>

#include <list>

#include "child.h"
#include "raw_commands.h"

namespace urnic::verbs {
namespace {

TEST(MassExit, OfContextsLeavesTheDaemonServing) {
  constexpr uint64_t kContexts = 1200;
  const auto in_use = [](const char* kind) -> uint64_t {
    return ask_json({{"command", "usage"}}).at(kind);
  };
  const uint64_t before = in_use("contexts");
  const Device local(device_name(0));
  const Device remote(device_name(1));
  const Connection connection(local, remote);
  {
    const Child child([] {
      rlimit files{};
      ::getrlimit(RLIMIT_NOFILE, &files);
      files.rlim_cur = files.rlim_max;
      ::setrlimit(RLIMIT_NOFILE, &files);
      std::list<Device> devices;
      for (uint64_t i = 0; i < kContexts; ++i) {
        const Device& device = devices.emplace_back(device_name(0));
        std::ignore = device.qp(IBV_QPT_RC, device.cq(1).release(), {1, 1, 1, 1}).release();
      }
      ::raise(SIGSTOP);
    });
    child.await_stop();
    ASSERT_EQ(in_use("contexts"), before + 2 + kContexts);
  }
  EXPECT_TRUE(eventually([&] {
    EXPECT_EQ(connection.run(Request(IBV_WR_RDMA_WRITE)), IBV_WC_SUCCESS);
    return in_use("contexts") == before + 2;
  }));
  EXPECT_EQ(in_use("qps"), 2);
}

/// One side of many rdma_cm connections. It takes each next step as an event calls for it.
class ManyConnections {
 public:
  ManyConnections() : channel_(rdma_create_event_channel()) {
    if (channel_ == nullptr) must(errno);
  }
  ManyConnections(const ManyConnections&) = delete;
  ManyConnections& operator=(const ManyConnections&) = delete;
  ~ManyConnections() {
    for (rdma_cm_id* id : ids_) {
      if (id->qp != nullptr) rdma_destroy_qp(id);
      rdma_destroy_id(id);
    }
    rdma_destroy_event_channel(channel_);
  }

  void listen() {
    rdma_cm_id* id = new_id();
    sockaddr_in address = address_of_device(1);
    check(rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&address)));
    check(rdma_listen(id, 16));
  }
  void connect() {
    sockaddr_in own = address_of_device(0, 0);
    sockaddr_in peer = address_of_device(1);
    check(rdma_resolve_addr(new_id(), reinterpret_cast<sockaddr*>(&own),
                            reinterpret_cast<sockaddr*>(&peer), 10000));
  }
  void await(rdma_cm_event_type type) {
    while (step() != type) {
    }
  }

 private:
  static void check(int result) { must(result == 0 ? 0 : errno); }
  static sockaddr_in address_of_device(int device, uint16_t port = 7471) {
    return {AF_INET, htons(port), {::inet_addr(ip_address(device))}};
  }

  rdma_cm_id* new_id() {
    check(rdma_create_id(channel_, &ids_.emplace_back(), nullptr, RDMA_PS_TCP));
    return ids_.back();
  }

  rdma_cm_event_type step() {
    rdma_cm_event* event = nullptr;
    if (!is_readable(channel_->fd)) must(ETIMEDOUT);
    check(rdma_get_cm_event(channel_, &event));
    rdma_cm_id* id = event->id;
    const rdma_cm_event_type type = event->event;
    rdma_ack_cm_event(event);
    if (type == RDMA_CM_EVENT_ADDR_RESOLVED) check(rdma_resolve_route(id, 10000));
    if (type != RDMA_CM_EVENT_ROUTE_RESOLVED && type != RDMA_CM_EVENT_CONNECT_REQUEST) return type;
    if (!cq_) cq_ = own(ibv_create_cq(id->verbs, 1, nullptr, nullptr, 0));
    ibv_qp_init_attr attributes{
        .send_cq = cq_.get(), .recv_cq = cq_.get(), .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    check(rdma_create_qp(id, nullptr, &attributes));
    rdma_conn_param parameters{};
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST) ids_.push_back(id);
    check((type == RDMA_CM_EVENT_CONNECT_REQUEST ? rdma_accept : rdma_connect)(id, &parameters));
    return type;
  }

  rdma_event_channel* channel_;
  Owned<ibv_cq> cq_;
  std::vector<rdma_cm_id*> ids_;
};

TEST(MassExit, OfConnectionsLosesNoDisconnectRequest) {
  // More than any one queue between the threads holds.
  constexpr int kConnections = 4000;
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe(ends.data()), 0);
  const abi::Fd may_connect(ends[0]);
  const abi::Fd listens(ends[1]);
  // It is forked first, since librdmacm keeps the devices that it has opened.
  std::optional<Child> child(std::in_place, [&] {
    if (!is_readable(may_connect.get())) must(ETIMEDOUT);
    ManyConnections client;
    for (int i = 0; i < kConnections; ++i) {
      client.connect();
      client.await(RDMA_CM_EVENT_ESTABLISHED);
    }
    ::pause();
  });
  ManyConnections server;
  server.listen();
  ASSERT_TRUE(abi::write_text(listens.get(), "\n"));
  for (int i = 0; i < kConnections; ++i) server.await(RDMA_CM_EVENT_ESTABLISHED);
  child.reset();
  for (int i = 0; i < kConnections; ++i) server.await(RDMA_CM_EVENT_DISCONNECTED);

  for (const nlohmann::json& device : ask_json({{"command", "stats"}})) {
    EXPECT_EQ(device.at("counters").at("drop_tx_overflow"), 0);
    EXPECT_EQ(device.at("counters").at("drop_rx_overflow"), 0);
  }
}

}  // namespace
}  // namespace urnic::verbs
