// Attention backward on Hopper for float32 as hi and lo terms (tiles/hi_lo.cuh), to head size 128.
//
// A work tile has 64 keys, and an iteration 64 queries, with the five GEMMs that
// hopper/backward/kernel.cu lists. Each needs two accumulators, which leaves a warpgroup room for
// only one gradient. So the consumers do not divide the keys, but form a chain of three steps:
//
//   step   computes          receives   passes on
//   dV     S^T, P^T, dV                 P^T
//   dK     dP^T, dS^T, dK    P^T        dS^T
//   dQ     dQ                dS
//
// Without a third consumer, the second takes the last two steps. P and then dS travel as float32,
// in the same buffer. The last step reads it transposed, so that it has each query's dS within a
// warp, and can choose its row scale there.
//
// One producer warp loads by TMA, into a pipeline for K and V and one for Q and dO. Two others wait
// for the CTA's turn at each tile of dQ (tiles/ordered_sum.cuh), and signal when it is over.

#include "cuda/families/float32/config.hpp"
#include "cuda/families/float32/terms.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {
namespace {

using Config = Float32BackwardConfig;
constexpr auto kConfig = RAPT_CONFIG(Config);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kRows = kWarpgroupRows;
constexpr int kWarps = kRows / kWarpRows;  ///< Of a consumer.
constexpr TileShape kQkTile = kConfig.q_tile();
constexpr TileShape kDovTile = kConfig.dout_tile();
static_assert(kScores.program.has_unit_derivative());

using Fragment = float[kRows / 2];
using Terms = RegisterOperand<kScores.type, kTerms, kRows>;

/// Of the two inputs in a stage: Q and dO, or K and V.
struct RowScales {
  float qk[kRows];
  float dov[kRows];
};
static_assert(sizeof(RowScales) == Config::kKeyMessageBytes);

struct QueryMessage {
  LseDeltaTile lse_delta;
  RowScales scales;
  Iteration iteration;
};
static_assert(sizeof(QueryMessage) == Config::kQueryMessageBytes);

/// Lets the dQ step add to a tile's sum.
struct Turn {
  SumOrder order;
  int number;
  int head;
  int query;
};
static_assert(sizeof(Turn) == Config::kTurnBytes);

/// The tiles of a pipeline. Each member returns a function from a term to its address.
template <u32 kStart>
struct StageTiles {
  u32 base;

  [[nodiscard]] RAPT_INLINE auto qk(const Stage& stage) const {
    return [first = start(stage)](int term) { return first + term * kQkTile.bytes(); };
  }
  [[nodiscard]] RAPT_INLINE auto dov(const Stage& stage) const {
    return [first = qk(stage)(kTerms)](int term) { return first + term * kDovTile.bytes(); };
  }
  [[nodiscard]] RAPT_INLINE u32 start(const Stage& stage) const {
    return base + kStart + stage.index * kConfig.stage_bytes();
  }
};

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<Config::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<kConfig.kv_stages, Config::kKeyMessageBytes> kv_pipeline{base + kMap.kv_pipeline};
  Pipeline<kConfig.q_stages, Config::kQueryMessageBytes> q_pipeline{base + kMap.q_pipeline};
  /// The dV step fills a stage, and the dQ step releases it.
  Pipeline<kConfig.score_stages> p_pipeline{base + kMap.p_pipeline};
  /// The same stages are full here once the dK step has replaced P by dS.
  Pipeline<kConfig.score_stages> ds_pipeline{base + kMap.ds_pipeline};
  Pipeline<Config::kTurnStages, Config::kTurnBytes> turn_pipeline{base + kMap.turn_pipeline};

  StageTiles<kMap.kv> keys{base};
  StageTiles<kMap.q> queries{base};
  Buffers<kMap.scores, Config::kScoreBytes> scores{base};
};

/// A warp's view of 64 x 64 floats, in blocks of 16 x 16. The four elements of a block that are 8
/// rows or columns apart belong to one lane, transposed or not, and so move together.
class ScoreBuffer {
 public:
  RAPT_INLINE ScoreBuffer(u32 buffer, int warp) : buffer_(buffer), warp_(warp) {}

