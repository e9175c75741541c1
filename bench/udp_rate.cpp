// The kernel's side of vxlan_rate: the same payloads between two UDP sockets on loopback, with a
// thread for each, in batches of the same size. Prints millions of datagrams received a second.

#include <sys/socket.h>

#include <thread>

#include "program.h"
#include "vxlan_flows.h"

namespace bench {
namespace {

struct Messages {
  explicit Messages(std::vector<VxlanPayload> contents)
      : payloads(std::move(contents)), pieces(payloads.size()), headers(payloads.size()) {
    for (size_t i = 0; i < payloads.size(); ++i) {
      pieces[i] = {&payloads[i], sizeof(VxlanPayload)};
      headers[i].msg_hdr = {.msg_iov = &pieces[i], .msg_iovlen = 1};
    }
  }

  std::vector<VxlanPayload> payloads;
  std::vector<iovec> pieces;
  std::vector<mmsghdr> headers;
};

std::array<int, 2> connected_sockets() {
  const int receiver = socket(AF_INET, SOCK_DGRAM, 0);
  const int sender = socket(AF_INET, SOCK_DGRAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  const int buffer_bytes = 4 << 20;
  check(receiver >= 0 && sender >= 0 && bind(receiver, generic, size) == 0 &&
            getsockname(receiver, generic, &size) == 0 && connect(sender, generic, size) == 0 &&
            setsockopt(receiver, SOL_SOCKET, SO_RCVBUF, &buffer_bytes, sizeof(buffer_bytes)) == 0,
        "connect two UDP sockets on loopback");
  return {receiver, sender};
}

void send_until_stopped(const std::stop_token& stop, int sender) {
  Messages flows(vxlan_flows());
  for (size_t next = 0; !stop.stop_requested(); next = (next + kBatch) % kFlows) {
    check(sendmmsg(sender, &flows.headers[next], kBatch, 0) > 0, "send");
  }
}

size_t receive_batch(int receiver, Messages& batch, int flags) {
  const int count = recvmmsg(receiver, batch.headers.data(), kBatch, flags, nullptr);
  if (count < 0 && errno == EAGAIN) return 0;
  check(count > 0, "receive");
  for (int i = 0; i < count; ++i) {
    if (batch.payloads[i].rule() >= kRules) fail("go on", "a datagram is of no known flow");
  }
  return count;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  const double seconds = positive_argument(argc, argv, "SECONDS");
  const std::array<int, 2> sockets = connected_sockets();
  const std::jthread sending(send_until_stopped, sockets[1]);
  Messages batch{std::vector<VxlanPayload>(kBatch)};

  // Polling spares the sender the wake-ups, but contends for the queue. The kernel gets the better.
  double best = 0;
  for (const int flags : {MSG_DONTWAIT, MSG_WAITFORONE}) {
    best =
        std::max(best, rate_of(seconds, [&] { return receive_batch(sockets[0], batch, flags); }));
  }
  std::printf("rate %f\n", best / 1e6);
}
