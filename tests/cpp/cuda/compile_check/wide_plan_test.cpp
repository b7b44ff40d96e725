// The chunks of the backward pass for wide heads, played through on the host.
#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cases.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/families/wide/chunks.hpp"
#include "rules/tile_source.hpp"

namespace rapt::cuda {
namespace {

using hopper::Chunk;
using testing::HasSubstr;
using testing::Not;
using Gradient = Chunk::Gradient;
using Tile = std::array<int, 3>;    ///< Unit, strip and key tile.
using Target = std::array<int, 4>;  ///< Gradient, unit, strip or key tile, and block.
using Term = std::pair<Target, Tile>;
using Terms = std::multiset<Term>;

Term term_of(Gradient gradient, int block, Chunk::Tile tile) {
  const int line = gradient == Gradient::dq ? tile.strip : tile.key_tile;
  return {{static_cast<int>(gradient), tile.unit, line, block},
          {tile.unit, tile.strip, tile.key_tile}};
}

/// Does what the two kernels do, with the names of tiles in place of their numbers.
class Player {
 public:
  explicit Player(const wide::Chunks& chunks)
      : most_slots_(chunks.largest.slots()),
        dq_(chunks.dq_accumulators()),
        dkv_(chunks.dkv_accumulators()) {}

  void play(const Chunk& chunk) {
    ASSERT_LE(chunk.slots(), most_slots_);
    std::vector<Tile> slots(chunk.slots(), {-1});
    for (int index = 0; index < chunk.slots(); ++index) {
      const Chunk::Tile tile = chunk.tile_at(index);
      if (!chunk.keys_of(tile.strip).contains(tile.key_tile)) continue;
      ASSERT_EQ(slots.at(chunk.slot_of(tile))[0], -1);
      slots.at(chunk.slot_of(tile)) = {tile.unit, tile.strip, tile.key_tile};
    }
    touched_.clear();
    for (int index = 0; index < chunk.sums(); ++index) {
      if (const Chunk::Sum sum = chunk.sum_at(index); !sum.is_idle()) add(chunk, sum, slots);
    }
  }

  std::map<Target, Terms> gradients;

 private:
  void add(const Chunk& chunk, const Chunk::Sum& sum, const std::vector<Tile>& slots) {
    const Target target = term_of(sum.gradient, sum.block, sum.first).first;
    Terms terms;
    for (int i = 0; i < sum.tiles; ++i) {
      terms.emplace(target, slots.at(chunk.slot_of(chunk.tile_of(sum, i))));
    }
    const auto accumulator = [&](int i) -> std::optional<Terms>& {
      auto& own = (sum.gradient == Gradient::dq ? dq_ : dkv_).at(sum.accumulator + i);
      EXPECT_EQ(touched_.emplace(&own, serial_).first->second, serial_);
      return own;
    };
    ++serial_;
    for (int i = 0; i < sum.earlier; ++i) {
      auto& earlier = accumulator(i);
      ASSERT_TRUE(earlier.has_value());
      terms.merge(std::exchange(earlier, {}).value_or(Terms{}));
    }
    if (sum.finishes) {
      ASSERT_TRUE(gradients.emplace(target, terms).second);
    } else {
      accumulator(0) = terms;
    }
  }

