#include "runtime/pool.h"

#include <sched.h>

#include <stdexcept>
#include <utility>

namespace kt {
namespace {

// Longer than the gap between two decode steps, so workers sleep only when the engine is idle.
constexpr std::chrono::milliseconds kSpinBeforeSleep{3};

}  // namespace

void pin_thread(int cpu) {
  if (cpu < 0 || cpu >= CPU_SETSIZE) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
}

Pool::Pool(std::vector<int> cpus) : cpus_(std::move(cpus)), shares_(new Share[cpus_.size()]) {
  if (cpus_.empty()) throw std::invalid_argument("a pool needs at least one thread");
  try {
    for (int thread = 1; thread < threads(); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::dispatch(int tasks, const void* body, void (*call)(const void*, int)) {
  if (tasks <= 0) return;
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t next = uint64_t(tasks) * thread / threads();
    const uint64_t end = uint64_t(tasks) * (thread + 1) / threads();
    shares_[thread].range.store(end << 32 | next, std::memory_order_release);
  }
  ++epoch_;
  epoch_.notify_all();
  work(0);
  spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; });
  if (failed_.load(std::memory_order_relaxed)) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

int Pool::claim(int owner, bool from_front) {
  std::atomic<uint64_t>& share = shares_[owner].range;
  uint64_t range = share.load(std::memory_order_relaxed);
  while (uint32_t(range) < range >> 32) {
    const uint64_t rest = from_front ? range + 1 : range - (uint64_t{1} << 32);
    if (share.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
      return int(from_front ? uint32_t(range) : rest >> 32);
    }
  }
  return -1;
}

void Pool::work(int thread) {
  int finished = 0;
  for (int distance = 0; distance < threads(); ++distance) {
    const int owner = (thread + distance) % threads();
    for (int task; (task = claim(owner, distance == 0)) >= 0; ++finished) {
      try {
        call_(body_, task);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      if (thread == 0 && progress_) {
        std::atomic_ref<int32_t> word(*progress_);
        word.store(int32_t(uint32_t(word.load(std::memory_order_relaxed)) + 1),
                   std::memory_order_relaxed);
      }
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  pin_thread(cpus_[thread]);
  for (uint32_t seen = 0;;) {
    if (!spin_until([&] { return epoch_.load(std::memory_order_relaxed) != seen; },
                    kSpinBeforeSleep)) {
      epoch_.wait(seen);
    }
    seen = epoch_.load();
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace kt
