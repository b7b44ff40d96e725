// Attention backward over lists of chosen keys, for any problem and any GPU.
//
// As in forward.cu, a warp walks the list of one query for 16 of its heads, and has one block of
// the columns. For each 16 keys it recomputes S and dP, and adds to its dQ in registers. Its terms
// of dK and dV are sums over its heads. They go through shared memory, so that a warp's atomic adds
// cover whole lines. Those take most of the time: see attention/chosen_backward.hpp for the sums.

#include "cuda/families/chosen/scores.cuh"
#include "cuda/kernels/tiles/gradient_sum.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"

namespace rapt::cuda::chosen {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BackwardConfig);
constexpr Scalar kType = kConfig.scores.type;
constexpr int kSlabs = kConfig.columns / kSlabColumns;
constexpr int kLookups = kConfig.scores.program.lookup_count;

using Keys = Matrix<kType, kType, kConfig.head_dim>;     ///< And queries.
using Values = Matrix<kType, kType, kConfig.value_dim>;  ///< And dO.
using Rules = ListScores<kConfig.scores>;

/// A custom function's derivative may be NaN at a masked score.
RAPT_INLINE float times(float term, float derivative) { return term == 0 ? 0 : term * derivative; }

/// A warp's terms of dK and dV.
class KeyGradients {
 public:
  RAPT_INLINE KeyGradients(const ChosenBackwardParams& params, const Task& task)
      : params_(params), task_(task) {}

  /// Both fragments are transposed in place.
  RAPT_INLINE void add(const KeyTile& tile, Fragment& ds, Fragment& probabilities) const {
    transpose(ds);
    transpose(probabilities);
    const bool joined = params_.sums_key_gradients;
#pragma unroll 1
    for (int column = task_.column; column < task_.column + kConfig.columns;
         column += kSlabColumns) {
      if (column < kConfig.head_dim) {
        stage<Keys>(params_.q.layout, column, ds, params_.scores.rule.scale, false);
        if (!joined) flush(params_.dk, tile, column, kConfig.head_dim);
      }
      if (column < kConfig.value_dim) {
        stage<Values>(params_.dout.layout, column, probabilities, params_.scores.dropout.keep_scale,
                      joined);
      }
      const int columns = joined ? kConfig.head_dim : kConfig.value_dim;
      if (column < columns) flush(params_.dv, tile, column, columns);
    }
  }

 private:
  using Staging = float[16][BackwardConfig::kStagingPitch];

  RAPT_INLINE void transpose(Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      staging_[lane_row() + 8 * half_of(i)][lane_column() + column_of(i)] = fragment[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      fragment[i] = staging_[lane_column() + column_of(i)][lane_row() + 8 * half_of(i)];
    __syncwarp();
  }

  /// Puts a slab of terms in shared memory, or `adds` it to the one there.
  template <class Rows>
  RAPT_INLINE void stage(const Strided& tensor, int first, const Fragment& weights, float scale,
                         bool adds) const {
    Slab<Rows> slab;
    slab.load(task_.rows<Rows>(tensor), first);
    float terms[kSlabCount] = {};
    slab.add(terms, weights);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for_each_quad(terms, half, [&](int column, float4 quad) {
        auto& staged = reinterpret_cast<float4&>(staging_[lane_row() + 8 * half][column]);
        const float4 old = adds ? staged : float4{};
        staged = {fmaf(quad.x, scale, old.x), fmaf(quad.y, scale, old.y),
                  fmaf(quad.z, scale, old.z), fmaf(quad.w, scale, old.w)};
      });
    }
  }

