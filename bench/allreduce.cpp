// Times MPI_Allreduce on a short and a long vector, and checks the last sums of each batch.
// Usage: mpirun -n RANKS allreduce SECONDS

#include <mpi.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "program.h"

namespace {

class Allreduce {
 public:
  explicit Allreduce(size_t bytes) : own_(bytes / sizeof(uint64_t)), sums_(own_.size()) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    std::iota(own_.begin(), own_.end(), rank_);
  }

  /// The seconds that the slowest rank took for `count` calls.
  double time(long count) {
    std::ranges::fill(sums_, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    const bench::Stopwatch watch;
    for (long call = 0; call < count; ++call) {
      MPI_Allreduce(own_.data(), sums_.data(), static_cast<int>(own_.size()), MPI_UINT64_T, MPI_SUM,
                    MPI_COMM_WORLD);
    }
    double seconds = watch.seconds();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    check_sums();
    return seconds;
  }

  [[nodiscard]] bool is_first_rank() const { return rank_ == 0; }

 private:
  void check_sums() const {
    const uint64_t ranks = ranks_;
    for (size_t i = 0; i < sums_.size(); ++i) {
      if (sums_[i] != ranks * i + ranks * (ranks - 1) / 2) bench::fail("reduce", "a sum is wrong");
    }
  }

  std::vector<uint64_t> own_;
  std::vector<uint64_t> sums_;
  int rank_ = 0;
  int ranks_ = 0;
};

void measure(size_t bytes, double seconds) {
  Allreduce allreduce(bytes);
  // The first call connects the ranks and registers the buffers. The next ones find the pace.
  allreduce.time(1);
  long count = 1;
  double taken = 0;
  while ((taken = allreduce.time(count)) < seconds / 10) count *= 2;
  count = std::max(1L, static_cast<long>(static_cast<double>(count) * seconds / taken));
  const double microseconds = allreduce.time(count) * 1e6 / static_cast<double>(count);
  if (allreduce.is_first_rank()) {
    std::printf("calls_%zu %ld\nus_%zu %.2f\n", bytes, count, bytes, microseconds);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const double seconds = bench::positive_argument(argc, argv, "SECONDS");
  MPI_Init(&argc, &argv);
  for (const size_t bytes : {8, 1 << 20}) measure(bytes, seconds);
  MPI_Finalize();
}