  RAPT_INLINE void write(const Fragment& values) const {
    for_each_four<false>([&](u32 address, int i) {
      const float four[4] = {values[i], values[i + 2], values[i + 4], values[i + 6]};
      ptx::st_shared_v4(address, ptx::words_from(four));
    });
  }

  template <bool kTransposed>
  RAPT_INLINE void read(Fragment& values) const {
    for_each_four<kTransposed>([&](u32 address, int i) {
      const ptx::Words four = ptx::ld_shared_v4(address);
      values[i] = __uint_as_float(four.word[0]);
      values[i + 2] = __uint_as_float(four.word[kTransposed ? 2 : 1]);
      values[i + 4] = __uint_as_float(four.word[kTransposed ? 1 : 2]);
      values[i + 6] = __uint_as_float(four.word[3]);
    });
  }

 private:
  /// Calls `visit(address, i)`, where `i` is the first of the four registers.
  template <bool kTransposed, class Visit>
  RAPT_INLINE void for_each_four(Visit visit) const {
    constexpr int kBlockBytes = 4 * kWarpRows * kWarpRows;
    const int lane = ptx::lane_here();
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int row = lane_row(lane);
      const int column = lane_column(lane) + odd;
      // The XOR avoids bank conflicts in both directions.
      const u32 first = buffer_ + warp_ * (kTransposed ? 1 : kWarps) * kBlockBytes +
                        16 * (8 * (kTransposed ? column : row) + (row ^ column));
#pragma unroll
      for (int block = 0; block < kWarps; ++block) {
        visit(first + block * (kTransposed ? kWarps : 1) * kBlockBytes, 8 * block + odd);
      }
    }
  }

  u32 buffer_;
  int warp_;
};

/// Rows of one head, in the two inputs of a stage.
struct StageRows {
  const Source& qk;
  const Source& dov;
  const BatchIndex& batch;
  const int& start;
  const int& rows;
  int head;
  int first;

  /// Waits for the stage, and starts to fill it. `finish()` runs in one lane, and must make the
  /// stage's barrier expect the bytes.
  template <class Tiles, class Finish>
  RAPT_INLINE void load(const Stage& stage, Tiles tiles, RowScales& scales, Finish finish) const {
    const float2 qk_scales = lane_scales_of(qk, batch, head, start, rows, first);
    const float2 dov_scales = lane_scales_of(dov, batch, head, start, rows, first);
    stage.wait_until_empty();
    reinterpret_cast<float2*>(scales.qk)[ptx::lane()] = qk_scales;
    reinterpret_cast<float2*>(scales.dov)[ptx::lane()] = dov_scales;
    in_one_lane([&] {
      finish();
      load_terms<kQkTile>(qk, tiles.qk(stage), stage);
      load_terms<kDovTile>(dov, tiles.dov(stage), stage);
    });
  }

  template <TileShape kShape, class Tile>
  RAPT_INLINE void load_terms(const Source& source, Tile tile, const Stage& stage) const {
    const MappedRows mapped(source, bytes_of(kElement), batch, head, start, rows);
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      mapped.load<kShape>(tile(term), first, stage.full(), term * kShape.columns);
    }
  }
};

RAPT_INLINE void load_work_tile(const BackwardParams& params, Shared& shared,
                                const Stage& work_stage) {
  const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
  const Sequence& sequence = work_tile.sequence;
  TileIterator<QueryTiles<kScores, kRows, kRows>> tiles(params.scores, work_tile, params.sums);
  const int iterations = tiles.iterations();
  publish_work_tile(work_stage, iterations);
  if (iterations == 0) return;

  const Stage keys = shared.kv_pipeline.next();
  const int kv_head = static_cast<u32>(work_tile.head) / params.sums.splits;
  StageRows{params.k,        params.v, sequence.batch,        sequence.k_start,
            sequence.k_rows, kv_head,  work_tile.tile * kRows}
      .load(keys, shared.keys, keys.message<RowScales>(),
            [&] { ptx::mbarrier_arrive_expect_tx(keys.full(), kConfig.stage_bytes()); });

#pragma unroll 1
  for (Iteration iteration = tiles.next(); iteration.flags != 0; iteration = tiles.next()) {
    const Stage stage = shared.q_pipeline.next();
    auto& message = stage.message<QueryMessage>();
    StageRows{params.q,        params.dout,    sequence.batch,        sequence.q_start,
              sequence.q_rows, iteration.head, iteration.tile * kRows}
        .load(stage, shared.queries, message.scales, [&] {
          message.iteration = iteration;
          ptx::mbarrier_arrive_expect_tx(stage.full(),
                                         kConfig.stage_bytes() + sizeof(LseDeltaTile));
          ptx::cp_async_bulk(ptx::shared_address(&message.lse_delta),
                             params.sums.lse_delta + tiles.number(iteration), sizeof(LseDeltaTile),
                             stage.full());
        });
  }
}