  RAPT_INLINE void flush(const GradientSum& sum, const KeyTile& tile, int first,
                         int columns) const {
    constexpr int kWidth = kConfig.fixed_sums ? 1 : ptx::kWidestRed;
    const Sequence& sequence = task_.sequence;
    const i64 start = sum.floats.offset(sequence.batch, task_.kv_head, sequence.k_start) + first;
    __syncwarp();
#pragma unroll 2
    for (u32 step = 0; step < kSlabCount / kWidth; ++step) {
      u32 row = (step * ptx::kWarpThreads + ptx::lane()) * kWidth;
      const int column = divmod(row, kSlabColumns);
      const int key = tile.keys[row];
      float terms[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        terms[i] = key >= 0 && first + column < columns ? staging_[row][column + i] : 0;
      add_terms<kConfig.fixed_sums>(sum, params_.step, start + key * sum.floats.row + column,
                                    terms);
    }
    __syncwarp();
  }

  const ChosenBackwardParams& params_;
  const Task& task_;
  Staging& staging_ =
      ptx::shared_object<Staging>(ptx::dynamic_shared() + ptx::warp() * sizeof(Staging));
};

/// A warp's terms of the gradients of biases, captured tensors and tables. Where a whole row reads
/// one element, they are summed here first.
class OptionGradients {
 public:
  RAPT_INLINE OptionGradients(const ChosenBackwardParams& params, const Task& task)
      : params_(params), task_(task) {}

  /// `ds` is the gradient of the final scores, and `dots` are Q K^T.
  RAPT_INLINE void add(const Rules& rules, const Fragment& dots, const Fragment& ds) {
    if constexpr (kConfig.dbias || kConfig.dcaptured[0] || kConfig.dcaptured[1] || kLookups > 0) {
#pragma unroll 1
      for (int i = 0; i < 8; ++i) add_score(rules, i, pick(dots, i), pick(ds, i));
    }
  }

  /// In place of `add`, for `SumStep::sum_rows`.
  RAPT_INLINE void add_to_rows(const Fragment& ds) {
#pragma unroll
    for (int i = 0; i < 8; ++i) by_bias_[half_of(i)] += ds[i];
  }

  RAPT_INLINE void finish() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool writes = task_.exists(half) && lane_column() == 0;
      const auto place_in = [&](const Strided& tensor) {
        return tensor.offset(task_.sequence.batch, task_.head(half), task_.query);
      };
      const auto add_row = [&](const GradientSum& sum, float own) {
        const float total = sum_across_row(own);
        add_term(sum, place_in(sum.floats), writes ? total : 0);
      };
      if (params_.step == SumStep::sum_rows) {
        ptx::st_global_if(writes, params_.ds_sums.at<float>(place_in(params_.ds_sums)),
                          sum_across_row(by_bias_[half]));
        continue;
      }
#pragma unroll
      for (const GradientSum& sum : params_.dbias) {
        if (kConfig.dbias && sum.floats.present && sum.floats.column == 0)
          add_row(sum, by_bias_[half]);
      }
      for_each_node<0, kMaxCaptured - 1>([&]<int kWhich>() {
        if constexpr (kConfig.dcaptured[kWhich])
          add_row(params_.dcaptured[kWhich], by_captured_[kWhich][half]);
      });
    }
  }

 private:
  RAPT_INLINE void add_term(const GradientSum& sum, i64 element, float term) const {
    const float terms[1] = {term};
    add_terms<kConfig.fixed_sums>(sum, params_.step, element, terms);
  }

  RAPT_INLINE void add_score(const Rules& rules, int i, float dot, float ds) {
    const auto add_to_row = [&](float(&rows)[2], float term) {
      rows[0] += half_of(i) == 0 ? term : 0;
      rows[1] += half_of(i) == 0 ? 0 : term;
    };
    if constexpr (kConfig.dbias) {
      const float term = times(ds, rules.score<kByBias>(i, dot).derivative);
      const ScorePlace at = rules.place_of(i);
      add_to_row(by_bias_, term);
#pragma unroll
      for (const GradientSum& sum : params_.dbias) {
        if (sum.floats.column != 0)
          add_term(sum, sum.floats.offset(task_.sequence.batch, at.head, at.query, at.key), term);
      }
    }
    for_each_node<0, kByLookup + kLookups - 1>([&]<int kVariable>() __attribute__((always_inline)) {
      if constexpr (kVariable >= kByLookup) {
        // These sums are exact in any order if they have to be, so they take one run.
        const auto score = rules.score<kVariable>(i, dot);
        const float term = params_.step == SumStep::find_largest ? 0 : times(ds, score.derivative);
        params_.lookups.of[kVariable - kByLookup]
            .copy(blockIdx.x)
            .add(score.element, term, [](auto* sum, auto value) { ptx::red_add(sum, value); });
      } else if constexpr (kConfig.dcaptured[kVariable]) {
        add_to_row(by_captured_[kVariable], times(ds, rules.score<kVariable>(i, dot).derivative));
      }
    });
    __syncwarp();
  }

  const ChosenBackwardParams& params_;
  const Task& task_;
  float by_bias_[2] = {};
  float by_captured_[kMaxCaptured][2] = {};
};