  int most_slots_;
  std::vector<std::optional<Terms>> dq_;
  std::vector<std::optional<Terms>> dkv_;
  std::map<const void*, int> touched_;  ///< By which sum of this launch.
  int serial_ = 0;
};

/// Every block of dK and dV is written, and those of dQ that have a term.
std::map<Target, Terms> expected_gradients(const wide::Chunks& chunks, const Sequence& shape) {
  std::map<Target, Terms> gradients;
  const Chunk& chunk = chunks.largest;
  const auto rows = [](int tile) { return Range{tile * Chunk::kSide, (tile + 1) * Chunk::kSide}; };
  for (int i = 0; i < chunks.all_units * chunks.all_strips * chunks.all_keys; ++i) {
    const Chunk::Tile tile{i / chunks.all_keys / chunks.all_strips,
                           i / chunks.all_keys % chunks.all_strips, i % chunks.all_keys};
    const bool visible =
        BandTiles::classify(shape, 0, rows(tile.strip / chunk.group), rows(tile.key_tile)) != 0;
    for (const Gradient gradient : {Gradient::dq, Gradient::dk, Gradient::dv}) {
      const int blocks = gradient == Gradient::dv ? chunk.v_blocks : chunk.qk_blocks;
      for (int block = 0; block < blocks; ++block) {
        const Term term = term_of(gradient, block, tile);
        if (gradient != Gradient::dq) gradients.try_emplace(term.first);
        if (visible) gradients[term.first].insert(term);
      }
    }
  }
  return gradients;
}

TEST(WidePlan, ChunksSumEveryVisibleTileOnce) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same problems in each run.
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const auto side = [&] { return between(0, 1) == 0 ? Band::kOpen : between(0, 500); };
  const hopper::ChunkGemmsConfig gemms{{{.head_dim = 320, .value_dim = 64, .columns = 256}}};
  std::array<int, 3> reached{};
  for (int round = 0; round < 600; ++round) {
    SCOPED_TRACE(round);
    Problem problem{.inner = between(1, 2), .kv_heads = between(1, 2)};
    problem.heads = problem.kv_heads * (round % 3 == 0 ? between(6, 20) : between(1, 3));
    problem.q.rows = between(1, 900);
    problem.k.rows = between(1, 1100);
    problem.band = {side(), side()};
    const BatchLayout batch{
        .band = problem.band, .q_offset = between(-900, 1300), .bottom_right = round % 2 == 0};
    const Sequence shape = batch.sequence(0, {0, problem.q.rows}, {0, problem.k.rows});
    const wide::Chunks chunks(problem, gemms, 132, 8 << between(0, 6), between(2, 8));
    Player player(chunks);
    chunks.for_each(shape, [&](const Chunk& chunk) { player.play(chunk); });
    ASSERT_TRUE(player.gradients == expected_gradients(chunks, shape));
    reached[0] += int{chunks.cuts_keys};
    reached[1] += int{chunks.largest.splits > 1};
    reached[2] += int{chunks.largest.splits > 1 && chunks.largest.strips.end < chunks.all_strips};
  }
  EXPECT_THAT(reached, testing::Each(testing::Gt(10)));
}

TEST(WidePlan, TrainsLatentHeadsOnWgmma) {
  const DeviceLimits limits = cards().at("sm_90a");
  const std::string latent = "d=576 dv=512 heads=128 kv_heads=1 causal ";
  EXPECT_THAT(explain(latent, limits), HasSubstr("rapt_wide_gemms"));
  for (const char* options : {"packed", "seqlens", "deterministic", "block_mask", "q=8 k=4096"}) {
    EXPECT_THAT(explain(latent + options, limits), Not(HasSubstr("rapt_portable_backward")));
  }
}

TEST(WidePlan, KeepsItsWorkspaceLinear) {
  constexpr i64 kSlotsAndSplits = i64{512} << 20;
  for (const char* line : {"d=512 heads=1 q=262144", "d=576 dv=512 heads=128 kv_heads=1 q=32768",
                           "d=576 dv=512 heads=128 kv_heads=1 q=128 k=131072 window"}) {
    const Problem problem = attention_problem(std::string("batch=1 ") + line);
    const DryRuns runs(problem, plan_schemes(problem, cards().at("sm_90a")));
    const i64 linear = i64{problem.k.rows} * 5 * 1024 + i64{problem.q.rows} * problem.heads * 16;
    EXPECT_LE(runs.backward_bytes, kSlotsAndSplits + linear) << line;
  }
}

}  // namespace
}  // namespace rapt::cuda
