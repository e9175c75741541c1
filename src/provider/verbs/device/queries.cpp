// What a program can ask about a device and its port.

#include <algorithm>
#include <bit>
#include <cstring>
#include <ctime>

#include "provider/verbs/context.h"

/// Not in the installed headers, but ibv_devinfo and pyverbs call it.
extern "C" int ibv_query_gid_type(ibv_context* context, uint8_t port_num, unsigned index,
                                  int* type);

namespace urnic::provider {
namespace {

constexpr __be16 kDefaultPkey = 0xffff;

/// The caller's structure may be older and shorter than ours, or newer and longer.
template <typename Structure>
void copy_out(const Structure& source, void* destination, size_t size) {
  std::memset(destination, 0, size);
  std::memcpy(destination, &source, std::min(size, sizeof(source)));
}

void check_port(uint32_t port) {
  abi::check_range("port_num", port, abi::kPortNumber, abi::kPortNumber);
}

abi::QueryPort::Reply port_of(ibv_context* context, uint32_t port) {
  check_port(port);
  return Context::of(context).connection().call(abi::QueryPort{});
}

ibv_gid_entry gid_entry(const abi::QueryPort::Reply& port, int64_t index) {
  abi::check_range("the GID index", index, 0, abi::kGidTableSize - 1);
  return {port.gids.at(index), static_cast<uint32_t>(index), abi::kPortNumber, IBV_GID_TYPE_ROCE_V2,
          port.interface_index};
}

bool is_used(const ibv_gid& gid) {
  return (gid.global.subnet_prefix | gid.global.interface_id) != 0;
}

void check_gid_query(uint32_t flags, size_t entry_size) {
  check_mask("flags", flags, 0);
  if (entry_size < sizeof(ibv_gid_entry)) throw abi::Error(EINVAL, "the entry size is too small");
}

int query_port(ibv_context* context, uint8_t port, ibv_port_attr* attributes, size_t size) {
  return errno_of("query_port",
                  [&] { copy_out(port_of(context, port).attributes, attributes, size); });
}

int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* /*input*/,
                    ibv_device_attr_ex* attributes, size_t size) {
  return errno_of("query_device", [&] {
    copy_out(Context::of(context).connection().call(abi::QueryDevice{}), attributes, size);
  });
}

int query_rt_values(ibv_context* context, ibv_values_ex* values) {
  return errno_of("query_rt_values_ex", [&] {
    check_mask("comp_mask", values->comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
    timespec now{};
    ::clock_gettime(CLOCK_MONOTONIC, &now);
    Context& owner = Context::of(context);
    // This attaches a forked child, which cannot ask on its parent's connection.
    owner.connection();
    const uint64_t ticks = owner.fabric_time().value_or(now.tv_sec * 1'000'000'000 + now.tv_nsec);
    // As on mlx5, the whole count of ticks goes in tv_nsec.
    values->raw_clock = {0, static_cast<long>(ticks)};
  });
}

/// In units of 100 Mb/s. Width and speed are both coded as one bit.
uint64_t effective_speed(const ibv_port_attr& port) {
  constexpr std::array<uint64_t, 5> kLanes{1, 4, 8, 12, 2};
  constexpr std::array<uint64_t, 8> kLaneSpeeds{25, 50, 100, 100, 140, 250, 500, 1000};
  if (port.state != IBV_PORT_ACTIVE) return 0;
  return kLanes.at(std::countr_zero(port.active_width)) *
         kLaneSpeeds.at(std::countr_zero(port.active_speed));
}

}  // namespace

void install_query_verbs(verbs_context& verbs) {
  verbs.query_port = query_port;
  verbs.query_device_ex = query_device_ex;
  verbs.query_rt_values = query_rt_values;
  verbs.context.ops._compat_query_device = ibv_query_device;
  verbs.context.ops._compat_query_port = ibv_query_port;
}

namespace recent {

URNIC_RECENT_VERB(int, ibv_query_port_speed,
                  (ibv_context * context, uint32_t port_num, uint64_t* speed));

int ibv_query_port_speed(ibv_context* context, uint32_t port_num, uint64_t* speed) {
  URNIC_FORWARD_RECENT(context, EOPNOTSUPP, ibv_query_port_speed, context, port_num, speed);
  return errno_of("query_port_speed",
                  [&] { *speed = effective_speed(port_of(context, port_num).attributes); });
}

}  // namespace recent
}  // namespace urnic::provider

using namespace urnic;
using namespace urnic::provider;

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  URNIC_FORWARD(context, ibv_query_device, context, device_attr);
  return query_device_ex(context, nullptr, reinterpret_cast<ibv_device_attr_ex*>(device_attr),
                         sizeof(*device_attr));
}

