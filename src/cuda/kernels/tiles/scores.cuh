// Applies the score options to a warp's fragment of Q K^T, for every attention kernel.
// An option that is off leaves no instruction behind.
#pragma once

#include "cuda/kernels/tiles/fragment_bits.cuh"
#include "cuda/kernels/tiles/fragment_program.cuh"
#include "cuda/kernels/tiles/schedule.cuh"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace rapt::cuda {

/// Where a fragment lies within the tiled bias's tile in shared memory.
struct BiasTile {
  TileShape shape;
  u32 address = 0;
  int query = 0;
  int key = 0;
};

/// 16 x `kColumns` scores. Rows are queries and columns keys, or the reverse if `kTransposed`.
/// A kernel that applies the call's mask itself gives its kind as `kMask`. For `kSpareFragment`,
/// see `FragmentProgram`.
template <ScoreOptions kOptions, int kColumns, bool kTransposed, MaskKind kMask = kOptions.mask,
          bool kSpareFragment = false>
class ScoreRules {
 public:
  static constexpr int kCount = kColumns / 2;
  static constexpr bool kCustom = kOptions.program.is_custom;
  using Scores = float[kCount];
  using Bits = FragmentBits<kColumns, kTransposed>;
  using Program = FragmentProgram<kOptions.program, kColumns, kTransposed, kMask, kSpareFragment>;

  /// Does all that does not need the scores, so construct it while their GEMM runs.
  /// `row` and `column` are the fragment's first, counted within the sequence.
  RAPT_INLINE ScoreRules(const ScoreParams& params, const Sequence& sequence, int head, int row,
                         int column, u32 flags, u64 dropout_key)
      : ScoreRules(params, sequence, head, row, column, flags, dropout_key,
                   Program(params, sequence, head, row).at(column)) {}

  /// For a kernel that keeps a `Program` from one tile to the next. This one is `at(column)`.
  RAPT_INLINE ScoreRules(const ScoreParams& params, const Sequence& sequence, int head, int row,
                         int column, u32 flags, u64 dropout_key, const Program& program)
      : params_(params),
        sequence_(sequence),
        head_(head),
        row_(row),
        column_(column),
        flags_(flags),
        program_(program) {
    if (kOptions.mask && (flags & kPartialByMask) != 0) {
      const auto& mask = params.mask_as<kOptions.mask>();
      const i64 matrix = mask.matrix_of(sequence.batch, head);
      visible_.fetch(row, column, [&](int block_row, int block_column, int word) {
        return ptx::ld_global(mask.block(matrix, block_row, block_column) + word);
      });
    }
    load_key_bias<0>();
    load_key_bias<1>();
    if constexpr (kOptions.dropout) {
      const int index = sequence.index;
      kept_.fetch(row, column, [&](int block_row, int block_column, int word) {
        return params.dropout.keep_bits(dropout_key, index, head, block_row, block_column, word);
      });
      kept_.finish_now();
    }
  }

  /// For a caller that knows the fragment's tile of a sparse mask, in place of `kPartialByMask`.
  RAPT_INLINE void mask_by(u32 tile) {
    flags_ |= kPartialByMask;
    visible_.fetch(row_, column_, [&](int block_row, int block_column, int word) {
      return ptx::ld_global(params_.sparse_mask.block_in(tile, block_row, block_column) + word);
    });
  }

  /// Turns q . k into scores, with -inf for the masked ones. `on_factor(i, factor, element)` is
  /// called with each factor other than 1 of the derivative of register `i` by `kVariable`. For a
  /// lookup, `element` is its `Lookup::slot`, if it has one.
  template <int kVariable = kByScaledDot, class OnFactor>
  RAPT_INLINE void apply(Scores& scores, const BiasTile& tile, OnFactor on_factor) const {
    adjust<kVariable>(scores, tile, on_factor);
    apply_mask(scores);
  }

  RAPT_INLINE void apply(Scores& scores, const BiasTile& tile = {}) const {
    apply(scores, tile, [](int, float, int) {});
  }

  // The two halves of `apply`. A caller of the first may ask for another node as `element`.

