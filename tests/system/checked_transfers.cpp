// Moves data between two devices by every RC, UC and UD operation, and checks each byte, which
// stock programs do not do for READ, WRITE and atomics. The client asks and the server answers.
//
//   checked_transfers DEVICE GID_INDEX TCP_PORT lossless|lossy [SERVER_IPV4]
//
// Both ends work out the same plan, and from it what their own memory must hold afterwards.

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {

constexpr uint32_t kDepth = 256;
constexpr uint32_t kQkey = 0x1234;
constexpr uint32_t kGrhBytes = 40;
constexpr uint32_t kMemoryBytes = 2U << 20;
constexpr uint32_t kFirstPsn = 0xffff00;  // so that PSNs wrap
constexpr uint8_t kReadsInFlight = 8;
constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                        IBV_ACCESS_REMOTE_ATOMIC;
constexpr unsigned kPatienceSeconds = 100;
/// Above 32 bits, and with no two bytes alike.
constexpr uint64_t kAddend = 0x0102030405060708;

using Memory = std::vector<uint8_t>;

void require(bool holds, const std::string& what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s (errno %d)\n", what.c_str(), errno);
  std::_Exit(1);
}

template <typename Object>
Object* made(Object* object, const std::string& what) {
  require(object != nullptr, what);
  return object;
}

Memory noise(uint64_t state) {
  Memory memory(kMemoryBytes);
  for (size_t i = 0; i < memory.size(); i += sizeof(state)) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    const uint64_t word = state ^ state >> 32;
    std::memcpy(&memory[i], &word, sizeof(word));
  }
  return memory;
}

/// One work request. It has the same offset in both memories, with untouched bytes around it.
struct Transfer {
  ibv_wr_opcode opcode;
  uint32_t offset;
  uint32_t length;
  uint64_t compare_or_add = 0;
  uint64_t swap = 0;

  [[nodiscard]] bool is_send() const {
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
  }
  [[nodiscard]] bool takes_receive() const {
    return is_send() || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  }
};

struct Plan {
  Plan(ibv_qp_type type, bool is_lossy) {
    std::vector<ibv_wr_opcode> opcodes{IBV_WR_SEND_WITH_IMM};
    std::vector<uint32_t> lengths{1, 2, 3, 5, 61, 255, 257, 1021, 1023, 1024};
    if (type != IBV_QPT_UD) {
      opcodes.push_back(IBV_WR_RDMA_WRITE_WITH_IMM);
      lengths.insert(lengths.end(), {1025, 2050, 4099});
    }
    if (type == IBV_QPT_RC) {
      opcodes.insert(opcodes.end(), {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ});
      lengths.insert(lengths.end(), {0, 65537, 270001});
    }
    for (int round = 0; round < (type == IBV_QPT_RC ? 1 : 3); ++round) {
      for (const uint32_t length : lengths) {
        for (const ibv_wr_opcode opcode : opcodes) {
          // Linux 6.12's rxe forgets the key of an empty READ, and so drops its retry.
          if (is_lossy && opcode == IBV_WR_RDMA_READ && length == 0) continue;
          add_copy(opcode, length);
        }
      }
    }
    for (int round = 0; round < (type == IBV_QPT_RC ? 20 : 0); ++round) add_atomics();
  }

  void add_copy(ibv_wr_opcode opcode, uint32_t length) {
    const uint32_t offset = (end + kGrhBytes + 8) | 1;
    end = offset + length;
    transfers.push_back({opcode, offset, length});
    const bool reads = opcode == IBV_WR_RDMA_READ;
    std::copy_n(&(reads ? server : client)[offset], length, &(reads ? client : server)[offset]);
  }

  /// All act on the server's first word, so one that runs twice or out of order shows.
  void add_atomics() {
    uint64_t word = 0;
    std::memcpy(&word, server.data(), sizeof(word));
    const auto add = [&](ibv_wr_opcode opcode, uint64_t operand, uint64_t swap, uint64_t result) {
      const uint32_t offset = (end + 16) & ~7U;
      end = offset + sizeof(word);
      transfers.push_back({opcode, offset, sizeof(word), operand, swap});
      std::memcpy(&client[offset], &word, sizeof(word));
      word = result;
    };
    add(IBV_WR_ATOMIC_FETCH_AND_ADD, kAddend, 0, word + kAddend);
    add(IBV_WR_ATOMIC_CMP_AND_SWP, word, word * 3, word * 3);
    add(IBV_WR_ATOMIC_CMP_AND_SWP, word + 1, 0, word);
    std::memcpy(server.data(), &word, sizeof(word));
  }

  std::vector<Transfer> transfers;
  // As they must be at the end.
  Memory client = noise(1);
  Memory server = noise(2);
  uint32_t end = sizeof(uint64_t);
};

struct Session {
  template <typename Message>
  [[nodiscard]] Message exchange(Message message) const {
    require(write(socket, &message, sizeof(message)) == sizeof(message) &&
                recv(socket, &message, sizeof(message), MSG_WAITALL) == sizeof(message),
            "hearing from the other end");
    return message;
  }
  void meet() const { require(exchange('.') == '.', "staying in step"); }

