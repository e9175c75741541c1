// Addresses for the devices of one `urnic run`.
#pragma once

#include <string>

#include "abi/fd.h"

namespace urnic::cli {

/// A /24 in 127.0.0.0/8 that no other run holds. Programs open TCP connections to their devices'
/// addresses, so those must stay on this machine, and concurrent runs must not share them.
class LoopbackSubnet {
 public:
  LoopbackSubnet();

  /// The addresses of device number `node`, without prefix lengths: a /24 and a unique local /64.
  [[nodiscard]] std::string ipv4(unsigned node) const;
  [[nodiscard]] std::string ipv6(unsigned node) const;

 private:
  abi::Fd claim_;
  unsigned number_ = 0;  ///< the second and third bytes of the IPv4 addresses
};

}  // namespace urnic::cli
