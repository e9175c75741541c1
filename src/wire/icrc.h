// The invariant CRC that ends every RoCE packet: CRC-32 over the datagram, with the fields that
// routers may change read as ones.
#pragma once

#include <cstdint>

#include "wire/bytes.h"

namespace urnic::wire {

// A `datagram` runs from an IP header without options through the ICRC, and holds at least a BTH.
// `next` is memory that the caller will want afterwards, and is fetched into the cache meanwhile.

uint32_t compute_icrc(Bytes datagram, const uint8_t* next = nullptr);
bool icrc_is_valid(Bytes datagram, const uint8_t* next = nullptr);
void write_icrc(MutableBytes datagram);
/// The same for a datagram whose payload is yet to be copied in, at `payload`. It is read once.
void copy_payload_and_write_icrc(MutableBytes datagram, uint8_t* payload, Bytes source,
                                 const uint8_t* next = nullptr);

}  // namespace urnic::wire