/// Spares the consumers the round trips to the counters of dQ. Those can take as long as an
/// iteration, so each stage of the pipeline has a warp of its own.
RAPT_INLINE void take_turns(const BackwardParams& params, int own_stage) {
  Shared shared;
  for_each_work_tile(shared.work_pipeline, [&](const WorkTile& work_tile, int iterations) {
#pragma unroll 1
    for (int left = iterations; left > 0; --left) {
      const Stage queries = shared.q_pipeline.next();
      const Stage stage = shared.turn_pipeline.next();
      if (stage.index != own_stage) continue;
      queries.wait_until_full();
      const QueryMessage& message = queries.message<QueryMessage>();
      const int head = message.iteration.head;
      const int query = message.iteration.tile * kRows;
      const Turn turn{sum_order_at(message.lse_delta.summary, work_tile.tile, false, 0).uniform(),
                      params.sums.number(work_tile.sequence, head, query), head, query};
      queries.release();

      int* const counter = params.sums.dq.counters + turn.number;
      wait_for_count(counter, turn.order.after());
      stage.message<Turn>() = turn;
      stage.publish();
      ptx::mbarrier_wait(stage.empty(), stage.phase);
      if (!turn.order.last()) signal_from_warp(counter);
    }
  });
}

/// `ptx::zero_after` for a whole fragment.
RAPT_INLINE u32 zero_after(const Fragment& values) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) bits |= __float_as_uint(values[i]);
  return ptx::zero_after(__uint_as_float(bits));
}

enum class Step : u8 { dv, dk, dq };

template <Step kStep>
class Consumer {
 public:
  /// `warp` counts within the consumer.
  RAPT_INLINE Consumer(const BackwardParams& params, int warp) : params_(params), warp_(warp) {}

  RAPT_INLINE void run() {
    for_each_work_tile(shared_.work_pipeline, [&](const WorkTile& work_tile, int iterations) {
      Gradient gradient;
      if (iterations > 0) {
        const Stage keys = shared_.kv_pipeline.next_full();
        // An iteration's dQ step opens the next. Right after the dK step, ptxas 13.0 would put off
        // the additions to dK until after its GEMM, and spill.
#pragma unroll 1
        for (int done = 0;; ++done) {
          if (kTakesDq && done > 0) add_dq(work_tile, keys, shared_.p_pipeline.next());
          if (done == iterations) break;
          if constexpr (kStep == Step::dv) {
            add_dv(work_tile, keys, shared_.p_pipeline.next(), gradient.dk);
          } else if constexpr (kStep == Step::dk) {
            auto& pipeline = shared_.p_pipeline;
            add_dk(work_tile, keys, kTakesDq ? pipeline.peek() : pipeline.next(), gradient.dk);
          }
        }
        keys.release();
      }
      if constexpr (kStep != Step::dq) write(work_tile, gradient);
    });
  }

 private:
  static constexpr bool kTakesDq = kStep == (kConfig.groups.consumers > 2 ? Step::dq : Step::dk);
  /// Either gradient is in `dk`. Under split-Q the two are summed as one, of twice the rows.
  using Gradient = DkvAccumulator<kConfig.widest(), 0>;
  using Sum = float[kConfig.widest() / 2];

