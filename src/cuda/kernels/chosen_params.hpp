// The launch parameters of kernels that follow lists of chosen keys, for host and device.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "rules/chosen_keys.hpp"

namespace rapt::cuda {

/// Numbers the pairs of a head and a query: see `find_query` in tiles/chosen_query.cuh.
struct QuerySchedule {
  Schedule tiles;
  int tile_rows = 1;
  u32 count = 0;  ///< Some numbers below this stand for no query.
};

/// A gradient to which many CTAs add, in any order. It starts as zeros.
///
/// An element is normally a float32 sum. Where the bits must be repeatable, or float32 is too
/// coarse, the kernel runs twice. The first run finds each element's largest term, and the second
/// adds the terms as integers, in units of 2^-31 of that. Neither depends on the order.
struct GradientSum {
  Strided floats;        ///< The sums, or the magnitudes of the largest terms. Contiguous.
  i64* fixed = nullptr;  ///< Has the same strides. Null for float32 sums.

  /// The units in 1, for an element whose largest term has these bits.
  static constexpr double units(u32 largest) {
    return __builtin_bit_cast(double, u64{1023 + 157 - max(largest >> 23, 1U)} << 52);
  }

  [[nodiscard]] float total(i64 element) const {
    const float value = *floats.at<float>(element);
    if (fixed == nullptr) return value;
    if (!is_finite(value)) return kNan;
    return static_cast<float>(static_cast<double>(fixed[element]) /
                              units(__builtin_bit_cast(u32, value)));
  }

  void declare(auto& access) const { access.writes(floats, fixed); }
};

/// What one run of a backward kernel does with its terms.
enum class SumStep : u8 {
  add_floats,
  find_largest,  ///< This and the next are the two runs for `GradientSum::fixed`.
  add_fixed,
  sum_rows,  ///< It only writes `ds_sums`.
};

/// For a kernel that takes queries, keeps dQ in registers, and adds to the other gradients.
///
/// It writes `sums.dq_out` for the rows of every sequence whose index is not negative, and leaves
/// the other rows alone. `row_gradient` in tiles/chosen_query.cuh gives a row's LSE and delta.
struct ChosenBackwardParams : GradientParams {
  QuerySchedule schedule;
  Strided key_indices;
  KeyChoice choice;
  int* status = nullptr;
  SumStep step = SumStep::add_floats;
  bool values_are_keys = false;
  bool sums_key_gradients = false;  ///< `dv` is then the same as `dk`.

  /// By batch, key head and the rows of k, which are padded to a multiple of 8 columns. Their terms
  /// include the scale of the scores, and that of dropout.
  GradientSum dk;
  GradientSum dv;
  GradientSum dbias[2];  ///< Absent if a bias has no gradient, or that is known to be 0.
  GradientSum dcaptured[kMaxCaptured];
  LookupSums lookups;

  /// For sequences of up to `most_queries`: see `PrepareParams`.
  Strided ds_sums;
  int most_queries = 0;

  void declare(auto& access) const {
    GradientParams::declare(access);
    lookups.declare(access);
    dk.declare(access);
    dv.declare(access);
    for (const GradientSum& sum : dbias) sum.declare(access);
    for (const GradientSum& sum : dcaptured) sum.declare(access);
    access.reads(schedule.tiles.table, schedule.tiles.table_size, key_indices);
    access.writes(schedule.tiles.tile_counter, ds_sums);
    access.shares(status);
  }
};

struct RoundSumConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/round_sum.cu";
  static constexpr const char* kEntry = "rapt_round_sum";
  static constexpr int kThreads = 256;
  int columns = 1;  ///< For each thread: 1, or 8 if the rows are aligned multiples of that.
};

struct RoundSumParams {
  GradientSum sum;  ///< If it is absent, the gradient is 0.
  Strided gradient;
  Shape shape;

  void declare(auto& access) const {
    access.reads(sum.floats, sum.fixed);
    access.writes(gradient);
  }
};

}  // namespace rapt::cuda
