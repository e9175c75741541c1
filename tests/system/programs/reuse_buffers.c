// Two ranks allocate large buffers, exchange them, check them and free them, again and again. The
// same addresses come back, so a registration cache that misses an unmap uses the old pages.
// Usage: reuse_buffers ROUNDS

#include <malloc.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { kWords = 131101, kBytes = kWords * sizeof(uint64_t) };
enum Way { kMalloc, kRealloc, kMmap, kDropped, kWays };

static uint64_t element(int rank, int round, int index) {
  return ((uint64_t)index + 1) * 0x9e3779b97f4a7c15U + (uint64_t)round * 2 + rank;
}

static uint64_t* obtain(enum Way way) {
  void* buffer = way >= kMmap
                     ? mmap(NULL, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)
                     : malloc(kBytes);
  if (buffer == NULL || buffer == MAP_FAILED) abort();
  return buffer;
}

/// Gives the buffer other pages, or another address, while the cache has it.
static uint64_t* renew(uint64_t* buffer, enum Way way) {
  if (way == kDropped && madvise(buffer, kBytes, MADV_DONTNEED) != 0) abort();
  if (way == kRealloc && (buffer = realloc(buffer, 3 * kBytes)) == NULL) abort();
  return buffer;
}

static void release(uint64_t* buffer, enum Way way) {
  if (way < kMmap) {
    free(buffer);
  } else if (munmap(buffer, kBytes) != 0) {
    abort();
  }
}

static long wrong_words(uint64_t* sent, uint64_t* received, int rank, int round) {
  for (int i = 0; i < kWords; ++i) sent[i] = element(rank, round, i);
  MPI_Sendrecv(sent, kWords, MPI_UINT64_T, 1 - rank, 0, received, kWords, MPI_UINT64_T, 1 - rank, 0,
               MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  long wrong = 0;
  for (int i = 0; i < kWords; ++i) wrong += received[i] != element(1 - rank, round, i);
  return wrong;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  // Left alone, glibc stops unmapping blocks of a size that it has seen freed.
  mallopt(M_MMAP_THRESHOLD, kBytes / 2);
  const long rounds = argc > 1 ? strtol(argv[1], NULL, 10) : 1;
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  long wrong = 0;
  for (int round = 0; round < rounds; ++round) {
    const enum Way way = round % kWays;
    uint64_t* sent = obtain(way);
    uint64_t* received = obtain(way);
    wrong += wrong_words(sent, received, rank, 2 * round);
    sent = renew(sent, way);
    received = renew(received, way);
    wrong += wrong_words(sent, received, rank, 2 * round + 1);
    release(sent, way);
    release(received, way);
  }
  printf("rank %d: %ld wrong\n", rank, wrong);
  MPI_Finalize();
  return wrong != 0;
}