// Programs built against old headers have a structure that ends before port_cap_flags2.
int ibv_query_port(ibv_context* context, uint8_t port_num, _compat_ibv_port_attr* port_attr) {
  URNIC_FORWARD(context, ibv_query_port, context, port_num, port_attr);
  return query_port(context, port_num, reinterpret_cast<ibv_port_attr*>(port_attr),
                    offsetof(ibv_port_attr, port_cap_flags2));
}

int ibv_query_gid(ibv_context* context, uint8_t port_num, int index, ibv_gid* gid) {
  URNIC_FORWARD(context, ibv_query_gid, context, port_num, index, gid);
  return zero_or_minus_one("query_gid",
                           [&] { *gid = gid_entry(port_of(context, port_num), index).gid; });
}

int ibv_query_gid_type(ibv_context* context, uint8_t port_num, unsigned index, int* type) {
  URNIC_FORWARD(context, ibv_query_gid_type, context, port_num, index, type);
  return zero_or_minus_one("query_gid_type", [&] {
    *type = is_used(gid_entry(port_of(context, port_num), index).gid) ? 1 : 0;
  });
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port_num, uint32_t gid_index,
                      ibv_gid_entry* entry, uint32_t flags, size_t entry_size) {
  URNIC_FORWARD(context, _ibv_query_gid_ex, context, port_num, gid_index, entry, flags, entry_size);
  return errno_of("query_gid_ex", [&] {
    check_gid_query(flags, entry_size);
    const ibv_gid_entry found = gid_entry(port_of(context, port_num), gid_index);
    if (!is_used(found.gid)) throw abi::Error(ENODATA, "that entry of the GID table is empty");
    copy_out(found, entry, entry_size);
  });
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t max_entries,
                             uint32_t flags, size_t entry_size) {
  URNIC_FORWARD(context, _ibv_query_gid_table, context, entries, max_entries, flags, entry_size);
  size_t count = 0;
  const int error = errno_of("query_gid_table", [&] {
    check_gid_query(flags, entry_size);
    const abi::QueryPort::Reply port = port_of(context, abi::kPortNumber);
    for (uint32_t index = 0; index < abi::kGidTableSize; ++index) {
      if (!is_used(port.gids.at(index))) continue;
      if (count == max_entries)
        throw abi::Error(EINVAL, "the table has more GIDs than max_entries");
      copy_out(gid_entry(port, index), reinterpret_cast<uint8_t*>(entries) + count++ * entry_size,
               entry_size);
    }
  });
  return error != 0 ? -error : static_cast<ssize_t>(count);
}

int ibv_query_pkey(ibv_context* context, uint8_t port_num, int index, __be16* pkey) {
  URNIC_FORWARD(context, ibv_query_pkey, context, port_num, index, pkey);
  return zero_or_minus_one("query_pkey", [&] {
    check_port(port_num);
    abi::check_range("the P_Key index", index, 0, 0);
    *pkey = kDefaultPkey;
  });
}

int ibv_get_pkey_index(ibv_context* context, uint8_t port_num, __be16 pkey) {
  URNIC_FORWARD(context, ibv_get_pkey_index, context, port_num, pkey);
  return zero_or_minus_one("get_pkey_index", [&] {
    check_port(port_num);
    if (pkey != kDefaultPkey) throw abi::Error(ENOENT, "the only P_Key is 0xffff");
  });
}