  RAPT_INLINE void add_dv(const WorkTile& work_tile, const Stage& keys, const Stage& scores,
                          Sum& dv) {
    const Stage queries = shared_.q_pipeline.next_full();
    const QueryMessage& message = queries.message<QueryMessage>();
    Fragment p = {};
    // With a bias, ptxas 13.0 would spill. False dependences make it sum each segment's two
    // accumulators before it goes on.
    constexpr bool kHasBias = kScores.bias[0].access != BiasAccess::none;
    gemm_nt<kQkTile, kQkTile, true>(p, shared_.keys.qk(keys), 0, shared_.queries.qk(queries), [&] {
      if constexpr (kHasBias) ptx::mbarrier_wait(queries.full() + zero_after(p), queries.phase);
    });
    scale(p, keys.message<RowScales>().qk, message.scales.qk);

    Iteration iteration = message.iteration;
    if constexpr (kHasBias) iteration.tile += zero_after(p);
    const auto rules = rules_for<kScores>(work_tile, iteration);
    const bool shifted = ptx::uniform(message.lse_delta.summary.shifted) != 0;
    ScoreGradient<kScores, kRows>(rules, message.lse_delta, shifted)
        .probabilities(p, {}, params_.scores.scale_log2);
    scores.wait_until_empty();
    buffer(scores).write(p);
    scores.publish();

    rules.drop(p);
    accumulate<kDovTile>(dv, p, queries, shared_.queries.dov(queries), message.scales.dov);
  }

  RAPT_INLINE void add_dk(const WorkTile& work_tile, const Stage& keys, const Stage& scores,
                          Sum& dk) {
    constexpr ScoreOptions kDropout{.type = kScores.type, .dropout = kScores.dropout};
    const Stage queries = shared_.q_pipeline.next_full();
    const QueryMessage& message = queries.message<QueryMessage>();
    Fragment ds = {};
    gemm_nt<kDovTile, kDovTile, true>(ds, shared_.keys.dov(keys), 0, shared_.queries.dov(queries),
                                      [] {});
    scale(ds, keys.message<RowScales>().dov, message.scales.dov);

    const auto rules = rules_for<kDropout>(work_tile, message.iteration);
    Fragment p;
    scores.wait_until_full();
    buffer(scores).template read<false>(p);
    ScoreGradient<kDropout, kRows>(rules, message.lse_delta, false).gradients(p, ds);
    buffer(scores).write(ds);
    with_ds(scores).publish();
    accumulate<kQkTile>(dk, ds, queries, shared_.queries.qk(queries), message.scales.qk);
  }

  /// Adds `values` times a tile of `queries` to `sum`, and releases that stage.
  template <TileShape kShape, class Tile>
  static RAPT_INLINE void accumulate(Sum& sum, const Fragment& values, const Stage& queries,
                                     Tile tile, const float* row_scales) {
    Terms terms;
    terms.set(values, row_scales);
    // The wait passes at once, but its branch keeps ptxas from overlapping the accumulators.
    add_product<kShape>(sum, terms, tile, [&] { queries.wait_until_full(); });
    queries.release();
  }

  RAPT_INLINE void add_dq(const WorkTile& work_tile, const Stage& keys, const Stage& scores) {
    Fragment ds;
    with_ds(scores).wait_until_full();
    buffer(scores).template read<true>(ds);
    scores.release();

    Terms terms;
    terms.set(ds, keys.message<RowScales>().qk);
    const Stage turn = shared_.turn_pipeline.next();
    add_dq_columns(work_tile, keys, terms, turn);
    turn.release();
  }

  template <int kFirst = 0>
  RAPT_INLINE void add_dq_columns(const WorkTile& work_tile, const Stage& keys, Terms& ds,
                                  const Stage& turn_stage) const {
    constexpr int kEnd = min(kFirst + kGemmColumns, kConfig.head_dim);
    constexpr int kThreads = ptx::kWarpgroupThreads;
    float dq[(kEnd - kFirst) / 2];
    gemm_nn<kQkTile, kFirst>(ds, shared_.keys.qk(keys),
                             [&](int i, float value) { dq[i] = value * ds.scale[half_of(i)]; });

    turn_stage.wait_until_full();
    const Turn& turn = turn_stage.message<Turn>();
    const SumOrder order = turn.order.uniform();
    float* const sum = params_.sums.dq.sums + i64{turn.number} * kConfig.dq_floats();
    GlobalAccumulator<kThreads>(sum + kFirst * kRows, ptx::thread_here() % kThreads)
        .reduce(dq, order);
    if (order.last()) {
      write_dq<kScores.type>(params_.sums, params_.scores, work_tile.sequence, turn.head,
                             turn.query + warp_ * kWarpRows, {kFirst, kEnd}, dq, Unstaged{});
    }
    if constexpr (kEnd < kConfig.head_dim) add_dq_columns<kEnd>(work_tile, keys, ds, turn_stage);
  }

