// What is done to a product q.k before softmax. `F` is a float, or a vector of them on the CPU.
#pragma once

#include "rules/basics.hpp"

namespace rapt {

struct ScoreRule {
  float scale = 1;
  float softcap = 0;         ///< 0: none.
  float scale_over_cap = 0;  ///< scale / softcap.

  /// The capped score, and in `slope` its derivative with respect to the scaled product.
  template <class F, class Tanh>
  [[nodiscard]] F capped(F product, F& slope, Tanh tanh) const {
    const F unit = tanh(product * scale_over_cap);
    slope = 1.0F - unit * unit;
    return unit * softcap;
  }
};

/// `distance` is the query's key position minus the key's, of either sign.
template <class F, class Abs>
F with_alibi(F score, float slope, F distance, Abs abs) {
  return score - abs(distance) * slope;
}

}  // namespace rapt
