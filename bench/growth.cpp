// Makes COUNT objects of one kind and frees them. For each it prints the CPU time that this took,
// in the program and the daemon together, and the bytes by which the daemon's private memory grew.

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sys/socket.h>

#include <fstream>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "device.h"

namespace bench {
namespace {

/// Makes the nth object, and returns what frees it.
using Make = std::function<std::function<int()>(uint32_t)>;

template <typename Object>
Object* made(Object* object) {
  check(object != nullptr, "make an object");
  return object;
}

ibv_qp* make_qp(const Device& device, ibv_cq* cq, ibv_qp_type type) {
  ibv_qp_init_attr init{.send_cq = cq, .recv_cq = cq, .cap = {16, 16, 1, 1}, .qp_type = type};
  return made(ibv_create_qp(device.pd, &init));
}

ibv_cq* make_cq(const Device& device) {
  return made(ibv_create_cq(device.context, 16, nullptr, nullptr, 0));
}

Make clients(const Device& /*device*/) {
  return [](uint32_t) {
    const Device client("urnic0");
    make_qp(client, make_cq(client), IBV_QPT_RC);
    return [client] { return ibv_close_device(client.context); };
  };
}

Make qps(const Device& device) {
  return [&device, cq = make_cq(device)](uint32_t) {
    return std::bind_front(ibv_destroy_qp, make_qp(device, cq, IBV_QPT_RC));
  };
}

Make regions(const Device& device) {
  return [&device](uint32_t) {
    constexpr size_t kBytes = 4096;
    void* memory = made(std::aligned_alloc(kBytes, kBytes));
    return std::bind_front(ibv_dereg_mr,
                           made(ibv_reg_mr(device.pd, memory, kBytes, IBV_ACCESS_LOCAL_WRITE)));
  };
}

Make rules(const Device& device) {
  return [qp = make_qp(device, make_cq(device), IBV_QPT_RAW_PACKET)](uint32_t number) {
    struct {
      ibv_flow_attr head{.num_of_specs = 1, .port = kPort};
      ibv_flow_spec_ipv4 spec{.type = IBV_FLOW_SPEC_IPV4, .size = sizeof(spec)};
    } rule;
    rule.head.size = sizeof(rule);
    rule.spec.val.dst_ip = number;
    rule.spec.mask.dst_ip = UINT32_MAX;
    return [flow = made(ibv_create_flow(qp, &rule.head))] { return ibv_destroy_flow(flow); };
  };
}

rdma_cm_id* await_event(rdma_event_channel* channel, rdma_cm_event_type wanted) {
  rdma_cm_event* event = nullptr;
  check(rdma_get_cm_event(channel, &event) == 0, "get an event");
  if (event->event != wanted) fail("connect", rdma_event_str(event->event));
  rdma_cm_id* id = event->id;
  rdma_ack_cm_event(event);
  return id;
}

/// They have no QPs. The server leaves the events of their ending unread, which is the worst case.
Make connections(const Device& device) {
  rdma_event_channel* server = made(rdma_create_event_channel());
  rdma_event_channel* client = made(rdma_create_event_channel());
  sockaddr_in address{.sin_family = AF_INET};
  const ibv_gid gid = device.gid(1);
  std::memcpy(&address.sin_addr, &gid.raw[12], sizeof(address.sin_addr));
  rdma_cm_id* listener = nullptr;
  check(rdma_create_id(server, &listener, nullptr, RDMA_PS_TCP) == 0 &&
            rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&address)) == 0 &&
            rdma_listen(listener, 1) == 0,
        "listen");
  address.sin_port = rdma_get_src_port(listener);
  return [=](uint32_t number) mutable {
    rdma_cm_id* id = nullptr;
    check(rdma_create_id(client, &id, nullptr, RDMA_PS_TCP) == 0 &&
              rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&address), 2000) == 0 &&
              rdma_resolve_route(await_event(client, RDMA_CM_EVENT_ADDR_RESOLVED), 2000) == 0,
          "resolve");
    rdma_conn_param parameters{.qp_num = 2 * number + 0x100};
    check(rdma_connect(await_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED), &parameters) == 0,
          "connect");
    ++parameters.qp_num;
    check(rdma_accept(await_event(server, RDMA_CM_EVENT_CONNECT_REQUEST), &parameters) == 0 &&
              rdma_establish(await_event(client, RDMA_CM_EVENT_CONNECT_RESPONSE)) == 0,
          "accept");
    await_event(server, RDMA_CM_EVENT_ESTABLISHED);
    return [=] { return rdma_disconnect(id) | rdma_destroy_id(id); };
  };
}

pid_t daemon_of(const Device& device) {
  ucred daemon{};
  socklen_t size = sizeof(daemon);
  check(::getsockopt(device.context->cmd_fd, SOL_SOCKET, SO_PEERCRED, &daemon, &size) == 0,
        "find the daemon");
  return daemon.pid;
}

double cpu_microseconds(pid_t daemon) {
  double sum = 0;
  for (const pid_t process : {0, daemon}) {
    clockid_t clock = 0;
    timespec time{};
    check_status(::clock_getcpuclockid(process, &clock), "find a CPU clock");
    check(::clock_gettime(clock, &time) == 0, "read a CPU clock");
    sum += static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) / 1e3;
  }
  return sum;
}

double private_bytes(pid_t daemon) {
  std::ifstream status("/proc/" + std::to_string(daemon) + "/status");
  for (std::string word; status >> word && word != "RssAnon:";) {
  }
  double kib = 0;
  check(static_cast<bool>(status >> kib), "read the daemon's status");
  return kib * 1024;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  const std::map<std::string, Make (*)(const Device&)> kinds{{"clients", clients},
                                                             {"qps", qps},
                                                             {"regions", regions},
                                                             {"rules", rules},
                                                             {"connections", connections}};
  constexpr const char* kUsage = "clients|qps|regions|rules|connections COUNT";
  const bool has_kind = argc > 1 && kinds.contains(argv[1]);
  const double count = positive_argument(has_kind ? argc - 1 : 0, argv + 1, kUsage);
  raise_descriptor_limit();

  const Device device("urnic0");
  const Make make = kinds.at(argv[1])(device);
  std::vector<std::function<int()>> frees;
  frees.reserve(count);
  const pid_t daemon = daemon_of(device);
  const double before = private_bytes(daemon);
  const double start = cpu_microseconds(daemon);
  for (uint32_t number = 0; number < count; ++number) frees.push_back(make(number));
  const double middle = cpu_microseconds(daemon);
  const double bytes = private_bytes(daemon) - before;
  for (const auto& free_one : frees) check(free_one() == 0, "free an object");
  std::printf("%.0f %s: %.0f us to make, %.0f us to free, %.0f bytes\n", count, argv[1],
              (middle - start) / count, (cpu_microseconds(daemon) - middle) / count, bytes / count);
}
