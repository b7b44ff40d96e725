// The configurations and parameters of the backward pass that stores P and dS, and how its two
// kernels divide a chunk of scores into work tiles. Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

/// The tiles of scores that the workspace holds at one time.
///
/// A unit is one KV head of one sequence. A strip is one tile of queries of one query head: a
/// unit's strips are numbered with the heads innermost. Each strip has `width` slots in the
/// workspace, from the first tile of keys that it sees in the chunk, so a window wastes none.
struct Chunk {
  static constexpr int kSide = 128;
  static constexpr int kSlotRows = 2 * kSide;  ///< Those of P, and then those of dS.

  enum class Gradient : int { dq, dk, dv };

  struct Tile {
    int unit;
    int strip;
    int key_tile;
  };

  /// A work tile of the GEMMs: one block of columns of 128 rows of a gradient.
  struct Sum {
    Gradient gradient;
    int block;
    Tile first;
    int tiles;
    int accumulator;  ///< Among those of dQ, or those of dK and dV.
    int earlier;      ///< How many accumulators, from that one on, it adds to its own sum.
    bool finishes;    ///< It writes the gradient. Otherwise it writes the accumulator.

    [[nodiscard]] constexpr bool is_idle() const { return gradient == Gradient::dq && tiles == 0; }
  };

  Sequence shape;  ///< Of every sequence.
  int group = 1;
  int width = 1;
  int splits = 1;  ///< The work tiles among which the strips of a tile of keys are divided.
  int qk_blocks = 1;
  int v_blocks = 1;

  Range units;
  Range strips;  ///< If empty, the GEMM kernel only finishes dK and dV from their accumulators.
  Range keys;    ///< In tiles.

  /// The key tiles that some strips see, in this chunk or any other.
  [[nodiscard]] constexpr Range all_keys_of(Range some) const {
    const Range tiles = some.tiles(group);
    return shape.keys_of_any({tiles.begin * kSide, tiles.end * kSide}).tiles(kSide);
  }
  [[nodiscard]] constexpr Range all_strips_of(int key_tile) const {
    const Range tiles =
        shape.queries_of_any({key_tile * kSide, (key_tile + 1) * kSide}).tiles(kSide);
    return {tiles.begin * group, tiles.end * group};
  }
  [[nodiscard]] constexpr Range keys_of(int strip) const {
    return all_keys_of({strip, strip + 1}).intersect(keys);
  }

  [[nodiscard]] constexpr int slot_of(Tile tile) const {
    return place_of(tile) * width + tile.key_tile - keys_of(tile.strip).begin;
  }

  [[nodiscard]] constexpr int slots() const { return units.size() * strips.size() * width; }

  /// The `index`th of the `slots` to fill, which is unused unless `keys_of` its strip has its key
  /// tile. Several strips advance together, so that concurrent CTAs share both sides in L2.
  [[nodiscard]] constexpr Tile tile_at(u32 index) const {
    constexpr int kTogether = 12;
    u32 column = divmod(index, kTogether * width);
    const int first = static_cast<int>(index) * kTogether;
    u32 unit = first + divmod(column, min(kTogether, units.size() * strips.size() - first));
    const int strip = strips.begin + divmod(unit, strips.size());
    return {units.begin + static_cast<int>(unit), strip,
            keys_of(strip).begin + static_cast<int>(column)};
  }

  [[nodiscard]] constexpr int sums() const { return query_sums() + key_sums(); }

  /// The longest come first, and those that share tiles are neighbours.
  [[nodiscard]] constexpr Sum sum_at(int index) const {
    if (width * splits > strips.size()) {
      return index < query_sums() ? query_sum_at(index) : key_sum_at(index - query_sums());
    }
    return index < key_sums() ? key_sum_at(index) : query_sum_at(index - key_sums());
  }

  /// The `index`th of a sum's tiles. Under a causal band, all sums start at the same end.
  [[nodiscard]] constexpr Tile tile_of(const Sum& sum, int index) const {
    const auto [unit, strip, key_tile] = sum.first;
    if (sum.gradient == Gradient::dq) return {unit, strip, key_tile + index};
    return {unit, strip - index * splits, key_tile};
  }

 private:
  [[nodiscard]] constexpr int place_of(Tile tile) const {
    return (tile.unit - units.begin) * strips.size() + tile.strip - strips.begin;
  }
  [[nodiscard]] constexpr int running_splits() const { return strips.empty() ? 1 : splits; }
  [[nodiscard]] constexpr int query_sums() const {
    return units.size() * strips.size() * qk_blocks;
  }
  [[nodiscard]] constexpr int key_sums() const {
    return units.size() * keys.size() * running_splits() * (qk_blocks + v_blocks);
  }

