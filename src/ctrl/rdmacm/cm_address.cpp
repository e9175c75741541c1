#include "ctrl/rdmacm/cm_address.h"

#include <infiniband/ib.h>
#include <netinet/in.h>

#include <bit>

#include "abi/error.h"

namespace urnic::ctrl {
namespace {

using wire::IpAddress;

struct IpHeader {
  uint8_t version;
  uint8_t ip_version;  // in the high nibble
  wire::Be16 source_port;
  // An IPv4 address follows twelve zeros, not the ::ffff: of a GID.
  IpAddress source;
  IpAddress destination;
};
static_assert(sizeof(IpHeader) == kIpHeaderBytes);

template <typename Address>
Address copy_of(wire::Bytes bytes) {
  Address address{};
  if (bytes.size() < sizeof(address)) throw abi::Error(EINVAL, "a socket address is too short");
  std::memcpy(&address, bytes.data(), sizeof(address));
  return address;
}

IpAddress without_prefix(IpAddress address) {
  if (address.is_ipv4()) address.bytes[10] = address.bytes[11] = 0;
  return address;
}

}  // namespace

size_t SocketAddress::size_of(sa_family_t family) {
  switch (family) {
    case AF_INET: return sizeof(sockaddr_in);
    case AF_INET6: return sizeof(sockaddr_in6);
    case AF_IB: return sizeof(sockaddr_ib);
    default: return 0;
  }
}

SocketAddress SocketAddress::from_sockaddr(wire::Bytes bytes) {
  const auto family = bytes.empty() ? sa_family_t{AF_UNSPEC} : copy_of<sa_family_t>(bytes);
  if (family == AF_UNSPEC) return {};
  if (family == AF_INET) {
    const auto v4 = copy_of<sockaddr_in>(bytes);
    return of(IpAddress::from_ipv4(std::bit_cast<wire::Ipv4Bytes>(v4.sin_addr)),
              ntohs(v4.sin_port));
  }
  if (family == AF_IB) {
    const auto ib = copy_of<sockaddr_ib>(bytes);
    return {.family = AF_IB,
            .ip = std::bit_cast<IpAddress>(ib.sib_addr),
            .port = static_cast<uint16_t>(be64toh(ib.sib_sid & ib.sib_sid_mask)),
            .flow_info = ntohl(ib.sib_flowinfo),
            .pkey = ntohs(ib.sib_pkey),
            .service_id = be64toh(ib.sib_sid),
            .service_mask = be64toh(ib.sib_sid_mask)};
  }
  if (family != AF_INET6)
    throw abi::Error(EAFNOSUPPORT, "rdma_cm takes AF_INET, AF_INET6 and AF_IB addresses");
  const auto v6 = copy_of<sockaddr_in6>(bytes);
  return {AF_INET6, std::bit_cast<IpAddress>(v6.sin6_addr), ntohs(v6.sin6_port), v6.sin6_scope_id,
          ntohl(v6.sin6_flowinfo)};
}

SocketAddress SocketAddress::of(const IpAddress& ip, uint16_t port) {
  return {static_cast<sa_family_t>(ip.is_ipv4() ? AF_INET : AF_INET6), ip, port};
}

SocketAddress SocketAddress::wildcard(sa_family_t family) {
  return {family, family == AF_INET ? IpAddress::from_ipv4({}) : IpAddress{}};
}

uint16_t SocketAddress::to_sockaddr(void* storage) const {
  const auto write = [&](const auto& address) {
    std::memcpy(storage, &address, sizeof(address));
    return static_cast<uint16_t>(sizeof(address));
  };
  if (family == AF_INET)
    return write(sockaddr_in{AF_INET, htons(port), std::bit_cast<in_addr>(ip.ipv4())});
  if (family == AF_INET6) {
    return write(
        sockaddr_in6{AF_INET6, htons(port), htonl(flow_info), std::bit_cast<in6_addr>(ip), scope});
  }
  if (family == AF_IB) {
    return write(sockaddr_ib{AF_IB, htons(pkey), htonl(flow_info), std::bit_cast<ib_addr>(ip),
                             htobe64(service_id), htobe64(service_mask)});
  }
  return 0;
}

bool SocketAddress::is_loopback() const {
  return ip.is_ipv4() && family != AF_IB ? ip.ipv4()[0] == IN_LOOPBACKNET
                                         : ip == std::bit_cast<IpAddress>(in6addr_loopback);
}

std::string SocketAddress::to_string() const {
  return ip.to_string() + " port " + std::to_string(port);
}

std::vector<uint8_t> make_ip_header(const Endpoints& endpoints) {
  const IpHeader header{0, static_cast<uint8_t>(endpoints.destination.ip.is_ipv4() ? 0x40 : 0x60),
                        wire::Be16(endpoints.source.port), without_prefix(endpoints.source.ip),
                        without_prefix(endpoints.destination.ip)};
  const wire::Bytes bytes = wire::bytes_of(header);
  return {bytes.begin(), bytes.end()};
}

std::optional<Endpoints> read_ip_header(wire::Bytes private_data) {
  const auto* header = wire::take<IpHeader>(private_data);
  if (header == nullptr || header->version != 0) return std::nullopt;
  const unsigned version = header->ip_version >> 4;
  if (version != 4 && version != 6) return std::nullopt;
  const auto address = [&](const IpAddress& field) {
    return version == 4 ? IpAddress::from_ipv4(field.ipv4()) : field;
  };
  return Endpoints{SocketAddress::of(address(header->source), header->source_port.get()),
                   SocketAddress::of(address(header->destination))};
}

}  // namespace urnic::ctrl
