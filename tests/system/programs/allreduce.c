// Sums vectors of several lengths over all ranks, and checks every element on every rank. The
// lengths reach MPI's eager and rendezvous protocols. Usage: allreduce ROUNDS

#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static uint64_t element(int rank, int round, int index) {
  return ((uint64_t)index + 1) * 0x9e3779b97f4a7c15U ^ (uint64_t)(rank + 1) << (round % 48);
}

static long wrong_sums(int rank, int ranks, int round, int length) {
  uint64_t* own = calloc(length, sizeof(*own));
  uint64_t* sums = calloc(length, sizeof(*sums));
  if (own == NULL || sums == NULL) abort();
  for (int i = 0; i < length; ++i) own[i] = element(rank, round, i);
  MPI_Allreduce(own, sums, length, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  long wrong = 0;
  for (int i = 0; i < length; ++i) {
    uint64_t expected = 0;
    for (int other = 0; other < ranks; ++other) expected += element(other, round, i);
    wrong += sums[i] != expected;
  }
  free(own);
  free(sums);
  return wrong;
}

int main(int argc, char** argv) {
  static const int lengths[] = {1, 13, 1021, 100003};
  MPI_Init(&argc, &argv);
  const long rounds = argc > 1 ? strtol(argv[1], NULL, 10) : 1;
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  long checked = 0;
  long wrong = 0;
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < sizeof(lengths) / sizeof(*lengths); ++i) {
      wrong += wrong_sums(rank, ranks, round, lengths[i]);
      checked += lengths[i];
    }
  }
  printf("rank %d of %d: %ld sums, %ld wrong\n", rank, ranks, checked, wrong);
  MPI_Finalize();
  return wrong != 0;
}
