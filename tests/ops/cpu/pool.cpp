// Jobs of every kind and size on pools of many sizes. Items are not atomic, so -fsanitize=thread checks the pool.
#include "pool.h"

#include <cstdio>
#include <random>

namespace PW_ISA {

// Each job reads what other threads wrote in the last, and must do every item once.
bool does_each_item_once(int threads) {
  Pool pool(threads);
  std::mt19937 random(threads);
  std::vector<int> last(70000), next(last.size());
  for (int job = 1; job <= 1200; ++job) {
    const int items = job % 400 ? 1 + random() % (3 * threads) : last.size();
    std::fill_n(last.begin(), items, job), std::fill_n(next.begin(), items, 0);
    const auto mark = [&](int item, Worker& worker) {
      const bool fresh = worker.holds == -1 || worker.holds == job;
      worker.holds = job, next[item] += fresh * last[items - 1 - item];
    };
    const auto mark_range = [&](int begin, int end, Worker& worker) {
      for (int item = begin; item < end; ++item) mark(item, worker);
    };
    job % 3 ? pool.for_ranges(items, 1 + random() % 5, mark_range) : pool.for_each(items, mark);
    if (std::count(next.begin(), next.begin() + items, job) != items) return false;
    if (job % 300 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // the threads fall asleep
  }
  return true;
}

// A thread that stops at the first item of a share stands for one that the system has set aside.
bool takes_over_from_a_stalled_thread(int threads) {
  Pool pool(threads);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  const auto in_time = [&] { return std::chrono::steady_clock::now() < deadline; };
  for (const int stalled : {0, 2 * threads - 2}) {
    std::atomic<int> done{0};
    pool.for_each(2 * threads, [&](int item, Worker&) {
      while (item == stalled && done.load() < 2 * threads - 1 && in_time()) std::this_thread::yield();
      ++done;
    });
  }
  return in_time();
}

bool pinned_threads_fill_their_own_shares(int threads) {
  Pool pool(threads, Places(threads));
  std::vector<const Worker*> owners(3 * threads);
  pool.for_own_ranges(owners.size(), [&](int begin, int end, Worker& worker) {
    std::fill(owners.begin() + begin, owners.begin() + end, &worker);
  });
  for (int item = 0; item < 3 * threads; ++item) {
    if (owners[item] != owners[0] + item / 3) return false;
  }
  return true;
}

}  // namespace PW_ISA

int main() {
  using namespace PW_ISA;
  for (const int threads : {2, 3, 9, 20, 64}) {
    for (const auto check :
         {does_each_item_once, takes_over_from_a_stalled_thread, pinned_threads_fill_their_own_shares}) {
      if (!check(threads)) return std::printf("A check failed with %d threads\n", threads), 1;
    }
  }
}
