// A recorded list of operators, run by a team of threads: the CPU's counterpart of a CUDA graph.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace cov {

using Index = std::int64_t;

// One operator, cut into tasks that may run in any order.
struct Step {
  Index tasks;
  Index scratch;  // Floats of private, 64-byte aligned memory that a task needs.
  std::function<void(Index task, float* scratch)> run;
  bool streams = false;  // Bound by memory: each thread should take one unbroken run of the tasks.
  // Where a task of such a step starts to read memory, so that a waiting thread can fetch it. It need not be valid.
  std::function<std::uintptr_t(Index task)> source = nullptr;
};

// How many processors the affinity mask allows.
int processors();

// Runs the steps in order, `times` over. Rethrows the first exception that a task throws.
// The calling thread calls `check`, if there is one, every tenth of a second; it stops the run by throwing.
void run_steps(const std::vector<Step>& steps, Index times, int threads, void (*check)());

}  // namespace cov
