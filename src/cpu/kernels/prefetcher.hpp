// Software prefetching of the rows that a kernel needs next, a few at a time, during its GEMMs.
//
// Heads interleave in memory, so the rows of one are too far apart for the hardware prefetcher, and
// a short sequence would spend longer waiting for them than computing. Prefetching them all at once
// would stall just the same, so the inner loops call `step` as they go.
#pragma once

#include <cstdint>

#include "cpu/kernels/tensor_rows.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Asks for a line to be brought to the second-level cache. It cannot fault.
[[gnu::always_inline]] inline void prefetch(std::uintptr_t address) {
  __builtin_prefetch(std::bit_cast<const void*>(address), 0, 2);
}

/// The lines of some bytes, after the first.
[[gnu::always_inline]] inline void prefetch_rest(std::uintptr_t start, int bytes) {
  constexpr std::uintptr_t kLineBytes = kLine * sizeof(float);
  for (auto line = (start | (kLineBytes - 1)) + 1; line < start + bytes; line += kLineBytes) {
    prefetch(line);
  }
}

class Prefetcher {
 public:
  [[gnu::noinline, gnu::flatten]] void add(const Rows& rows) {
    if (rows.tensor.column != 1 || rows.count() == 0) return;
    const int bytes = bytes_of(rows.tensor.type);
    const i64 pitch = rows.tensor.row * bytes;
    rows.for_each_run([&](i64 offset, int count) {
      add(rows.tensor.at<char>(offset * bytes), pitch, pitch == 0 ? 1 : count,
          rows.columns * bytes);
    });
  }

  /// `rows` is at least 1. What the queue has no room for is left out.
  void add(const void* start, i64 pitch, int rows, int bytes) {
    if (end_ - next_ == kCapacity) return;
    runs_[end_++ % kCapacity] = {std::bit_cast<std::uintptr_t>(start), pitch, rows, bytes};
    rows_ += rows;
  }

  /// Spreads all that is queued over about this many calls of `step`.
  void pace(int steps) {
    steps = max(steps, 1);
    period_ = max(kRowsAtOnce * steps / max(rows_, 1), 1);
    rows_each_ = ceil_div(rows_ * period_, steps);
    wait_ = 1;
  }

  [[gnu::always_inline]] void step() {
    if (next_ != end_ && --wait_ == 0) fetch();
  }

 private:
  [[gnu::noinline]] void fetch() {
    wait_ = period_;
    int left = rows_each_;
    do {
      Run& run = runs_[next_ % kCapacity];
      const int count = min(left, run.rows);
      const std::uintptr_t start = run.start;
      for (int row = 0; row < count; ++row) prefetch(start + row * run.pitch);
      for (int row = 0; row < count; ++row) prefetch_rest(start + row * run.pitch, run.bytes);
      run.start = start + count * run.pitch;
      run.rows -= count;
      rows_ -= count;
      left -= count;
      if (run.rows == 0) ++next_;
    } while (left > 0 && next_ != end_);
  }

  /// Each row is often in a page of its own. The first lines of this many are prefetched together,
  /// so that their TLB misses overlap.
  static constexpr int kRowsAtOnce = 4;
  /// Enough for two tiles each of K and V in pages of one row.
  static constexpr u32 kCapacity = 4 * kTile;

  struct Run {
    std::uintptr_t start;
    i64 pitch;
    int rows;
    int bytes;
  };

  Run runs_[kCapacity];
  u32 next_ = 0;
  u32 end_ = 0;
  int rows_ = 0;
  int rows_each_ = 0;
  int period_ = 1;  ///< Steps from one fetch to the next.
  int wait_ = 1;
};

}  // namespace rapt::cpu::RAPT_ISA
