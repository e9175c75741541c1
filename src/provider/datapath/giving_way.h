// How a thread that polls in vain gives up its core. Its Spin says when.
#pragma once

namespace urnic::provider {

struct Cq;

/// For a poll that found `cq` empty, and has let go of its lock. True if the caller must look at
/// the CQ again, since the thread has been away or has announced a nap.
[[nodiscard]] bool give_way(Cq& cq);

/// For a thread that has posted work, taken a completion or armed a CQ, and so is not spinning.
void note_progress();

}  // namespace urnic::provider
