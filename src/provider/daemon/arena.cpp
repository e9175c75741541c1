#include "provider/daemon/arena.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <cstring>

#include "abi/process_commands.h"
#include "abi/process_limits.h"
#include "provider/tools/marks.h"

namespace urnic::provider {
namespace {

constexpr size_t kFirstSegmentBytes = size_t{4} << 20;
constexpr size_t kLaterSegmentBytes = size_t{64} << 20;
/// Pieces of this size and more are whole pages, which go back to the system when they are freed.
constexpr size_t kLargeBytes = size_t{64} << 10;

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

/// Eight sizes to each doubling, so that a freed piece is likely to fit a later request.
size_t size_class(size_t bytes) {
  const size_t size =
      round_up(bytes, std::max<size_t>(std::bit_floor(bytes) / 8, 2 * abi::kBlockBytes));
  return size >= kLargeBytes ? round_up(size, ::getpagesize()) : size;
}

}  // namespace

bool is_within_file_limit(size_t bytes) {
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes <= limit.rlim_cur;
}

void grow_file(Connection& connection, int file, size_t bytes) {
  if (is_within_file_limit(bytes)) {
    abi::checked(::ftruncate(file, static_cast<off_t>(bytes)), "cannot size a memfd");
  } else {
    connection.call(abi::GrowFile{bytes}, {&file, 1});
  }
}

abi::Fd make_shared_file(Connection& connection, size_t bytes) {
  const char* what = "cannot create queue memory";
  abi::Fd file(::memfd_create("urnic", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file) throw abi::limit_error(what);
  grow_file(connection, file.get(), bytes);
  abi::checked(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), what);
  return file;
}

Arena::Piece Arena::add_segment(size_t bytes) {
  const abi::Fd file = make_shared_file(connection_, bytes);
  std::list<abi::Mapping> fresh;
  uint8_t* memory = fresh.emplace_back(file, bytes).bytes().data();
  const int fd = file.get();
  const abi::Handle handle = connection_.call(abi::AddSegment{}, {&fd, 1}).handle;
  segments_.splice(segments_.end(), fresh);
  return {{handle, 0}, memory, bytes};
}

Arena::Block Arena::allocate(size_t bytes) {
  const size_t size = size_class(bytes);
  const std::scoped_lock lock(mutex_);
  if (std::vector<Piece>& spare = free_[size]; !spare.empty()) {
    const Piece piece = spare.back();
    spare.pop_back();
    return {*this, piece};
  }

  const auto take = [&](size_t length) {
    const Piece piece{unused_.placement, unused_.memory, length};
    unused_.placement.offset += length;
    unused_.memory += length;
    unused_.size -= length;
    return piece;
  };
  const size_t offset = unused_.placement.offset;
  if (size >= kLargeBytes) take(round_up(offset, ::getpagesize()) - offset);
  if (size > unused_.size) {
    unused_ =
        add_segment(std::max(size, segments_.empty() ? kFirstSegmentBytes : kLaterSegmentBytes));
  }
  return {*this, take(size)};
}

void Arena::release(const Piece& piece) {
  if (piece.size < kLargeBytes || ::madvise(piece.memory, piece.size, MADV_REMOVE) != 0) {
    std::memset(piece.memory, 0, piece.size);
  }
  // Valgrind does not know that the advice clears the unset fields of old requests.
  const auto start = reinterpret_cast<uintptr_t>(piece.memory);
  tools::mark_initialised({start, start + piece.size});
  const std::scoped_lock lock(mutex_);
  free_[piece.size].push_back(piece);
}

}  // namespace urnic::provider
