#include "program.h"

#include <algorithm>
#include <atomic>
#include <chrono>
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

// Steps that are handed out as one: a step, or several in a row that have a single task each.
struct Stage {
  const Step *first, *last;
  Index shares;
  const Step* upcoming;  // The first from here on that names its source.
};

std::vector<Stage> plan_stages(const std::vector<Step>& steps, Index threads) {
  std::vector<Stage> stages;
  for (const Step& step : steps) {
    if (step.tasks == 1 && !stages.empty() && stages.back().first->tasks == 1) {
      stages.back().last = &step;
    } else {
      stages.push_back({&step, &step, step.streams ? std::min(step.tasks, threads) : step.tasks, nullptr});
    }
  }
  const Step* upcoming = nullptr;
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage) {
    if (stage->first->streams && stage->first->source && stage->shares == threads) upcoming = stage->first;
    stage->upcoming = upcoming;
  }
  return stages;
}

// Shares of work are numbered through the whole run. A thread takes the next number and starts once every share of the
// earlier stages is done, so there is no barrier for an idle thread to be late to.
class Run {
 public:
  Run(const std::vector<Step>& steps, Index times, Index threads)
      : stages_(plan_stages(steps, threads)), times_(times), threads_(threads), claims_(threads) {}

  void work(Index thread, float* scratch, void (*check)()) {
    using Clock = std::chrono::steady_clock;
    auto checked = Clock::now();
    Fetch fetch;
    Index first = 0;
    Index ticket = taken_.fetch_add(1, std::memory_order_relaxed);
    for (Index time = 0; time < times_; ++time) {
      for (const Stage& stage : stages_) {
        const Index shares = stage.shares;
        while (ticket < first + shares) {
          if (const Step* next = stage.upcoming; next && next != fetch.step) {
            const std::uintptr_t start = next->source(thread * next->tasks / threads_);
            fetch = {next, start, start + kFetchBytes};
          }
          if (!wait_for(first, fetch)) return;
          try {
            const Index share = stage.first->streams ? claim(thread, shares, first) : ticket - first;
            for (const Step* step = stage.first; step <= stage.last; ++step) {
              const Index end = (share + 1) * step->tasks / shares;
              for (Index task = share * step->tasks / shares; task < end; ++task) step->run(task, scratch);
            }
            done_.fetch_add(1, std::memory_order_release);
            if (check && Clock::now() - checked > std::chrono::milliseconds(100)) check(), checked = Clock::now();
          } catch (...) {
            if (!failed_.exchange(true)) error_ = std::current_exception();
            return;
          }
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
  static constexpr std::uintptr_t kFetchBytes = 192 << 10;  // Well within any core's L2 cache.

  // What is left to prefetch of a thread's share of a step.
  struct Fetch {
    const Step* step = nullptr;
    std::uintptr_t at = 0, end = 0;
  };

  struct alignas(64) Claim {
    std::atomic<Index> stage{-1};  // The first number of the last stage in which this share was taken.
  };

  // The thread's own share, which it has prefetched and may have cached from the last pass, or else a free one.
  Index claim(Index thread, Index shares, Index first) {
    Index share = thread % shares;
    while (claims_[share].stage.exchange(first, std::memory_order_relaxed) == first) share = (share + 1) % shares;
    return share;
  }

  // False once the run has failed.
  bool wait_for(Index count, Fetch& fetch) const {
    for (int spins = 0; !failed_.load(std::memory_order_relaxed); ++spins) {
      if (done_.load(std::memory_order_acquire) >= count) return true;
      if (fetch.at < fetch.end) {
        for (int line = 0; line < 16; ++line, fetch.at += 64)
          __builtin_prefetch(reinterpret_cast<void*>(fetch.at), 0, 2);
        continue;
      }
      // A long wait means that the thread we wait for has no core; offer it ours.
      if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    return false;
  }

  const std::vector<Stage> stages_;
  const Index times_, threads_;
  std::vector<Claim> claims_;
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

void run_steps(const std::vector<Step>& steps, Index times, int threads, void (*check)()) {
  Index widest = 1, lines = 1;
  for (const Step& step : steps) {
    widest = std::max(widest, step.tasks);
    lines = std::max(lines, (step.scratch + 15) / 16);
  }
  if (widest == 1 || threads < 1) threads = 1;
  const std::unique_ptr<Line[]> scratch(new Line[lines * threads]);
  Run run(steps, times, threads);
  const auto work = [&](int thread) {
    run.work(thread, reinterpret_cast<float*>(&scratch[thread * lines]), thread ? nullptr : check);
  };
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
