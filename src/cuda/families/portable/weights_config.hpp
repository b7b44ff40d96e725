// The configuration and the parameters of weights.cu, for host and device.
#pragma once

#include "cuda/families/portable/config.hpp"

namespace rapt::cuda::portable {

struct WeightsConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/portable/weights.cu";
  static constexpr const char* kEntry = "rapt_portable_weights";

  /// In floats, of a finished tile. The 8 spare ones put a fragment's rows in different banks.
  [[nodiscard]] constexpr int result_pitch() const { return keys() + 8; }

  /// K follows Q, and the finished tile then takes the place of both.
  [[nodiscard]] constexpr int shared_bytes() const {
    return max(q().bytes() + k().bytes(), 4 * queries() * result_pitch());
  }
};

struct WeightsParams : MainloopParams {
  Sequence shape;                       ///< Of every sequence, unless they are listed.
  const Sequence* sequences = nullptr;  ///< Of a varlen batch.
  RowResults results;                   ///< Only its `stats`.
  Strided weights;
  Shape extents;  ///< Of the weights.

  /// Whether this launch writes the statistics. Otherwise it reads them and writes the weights.
  bool measures = false;
  // A CTA takes one tile of rows, `heads_each` heads, and one of `column_tiles` shares of the keys.
  int row_tiles = 0;
  int column_tiles = 0;
  int head_groups = 0;
  int heads_each = 0;

  void declare(auto& access) const {
    MainloopParams::declare(access);
    access.reads(sequences);
    access.writes(results, weights);
  }
};

}  // namespace rapt::cuda::portable
