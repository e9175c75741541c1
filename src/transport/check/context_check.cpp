#include "transport/check/context_check.h"

#include <fmt/format.h>

#include "abi/error.h"

namespace urnic::transport {

void ContextCheck::add_segment(uint32_t segment, Memory memory) {
  if (segments_.at(segment).load() != nullptr) {
    throw abi::Error(EEXIST, fmt::format("shadow segment {} has already been added", segment));
  }
  mappings_.at(segment) = std::move(memory.mapping);
  segments_.at(segment).store(memory.start);
}

std::optional<Shadow> ContextCheck::find_shadow(abi::ShadowPosition position) const {
  const uint32_t segment = abi::segment_of_shadow(position);
  uint8_t* const start = segment < abi::kShadowSegments ? segments_[segment].load() : nullptr;
  if (start == nullptr) return std::nullopt;
  const uint64_t offset = (position - abi::first_position_of(segment)) * sizeof(abi::ShadowHeader);
  const uint64_t after_header = offset + sizeof(abi::ShadowHeader);
  return Shadow{reinterpret_cast<abi::ShadowHeader*>(start + offset), start + after_header,
                abi::shadow_segment_bytes(segment) - after_header};
}

}  // namespace urnic::transport
