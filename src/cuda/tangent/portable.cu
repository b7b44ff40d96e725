// Attention and its tangent in one pass, on any GPU and for any head. rows.cuh has the recurrence.
//
// The loop is that of families/portable/forward.cu, with 16 queries for each warp, and each tile
// of Q, K or V comes with one of its tangent. A head too wide for shared memory is streamed in
// chunks, and each launch makes one chunk of the results.

#include "cuda/families/portable/gemm.cuh"
#include "cuda/families/portable/work_tile.cuh"
#include "cuda/tangent/rows.cuh"

namespace rapt::cuda::portable {
namespace {

constexpr auto kConfig = RAPT_CONFIG(TangentConfig);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr TangentOptions kTangents = kConfig.tangents;
constexpr int kKeys = kConfig.keys();
constexpr int kColumns = kConfig.columns(kConfig.value_dim);

using Gemm = WarpGemm<kScores.type, kConfig.terms>;
using Fragment = float[1][kKeys / 2];

/// A tile of a tensor, and one of its tangent if `kHasTangent`.
template <OperandShape kShape, bool kHasTangent>
struct Dual {
  RAPT_INLINE Dual(u32 offset, u32 tangent_offset)
      : primal(ptx::dynamic_shared() + offset), tangent(ptx::dynamic_shared() + tangent_offset) {}

  RAPT_INLINE void load(const Source& source, const Source& tangent_source, const Rows& rows,
                        int column, bool with_row_scales) const {
    primal.template load<kConfig.threads()>(source, rows, column, with_row_scales);
    if constexpr (kHasTangent)
      tangent.template load<kConfig.threads()>(tangent_source, rows, column, with_row_scales);
  }

  Operand<kShape> primal;
  Operand<kShape> tangent;
};

class Tangent {
 public:
  RAPT_INLINE Tangent(const TangentParams& params, const WorkTile& work_tile)
      : params_(params), work_tile_(work_tile) {}

  RAPT_INLINE void run() {
    TileIterator<KeyTiles<kScores, kConfig.queries(), kKeys>> tiles(params_.scores, work_tile_);
    Iteration now = tiles.next();
    if (kConfig.resident() && now.flags != 0) {
      load_queries(0);
      load_keys(now, 0);
    }
#pragma unroll 1
    while (now.flags != 0) {
      Fragment scores = {};
      Fragment moved = {};
      dot_products(now, scores, moved);
      const Iteration next = tiles.next();
      if constexpr (kConfig.resident()) {
        finish_loads();
        if (next.flags != 0) load_keys(next, 0);
      }
      rows_.add_tile(rows_.rules_for(now), now, scores[0], moved[0], [] {});
      add_values(rows_.out, scores, v_.primal);
      if constexpr (kTangents.v) add_values(rows_.tangent, scores, v_.tangent);
      if constexpr (kTangents.scores) add_values(rows_.tangent, moved, v_.primal);
      now = next;
    }
    rows_.write(tile_range(params_.column_block, kConfig.chunk).intersect({0, kConfig.value_dim}),
                Unstaged{});
  }

 private:
  /// Q K^T and Q' K^T + Q K'^T. It also starts loading the iteration's V.
  RAPT_INLINE void dot_products(const Iteration& iteration, Fragment& scores,
                                Fragment& moved) const {
    // The two products of float32's tangent have different row scales, and are summed apart.
    Fragment apart = {};
    Fragment& by_keys = kConfig.terms > 1 ? apart : moved;
    const auto for_each_product = [&](auto visit) {
      visit(scores, q_.primal, k_.primal);
      if constexpr (kTangents.q) visit(moved, q_.tangent, k_.primal);
      if constexpr (kTangents.k) visit(by_keys, q_.primal, k_.tangent);
    };
#pragma unroll 1
    for (int column = 0; column < kConfig.head_dim; column += kConfig.chunk) {
      if constexpr (kConfig.resident()) {
        finish_loads();
        load_values(iteration);
      } else {
        __syncthreads();
        load_queries(column);
        load_keys(iteration, column);
        if (column == 0) load_values(iteration);
        finish_loads();
      }
      for_each_product([&](Fragment& d, const auto& q, const auto& k) {
        Gemm::nt<kConfig.columns(kConfig.head_dim), false>(d, q, row_, k);
      });
    }
    if constexpr (kConfig.terms > 1) {
      for_each_product([&](Fragment& d, const auto& q, const auto& k) {
        Gemm::apply_row_scales(d[0], q, row_, k);
      });
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) moved[0][i] += apart[0][i];
    }
  }

  static RAPT_INLINE void add_values(float (&sums)[kColumns / 2], const Fragment& factors,
                                     const Operand<kConfig.v()>& values) {
    // The branch is never taken. It keeps ptxas 13.0 from overlapping two calls, and spilling.
    if (kConfig.terms > 1 && ptx::any(ptx::zero_after(sums[0]) != 0)) return;
    Gemm::Registers<kKeys> a[1];
    a[0].set(factors[0], values.row_scales());
    Gemm::nn(reinterpret_cast<float(&)[1][kColumns / 2]>(sums), a, values);
  }

  RAPT_INLINE void load_queries(int column) const {
    q_.load(params_.q, params_.tangents.q,
            Rows::queries(work_tile_.sequence, work_tile_.head, first_query()), column,
            column == 0);
  }
  RAPT_INLINE void load_keys(const Iteration& iteration, int column) const {
    k_.load(params_.k, params_.tangents.k, rows_of(iteration), column, column == 0);
  }
  RAPT_INLINE void load_values(const Iteration& iteration) const {
    v_.load(params_.v, params_.tangents.v, rows_of(iteration),
            kConfig.resident() ? 0 : params_.column_block * kConfig.chunk, true);
  }

  [[nodiscard]] RAPT_INLINE int first_query() const { return work_tile_.tile * kConfig.queries(); }
  [[nodiscard]] RAPT_INLINE Rows rows_of(const Iteration& iteration) const {
    return Rows::keys(work_tile_.sequence, kv_head_, iteration.tile * kKeys);
  }

  const TangentParams& params_;
  const WorkTile& work_tile_;
  int kv_head_ = static_cast<u32>(work_tile_.head) / params_.group;
  int row_ = ptx::warp() * kWarpRows;  ///< The warp's first, within the tile.
  Dual<kConfig.q(), kTangents.q> q_{kMap.q, kMap.q_tangent};
  Dual<kConfig.k(), kTangents.k> k_{kMap.k, kMap.k_tangent};
  Dual<kConfig.v(), kTangents.v> v_{kMap.v, kMap.v_tangent};
  TangentRows<kScores, kTangents, kKeys, kColumns> rows_{params_, work_tile_, first_query() + row_};
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_portable_tangent(const __grid_constant__ TangentParams params) {
  if (const WorkTile* work_tile = fetch_work_tile<kMap.work_tile>(params)) {
    Tangent(params, *work_tile).run();
  }
}

}  // namespace rapt::cuda::portable