RAPT_INLINE void write_dq(const ChosenBackwardParams& params, const Task& task,
                          const float (&dq)[kSlabs * kSlabCount], float scale) {
  const Strided& tensor = params.sums.dq_out;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    for_each_quad(dq, half, [&](int column, float4 quad) {
      if (!task.exists(half) || task.column + column >= kConfig.head_dim) return;
      const i64 element = task.offset(tensor, task.head(half)) + task.column + column;
      quad = {quad.x * scale, quad.y * scale, quad.z * scale, quad.w * scale};
      if constexpr (kType == Scalar::float32) {
        *reinterpret_cast<float4*>(tensor.at<float>(element)) = quad;
      } else {
        constexpr Scalar kNarrow = kType == Scalar::float16 ? kType : Scalar::bfloat16;
        *reinterpret_cast<uint2*>(tensor.at<u16>(element)) = {ptx::pack<kNarrow>(quad.x, quad.y),
                                                              ptx::pack<kNarrow>(quad.z, quad.w)};
      }
    });
  }
}

RAPT_INLINE void differentiate(const ChosenBackwardParams& params, const Task& task) {
  const Dots<Keys, Keys, false> queries(task.rows<Keys>(params.q.layout));
  const Dots<Values, Values, false> douts(task.rows<Values>(params.dout.layout));
  RowStats stats[2];
  float delta[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowGradient row = row_gradient(params.sums, task.sequence, task.head(half), task.query);
    stats[half] = row.stats;
    delta[half] = row.delta;
  }

  Rules rules(params.scores, task);
  const KeyGradients key_gradients(params, task);
  OptionGradients option_gradients(params, task);
  float dq[kSlabs * kSlabCount] = {};
  const bool bad = task.for_each_tile<Keys>(params, 0, 1, [&](const KeyTile& tile) {
    Fragment dots = {};
    Fragment ds = {};
    queries.add(dots, tile.k);
    douts.add(ds, tile.v);
    Fragment scores;
    Fragment derivatives;
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = dots[i];
    rules.take(tile);
    rules.apply(scores, derivatives);
    bool visible[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) visible[i] = task.exists(half_of(i)) && scores[i] != -kInfinity;
    to_probabilities(scores, stats, params.scores.scale_log2);
    const u32 kept = rules.kept();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool is_kept = (kept >> i & 1) != 0;
      const float centred =
          fmaf(is_kept ? ds[i] : 0, params.scores.dropout.keep_scale, -delta[half_of(i)]);
      ds[i] = visible[i] ? scores[i] * centred : 0;
      scores[i] = visible[i] && is_kept ? scores[i] : 0;
    }
    if (params.step == SumStep::sum_rows) return option_gradients.add_to_rows(ds);
    if (task.column == 0) option_gradients.add(rules, dots, ds);
#pragma unroll
    for (int i = 0; i < 8; ++i) ds[i] = times(ds[i], derivatives[i]);
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      Slab<Keys> keys;
      keys.load(tile.k, task.column, i * kSlabColumns);
      keys.add(dq + i * kSlabCount, ds);
    }
    key_gradients.add(tile, ds, scores);
  });
  if (task.column == 0) option_gradients.finish();
  write_dq(params, task, dq, bad ? kNan : params.scores.rule.scale);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_chosen_backward(const __grid_constant__ ChosenBackwardParams params) {
  ptx::follow_previous_kernel();
  Task task;
  const u32 number = blockIdx.x * BackwardConfig::kWarps + ptx::warp();
  if (!task.find<kConfig.columns, kConfig.column_blocks>(params, number)) return;
  const bool is_left_out =
      params.step == SumStep::sum_rows && task.sequence.q_rows > params.most_queries;
  if (task.sequence.index >= 0 && !is_left_out) differentiate(params, task);
}

}  // namespace rapt::cuda::chosen
