// Places bytes in a receive's, a READ's or an atomic's buffer that has a shadow (abi/shadow.h).
#pragma once

#include "transport/check/context_check.h"
#include "transport/memory/memory_keys.h"

namespace urnic::transport {

class Engine;

struct ShadowedBuffer {
  /// Bytes that a packet brings.
  struct Piece {
    uint64_t offset;  ///< in the scatter list
    /// A lent payload must have been through DmaQueue::source_for(). They are read before place()
    /// returns.
    wire::Bytes bytes;
    std::span<const Extent> destinations;
    Origin origin;
    bool ends_message;
  };

  /// In place of DmaQueue::scatter(). False, with nothing done, if there is no such shadow or the
  /// piece runs past its segment. It may flush the queue, and so wait for a page.
  [[nodiscard, gnu::noinline]] bool place(Engine& engine, const Piece& piece) const;

  const ContextCheck* check;  ///< null if the context is not checked
  abi::ShadowPosition position;
  const ProtectionDomain& pd;
  std::span<const ibv_sge> list;
};

}  // namespace urnic::transport
