// Garbage in send and receive entries and in the records of work and completion queues. Another
// program on the same two devices must not notice.
#include "live_pair.h"

namespace urnic::fuzz {
namespace {

/// A program with memory of its own on each device, which copies some of it across.
class Bystander {
 public:
  explicit Bystander(LivePair& pair) : from_(pair.end(false).host), to_(pair.end(true).host) {
    from_.end->connect(*to_.end);
    to_.end->connect(*from_.end);
    pair.foreign_key = to_.key;
  }

  void check(LivePair& pair) {
    require(from_.memory->bytes == from_.before && to_.memory->bytes == to_.before,
            "a program cannot write to another's memory");
    from_.end->post(
        {.opcode = IBV_WR_RDMA_WRITE, .list = {{0, kBytes, from_.key}}, .rkey = to_.key});
    for (int round = 0; !from_.end->send_cq.ring.is_ready(0); ++round) {
      require(round < 1000, "a program cannot hold up another");
      pair.exchange();
      if (round % 8 == 7) pair.run_next_timer();
    }
    require(from_.end->send_cq.ring.entry(0).status == IBV_WC_SUCCESS &&
                to_.memory->bytes == from_.before,
            "a program cannot spoil another's transfer");
  }

 private:
  static constexpr uint32_t kBytes = 2048;

  struct Side {
    explicit Side(test::Host& host)
        : memory(std::make_shared<test::Memory>(kBytes, host.key)), before(memory->bytes) {
      const auto pd =
          std::make_shared<transport::ProtectionDomain>(transport::ProtectionDomain{memory});
      key = host.add_key({pd, 0, kBytes, 0, test::kAllAccess});
      const auto usual = std::exchange(host.pd, pd);
      end.emplace(host, test::Options{.cq_entries = 2, .queue_depth = 1});
      host.pd = usual;
    }

    std::shared_ptr<test::Memory> memory;
    Data before;
    uint32_t key;
    std::optional<test::Endpoint> end;
  };

  Side from_;
  Side to_;
};

void scribble_on(Input& input, std::atomic<uint32_t>& count) {
  count = input.flag() ? input.take<uint32_t>() : count + input.take<int8_t>();
}

void scribble_on_records(Input& input, test::Endpoint& end) {
  test::Cq& cq = input.flag() ? end.send_cq : end.receive_cq;
  const unsigned target = input.below(4);
  if (target == 0) {
    scribble_on(input, cq.ring.record().polled);
  } else if (target == 1) {
    cq.arm(input.take<abi::Arming>());
  } else if (target == 2 ? end.options.type != IBV_QPT_XRC_RECV : end.receives != nullptr) {
    abi::QueueRecord& record = target == 2 ? end.ring.record() : end.receives->ring.record();
    scribble_on(input, *input.pick({&record.posted, &record.wants_doorbell, &record.taken}));
  }
  end.qp->ring_doorbell();
}

}  // namespace

void fuzz_queues(Input input) {
  LivePair pair(input);
  Bystander bystander(pair);
  // The daemon reads an entry again to resend or complete it, so old ones are damaged too.
  std::vector<wire::MutableBytes> entries{{}};
  while (!input.empty()) {
    const unsigned step = input.below(16);
    test::Endpoint& end = pair.end(step % 2 != 0);
    switch (step / 2) {
      case 0: pair.act(); break;
      case 1: input.damage(entries.emplace_back(pair.post_send(end))); break;
      case 2: input.damage(entries.emplace_back(pair.post_receive(end))); break;
      case 3: input.damage(entries[input.below(entries.size())]); break;
      case 4: scribble_on_records(input, end); break;
      case 5: pair.receive(step % 2 == 0, pair.transmit(step % 2 != 0, 1 + input.below(4))); break;
      default: pair.exchange();
    }
  }
  bystander.check(pair);
}

}  // namespace urnic::fuzz
