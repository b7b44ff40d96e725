// The score options, for a fragment in which every row has a head and a query of its own.
//
// tiles/scores.cuh shares its work among the 16 queries of one head. Here a lane applies the rules
// to its two rows by itself, which a kernel that waits for memory has the time for.
#pragma once

#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda::decode {

struct Row {
  int head;
  int query;  ///< Within the sequence.
};

template <ScoreOptions kOptions, int kKeys>
class RowScores {
 public:
  static constexpr int kCount = kKeys / 2;

  RAPT_INLINE RowScores(const ScoreParams& params, const Sequence& sequence, Range queries,
                        const Row (&rows)[2])
      : params_(params),
        sequence_(sequence),
        seen_by_all_(sequence.keys_of_all(queries)),
        rows_{rows[0], rows[1]} {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      programs_[half].load(params, sequence.batch, rows[half].head);
  }

  /// Turns Q K^T, for the keys from `first` on, into scores, with -inf for the masked ones.
  RAPT_INLINE void apply(float (&scores)[kCount], int first) const {
    const int lane_key = first + lane_column();
    const auto place_of = [&, index = sequence_.index](int i) -> ScorePlace {
      const Row row = half_of(i) == 0 ? rows_[0] : rows_[1];
      const auto from_first = static_cast<float>(sequence_.offset + row.query - lane_key);
      return {index, row.head, row.query, lane_key + column_of(i),
              from_first - static_cast<float>(column_of(i))};
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Row& row = rows_[half_of(i)];
      const int key = lane_key + column_of(i);
      float score = scores[i];
      const auto& program = programs_[half_of(i)];
      if constexpr (!kProgram.before_bias.is_identity()) {
        score = program.template run<kProgram.before_bias>(params_, score, place_of(i));
      } else if constexpr (kOptions.scaled) {
        score *= params_.rule.scale;
      }
      add_bias<0>(score, row, key);
      add_bias<1>(score, row, key);
      scores[i] = score;
    }
    if constexpr (!kProgram.after_bias.is_identity()) {
      const auto function = [&](int i, float score, auto /*on_factor*/) {
        const HeadProgram<kProgram> program = half_of(i) == 0 ? programs_[0] : programs_[1];
        return program.template run<kProgram.after_bias>(params_, score, place_of(i));
      };
      map_scores<false>(scores, function, [](int, float, int) {});
    }
    if constexpr (kProgram.can_fault)
      report_faults<kOptions.mask>(params_, sequence_, scores, place_of);
    if (!seen_by_all_.covers({first, first + kKeys})) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int query = rows_[half_of(i)].query;
        const Range visible = sequence_.keys_of_all({query, query + 1});
        scores[i] = visible.contains(lane_key + column_of(i)) ? scores[i] : -kInfinity;
      }
    }
    if constexpr (kOptions.mask != kNoMask) {
      const auto& mask = params_.mask_as<kOptions.mask>();
      for_each_bit(
          first,
          [&](int head, int block_row, int block_column, int word) {
            return mask.block(mask.matrix_of(sequence_.batch, head), block_row, block_column)[word];
          },
          [&](int i, bool visible) { scores[i] = visible ? scores[i] : -kInfinity; });
    }
  }

  /// Zeroes the dropped probabilities. Their scale is left to the caller's last step.
  RAPT_INLINE void drop(u32 (&probabilities)[kCount / 2], int first) const {
    for_each_kept_bit(first, __uint_as_float(probabilities[0]), [&](int i, bool kept) {
      probabilities[i / 2] &= kept ? ~0U : 0xffff0000U >> i % 2 * 16;
    });
  }

  RAPT_INLINE void drop(float (&probabilities)[kCount], int first) const {
    for_each_kept_bit(first, probabilities[0],
                      [&](int i, bool kept) { probabilities[i] = kept ? probabilities[i] : 0; });
  }

 private:
  static constexpr ScoreProgram kProgram = kOptions.program;

  /// Draws the bits only once `after` is known. Otherwise Philox's first rounds leave the mainloop,
  /// and hold registers throughout it.
  RAPT_INLINE void for_each_kept_bit(int first, float after, auto apply) const {
    if constexpr (kOptions.dropout) {
      for_each_bit(
          first,
          [&](int head, int block_row, int block_column, int word) {
            head |= ptx::zero_after(after);
            return params_.dropout.keep_bits(dropout_key_, sequence_.index, head, block_row,
                                             block_column, word);
          },
          apply);
    }
  }

  /// Keys past the end of the sequence are masked anyway, and read its last element.
  template <int kWhich>
  RAPT_INLINE void add_bias(float& score, const Row& row, int key) const {
    constexpr BiasOption kBias = kOptions.bias[kWhich];
    if constexpr (kBias.access != BiasAccess::none) {
      const Strided& bias = params_.bias[kWhich];
      key = min(key, sequence_.k_rows - 1);
      score += load_float(bias, bias.offset(sequence_.batch, row.head, row.query, key), kBias.type);
    }
  }

  /// Calls `apply(i, bit)` for every register, with bits in the form of rules/bit_block.hpp.
  template <class WordAt, class Apply>
  RAPT_INLINE void for_each_bit(u32 first, WordAt word_at, Apply apply) const {
#pragma unroll
    for (int line = 0; line < 2 * kKeys / kBlockSide; ++line) {
      const int block = line / 2;
      const Row& row = rows_[line % 2];
      const u32 word = word_at(row.head, row.query / kBlockSide, first / kBlockSide + block,
                               word_of(row.query)) >>
                       bit_of(row.query, lane_column());
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = 8 * block + j / 2 * 4 + line % 2 * 2 + j % 2;
        apply(i, (word >> bit_of(0, column_of(i)) & 1) != 0);
      }
    }
  }

  const ScoreParams& params_;
  const Sequence& sequence_;
  Range seen_by_all_;
  Row rows_[2];
  HeadProgram<kProgram> programs_[2];
  u64 dropout_key_ = load_dropout_key<kOptions>(params_);
};

}  // namespace rapt::cuda::decode
