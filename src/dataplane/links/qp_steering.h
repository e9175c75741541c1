// Has a NIC put each RoCE packet in the queue of the lcore that its QP number names.
#pragma once

#include <cstdint>

namespace urnic::dataplane {

/// The port has been started with a queue for each lcore. False, with no rule left behind, unless
/// its driver can match on the QP number. Its packets then go wherever RSS puts them.
bool steer_by_qp_number(uint16_t port, unsigned lcores);

}  // namespace urnic::dataplane
