// The commands behind the verbs, and garbage in the memory that goes with them.
#include <fcntl.h>
#include <sys/eventfd.h>

#include "abi/check_commands.h"
#include "abi/findings.h"
#include "control_program.h"

namespace urnic::fuzz {

using abi::Op;

namespace {

std::array<uint8_t, 8192> region_scratch;

/// The daemon is in this process, so what it copies must lie in the scratch bytes or be unmappable.
void keep_to_scratch(uint64_t& address, uint64_t& length) {
  if (address >> 63 != 0) return;
  const size_t offset = address % region_scratch.size();
  address = reinterpret_cast<uint64_t>(&region_scratch[offset]);
  length = std::min(length, region_scratch.size() - offset);
}

}  // namespace

void Program::open() {
  static uint64_t probe = 0x70726f6265;
  abi::Open command{.probe = {.value = probe}};
  ("urnic" + std::to_string(device_)).copy(command.device.data(), command.device.size());
  if (is_clumsy()) input_.damage_object(command);
  command.probe.address = reinterpret_cast<uint64_t>(&probe);
  call_as_is(command, std::array{doorbells_.file.get()});
  if (peer_ != nullptr && peer_->command_fd_ && input_.flag()) {
    call_as_is(abi::ImportContext{}, std::array{peer_->command_fd_.get()});
    for (const Op maker : {Op::kAllocPd, Op::kRegisterRegion, Op::kAllocDeviceMemory}) {
      made_[maker] = peer_->made_[maker];
    }
  } else {
    call_as_is(abi::ExportContext{});
  }
  call_as_is(abi::AddSegment{}, std::array{segment_.file.get()});
  call_as_is(abi::AllocPd{});
  call_as_is(abi::CreateCq{place(), 16});
}

abi::Placement Program::place() {
  const std::vector<abi::Created>& segments = made_[Op::kAddSegment];
  return {segments.empty() ? 0 : segments.front().handle, places_++ * kQueueBytes % kSegmentBytes};
}

ibv_ah_attr Program::make_path() {
  const bool ipv6 = input_.flag();
  ibv_ah_attr path{
      .grh = {.sgid_index = static_cast<uint8_t>(ipv6 ? 2 : 1)}, .is_global = 1, .port_num = 1};
  std::ranges::copy(device_address(input_.flag() ? 1 - device_ : device_, ipv6).bytes,
                    path.grh.dgid.raw);
  return path;
}

ibv_gid Program::make_group() {
  return std::bit_cast<ibv_gid>(address(input_.pick({"239.1.1.1", "ff0e::1"})));
}

abi::ExtentList Program::make_extents() {
  using Kind = abi::RegionExtent::Kind;
  abi::ExtentList list{input_.below(4)};
  uint64_t offset = 0;
  for (abi::RegionExtent& extent : std::span(list.extents).first(list.count)) {
    offset += input_.below(8);
    extent = {offset, input_.pick<uint64_t>({1, 4, 2048}), uint64_t{4} * input_.take<uint16_t>(),
              input_.pick({Kind::kShared, Kind::kCopied, Kind::kLost})};
    offset += extent.length;
  }
  if (is_clumsy()) input_.damage({reinterpret_cast<uint8_t*>(&list), 128});
  for (abi::RegionExtent& extent : list.extents) {
    if (extent.kind == Kind::kCopied) keep_to_scratch(extent.source, extent.length);
  }
  return list;
}

void Program::register_region(abi::Handle replaces) {
  abi::RegisterRegion command{.replaces = replaces,
                              .pd = handle(Op::kAllocPd),
                              .device_memory = input_.flag() ? handle(Op::kAllocDeviceMemory) : 0,
                              .access = 0x1f,
                              .length = region_scratch.size()};
  if (is_clumsy()) input_.damage_object(command);
  if (command.device_memory != 0 && command.replaces == 0) {
    command.length = input_.below(128);
  } else {
    keep_to_scratch(command.address, command.length);
  }
  if (input_.flag()) {
    call_as_is(command);
    return;
  }
  if (input_.below(4) == 1) {
    command.address = input_.take<uint16_t>();
    const auto reply = call_as_is(abi::RegisterFile{command}, std::array{segment_.file.get()});
    if (reply) made_[Op::kRegisterRegion].push_back(reply->created);
    return;
  }
  const auto reply = call_as_is(abi::RegisterExtents{command, make_extents()},
                                std::vector(input_.flag() ? 0 : 1, segment_.file.get()));
  if (reply) made_[Op::kRegisterRegion].push_back(reply->created);
}

void Program::set_extents() {
  const abi::Handle region = handle(input_.pick({Op::kRegisterRegion, Op::kAllocWindow}));
  const abi::SetExtents command{region, make_extents()};
  if (input_.flag()) {
    call_as_is(command, std::array{segment_.file.get()});
    return;
  }
  // This file may shrink under the daemon's mapping.
  const abi::Fd file(abi::checked(::memfd_create("fuzz", 0), "memfd_create"));
  abi::checked(::ftruncate(file.get(), kSegmentBytes), "ftruncate");
  call_as_is(command, std::array{file.get()});
  abi::checked(::ftruncate(file.get(), off_t{4} * input_.take<uint16_t>()), "ftruncate");
}

uint32_t Program::add_qp(ibv_qp_type type) {
  const auto qp = call(abi::CreateQp{.type = type,
                                     .cap = {4, 4, 2, 2, 64},
                                     .pd = handle(Op::kAllocPd),
                                     .xrcd = handle(Op::kOpenXrcd),
                                     .send_cq = handle(Op::kCreateCq),
                                     .receive_cq = handle(Op::kCreateCq),
                                     .srq = handle(Op::kCreateSrq),
                                     .send_memory = place(),
                                     .receive_memory = place()});
  if (!qp) return 0;
  connect_qp(qp->handle, type);
  return qp->number;
}

void Program::connect_qp(abi::Handle qp, ibv_qp_type type) {
  std::array<uint32_t, 3> masks{IBV_QP_PORT, 0, 0};
  if (type == IBV_QPT_UD) {
    masks = {IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN};
  } else if (type != IBV_QPT_RAW_PACKET) {
    masks = {IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
             IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, IBV_QP_SQ_PSN};
    if (type != IBV_QPT_UC) {
      masks[1] |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
      masks[2] |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    }
  }
  ibv_qp_attr attributes{.path_mtu = IBV_MTU_1024,
                         .dest_qp_num = any(Op::kCreateQp).number,
                         .qp_access_flags = 0xe,
                         .ah_attr = make_path(),
                         .max_rd_atomic = 1,
                         .max_dest_rd_atomic = 1,
                         .port_num = 1,
                         .timeout = 1};
  for (size_t step = 0; step < masks.size(); ++step) {
    attributes.qp_state = static_cast<ibv_qp_state>(IBV_QPS_INIT + step);
    if (!call(abi::ModifyQp{qp, masks[step] | IBV_QP_STATE, attributes})) return;
  }
}

/// Each place is taken for a send queue with one entry, whatever is really there.
void Program::post_garbage() {
  uint8_t* const queue =
      &segment_.mapping.bytes()[input_.below(places_ + 1) * kQueueBytes % kSegmentBytes];
  const uint32_t key = any(Op::kRegisterRegion).number;
  struct {
    abi::ControlSegment control;
    abi::RdmaSegment target;
    ibv_sge data;
  } entry{
      {static_cast<uint8_t>(input_.below(16)), IBV_SEND_SIGNALED, 1, 1, 8}, {0, key}, {0, 8, key}};
  std::memcpy(queue + sizeof(abi::QueueRecord), &entry, sizeof(entry));
  input_.damage({queue, sizeof(abi::QueueRecord) + abi::kBlockBytes});
  ++reinterpret_cast<abi::QueueRecord*>(queue)->posted;

  auto& page = *reinterpret_cast<abi::DoorbellPage*>(doorbells_.mapping.bytes().data());
  std::ignore = page.ring(any(input_.pick({Op::kCreateQp, Op::kCreateCq, Op::kCreateWq})).doorbell);
  input_.damage(doorbells_.mapping.bytes().first(1024));
  if (wake_) ::eventfd_write(wake_.get(), 1);
}

void Program::call_steering_verb() {
  switch (input_.below(7)) {
    case 0: {
      const Data rule = make_flow_attr(input_, handle(Op::kCreateCounters));
      abi::CreateFlow command{handle(input_.pick({Op::kCreateQp, Op::kCreateRssQp})),
                              static_cast<uint32_t>(rule.size())};
      std::ranges::copy(rule, command.attr_and_specs.begin());
      call(command);
      break;
    }
    case 1: call(abi::CreateCounters{}); break;
    case 2: call(abi::ReadCounters{handle(Op::kCreateCounters)}); break;
    case 3:
      call(abi::CreateWq{place(), 0, 4, 1, handle(Op::kAllocPd), handle(Op::kCreateCq)});
      break;
    case 4:
      call(abi::ModifyWq{handle(Op::kCreateWq),
                         {.attr_mask = IBV_WQ_ATTR_STATE,
                          .wq_state = input_.pick({IBV_WQS_RDY, IBV_WQS_ERR, IBV_WQS_RESET})}});
      break;
    case 5:
      call(abi::CreateIndirectionTable{2, {handle(Op::kCreateWq), handle(Op::kCreateWq)}});
      break;
    default:
      call(abi::CreateRssQp{handle(Op::kAllocPd), handle(Op::kCreateIndirectionTable),
                            input_.byte()});
  }
}

void Program::call_checker() {
  static const Shared memory(std::max<size_t>(abi::kTallyBytes, abi::shadow_segment_bytes(0)));
  const std::array file{input_.pick<const abi::Fd*>({&memory.file, &segment_.file})->get()};
  switch (input_.below(3)) {
    case 0: call(abi::StartCheck{input_.below(2)}, file); break;
    case 1: call(abi::AddShadowSegment{input_.below(2)}, file); break;
    default:
      call(abi::MarkFreed{handle(input_.pick({Op::kRegisterRegion, Op::kAllocWindow})),
                          input_.pick<uint32_t>({0, abi::kMaxFindings - 1, abi::Finding::kNone}),
                          reinterpret_cast<uint64_t>(&region_scratch.at(input_.byte())),
                          input_.byte()});
  }
}

void Program::call_verb() {
  const auto any_file = [&] {
    return std::vector(input_.below(2), input_.pick({&segment_.file, &doorbells_.file})->get());
  };
  switch (input_.below(30)) {
    case 0:
    case 1:
      add_qp(input_.pick({IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET, IBV_QPT_XRC_SEND,
                          IBV_QPT_XRC_RECV}));
      break;
    case 2:
      call(abi::ModifyQp{
          handle(Op::kCreateQp),
          IBV_QP_STATE | input_.take<uint32_t>() >> input_.below(32),
          {.qp_state = static_cast<ibv_qp_state>(input_.below(8)), .ah_attr = make_path()}});
      break;
    case 3: call(abi::QueryQp{handle(Op::kCreateQp)}); break;
    case 4: call(abi::OpenQp{handle(Op::kOpenXrcd), any(Op::kCreateQp).number}); break;
    case 5: call(abi::AttachGroup{handle(Op::kCreateQp), input_.below(2), make_group()}); break;
    case 6: call(abi::CreateAh{handle(Op::kAllocPd), make_path()}); break;
    case 7: call(abi::AllocPd{}); break;
    case 8: call(abi::OpenXrcd{O_CREAT}, any_file()); break;
    case 9: register_region(input_.flag() ? handle(Op::kRegisterRegion) : 0); break;
    case 10: call(abi::AllocWindow{handle(Op::kAllocPd), 1 + input_.below(2)}); break;
    case 11: call(abi::AllocDeviceMemory{64}); break;
    case 12: call(abi::CreateChannel{}); break;
    case 13: call(abi::CreateCq{place(), input_.below(32), handle(Op::kCreateChannel)}); break;
    case 14: call(abi::ResizeCq{handle(Op::kCreateCq), input_.below(32), place()}); break;
    case 15:
      call(abi::CreateSrq{place(), 4, 2, handle(Op::kAllocPd), handle(Op::kOpenXrcd),
                          handle(Op::kCreateCq)});
      break;
    case 16:
      call(abi::ModifySrq{handle(Op::kCreateSrq), input_.below(4), input_.below(16),
                          input_.below(8), place()});
      break;
    case 17: call(abi::AddSegment{}, any_file()); break;
    case 18: open(); break;
    case 19:
      call(abi::ListDevices{});
      call(abi::QueryDevice{});
      call(abi::QueryPort{});
      call(abi::QueryClock{});
      call(abi::FindContext{}, any_file());
      call(abi::ImportPd{handle(Op::kAllocPd)});
      call(abi::QueryRegion{handle(Op::kRegisterRegion)});
      call(abi::ImportDeviceMemory{handle(Op::kAllocDeviceMemory)});
      break;
    case 20:
      call(abi::NoteRefusal{});
      call(abi::Explain{});
      break;
    case 21:
    case 22:
      call(abi::Destroy{
          handle(static_cast<Op>(input_.below(static_cast<size_t>(Op::kLookUpFile))))});
      break;
    case 23:
    case 24: post_garbage(); break;
    case 25: set_extents(); break;
    case 26: call(abi::HoldMemory{input_.below(2)}); break;
    case 29: call_checker(); break;
    default: call_steering_verb();
  }
}

}  // namespace urnic::fuzz