  [[nodiscard]] constexpr Sum query_sum_at(u32 index) const {
    const int block = divmod(index, qk_blocks);
    const int strip = strips.end - 1 - divmod(index, strips.size());
    const Range all = all_keys_of({strip, strip + 1});
    const Range own = all.intersect(keys);
    const Tile first{units.begin + static_cast<int>(index), strip, own.begin};
    return {.gradient = Gradient::dq,
            .block = block,
            .first = first,
            .tiles = own.size(),
            .accumulator = place_of(first) * qk_blocks + block,
            .earlier = all.begin < keys.begin ? 1 : 0,
            .finishes = all.end <= keys.end};
  }

  [[nodiscard]] constexpr Sum key_sum_at(u32 index) const {
    const int blocks = qk_blocks + v_blocks;
    const int block = divmod(index, blocks);
    const int split = divmod(index, running_splits());
    const int key_tile = keys.begin + divmod(index, keys.size());
    const auto unit = static_cast<int>(index);
    const Range all = all_strips_of(key_tile);
    const Range own = all.intersect(strips);
    const int row = unit * ceil_div(shape.k_rows, kSide) + key_tile;
    const int if_finishing = all.empty() ? 0 : splits;
    const int if_running = all.begin < strips.begin ? 1 : 0;
    return {.gradient = block < qk_blocks ? Gradient::dk : Gradient::dv,
            .block = block < qk_blocks ? block : block - qk_blocks,
            .first = {units.begin + unit, own.end - 1 - split, key_tile},
            .tiles = ceil_div(max(own.size() - split, 0), splits),
            .accumulator = (row * blocks + block) * splits + split,
            .earlier = strips.empty() ? if_finishing : if_running,
            .finishes = strips.empty() || (splits == 1 && all.end <= strips.end)};
  }
};

/// What the two kernels have in common. A stage holds both operands for 64 terms of a GEMM's sum.
struct ChunkConfig {
  static constexpr int kDepth = 64;
  static constexpr int kWorkStages = 2;
  static constexpr int kMessageBytes = 96;
  static constexpr Warpgroups groups{2, 40};

  ScoreOptions scores;
  int head_dim = 0;
  int value_dim = 0;
  int stages = 1;
  int columns = 0;  ///< The most that a consumer's accumulator has.

  [[nodiscard]] static constexpr int queries() { return Chunk::kSide; }
  [[nodiscard]] static constexpr int keys() { return Chunk::kSide; }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }

  static constexpr int kConsumerBytes = kWarpgroupRows * kDepth * 2;  ///< Of operand A.
  [[nodiscard]] constexpr int stage_bytes() const {
    return groups.consumers * kConsumerBytes + TileShape{kDepth, columns}.bytes();
  }

  struct SharedMap {
    u32 operands, staging, work_pipeline, pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.operands = memory.bytes(stages * stage_bytes()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kMessageBytes)),
            .pipeline = memory.bytes(pipeline_bytes(stages)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] static constexpr int threads() { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

/// Adds the boxes in which a kernel loads its inputs.
template <int kRows>
struct WithBoxes : ChunkConfig {
  static constexpr TileShape kBox{kRows, 64};

  [[nodiscard]] static constexpr TileShape q_tile() { return kBox; }
  [[nodiscard]] static constexpr TileShape k_tile() { return kBox; }
  [[nodiscard]] static constexpr TileShape v_tile() { return kBox; }
  [[nodiscard]] static constexpr TileShape dout_tile() { return kBox; }
};

struct ChunkScoresConfig : WithBoxes<Chunk::kSide> {
  static constexpr const char* kSource = "cuda/families/wide/chunk_scores.cu";
  static constexpr const char* kEntry = "rapt_wide_scores";
};

/// Of its `scores`, only the type and the mask are set.
struct ChunkGemmsConfig : WithBoxes<ChunkConfig::kDepth> {
  static constexpr const char* kSource = "cuda/families/wide/chunk_gemms.cu";
  static constexpr const char* kEntry = "rapt_wide_gemms";

  /// A gradient is cut into the fewest blocks of equal width.
  [[nodiscard]] constexpr int blocks(int dim) const { return ceil_div(dim, columns); }
  [[nodiscard]] constexpr int block_columns(int dim) const {
    return round_up(ceil_div(dim, blocks(dim)), 32);
  }
  [[nodiscard]] constexpr i64 accumulator_floats() const { return i64{Chunk::kSide} * columns; }
};

struct ChunkParams : GradientParams {
  Source slots;  ///< A matrix of 128 columns.
  Chunk chunk;
  int inner = 1;  ///< The extent of the inner batch axis.
  int kv_heads = 1;
  float* dq_accumulators = nullptr;
  float* dkv_accumulators = nullptr;
  int* tile_counter = nullptr;  ///< Each launch finds it at 0, and leaves it so.

  void declare(auto& access) const {
    GradientParams::declare(access);
    access.writes(slots, dq_accumulators, dkv_accumulators, tile_counter);
  }
};

}  // namespace rapt::cuda::hopper