  ibv_pd* pd;
  uint8_t gid_index;
  bool is_lossy;
  bool is_client;
  int socket;
};

/// One end of one queue pair.
class End {
 public:
  End(const Session& session, ibv_qp_type type)
      : session_(session),
        type_(type),
        plan_(type, session.is_lossy),
        memory_(noise(session.is_client ? 1 : 2)) {
    ibv_context* context = session.pd->context;
    region_ = made(ibv_reg_mr(session.pd, memory_.data(), memory_.size(), kAccess), "ibv_reg_mr");
    cq_ = made(ibv_create_cq(context, kDepth, nullptr, nullptr, 0), "ibv_create_cq");
    ibv_qp_init_attr init{.send_cq = cq_,
                          .recv_cq = cq_,
                          .cap = {kDepth, kDepth, 1, 1},
                          .qp_type = type,
                          .sq_sig_all = 1};
    qp_ = made(ibv_create_qp(session.pd, &init), "ibv_create_qp");
    Card card{.address = address_of(0), .rkey = region_->rkey, .qp_number = qp_->qp_num};
    require(ibv_query_gid(context, 1, session.gid_index, &card.gid) == 0, "ibv_query_gid");
    peer_ = session.exchange(card);
    connect();
  }

  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End() {
    ibv_destroy_qp(qp_);
    ibv_destroy_cq(cq_);
    ibv_dereg_mr(region_);
    if (handle_ != nullptr) ibv_destroy_ah(handle_);
  }

  void ask() {
    session_.meet();
    for (uint32_t id = 0; id < plan_.transfers.size(); ++id) post(id);
    for (uint32_t id = 0; id < plan_.transfers.size(); ++id) {
      require(await_completion().wr_id == id, "completing in order");
    }
    require_same(plan_.client);
    session_.meet();
  }

  void answer() {
    std::vector<uint32_t> awaited;
    for (uint32_t id = 0; id < plan_.transfers.size(); ++id) {
      if (plan_.transfers[id].takes_receive()) awaited.push_back(id);
    }
    // After a loss a message takes an earlier one's receive, so all are alike and out of the way.
    const bool may_lose = session_.is_lossy && type_ != IBV_QPT_RC;
    constexpr uint32_t kSpareBytes = 8192;
    for (const uint32_t id : awaited) {
      const Transfer& transfer = plan_.transfers[id];
      post_receive(may_lose ? kMemoryBytes / 2 + id * kSpareBytes : transfer.offset,
                   may_lose ? kSpareBytes / 2 + 8 : transfer.length);
    }
    session_.meet();
    session_.meet();

    auto next = awaited.begin();
    ibv_wc completion{};
    for (size_t count = 0; next != awaited.end(); ++count, ++next) {
      if (!may_lose || count < awaited.size() / 2) {
        completion = await_completion();
      } else if (!poll(completion)) {
        break;
      }
      if (may_lose) next = std::find(next, awaited.end(), ntohl(completion.imm_data));
      require(next != awaited.end(), "arriving once and in order");
      check_receive(*next, completion);
    }
    if (!may_lose) require_same(plan_.server);
  }

 private:
  struct Card {
    ibv_gid gid;
    uint64_t address;
    uint32_t rkey;
    uint32_t qp_number;
  };

  [[nodiscard]] uint64_t address_of(uint32_t offset) const {
    return reinterpret_cast<uint64_t>(&memory_[offset]);
  }
  [[nodiscard]] uint32_t header_bytes() const { return type_ == IBV_QPT_UD ? kGrhBytes : 0; }

  void connect() {
    ibv_qp_attr attributes{
        .path_mtu = IBV_MTU_1024,
        .qkey = kQkey,
        .rq_psn = kFirstPsn,
        .sq_psn = kFirstPsn,
        .dest_qp_num = peer_.qp_number,
        .qp_access_flags = kAccess,
        .ah_attr = {.grh = {.dgid = peer_.gid, .sgid_index = session_.gid_index, .hop_limit = 64},
                    .is_global = 1,
                    .port_num = 1},
        .max_rd_atomic = kReadsInFlight,
        .max_dest_rd_atomic = kReadsInFlight,
        .min_rnr_timer = 12,
        .port_num = 1,
        .timeout = 15,
        .retry_cnt = 7,
        .rnr_retry = 7};
    const auto move_to = [&](ibv_qp_state state, int mask, int rc_mask) {
      attributes.qp_state = state;
      errno = ibv_modify_qp(qp_, &attributes,
                            IBV_QP_STATE | mask | (type_ == IBV_QPT_RC ? rc_mask : 0));
      require(errno == 0, "moving to state " + std::to_string(state));
    };
    const bool is_ud = type_ == IBV_QPT_UD;
    move_to(IBV_QPS_INIT,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS), 0);
    move_to(IBV_QPS_RTR, is_ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN,
            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    if (is_ud) handle_ = made(ibv_create_ah(session_.pd, &attributes.ah_attr), "ibv_create_ah");
  }

