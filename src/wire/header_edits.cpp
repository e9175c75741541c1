#include "wire/header_edits.h"

#include "wire/checksum.h"

namespace urnic::wire {

void fill_ipv4_checksum(MutableBytes datagram) {
  auto& header = *reinterpret_cast<Ipv4Header*>(datagram.data());
  header.checksum.set(0);
  header.checksum.set(Checksum().add(datagram.first(header.header_bytes())).finish());
}

void mark_datagram(MutableBytes datagram) {
  auto& ipv4 = *reinterpret_cast<Ipv4Header*>(datagram.data());
  if (ipv4.version() == 6) {
    Be32& word = reinterpret_cast<Ipv6Header*>(datagram.data())->version_class_label;
    return word.set(word.get() | uint32_t{kEcnCongested} << 20);
  }
  ipv4.tos |= kEcnCongested;
  fill_ipv4_checksum(datagram);
}

}  // namespace urnic::wire
