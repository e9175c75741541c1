// Each rank writes to the next one's window, counts on it with atomics and reads it back.

#include <mpi.h>
#include <stdio.h>

enum { kLength = 50021, kAdditions = 20 };

int main(int argc, char** argv) {
  static long sent[kLength];
  static long fetched[kLength];
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int next = (rank + 1) % ranks;
  long* exposed = NULL;
  MPI_Win window;
  MPI_Win_allocate(sizeof(sent), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
  for (int i = 0; i < kLength; ++i) sent[i] = (long)i * ranks + rank;

  MPI_Win_fence(0, window);
  MPI_Put(sent, kLength, MPI_LONG, next, 0, kLength, MPI_LONG, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);

  long wrong = 0;
  MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, window);
  for (int i = 0; i < kAdditions; ++i) {
    const long one = 1;
    long before = 0;
    MPI_Fetch_and_op(&one, &before, MPI_LONG, next, 0, MPI_SUM, window);
    MPI_Win_flush(next, window);
    wrong += before != sent[0]++;
  }
  MPI_Get(fetched, kLength, MPI_LONG, next, 0, kLength, MPI_LONG, window);
  MPI_Win_unlock(next, window);

  for (int i = 0; i < kLength; ++i) wrong += fetched[i] != sent[i];
  printf("rank %d: %ld wrong\n", rank, wrong);
  MPI_Win_free(&window);
  MPI_Finalize();
  return wrong != 0;
}
