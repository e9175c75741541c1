// The commands behind rdma_cm, umad, sysfs and RDMA netlink.
#include <rdma/ib_user_mad.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_user_cm.h>

#include "abi/device_numbers.h"
#include "control_program.h"
#include "ctrl/netlink/message.h"
#include "ctrl/rdmacm/cm_address.h"
#include "mad/sa/sa_records.h"

namespace urnic::fuzz {
namespace {

constexpr uint16_t kCmPort = 7471;

/// Returns the size.
uint16_t put_address(__kernel_sockaddr_storage& storage, const wire::IpAddress& ip) {
  return ctrl::SocketAddress::of(ip, kCmPort).to_sockaddr(&storage);
}

template <typename Response>
Response response_in(const abi::CmCommand::Reply& reply) {
  return Input(reply.bytes).take<Response>();
}

/// The attributes of an nldev request. The third device does not exist.
ctrl::netlink::Attributes make_nldev_attributes(Input& input) {
  ctrl::netlink::Attributes attributes;
  if (input.below(4) != 1)
    attributes.u32(RDMA_NLDEV_ATTR_DEV_INDEX, abi::device_index(input.below(3)));
  for (unsigned count = input.below(4); count != 0; --count) {
    const auto type = input.pick<uint16_t>(
        {RDMA_NLDEV_ATTR_PORT_INDEX, RDMA_NLDEV_ATTR_CHARDEV_TYPE, RDMA_NLDEV_ATTR_RES_PDN,
         RDMA_NLDEV_ATTR_RES_CQN, RDMA_NLDEV_ATTR_RES_LQPN, RDMA_NLDEV_ATTR_RES_CM_IDN,
         RDMA_NLDEV_ATTR_RES_MRN, RDMA_NLDEV_ATTR_RES_CTXN, RDMA_NLDEV_ATTR_RES_SRQN,
         RDMA_NLDEV_ATTR_STAT_RES, RDMA_NLDEV_ATTR_DEV_INDEX});
    if (input.below(4) == 1) {
      attributes.bytes(type, input.bytes(input.below(9)));
    } else if (type == RDMA_NLDEV_ATTR_CHARDEV_TYPE) {
      attributes.text(type, input.pick({"uverbs", "umad", "rdma_cm", "issm", ""}));
    } else {
      // Ids are small, and the only port is 1.
      attributes.u32(type, input.byte() ^ 1U);
    }
  }
  return attributes;
}

}  // namespace

template <typename Command>
std::optional<abi::CmCommand::Reply> Program::call_cm(uint32_t code, Command command) {
  if (made_[abi::Op::kOpenCmChannel].empty()) call(abi::OpenCmChannel{});
  if (is_clumsy()) input_.damage_object(command);
  abi::CmCommand wrapped{handle(abi::Op::kOpenCmChannel), code, sizeof(command), UINT16_MAX};
  if (is_clumsy()) {
    wrapped.out = input_.byte();
    wrapped.has_null_pointer = input_.flag();
  }
  if (code == RDMA_USER_CM_CMD_MIGRATE_ID) wrapped.old_channel = handle(abi::Op::kOpenCmChannel);
  std::ranges::copy(abi::bytes_of(command), wrapped.bytes.begin());
  if constexpr (std::is_same_v<Command, rdma_ucm_set_option>) {
    ib_path_rec_data value{command.level == RDMA_OPTION_IB ? abi::kPrimaryPathFlags
                                                           : input_.byte()};
    if (command.level == RDMA_OPTION_IB) input_.damage_object(value.path_rec);
    std::memcpy(wrapped.option_value.data(), &value, sizeof(value));
  }
  return call_as_is(wrapped);
}

uint32_t Program::add_cm_id() {
  const auto space = input_.pick<uint16_t>({RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB});
  const auto reply = call_cm(RDMA_USER_CM_CMD_CREATE_ID,
                             rdma_ucm_create_id{.uid = 1, .ps = space, .qp_type = IBV_QPT_RC});
  return reply ? cm_ids_.emplace_back(response_in<uint32_t>(*reply)) : 0;
}

uint32_t Program::any_cm_id() {
  return cm_ids_.empty() ? add_cm_id() : cm_ids_.rbegin()[input_.below(cm_ids_.size())];
}

void Program::listen() {
  rdma_ucm_bind bind{add_cm_id()};
  bind.addr_size = put_address(
      bind.addr, address(input_.pick({"0.0.0.0", "::", "192.0.2.1", "2001:db8::2", "127.0.0.1"})));
  call_cm(RDMA_USER_CM_CMD_BIND, bind);
  if (!input_.flag()) call_cm(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{bind.id});
}

void Program::connect() {
  rdma_ucm_resolve_addr resolve{add_cm_id(), 1000};
  const bool ipv6 = input_.flag();
  if (input_.flag()) resolve.src_size = put_address(resolve.src_addr, device_address(1, ipv6));
  resolve.dst_size = put_address(resolve.dst_addr, device_address(input_.below(3), ipv6));
  call_cm(RDMA_USER_CM_CMD_RESOLVE_ADDR, resolve);
  call_cm(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{resolve.id, 1000});
  call_cm(RDMA_USER_CM_CMD_CONNECT,
          rdma_ucm_connect{{.qp_num = 0x11 + resolve.id, .valid = 1}, resolve.id});
}

void Program::take_cm_event() {
  const auto reply = call_cm(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{});
  if (reply && reply->size != 0) cm_ids_.push_back(response_in<rdma_ucm_event_resp>(*reply).id);
}

/// Takes no input, so that there is soon a request to answer.
void Program::call_self() {
  const Input rest = std::exchange(input_, Input({}));
  listen();
  connect();
  for (int event = 0; event < 3; ++event) take_cm_event();
  input_ = rest;
}

void Program::advance_cm_id() {
  const uint32_t id = any_cm_id();
  switch (input_.below(15)) {
    case 0:
      call_cm(RDMA_USER_CM_CMD_ACCEPT,
              rdma_ucm_accept{1, {.qp_num = 0x21 + id, .valid = !input_.flag()}, id});
      break;
    case 1: call_cm(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{id, input_.byte()}); break;
    case 2: call_cm(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{id}); break;
    case 3: call_cm(RDMA_USER_CM_CMD_NOTIFY, rdma_ucm_notify{id, IBV_EVENT_COMM_EST}); break;
    case 4: call_cm(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{0, id, input_.below(4)}); break;
    case 5:
      call_cm(RDMA_USER_CM_CMD_INIT_QP_ATTR, rdma_ucm_init_qp_attr{0, id, input_.below(4)});
      break;
    case 6:
      call_cm(RDMA_USER_CM_CMD_SET_OPTION,
              rdma_ucm_set_option{0, id, RDMA_OPTION_ID, input_.below(4), input_.pick({1U, 4U})});
      break;
    case 7: {
      rdma_ucm_join_mcast join{.id = id, .join_flags = input_.flag()};
      join.addr_size = put_address(join.addr, wire::IpAddress::from_gid(make_group().raw));
      call_cm(RDMA_USER_CM_CMD_JOIN_MCAST, join);
      break;
    }
    case 8: call_cm(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{0, input_.below(4)}); break;
    case 9: call_cm(RDMA_USER_CM_CMD_MIGRATE_ID, rdma_ucm_migrate_id{0, id}); break;
    case 10: call_cm(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{0, id}); break;
    case 11: call_cm(RDMA_USER_CM_CMD_QUERY_ROUTE, rdma_ucm_query{0, id}); break;
    case 12:
      call_cm(abi::kCmWriteEvent,
              abi::CmWriteEvent{id, 0, static_cast<uint32_t>(abi::CmEventType::kUser)});
      break;
    case 13:
      call_cm(RDMA_USER_CM_CMD_SET_OPTION,
              rdma_ucm_set_option{0, id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH,
                                  sizeof(ib_path_rec_data)});
      break;
    default: call_cm(input_.below(32), rdma_ucm_listen{id});
  }
}

void Program::send_mad() {
  if (made_[abi::Op::kOpenMadPort].empty()) call(abi::OpenMadPort{device_});
  const abi::Handle port = handle(abi::Op::kOpenMadPort);
  const uint8_t management_class =
      input_.pick<uint8_t>({mad::kClassSa, mad::kClassPerformance, mad::kClassCm, 0x30});
  if (!input_.flag()) call(abi::RegisterAgent{port, 1, management_class, 2, {input_.byte()}});

  ib_user_mad_hdr header{.id = handle(abi::Op::kRegisterAgent),
                         .timeout_ms = input_.byte(),
                         .qpn = htobe32(1),
                         .grh_present = input_.flag(),
                         .gid_index = 1};
  std::ranges::copy(device_address(input_.below(3), false).bytes, header.gid);
  mad::Message message = mad::sa_request(input_.below(32), input_.byte(), mad::PathRecord{});
  message.header().management_class = management_class;
  if (input_.flag()) message.write(sizeof(mad::Header), mad::RmppHeader{1, 1, 1});
  abi::SendMad command{port, input_.pick({320U, 1000U, 100U, 8128U})};
  std::ranges::copy(message.bytes,
                    std::ranges::copy(abi::bytes_of(header), command.bytes.begin()).out);
  call(command);
}

void Program::send_netlink_request() {
  const uint32_t operation =
      input_.flag()
          ? input_.below(RDMA_NLDEV_NUM_OPS + 1)
          : input_.pick<uint32_t>({RDMA_NLDEV_CMD_GET, RDMA_NLDEV_CMD_PORT_GET,
                                   RDMA_NLDEV_CMD_GET_CHARDEV, RDMA_NLDEV_CMD_STAT_GET,
                                   RDMA_NLDEV_CMD_RES_GET, RDMA_NLDEV_CMD_RES_PD_GET,
                                   RDMA_NLDEV_CMD_RES_CQ_GET, RDMA_NLDEV_CMD_RES_QP_GET,
                                   RDMA_NLDEV_CMD_RES_CM_ID_GET, RDMA_NLDEV_CMD_RES_MR_GET,
                                   RDMA_NLDEV_CMD_RES_CTX_GET, RDMA_NLDEV_CMD_RES_SRQ_GET});
  const ctrl::netlink::Attributes attributes = make_nldev_attributes(input_);
  const wire::Bytes body = attributes.encoded();
  abi::NetlinkRequest command{.port_id = 1, .kernel_has_rdma = input_.flag(), .pid = ::getpid()};

  nlmsghdr header{static_cast<uint32_t>(sizeof(nlmsghdr) + body.size()),
                  static_cast<uint16_t>(RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, operation)),
                  input_.pick<uint16_t>({NLM_F_REQUEST | NLM_F_DUMP, NLM_F_REQUEST,
                                         NLM_F_REQUEST | NLM_F_ACK, NLM_F_ACK})};
  if (is_clumsy()) {
    const uint32_t room = command.message.size();
    header.nlmsg_len = input_.pick({header.nlmsg_len - 1 - input_.below(16), header.nlmsg_len + 1,
                                    room, room + 1, UINT32_MAX});
  }
  const auto first = std::ranges::copy(abi::bytes_of(header), command.message.begin()).out;
  std::ranges::copy(body, first);
  if (is_clumsy()) {
    // An attribute starts with its length.
    const auto length = input_.pick<uint16_t>({0, 3, 4, 7, 1008, 1009, UINT16_MAX});
    std::ranges::copy(abi::bytes_of(length),
                      first + size_t{NLA_ALIGNTO} * input_.below(body.size() / NLA_ALIGNTO + 1));
  }
  call(command);
}

