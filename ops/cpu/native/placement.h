// Keeps a pool's threads on processors of their own, within the affinity mask that each has. Only Linux lets it.
//
// With places, every thread but the caller is pinned. The caller belongs to the program, and whatever it starts would
// inherit its mask, so it only steps back to its place after it has strayed.
//
// Without, threads are free to make room for other programs. But Linux may wake a thread on its waker's processor and
// leave both there for seconds, beside an idle one. So a thread that finds an earlier one on its processor steps off.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

#include "rows.h"

namespace PW_ISA {

using Places = std::vector<std::vector<int>>;  // none, or the processors of each thread

class Placement {
 public:
  Placement(int threads, const Places& places) : places_(places), seats_(threads) {
    require(places.empty() || int(places.size()) == threads, "there must be a place for each thread, or none");
  }

  bool pins() const { return !places_.empty(); }

  // Each thread calls this as it joins a job. Unless a thread has moved, it costs a few loads.
  void keep([[maybe_unused]] int thread) {
#if defined(__linux__)
    Seat& seat = seats_[thread];
    const int here = sched_getcpu(), before = seat.processor.load(std::memory_order_relaxed);
    if (here != before) seat.processor = here, ++moves_;
    if (pins()) {
      if (thread ? before < 0 : here != before) take_place(thread, here);
    } else if (const uint32_t moves = moves_.load(); std::exchange(seat.moves, moves) != moves) {
      step_aside(thread, here);
    }
#endif
  }

 private:
  struct alignas(kCacheLine) Seat {
    std::atomic<int> processor{-1};  // where it last ran
    uint32_t moves = 0;              // that it has seen
  };

#if defined(__linux__)
  void take_place(int thread, int here) {
    const std::vector<int>& place = places_[thread];
    if (!thread && std::count(place.begin(), place.end(), here)) return;
    move(thread, thread != 0, [&](cpu_set_t& processors) {
      cpu_set_t own{};
      for (const int processor : place) CPU_SET(processor, &own);
      CPU_AND(&processors, &processors, &own);
    });
  }

  void step_aside(int thread, int here) {
    const auto is_here = [&](const Seat& other) { return other.processor.load() == here; };
    if (std::none_of(seats_.begin(), seats_.begin() + thread, is_here)) return;
    move(thread, false, [&](cpu_set_t& processors) {
      for (const Seat& other : seats_) CPU_CLR(other.processor.load(), &processors);
    });
  }

  // To one of the processors that `narrow` leaves of the thread's mask, if there is any.
  template <class Narrow>
  void move(int thread, bool stays, const Narrow& narrow) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t wanted = allowed;
    narrow(wanted);
    if (CPU_COUNT(&wanted) == 0 || sched_setaffinity(0, sizeof wanted, &wanted)) return;
    if (!stays) sched_setaffinity(0, sizeof allowed, &allowed);
    seats_[thread].processor = sched_getcpu(), ++moves_;
  }
#endif

  const Places places_;
  std::vector<Seat> seats_;
  alignas(kCacheLine) std::atomic<uint32_t> moves_{0};
};

}  // namespace PW_ISA
