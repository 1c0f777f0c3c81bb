#include "program.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace cov {
namespace {

struct alignas(64) Line {
  float values[16];
};

// Shares of work are numbered through the whole run. A thread takes the next and starts it once every share of the
// earlier steps is done, so there is no barrier for an idle thread to be late to.
class Run {
 public:
  Run(const std::vector<Step>& steps, Index times, Index threads) : steps_(steps), times_(times), threads_(threads) {}

  void work(float* scratch) {
    Index first = 0;
    Index ticket = taken_.fetch_add(1, std::memory_order_relaxed);
    for (Index time = 0; time < times_; ++time) {
      for (const Step& step : steps_) {
        const Index shares = step.streams ? std::min(step.tasks, threads_) : step.tasks;
        while (ticket < first + shares) {
          if (!wait_for(first)) return;
          try {
            const Index share = ticket - first, end = (share + 1) * step.tasks / shares;
            for (Index task = share * step.tasks / shares; task < end; ++task) step.run(task, scratch);
          } catch (...) {
            if (!failed_.exchange(true)) error_ = std::current_exception();
            return;
          }
          done_.fetch_add(1, std::memory_order_release);
          ticket = taken_.fetch_add(1, std::memory_order_relaxed);
        }
        first += shares;
      }
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  bool wait_for(Index count) const {
    for (int spins = 0; done_.load(std::memory_order_acquire) < count; ++spins) {
      if (failed_.load(std::memory_order_relaxed)) return false;
      // A long wait means that the thread we wait for has no core; offer it ours.
      if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    return true;
  }

  const std::vector<Step>& steps_;
  const Index times_, threads_;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  alignas(64) std::atomic<Index> taken_{0};
  alignas(64) std::atomic<Index> done_{0};
};

}  // namespace

int processors() {
#ifdef _OPENMP
  return omp_get_num_procs();  // Unlike the calling thread's mask, this is right under OMP_PROC_BIND too.
#else
  return std::max(1u, std::thread::hardware_concurrency());
#endif
}

void run_steps(const std::vector<Step>& steps, Index times, int threads) {
  Index widest = 1, lines = 1;
  for (const Step& step : steps) {
    widest = std::max(widest, step.tasks);
    lines = std::max(lines, (step.scratch + 15) / 16);
  }
  if (widest == 1 || threads < 1) threads = 1;
  const std::unique_ptr<Line[]> scratch(new Line[lines * threads]);
  Run run(steps, times, threads);
  const auto work = [&](int thread) { run.work(reinterpret_cast<float*>(&scratch[thread * lines])); };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> team;
  for (int thread = 1; thread < threads; ++thread) team.emplace_back(work, thread);
  work(0);
  for (std::thread& member : team) member.join();
#endif
  run.rethrow();
}

}  // namespace cov
