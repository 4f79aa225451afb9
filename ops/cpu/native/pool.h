// Persistent threads that share out a range of independent items.
//
// Each thread goes through a contiguous share from its front, so that what it prefetches is what it reads next, and
// then takes from the back of the others'. A job ends when its items are done, not when every thread has reported, so a
// thread that the system has set aside holds nobody up unless it is in the middle of a range. Who does which item never
// affects a result.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

#include "float_mode.h"

namespace PW_ISA {

// The grains of a job that nobody has claimed yet.
struct alignas(8) Share {
  uint32_t begin, end;
};

// What one thread keeps between the ranges that it is given.
struct alignas(kCacheLine) Worker {
  struct alignas(kCacheLine) Line {
    uint8_t bytes[kCacheLine];
  };
  std::atomic<int> processor{-1};  // where it last ran
  alignas(kCacheLine) std::atomic<Share> share{Share{0, 0}};
  alignas(kCacheLine) std::unique_ptr<Line[]> lines;
  int64_t holds = -1;  // the job's own note of what is in the scratch memory; −1 when a job starts

  uint8_t* scratch() { return reinterpret_cast<uint8_t*>(lines.get()); }
};

// One job, as the census saw it.
struct Tally {
  std::string kernel;
  int64_t items;  // that different threads could take
  bool barrier;   // otherwise the caller did it alone
};

class Pool {
 public:
  explicit Pool(int threads) : workers_(threads) {
    try {
      for (int i = 1; i < threads; ++i) threads_.emplace_back([this, i] { serve(workers_[i]); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Pool() { stop(); }

  int size() const { return workers_.size(); }

  // Gives every thread this much scratch memory.
  void reserve(size_t bytes) {
    if (bytes <= reserved_) return;
    for (Worker& worker : workers_) worker.lines.reset(new Worker::Line[ceil_div(2 * bytes, kCacheLine)]);
    reserved_ = 2 * bytes;
  }

  // Scratch memory that all threads share.
  uint8_t* common(size_t bytes) {
    if (bytes > common_bytes_) {
      common_.reset(new Worker::Line[ceil_div(2 * bytes, kCacheLine)]);
      common_bytes_ = 2 * bytes;
    }
    return reinterpret_cast<uint8_t*>(common_.get());
  }

  // Calls body(begin, end, worker) on ranges of items of equal cost. Ranges shrink to `grain` items, so that any
  // number of threads finish together.
  template <class Body>
  void for_ranges(int64_t items, int64_t grain, const Body& body) {
    run(items, grain, 4, body);
  }

  // Calls body(item, worker) for items whose costs differ.
  template <class Body>
  void for_each(int64_t items, const Body& body) {
    run(items, 1, kOneByOne, [&](int64_t begin, int64_t end, Worker& worker) {
      for (int64_t item = begin; item < end; ++item) body(item, worker);
    });
  }

  const char* kernel = "";  // the one that is running
  std::optional<std::vector<Tally>> census;

 private:
  static constexpr uint32_t kOneByOne = std::numeric_limits<uint32_t>::max();
  static constexpr int64_t kStopping = -1;
  static constexpr int kSpins = 256;                               // before offering the core to another thread
  static constexpr auto kPatience = std::chrono::milliseconds(2);  // outlasts Python's work between two steps

  // A claim takes one in `parts` of the grains left in a share.
  template <class Body>
  void run(int64_t items, int64_t grain, uint32_t parts, const Body& body) {
    if (items <= 0) return;
    if (census) census->push_back({kernel, ceil_div(items, grain), items > grain && !threads_.empty()});
    for (Worker& worker : workers_) worker.holds = -1;
    if (items <= grain || threads_.empty()) return body(0, items, workers_[0]);
    body_ = &body;
    call_ = [](const void* erased, int64_t begin, int64_t end, Worker& worker) {
      (*static_cast<const Body*>(erased))(begin, end, worker);
    };
    items_ = items, grain_ = grain;
    parts_.store(parts, std::memory_order_relaxed);
    const int64_t grains = ceil_div(items, grain);
    unfinished_.store(grains, std::memory_order_relaxed);
    const auto edge = [&](int thread) { return uint32_t(ceil_div(grains * thread, size())); };
    for (int i = 0; i < size(); ++i) workers_[i].share.store({edge(i), edge(i + 1)}, std::memory_order_release);
    ++jobs_;
    spread(workers_[0]);
    if (sleepers_.load()) wake();
    work(workers_[0]);
    for (int64_t turn = 0; unfinished_.load(std::memory_order_acquire); ++turn) relax(turn);
  }

  // A claim that succeeds belongs to the current job, which cannot end before it is reported. Only then is the job
  // read.
  void work(Worker& worker) {
    for (int i = 0; i < size(); ++i) {
      int64_t done = 0;
      std::atomic<Share>& share = workers_[(&worker - workers_.data() + i) % size()].share;
      for (Share left = share.load(std::memory_order_relaxed); left.begin < left.end;) {
        const uint32_t count = std::max(1u, (left.end - left.begin) / parts_.load(std::memory_order_relaxed));
        const Share rest = i ? Share{left.begin, left.end - count} : Share{left.begin + count, left.end};
        if (!share.compare_exchange_weak(left, rest, std::memory_order_acquire)) continue;
        const int64_t first = i ? rest.end : left.begin;
        call_(body_, first * grain_, std::min((first + count) * grain_, items_), worker);
        done += count, left = rest;
      }
      if (done) unfinished_.fetch_sub(done, std::memory_order_release);
    }
  }

  void serve(Worker& worker) {
    const FloatMode mode;
    for (int64_t seen = 0; (seen = await_job(seen)) != kStopping;) {
      spread(worker);
      work(worker);
    }
  }

  // Linux may wake a thread on its waker's processor and leave both there for seconds, beside an idle one. So a thread
  // that finds an earlier one on its processor steps off it. It is not pinned: other programs may need the room.
  void spread([[maybe_unused]] Worker& worker) {
#if defined(__linux__)
    const int here = sched_getcpu();
    if (worker.processor.load(std::memory_order_relaxed) != here) worker.processor = here;
    const auto is_here = [&](const Worker& other) { return other.processor.load(std::memory_order_relaxed) == here; };
    cpu_set_t allowed;
    if (std::none_of(workers_.data(), &worker, is_here) || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t vacant = allowed;
    for (const Worker& other : workers_) CPU_CLR(other.processor.load(), &vacant);
    if (CPU_COUNT(&vacant) == 0 || sched_setaffinity(0, sizeof vacant, &vacant)) return;
    sched_setaffinity(0, sizeof allowed, &allowed);
    worker.processor = sched_getcpu();
#endif
  }

  // Returns the count of jobs, once it is no longer `seen`.
  int64_t await_job(int64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (int64_t turn = 0; jobs_.load() == seen; ++turn) {
      relax(turn);
      if (turn < kSpins || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      woken_.wait(lock, [&] { return jobs_.load() != seen; });
      --sleepers_;
    }
    return jobs_.load();
  }

  static void relax(int64_t turn) {
    if (turn >= kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }

  void wake() {
    const std::lock_guard<std::mutex> lock(mutex_);
    woken_.notify_all();
  }

  void stop() {
    jobs_.store(kStopping);
    wake();
    for (std::thread& thread : threads_) thread.join();
  }

  std::vector<Worker> workers_;  // the first is the caller's
  std::vector<std::thread> threads_;
  std::unique_ptr<Worker::Line[]> common_;
  size_t reserved_ = 0, common_bytes_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::atomic<int> sleepers_{0};

  alignas(kCacheLine) std::atomic<int64_t> jobs_{0};
  std::atomic<uint32_t> parts_{1};
  int64_t items_ = 0, grain_ = 1;
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t, int64_t, Worker&) = nullptr;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
};

}  // namespace PW_ISA