  template <int kVariable = kByScaledDot, u8 kElement = ScoreNode::kNone, class OnFactor>
  RAPT_INLINE void adjust(Scores& scores, const BiasTile& tile, OnFactor on_factor) const {
    constexpr bool kScales = kOptions.scaled && kProgram.before_bias.is_identity();
    // With no bias between them, the function can join the scale to its own factors.
    constexpr bool kFunctionScales = kScales && !kProgram.after_bias.is_identity() && !kHasBias;
    if constexpr (kScales && !kFunctionScales) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] *= params_.rule.scale;
    }
    run<kProgram.before_bias, false, kProgram.factor_before_bias(kVariable)>(scores, on_factor);
    // Backward has no registers for ptxas to start on the biases before the function ends.
    if constexpr (kTransposed && kHasBias && !kProgram.before_bias.is_identity()) __syncwarp();
    add_bias<0>(scores, tile);
    add_bias<1>(scores, tile);
    run<kProgram.after_bias, kFunctionScales, kProgram.factor_after_bias(kVariable),
        kElement == ScoreNode::kNone ? element_node(kVariable) : kElement>(scores, on_factor);
  }

  /// Only the calls of `on_factor`, for a lookup that does not depend on the scores.
  template <int kWhich, class OnFactor>
  RAPT_INLINE void visit_lookup(OnFactor on_factor) const {
    constexpr Lookup kLookup = kProgram.lookups[kWhich];
    Scores unused = {};
    run<kProgram.after_bias, false, kLookup.factor, kLookup.slot>(unused, on_factor);
  }

  RAPT_INLINE void apply_mask(Scores& scores) const {
    if ((flags_ & kPartialByBand) != 0) mask_outside_band(scores);
    if (kOptions.mask && (flags_ & kPartialByMask) != 0) visible_.apply_mask(scores);
  }

  /// Zeroes the dropped probabilities. Their scale is left to the epilogue.
  RAPT_INLINE void drop(u32 (&probabilities)[kCount / 2]) const {
    if constexpr (kOptions.dropout) kept_.select(probabilities);
  }

  RAPT_INLINE void drop(Scores& probabilities) const {
    if constexpr (kOptions.dropout) {
      kept_.for_each([&](int i, bool kept) { probabilities[i] = kept ? probabilities[i] : 0; });
    }
  }

  /// Turns the gradient of the dropped probabilities, dO . v, into the factor by which a
  /// probability gives its score's gradient. `delta_of(i)` is dO . O for register `i`.
  template <class DeltaOf>
  RAPT_INLINE void subtract_delta(Scores& gradients, DeltaOf delta_of) const {
    if constexpr (kOptions.dropout) {
      kept_.for_each([&](int i, bool kept) {
        gradients[i] = fmaf(kept ? gradients[i] : 0, params_.dropout.keep_scale, -delta_of(i));
      });
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) gradients[i] -= delta_of(i);
    }
  }

  static constexpr u8 element_node(int variable) {
    return variable < kByLookup ? ScoreNode::kNone
                                : kOptions.program.lookups[variable - kByLookup].slot;
  }

  /// dS. A custom function's derivative, which `dp` includes, may be NaN at a masked score.
  static RAPT_INLINE float times(float probability, float dp) {
    constexpr ScoreFunction kLast = kProgram.after_bias;
    constexpr bool kMayBeNan =
        kCustom && !kLast.has_unit_derivative() && (kHasBias || !kFacts[kLast.by_score].is_bounded);
    return kMayBeNan && probability == 0 ? 0 : dp * probability;
  }

 private:
  static constexpr ScoreProgram kProgram = kOptions.program;
  static constexpr bool kHasBias =
      kOptions.bias[0].access != BiasAccess::none || kOptions.bias[1].access != BiasAccess::none;
  /// A lane keeps the bias of its two rows, or of one column in every 32.
  static constexpr int kKeyBiasCount = kTransposed ? 2 : ceil_div(kColumns, ptx::kWarpThreads);

  /// Positions past the end of the sequence are masked anyway, and read its last element.
  template <int kWhich>
  [[nodiscard]] RAPT_INLINE float bias_at(int query, int key) const {
    const Strided& bias = params_.bias[kWhich];
    const i64 element = bias.offset(sequence_.batch, head_, min(query, sequence_.q_rows - 1),
                                    min(key, sequence_.k_rows - 1));
    constexpr Scalar kType = kOptions.bias[kWhich].type;
    return load_float(bias, element, kType);
  }

  template <int kWhich>
  RAPT_INLINE void load_key_bias() {
    if constexpr (kOptions.bias[kWhich].access == BiasAccess::per_key) {
#pragma unroll
      for (int i = 0; i < kKeyBiasCount; ++i) {
        const int lane = ptx::lane_here();
        const int key =
            kTransposed ? row_ + lane_row(lane) + 8 * i : column_ + lane + ptx::kWarpThreads * i;
        key_bias_[kWhich][i] = bias_at<kWhich>(0, key);
      }
    }
  }

  template <int kWhich>
  RAPT_INLINE void add_bias(Scores& scores, const BiasTile& tile) const {
    constexpr BiasOption kBias = kOptions.bias[kWhich];
    if constexpr (kBias.access == BiasAccess::tiled) {
      add_tiled_bias<kBias.type>(scores, tile);
    } else if constexpr (kBias.access == BiasAccess::per_key && kTransposed) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] += key_bias_[kWhich][half_of(i)];
    } else if constexpr (kBias.access == BiasAccess::per_key) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (half_of(i) == 1) continue;
        const float bias = ptx::shfl(key_bias_[kWhich][column_of(i) / ptx::kWarpThreads],
                                     column_of(i) % ptx::kWarpThreads + lane_column());
        scores[i] += bias;
        scores[i + 2] += bias;
      }
    } else if constexpr (kBias.access == BiasAccess::strided) {
      add_strided_bias<kWhich>(scores);
    }
  }

  /// The slow way, for a bias that fits no other. It goes block by block, or the addresses of all
  /// its loads would be in registers at once.
  template <int kWhich>
  RAPT_INLINE void add_strided_bias(Scores& scores) const {
    int lane = ptx::lane_here();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i % 8 == 0 && i > 0) lane |= ptx::zero_after(scores[i - 1]);
      const int row = row_ + lane_row(lane) + 8 * half_of(i);
      const int column = column_ + lane_column(lane) + column_of(i);
      scores[i] += kTransposed ? bias_at<kWhich>(column, row) : bias_at<kWhich>(row, column);
    }
  }

  template <Scalar kType>
  RAPT_INLINE void add_tiled_bias(Scores& scores, const BiasTile& tile) const {
    const int lane = ptx::lane_here();
    // The address of a fragment's element, from that of the lane's first.
    const auto first = [&](int row, int column) {
      return tile.shape.offset(tile.query + (kTransposed ? column : row),
                               tile.key + (kTransposed ? row : column));
    };
    const auto address = [&](u32 from, int down, int across) {
      return tile.address + (kTransposed ? tile.shape.moved(from, across, down)
                                         : tile.shape.moved(from, down, across));
    };
    if constexpr (kType == Scalar::float32) {
      const u32 even = first(lane_row(lane), lane_column(lane));
      const u32 odd = first(lane_row(lane), lane_column(lane) + 1);
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        float pair[2];
        if constexpr (kTransposed) {
          pair[0] = __uint_as_float(ptx::ld_shared(address(even, 8 * half_of(i), column_of(i))));
          pair[1] = __uint_as_float(ptx::ld_shared(address(odd, 8 * half_of(i), column_of(i))));
        } else {
          ptx::ld_shared_v2(address(even, 8 * half_of(i), column_of(i)), pair[0], pair[1]);
        }
        scores[i] += pair[0];
        scores[i + 1] += pair[1];
      }
    } else {
      const u32 corner =
          kTransposed ? first(matrix_lane_row(lane) / 8 * 8, matrix_lane_column(lane) + lane % 8)
                      : first(matrix_lane_row(lane), matrix_lane_column(lane));
#pragma unroll
      for (int block = 0; block < kColumns / 16; ++block) {
        const ptx::Words pairs = ptx::ldmatrix<kTransposed>(address(corner, 0, 16 * block));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          scores[8 * block + i] += ptx::unpack<kType>(pairs.word[i / 2], i % 2);
        }
      }
    }
  }

  template <ScoreFunction kFunction, bool kScales, u8 kFactor, u8 kElement = ScoreNode::kNone,
            class OnFactor>
  RAPT_INLINE void run(Scores& scores, OnFactor on_factor) const {
    if constexpr (!kFunction.is_identity())
      program_.template run<kFunction, kScales, kFactor, kElement>(scores, on_factor);
  }

  /// Builds a word with one bit for each of the lane's columns, since the hardware unpacks bits
  /// into predicates seven at a time, where a comparison would cost an instruction for each score.
  RAPT_INLINE void mask_outside_band(Scores& scores) const {
    constexpr int kWordColumns = 128;
    const int lane = ptx::lane_here();
    const int row = row_ + lane_row(lane);
    const int first = column_ + lane_column(lane);
    // How many of the lane's columns lie before a given one. Eight rows down, a diagonal has two
    // more.
    const auto before = [&](int column) {
      return ((column - first + 7) >> 3) + ((column - first + 6) >> 3);
    };
    const int begin = before(row + (kTransposed ? -sequence_.high : sequence_.low));
    const int end = before(row + 1 + (kTransposed ? -sequence_.low : sequence_.high));
    const int limit = before(kTransposed ? sequence_.q_rows : sequence_.k_rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = !kTransposed || row + 8 * half < sequence_.k_rows;
#pragma unroll
      for (int word = 0; word < ceil_div(kColumns, kWordColumns); ++word) {
        const auto ones = [&](int count) {
          return __funnelshift_lc(~0U, 0, max(count - 32 * word, 0));
        };
        const u32 bits = ones(exists ? min(end + 2 * half, limit) : 0) & ~ones(begin + 2 * half);
#pragma unroll
        for (int bit = 0; bit < min(kColumns, kWordColumns) / 4; ++bit) {
          const int i = word * kWordColumns / 2 + bit / 2 * 4 + 2 * half + bit % 2;
          if (i < kCount) scores[i] = (bits & 1U << bit) != 0 ? scores[i] : -kInfinity;
        }
      }
    }
  }

  const ScoreParams& params_;
  const Sequence& sequence_;
  int head_;
  int row_;
  int column_;
  u32 flags_;
  Program program_;
  Bits visible_;
  Bits kept_;
  float key_bias_[2][kKeyBiasCount] = {};
};

template <ScoreOptions kOptions>
RAPT_INLINE u64 load_dropout_key(const ScoreParams& params) {
  return kOptions.dropout ? ptx::uniform(*params.dropout_key) : 0;
}

}  // namespace rapt::cuda
