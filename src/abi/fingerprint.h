// What a shim and a daemon must have in common to work together.
#pragma once

#include <array>
#include <cstdint>

namespace urnic::abi {

/// A hash of the project's version and of this folder's sources. The build writes its definition.
extern const std::array<uint8_t, 32> kFingerprint;

using ShortFingerprint = std::array<uint8_t, 3>;

inline ShortFingerprint short_fingerprint() {
  return {kFingerprint[0], kFingerprint[1], kFingerprint[2]};
}

}  // namespace urnic::abi
