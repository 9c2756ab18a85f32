// Runs the partitions of a launch on torch's OpenMP threads, or on temporary threads in a forked process.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "../python/torch.h"

namespace ddpm::cpu {

// Whether this process has forked and not executed a program since: PF_FORKNOEXEC, in the ninth field of its status.
inline bool was_forked() {
  std::string status, field;
  std::getline(std::ifstream("/proc/self/stat"), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));  // the second field is a name, in parentheses
  for (int number = 3; number < 9; ++number) fields >> field;
  unsigned long flags = 0;
  return fields >> flags && flags & 0x40;
}

// OpenMP threads don't survive a fork, and libgomp would deadlock waiting for them. The fork may precede the loading of
// this module.
inline bool has_openmp = [] {
#ifdef _OPENMP
  pthread_atfork(nullptr, nullptr, [] { has_openmp = false; });
  return !was_forked();
#else
  return false;
#endif
}();

struct ThreadTeam {
  int partition_count = 1, threads = 1;

  // `grain_size` is the minimum element count per OpenMP thread. Creating a thread costs far more than waking one.
  ThreadTeam(int64_t count, int64_t grain_size) {
    const int64_t max_partition_count = count / (has_openmp ? grain_size : 32 * grain_size);
    if (max_partition_count < 2) return;
    threads = int(PyLong_AsLong(invoke(bindings.get_num_threads).ptr()));
    partition_count = int(std::clamp<int64_t>(threads, 1, max_partition_count));
  }

  template <class Function>
  void run(Function function) const {
    if (partition_count == 1) return function(0);
    if (has_openmp) {
      // Always use torch's thread count: libgomp terminates the threads that a smaller team omits.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
      for (int partition = 0; partition < partition_count; ++partition) function(partition);
      return;
    }
    std::vector<std::thread> workers;
    workers.reserve(partition_count);
    for (int partition = 1; partition < partition_count; ++partition) {
      try {
        workers.emplace_back(function, partition);
      } catch (const std::system_error&) {  // the thread limit is reached
        function(partition);
      }
    }
    function(0);
    for (std::thread& thread : workers) thread.join();
  }
};

}  // namespace ddpm::cpu
