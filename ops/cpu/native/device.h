// Runs operations on the pool, at once or from a recording, and times them.
#pragma once

#include <unistd.h>

#include <functional>
#include <map>
#include <string>

#include "pool.h"

namespace PW_ISA {

struct Operation {
  const char* name;
  std::function<void(Pool&)> run;  // holds its operands
};

// A forward pass, which one call replays.
struct Program {
  std::vector<Operation> operations;
};

class Device {
 public:
  explicit Device(int threads) : pool_(std::make_unique<Pool>(threads)) {}

  ~Device() {
    if (getpid() != owner_) (void)pool_.release();  // a forked child has none of the threads to wait for
  }

  // Calls body() with the device to itself, in the kernels' floating-point mode.
  template <class Body>
  auto exclusively(const Body& body) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const FloatMode mode;
    return body(*pool_);
  }

  void run(const std::vector<Operation>& operations) {
    exclusively([&](Pool& pool) {
      using Clock = std::chrono::steady_clock;
      for (const Operation& operation : operations) {
        const Clock::time_point start = timing ? Clock::now() : Clock::time_point{};
        pool.kernel = operation.name;
        operation.run(pool);
        if (timing) seconds[operation.name] += std::chrono::duration<double>(Clock::now() - start).count();
      }
    });
  }

  bool timing = false;
  std::map<std::string, double> seconds;
  std::unique_ptr<Program> recording;

 private:
  std::unique_ptr<Pool> pool_;
  const pid_t owner_ = getpid();
  std::mutex mutex_;
};

}  // namespace PW_ISA