  void post(uint32_t id) {
    const Transfer& transfer = plan_.transfers[id];
    ibv_sge sge{address_of(transfer.offset), transfer.length, region_->lkey};
    ibv_send_wr work{.wr_id = id,
                     .sg_list = &sge,
                     .num_sge = transfer.length != 0 ? 1 : 0,
                     .opcode = transfer.opcode};
    work.imm_data = htonl(id);
    if (type_ == IBV_QPT_UD) {
      work.wr.ud = {handle_, peer_.qp_number, kQkey};
    } else if (transfer.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ||
               transfer.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
      work.wr.atomic = {peer_.address, transfer.compare_or_add, transfer.swap, peer_.rkey};
    } else {
      work.wr.rdma = {peer_.address + transfer.offset, peer_.rkey};
    }
    ibv_send_wr* refused = nullptr;
    require(ibv_post_send(qp_, &work, &refused) == 0, "ibv_post_send");
  }

  /// Its id is where the payload goes.
  void post_receive(uint32_t offset, uint32_t length) {
    ibv_sge sge{address_of(offset - header_bytes()), length + header_bytes(), region_->lkey};
    ibv_recv_wr work{.wr_id = offset, .sg_list = &sge, .num_sge = length != 0 ? 1 : 0};
    ibv_recv_wr* refused = nullptr;
    require(ibv_post_recv(qp_, &work, &refused) == 0, "ibv_post_recv");
  }

  bool poll(ibv_wc& completion) {
    if (ibv_poll_cq(cq_, 1, &completion) != 1) return false;
    require(completion.status == IBV_WC_SUCCESS, "work " + std::to_string(completion.wr_id) + ": " +
                                                     ibv_wc_status_str(completion.status));
    return true;
  }

  ibv_wc await_completion() {
    ibv_wc completion{};
    while (!poll(completion)) usleep(1000);
    return completion;
  }

  void check_receive(uint32_t id, const ibv_wc& completion) {
    const Transfer& transfer = plan_.transfers[id];
    const std::string of = " of transfer " + std::to_string(id);
    require(completion.opcode == (transfer.is_send() ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM),
            "the opcode" + of);
    require(completion.byte_len == header_bytes() + transfer.length, "the length" + of);
    const bool has_immediate = (completion.wc_flags & IBV_WC_WITH_IMM) != 0;
    require(transfer.opcode == IBV_WR_SEND ? !has_immediate
                                           : has_immediate && ntohl(completion.imm_data) == id,
            "the immediate" + of);
    require(type_ != IBV_QPT_UD || completion.src_qp == peer_.qp_number, "the source" + of);
    const uint8_t* data = &memory_[transfer.is_send() ? completion.wr_id : transfer.offset];
    require(std::memcmp(data, &plan_.server[transfer.offset], transfer.length) == 0,
            "the data" + of);
    // The IP header in front of a datagram is not part of the plan.
    std::copy_n(data - header_bytes(), header_bytes(),
                &plan_.server[transfer.offset - header_bytes()]);
  }

  void require_same(const Memory& expected) const {
    if (memory_ == expected) return;
    const auto at = std::mismatch(memory_.begin(), memory_.end(), expected.begin()).first;
    require(false, "the byte at offset " + std::to_string(at - memory_.begin()));
  }

  const Session& session_;
  ibv_qp_type type_;
  Plan plan_;
  Memory memory_;
  ibv_mr* region_;
  ibv_cq* cq_;
  ibv_qp* qp_;
  ibv_ah* handle_ = nullptr;
  Card peer_{};
};

ibv_pd* open_domain(const std::string& name) {
  ibv_device** device = made(ibv_get_device_list(nullptr), "listing devices");
  while (name != ibv_get_device_name(made(*device, "finding " + name))) ++device;
  return made(ibv_alloc_pd(made(ibv_open_device(*device), "opening " + name)), "ibv_alloc_pd");
}

/// Waits for a client if `server` is null.
int open_socket(uint16_t port, const char* server) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port)};
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  if (server == nullptr) {
    require(bind(fd, generic, sizeof(address)) == 0 && listen(fd, 1) == 0, "listening");
    return accept(fd, nullptr, nullptr);
  }
  require(inet_pton(AF_INET, server, &address.sin_addr) == 1 &&
              connect(fd, generic, sizeof(address)) == 0,
          "connecting");
  return fd;
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 5 || argc == 6, "give DEVICE GID_INDEX TCP_PORT lossless|lossy [SERVER_IPV4]");
  alarm(kPatienceSeconds);
  const Session session{.pd = open_domain(argv[1]),
                        .gid_index = static_cast<uint8_t>(std::stoi(argv[2])),
                        .is_lossy = std::string(argv[4]) == "lossy",
                        .is_client = argc == 6,
                        .socket = open_socket(std::stoi(argv[3]), argv[5])};
  for (const auto& [type, name] :
       {std::pair(IBV_QPT_RC, "RC"), {IBV_QPT_UC, "UC"}, {IBV_QPT_UD, "UD"}}) {
    End end(session, type);
    session.is_client ? end.ask() : end.answer();
    session.meet();
    std::printf("%s checked\n", name);
    std::fflush(stdout);
  }
}
