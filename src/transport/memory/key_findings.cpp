// Why a key was refused. The checks themselves say only yes or no, and are in memory_keys.cpp.

#include "transport/memory/memory_keys.h"

namespace urnic::transport {

using Problem = KeyFinding::Problem;

KeyFinding KeyTable::examine(const ProtectionDomain* pd, uint32_t key, uint64_t iova,
                             uint64_t length, uint32_t access) const {
  KeyFinding finding{.key = key, .address = iova, .length = length};
  const auto with = [&](Problem problem, uint32_t other = 0) {
    finding.problem = problem;
    finding.other = other;
    return finding;
  };
  const MemoryKey* found = entries_.find(key >> kTagBits);
  if (found == nullptr || pd == nullptr) return with(Problem::kNoSuchKey);
  const MemoryKey& entry = *found;
  const Grant& grant = entry.grant_;
  // Nothing more may be read of another context's window, which its own engine may be binding.
  if (grant.pd->space != pd->space) return with(Problem::kOtherContext);
  if (entry.key_ != key) {
    return entry.is_window() ? with(Problem::kStaleTag, entry.key_) : with(Problem::kNoSuchKey);
  }
  if (grant.pd.get() != pd) return with(Problem::kOtherDomain);
  if (entry.is_window() && !entry.bound_region_) return with(Problem::kUnbound);
  if (const uint32_t missing = access & ~grant.access) return with(Problem::kMissingRight, missing);
  finding.start = grant.iova;
  finding.size = grant.length;
  return with(length == 0 || entry.covers(iova, length) ? Problem::kNone : Problem::kOutOfRange);
}

KeyFinding KeyTable::examine_local(const ProtectionDomain& pd, std::span<const ibv_sge> list,
                                   uint32_t access) const {
  for (const ibv_sge& sge : list) {
    if (sge.length == 0) continue;
    const MemoryKey* entry = find(&pd, sge.lkey);
    if (entry != nullptr && entry->is_window()) return {Problem::kIsWindow, sge.lkey};
    const KeyFinding finding = examine(&pd, sge.lkey, sge.addr, sge.length, access);
    if (finding.problem != Problem::kNone) return finding;
  }
  return {};
}

KeyFinding KeyTable::examine_remote(Claimant claimant, uint32_t key, uint64_t iova, uint32_t length,
                                    uint32_t access) const {
  const KeyFinding finding = examine(claimant.pd, key, iova, length, access);
  if (finding.problem != Problem::kNone) return finding;
  const MemoryKey& entry = *find(claimant.pd, key);
  if (entry.kind_ == MemoryKey::Kind::kWindowType2 && entry.bound_qp_ != claimant.qp) {
    return {Problem::kOtherQp, key, value_of(entry.bound_qp_)};
  }
  return entry.kind_ == MemoryKey::Kind::kNullRegion ? KeyFinding{Problem::kNullRegion, key}
                                                     : finding;
}

KeyFinding KeyTable::examine_bind(Claimant claimant, const abi::BindSegment& request) const {
  const uint32_t key = request.window_key;
  const MemoryKey* window = find_any_tag(claimant.pd, key);
  if (window == nullptr) {
    KeyFinding finding = examine(claimant.pd, key, 0, 0, 0);
    if (finding.problem == Problem::kStaleTag) finding.problem = Problem::kOtherDomain;
    return finding;
  }
  if (!window->is_window()) return {Problem::kNotWindow, key};
  if (window->kind_ == MemoryKey::Kind::kWindowType2) {
    if (window->bound_region_) return {Problem::kStillBound, window->key_};
    if (request.length == 0) return {Problem::kEmptyBind, key};
  } else if ((request.access & IBV_ACCESS_ZERO_BASED) != 0) {
    return {Problem::kZeroBasedType1, key};
  }
  const bool changes = (request.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  return examine(claimant.pd, request.region_key, request.address, request.length,
                 IBV_ACCESS_MW_BIND | (changes ? IBV_ACCESS_LOCAL_WRITE : 0));
}

KeyFinding KeyTable::examine_invalidation(Claimant claimant, uint32_t key) const {
  const MemoryKey* entry = find(claimant.pd, key);
  if (entry != nullptr && entry->kind_ != MemoryKey::Kind::kWindowType2) {
    return {Problem::kNotType2, key};
  }
  return examine_remote(claimant, key, 0, 0, 0);
}

void KeyTable::examine_word(Claimant claimant, uint32_t key, uint64_t iova,
                            Evidence& evidence) const {
  constexpr uint32_t kBytes = sizeof(uint64_t);
  const std::optional<Extent> word = resolve_remote(claimant, key, iova, kBytes, 0);
  if (!word || word->space == nullptr) return;
  evidence.actual = kBytes;
  for (uint32_t done = 0; done < kBytes && evidence.extent_kind != ExtentKind::kLost;) {
    const ExtentMap::Piece piece =
        word->map->first_piece(*word->space, word->address + done, kBytes - done);
    if (!piece.is_direct()) {
      evidence.extent_kind = piece.kind;
      evidence.program_has_ended = piece.space->has_ended();
    }
    done += piece.length;
  }
}

}  // namespace urnic::transport