  RAPT_INLINE void write(const WorkTile& work_tile, Gradient& gradient) const {
    constexpr bool kIsDk = kStep == Step::dk;
    if constexpr (kConfig.split) {
      constexpr int kThreads = 2 * ptx::kWarpgroupThreads;
      const int thread = ptx::thread_here() - ptx::kWarpgroupThreads;
      if (!gradient.template reduce_splits<kRows, kThreads>(params_.sums, work_tile, thread))
        return;
    }
    write_dkv<kScores.type, kIsDk>(params_.sums, params_.scores, work_tile, first_key(work_tile),
                                   {0, kIsDk ? kConfig.head_dim : kConfig.value_dim}, gradient.dk,
                                   Unstaged{});
  }

  RAPT_INLINE void scale(Fragment& values, const float* of_keys, const float* of_queries) const {
    const int row = warp_ * kWarpRows + lane_row(ptx::lane_here());
    apply_row_scales(values, {of_keys[row], of_keys[row + 8]}, of_queries);
  }

  template <ScoreOptions kOptions>
  [[nodiscard]] RAPT_INLINE auto rules_for(const WorkTile& work_tile,
                                           const Iteration& iteration) const {
    return ScoreRules<kOptions, kRows, true>(params_.scores, work_tile.sequence, iteration.head,
                                             first_key(work_tile), iteration.tile * kRows,
                                             ptx::uniform(iteration.flags), dropout_key_);
  }

  [[nodiscard]] RAPT_INLINE ScoreBuffer buffer(const Stage& scores) const {
    return {shared_.scores(scores), warp_};
  }
  [[nodiscard]] RAPT_INLINE Stage with_ds(const Stage& scores) const {
    return shared_.ds_pipeline.at(scores.index, scores.phase);
  }
  [[nodiscard]] RAPT_INLINE int first_key(const WorkTile& work_tile) const {
    return work_tile.tile * kRows + warp_ * kWarpRows;
  }

  const BackwardParams& params_;
  int warp_;
  u64 dropout_key_ = load_dropout_key<kScores>(params_.scores);
  Shared shared_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_hopper_backward_float32(const __grid_constant__ BackwardParams params) {
  run_roles<kConfig.groups>(
      [&] {
        constexpr int kAllWarps = kConfig.groups.consumer_warps();
        const Shared shared;
        // The further readers are the warps in `take_turns`.
        shared.work_pipeline.initialise(1, kAllWarps + Config::kTurnStages);
        shared.q_pipeline.initialise(1, 2 * kWarps + 1);
        shared.kv_pipeline.initialise(1, kAllWarps);
        shared.p_pipeline.initialise(kWarps, kWarps);
        shared.ds_pipeline.initialise(kWarps, kWarps);
        shared.turn_pipeline.initialise(1, kWarps);
      },
      [&](int warp) {
        if (warp > 0 && warp <= Config::kTurnStages) take_turns(params, warp - 1);
        if (warp > 0) return;
        Shared shared;
        if (ptx::any(!params.guard.passes())) {
          return publish_work_tile(shared.work_pipeline.next(), WorkTileMessage::kNoMoreWork);
        }
        publish_work_tiles(shared.work_pipeline, params.schedule, true,
                           [&](const Stage& stage) { load_work_tile(params, shared, stage); });
      },
      [&](int warp) {
        if (warp < kWarps) {
          Consumer<Step::dv>(params, warp).run();
        } else if (kConfig.groups.consumers == 2 || warp < 2 * kWarps) {
          Consumer<Step::dk>(params, warp % kWarps).run();
        } else {
          Consumer<Step::dq>(params, warp % kWarps).run();
        }
      });
}

}  // namespace rapt::cuda::hopper
