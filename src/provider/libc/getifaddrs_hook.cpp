// libfabric offers connected endpoints only on addresses that getifaddrs() lists on an interface
// other than loopback. So libfabric is shown an interface for each device address that the kernel
// lacks. Other callers are not, as they would go on to ask the kernel about that interface.

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>

#include "abi/capacity.h"
#include "abi/socket.h"
#include "provider/libc/hook.h"
#include "provider/sysfs/sysfs.h"
#include "provider/verbs/dispatch/api.h"

namespace urnic::provider {
namespace {

using Gid = std::array<uint8_t, sizeof(in6_addr)>;
/// Devices' names, each with one address.
using NamedGids = std::vector<std::pair<std::string, Gid>>;

constexpr size_t kIpv4Offset = 12;

union InterfaceAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

struct AddedInterface {
  ifaddrs entry;
  InterfaceAddress address;
  InterfaceAddress mask;
};

bool is_libfabric(const void* code) {
  Dl_info object{};
  if (::dladdr(code, &object) == 0 || object.dli_fname == nullptr) return false;
  const std::string_view path = object.dli_fname;
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return name.starts_with("libfabric") || name.starts_with("libverbs-fi");
}

InterfaceAddress socket_address_of(const Gid& gid, bool is_ipv4) {
  InterfaceAddress address{.v6 = {}};
  address.any.sa_family = is_ipv4 ? AF_INET : AF_INET6;
  if (is_ipv4) {
    std::memcpy(&address.v4.sin_addr, &gid[kIpv4Offset], sizeof(in_addr));
  } else {
    std::memcpy(&address.v6.sin6_addr, gid.data(), gid.size());
  }
  return address;
}

bool is_listed(const ifaddrs* list, const in6_addr& address) {
  for (; list != nullptr; list = list->ifa_next) {
    const auto* own = reinterpret_cast<const InterfaceAddress*>(list->ifa_addr);
    if (own == nullptr || (list->ifa_flags & IFF_LOOPBACK) != 0) continue;
    if (own->any.sa_family == AF_INET6 && IN6_ARE_ADDR_EQUAL(&own->v6.sin6_addr, &address))
      return true;
    if (own->any.sa_family == AF_INET && IN6_IS_ADDR_V4MAPPED(&address) &&
        own->v4.sin_addr.s_addr == address.s6_addr32[3]) {
      return true;
    }
  }
  return false;
}

NamedGids missing_from(const ifaddrs* list) {
  Connection connection(abi::socket_path_from_environment());
  NamedGids missing;
  for (const std::string& device : SysfsEntry::ask(connection, "/sys/class/infiniband").names()) {
    const std::string table = "/sys/class/infiniband/" + device + "/ports/1/gids/";
    for (uint32_t slot = 0; slot < abi::kGidTableSize; ++slot) {
      const std::string text = SysfsEntry::ask(connection, table + std::to_string(slot)).text;
      in6_addr address{};
      ::inet_pton(AF_INET6, text.substr(0, text.find('\n')).c_str(), &address);
      // A link-local address would need the index of a real interface.
      if (IN6_IS_ADDR_UNSPECIFIED(&address) || IN6_IS_ADDR_LINKLOCAL(&address)) continue;
      if (!is_listed(list, address)) missing.emplace_back(device, std::bit_cast<Gid>(address));
    }
  }
  return missing;
}

/// freeifaddrs() frees only the C library's block, so each distinct chain is made once and kept.
ifaddrs* chain_for(NamedGids wanted) {
  static std::mutex mutex;
  static auto& chains = *new std::map<NamedGids, std::list<AddedInterface>>;
  const std::scoped_lock lock(mutex);
  auto& [gids, chain] = *chains.try_emplace(std::move(wanted)).first;
  Gid all_ones{};
  all_ones.fill(UINT8_MAX);
  for (size_t i = chain.size(); i < gids.size(); ++i) {
    const auto& [name, gid] = gids[i];
    const auto address = std::bit_cast<in6_addr>(gid);
    const bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&address);
    ifaddrs* previous = chain.empty() ? nullptr : &chain.back().entry;
    AddedInterface& added = chain.emplace_back(
        AddedInterface{{}, socket_address_of(gid, is_ipv4), socket_address_of(all_ones, is_ipv4)});
    added.entry = {.ifa_name = const_cast<char*>(name.c_str()),
                   .ifa_flags = IFF_UP | IFF_RUNNING,
                   .ifa_addr = &added.address.any,
                   .ifa_netmask = &added.mask.any};
    if (previous != nullptr) previous->ifa_next = &added.entry;
  }
  return chain.empty() ? nullptr : &chain.front().entry;
}

}  // namespace

URNIC_HOOK(int, getifaddrs, (ifaddrs * *list)) {
  const int result = next_getifaddrs()(list);
  if (result != 0 || *list == nullptr || !is_libfabric(__builtin_return_address(0))) return result;
  ifaddrs* last = *list;
  while (last->ifa_next != nullptr) last = last->ifa_next;
  errno_of("getifaddrs", [&] { last->ifa_next = chain_for(missing_from(*list)); });
  return 0;
}

}  // namespace urnic::provider