void Program::match_address() {
  abi::MatchAddress command{};
  const unsigned device = input_.below(3);
  std::ranges::copy(device_address(device, input_.flag()).bytes, command.address.raw);
  call(command);
}

void Program::call_management() {
  using enum abi::Op;
  switch (input_.below(19)) {
    case 0: listen(); break;
    case 1: connect(); break;
    case 2:
    case 3: take_cm_event(); break;
    case 10: call_self(); break;
    case 4: call(abi::OpenCmChannel{}); break;
    case 5: call(abi::CloseFile{handle(input_.pick({kOpenCmChannel, kOpenMadPort}))}); break;
    case 6:
    case 7: send_mad(); break;
    case 8: call(abi::UnregisterAgent{handle(kOpenMadPort), handle(kRegisterAgent)}); break;
    case 9: {
      abi::LookUpFile command{.options = input_.pick({0U, 1U, 2U, 3U})};
      const std::string path =
          std::string("/sys/class/infiniband") +
          input_.pick({"", "_mad/umad63", "/urnic0/ports/1/gids/1", "/urnic1/ports/1/state",
                       "/urnic0/ports/1/gid_attrs/types/9", "/urnic0/ports/1/hw_counters",
                       "/urnic0/ports/1/counters/port_rcv_data",
                       "_verbs/uverbs8192/device/../../..", "/urnic1/subsystem/urnic0/fw_ver/"});
      path.copy(command.path.data(), command.path.size());
      call(command);
      break;
    }
    case 16:
    case 17: send_netlink_request(); break;
    case 18: match_address(); break;
    default: advance_cm_id();
  }
}

}  // namespace urnic::fuzz
