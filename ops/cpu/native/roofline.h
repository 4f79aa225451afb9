// The two ceilings that the benchmarks hold kernels against: bare arithmetic and bare reading.
#pragma once

#include "pool.h"
#include "rows.h"
#include "tile.h"

#if defined(PW_ISA_amx)
#include "amx_instructions.h"
#endif

namespace PW_ISA {

// Runs a format's multiply-add on registers alone, on every thread. Returns the operations done, two for each term.
inline double spin_arithmetic(Pool& pool, Format format, int rounds) {
  constexpr int kRepeats = 4096;
#if defined(PW_ISA_amx)
  if (format != Format::kFloat32) {
    const bool bytes = format == Format::kInt8;
    pool.for_each(rounds, [&](int64_t, Worker&) {
      bytes ? tmul::spin<tmul::Dot::kSigned>(kRepeats) : tmul::spin<tmul::Dot::kBfloat16>(kRepeats);
    });
    return 2.0 * rounds * kRepeats * tmul::kBandRows * kPanel * tmul::kMostSteps * (bytes ? 4 : 2);
  }
#endif
  return with_format(format, [&](auto f) {
    using F = decltype(f);
    pool.for_each(rounds, [](int64_t round, Worker&) {
      typename F::Sum sums[kMachine.sums] = {};
      Words x = Words{} + uint32_t(round);
      for (int repeat = 0; repeat < kRepeats; ++repeat) {
        PW_UNROLL for (auto& sum : sums) {
          pin(x);
          auto next = F::dot(x, x, sum);
          pin(next);
          sum = next;
        }
      }
      [[maybe_unused]] volatile float kept;
      PW_UNROLL for (auto& sum : sums) kept = sum[0];
    });
    return 2.0 * rounds * kRepeats * kMachine.sums * kLanes * F::kPack / F::kParts;
  });
}

// Reads all of the memory, in several streams on every thread. Returns the bytes read.
inline double spin_reading(Pool& pool, const Memory& memory) {
  constexpr size_t kStreamBytes = 1 << 18;
  const size_t items = memory.size / (kStreams * kStreamBytes);
  pool.for_each(items, [&](int64_t item, Worker&) {
    const uint8_t* from = memory.bytes.get() + item * kStreams * kStreamBytes;
    Words sum{};
    for (size_t line = 0; line < kStreamBytes; line += kCacheLine) {
      PW_UNROLL for (size_t at = 0; at < kStreams * kStreamBytes; at += kStreamBytes) {
        __builtin_prefetch(from + at + line + kStreamLead);
        sum ^= load<Words>(from + at + line);
      }
    }
    [[maybe_unused]] volatile uint32_t kept = sum[0];
  });
  return double(items) * kStreams * kStreamBytes;
}

}  // namespace PW_ISA
