// Takes the pieces of dQ off the consumers' hands, so that they never wait for global memory.
//
// A piece goes through one of two buffers, as fp32 in the order of the registers, and TMA adds it
// to the sum. For the last contributor, TMA brings the sum into the buffer beforehand, and takes
// away the finished tile. Heads too wide to leave room for buffers go from the registers, and the
// writers only wait for their turn and report.
//
// Telling other blocks that a piece has landed takes half a step, hence more writers than pieces.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {

/// Piece `index` of the block's step number `count`, and the barriers that it passes in turn:
/// `ready` from its writer; then, of its `handover`, `full` from its consumer, and `empty` from its
/// writer to the next but one, who needs the buffer.
template <BackwardConfig kConfig>
class DqPiece {
 public:
  using Shared = BackwardShared<kConfig>;
  static constexpr int kColumns = kConfig.dq_piece_columns();
  static constexpr TileShape kTile = kConfig.dq_tile();
  using Values = float[kColumns / 2];

  /// `serial` counts all the block's pieces.
  explicit RAPT_INLINE DqPiece(u32 serial) : serial_(serial) {}
  RAPT_INLINE DqPiece(u32 count, int index) : serial_(count * kPieces + index) {}

  [[nodiscard]] RAPT_INLINE u32 count() const { return serial_ / kPieces; }
  [[nodiscard]] RAPT_INLINE int index() const { return serial_ % kPieces; }
  [[nodiscard]] RAPT_INLINE Range columns() const {
    return tile_range(index(), kColumns).intersect({0, kConfig.head_dim});
  }
  [[nodiscard]] RAPT_INLINE int sum(const QueryStep& step) const {
    return step.number * kPieces + index();
  }
  [[nodiscard]] RAPT_INLINE float* scratch(const GradientSums& sums, const QueryStep& step) const {
    return sums.dq.sums + i64{sum(step)} * kConfig.dq_piece_floats();
  }

  [[nodiscard]] RAPT_INLINE Stage ready() const { return use_of(Shared().ready_pipeline, serial_); }
  [[nodiscard]] RAPT_INLINE Stage handover() const {
    return use_of(Shared().piece_pipeline, serial_);
  }
  [[nodiscard]] RAPT_INLINE u32 buffer() const { return Shared().dq(ready()); }

 private:
  static constexpr u32 kPieces = kConfig.dq_pieces();

  u32 serial_;
};

/// The consumer's side, once the piece is `ready`. `barrier` is a named one of its own.
template <BackwardConfig kConfig>
RAPT_INLINE void stage_dq(const DqPiece<kConfig>& piece, typename DqPiece<kConfig>::Values& dq,
                          StepFlags flags, float scale, int barrier) {
  constexpr int kCount = DqPiece<kConfig>::kColumns / 2;
  constexpr int kStride = 4 * ptx::kWarpgroupThreads;
  const u32 thread = ptx::thread_here() % ptx::kWarpgroupThreads;
  const u32 mine = piece.buffer() + thread * 16;
  if (!flags.last()) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      ptx::st_shared_v4(mine + i * kStride, ptx::words_from(dq + i));
    }
    return;
  }

  if (!flags.first()) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const ptx::Words earlier = ptx::ld_shared_v4(mine + i * kStride);
#pragma unroll
      for (int j = 0; j < 4; ++j) dq[i + j] += __uint_as_float(earlier.word[j]);
    }
    ptx::pin(dq);
    ptx::bar_sync(barrier, ptx::kWarpgroupThreads);
  }
  write_scaled<kConfig.scores.type, DqPiece<kConfig>::kTile>(
      dq, scale, piece.buffer(), thread / ptx::kWarpThreads * kWarpRows);
}

template <BackwardConfig kConfig>
class DqWriter {
 public:
  explicit RAPT_INLINE DqWriter(const BackwardParams& params) : params_(params) {}

  /// A whole warp calls it.
  RAPT_INLINE void run(int writer) const {
#pragma unroll 1
    for (u32 serial = writer;; serial += kConfig.writers()) {
      const Piece piece(serial);
      const Stage note = use_of(shared_.note_pipeline, piece.count());
      note.wait_until_full();
      const QueryStep step = note.message<QueryStep>();
      if (ptx::any(step.flags.bits == 0)) return;
      write(serial, step);
    }
  }

 private:
  using Piece = DqPiece<kConfig>;
  static constexpr bool kStaged = kConfig.stages_dq;
  static constexpr int kBuffers = BackwardConfig::kDqBuffers;
  static constexpr bool kSharesBuffers = kConfig.writers() > kBuffers;

  RAPT_INLINE void write(u32 serial, const QueryStep& step) const {
    const Piece piece(serial);
    const SumOrder turn = step.turn.uniform();
    int* const counter = params_.sums.dq.counters + piece.sum(step);
    float* const sum = piece.scratch(params_.sums, step);
    // The columns past the head's end are not summed.
    const int bytes = kWarpgroupRows * piece.columns().size() * 4;
    const bool fetches = kStaged && turn.last() && !turn.first();
    const auto wait_for_turn = [&] {
      wait_for_count(counter, turn.after());
      if (kStaged && turn.after() > 0) ptx::fence_proxy_async_global();
    };

    if (!kStaged || fetches) wait_for_turn();
    if (kSharesBuffers && serial >= kBuffers) {
      const Stage earlier = Piece(serial - kBuffers).handover();
      ptx::mbarrier_wait(earlier.empty(), earlier.phase);
    }
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(piece.ready().full(), fetches ? bytes : 0);
      if (fetches) ptx::cp_async_bulk(piece.buffer(), sum, bytes, piece.ready().full());
    });
    if (kStaged && !fetches) wait_for_turn();

    const Stage handover = piece.handover();
    handover.wait_until_full();
    in_one_lane([&] {
      if constexpr (kStaged) {
        ptx::fence_proxy_async();  // On behalf of the consumer, who would have to wait for it.
        if (turn.last()) {
          store_result(piece, step);
        } else if (turn.first()) {
          ptx::cp_async_bulk_store(sum, piece.buffer(), bytes);
        } else {
          ptx::cp_reduce_async_bulk_add(sum, piece.buffer(), bytes);
        }
        ptx::bulk_commit_group();
        ptx::bulk_wait_group();
      }
      if (kSharesBuffers) ptx::mbarrier_arrive(handover.empty());
      if (!turn.last()) ptx::red_release_add(counter, 1);
    });
    if (turn.last() && !turn.first()) discard(sum, bytes);
  }

  RAPT_INLINE void store_result(const Piece& piece, const QueryStep& step) const {
    const MappedRows rows(params_.dq, 2, step.batch, step.head, step.rows.begin, step.rows.size());
    rows.store<Piece::kTile>(piece.buffer(), step.query, piece.columns().begin);
  }

  /// Otherwise every sum would be written to memory when L2 needs its place.
  static RAPT_INLINE void discard(const float* sum, int bytes) {
#pragma unroll 1
    for (int at = ptx::lane() * ptx::kLineBytes; at < bytes;
         at += ptx::kWarpThreads * ptx::kLineBytes) {
      ptx::discard(reinterpret_cast<const char*>(sum) + at);
    }
    __syncwarp();
  }

  const BackwardParams& params_;
  BackwardShared<kConfig> shared_;
};

}  // namespace rapt::cuda::hopper
