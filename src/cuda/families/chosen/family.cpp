// The kernels that take every problem with `key_indices`, on every GPU.

#include "cuda/attention/chosen_backward.hpp"
#include "cuda/families/chosen/config.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::chosen {
namespace {

int head_tiles(const Problem& problem) { return ceil_div(problem.group(), kTileHeads); }

/// `columns` are divided into equal blocks, of up to `most` if nothing else needs registers.
Tiling tiling(const Problem& problem, int columns, int most) {
  Tiling tiling{.scores = score_options(problem, kNoTiledBias),
                .head_dim = padded_columns(problem.head_dim),
                .value_dim = padded_columns(problem.value_dim)};
  tiling.scores.type = problem.out_type();
  if (!is_plain(tiling.scores)) most = 2 * kSlabColumns;
  if (problem.type == Scalar::float32 || option_count(problem) >= 3) most = kSlabColumns;
  tiling.column_blocks = ceil_div(columns, most);
  tiling.columns = round_up(ceil_div(columns, tiling.column_blocks), kSlabColumns);
  return tiling;
}

/// One for each warp, or for each CTA that splits a list: see `Task`.
int task_count(const Problem& problem, const QueryWork& work, const Tiling& tiling) {
  return countable(i64{work.count} * head_tiles(problem) * tiling.column_blocks);
}

Params params_of(const ForwardCall& forward, const QuerySchedule& schedule, const auto& kernel) {
  Params params{};
  forward.inputs.bind(kernel, params);
  params.schedule = schedule;
  params.key_indices = forward.operands.key_indices;
  params.choice = forward.problem.chosen.value_or(KeyChoice{});
  params.status = forward.call.status();
  params.out = forward.results.out;
  params.residual = forward.results.residual;
  params.lse = forward.results.lse;
  params.stats = forward.results.stats;
  params.max_scores = forward.operands.max_scores;
  return params;
}

/// forward.cu.
struct ByQuery {
  ByQuery(const Problem& problem, const DeviceLimits& limits)
      : kernel{tiling(problem, problem.value_dim, 4 * kSlabColumns), 1, problem.type,
               problem.kv_type},
        work(problem, problem.kv_heads) {
    constexpr int kWarpsInSm = 8;
    constexpr int kFewestSlots = 256;
    const int tasks = task_count(problem, work, kernel);
    // The splits decide a row's bits, which may not follow from the batch if `deterministic`.
    if (!problem.deterministic && tasks < limits.multiprocessors * kWarpsInSm / 2 &&
        problem.chosen.value_or(KeyChoice{}).slots() >= kFewestSlots) {
      kernel.splits = kWarpsInSm;
    }
    blocks = ceil_div(tasks * kernel.splits, kernel.warps());
  }

  void launch(const ForwardCall& forward) const {
    forward.call.launch(kernel, params_of(forward, work.schedule(forward), kernel), blocks);
  }

  void describe(std::ostream& text, const Problem& /*problem*/) const {
    text << "\nforward: tiles of " << kTileHeads << " heads of one query x " << kernel.columns
         << " columns, " << blocks << " CTA(s) of " << kernel.threads() << " threads";
    if (kernel.splits > 1) text << "; lists split " << kernel.splits << " ways";
  }

  ForwardConfig kernel;
  QueryWork work;
  int blocks = 0;
};

/// blocks.cu.
struct ByBlocks {
  static std::optional<ByBlocks> plan(const Problem& problem, const DeviceLimits& limits) {
    constexpr int kKeys = BlocksConfig::kKeys;
    constexpr int kMostListTiles = 64;
    constexpr int kFewestStages = 4;
    constexpr int kMostStages = 16;
    const KeyChoice choice = problem.chosen.value_or(KeyChoice{});
    auto kernel = hopper::for_problem<BlocksConfig>(problem, kNoTiledBias);
    const bool is_simple = is_plain(kernel.scores) && !kernel.scores.scaled &&
                           !problem.max_scores && !problem.paging && bytes_of(problem.kv_type) == 2;
    const bool has_blocks = choice.block % kKeys == 0 && choice.entries > 0 &&
                            choice.slots() <= kMostListTiles * kKeys &&
                            problem.k.rows <= BlocksConfig::kMapWords * 32 * kKeys;
    if (!hopper::runs_on(limits) || !is_simple || !has_blocks || widest_head(problem) > 128 ||
        head_tiles(problem) > 4 || has_few_rows(problem, problem.q)) {
      return {};
    }
    // The longest sequence would choose the kernel, and so the bits of the others.
    if (problem.deterministic) return {};
    // Lists of similar lengths share a kernel.
    kernel.list_tiles = round_up(choice.slots() / kKeys, 8);
    kernel.stages =
        std::min((limits.shared_bytes - kernel.shared_bytes()) / kernel.stage_bytes(), kMostStages);
    if (kernel.stages < kFewestStages) return {};
    ByBlocks pass{kernel, tile_side(problem, problem.q, BlocksConfig::kWarps / head_tiles(problem),
                                    problem.kv_heads)};
    pass.work.schedule.last_tile_first = true;
    return pass;
  }

  void launch(const ForwardCall& forward) const {
    Params params =
        params_of(forward, {Schedules(forward).of_queries(work), work.tile_rows}, kernel);
    map_source(forward.call, params.k, kernel.head_dim, kernel.k().tile);
    map_source(forward.call, params.v, kernel.value_dim, kernel.v().tile);
    forward.call.launch(kernel, params, work.work_tiles);
  }

  void describe(std::ostream& text, const Problem& /*problem*/) const {
    text << "\nforward: the blocks of " << work.tile_rows << " queries are loaded once, by TMA; "
         << work.work_tiles << " CTA(s) of " << BlocksConfig::threads() << " threads and "
         << kernel.shared_bytes() / 1024 << " KB";
  }

  BlocksConfig kernel;
  TiledWork work;
};

std::string title() { return "kernels for chosen keys, since key_indices is given"; }

std::optional<ForwardOffer> forward(const Request& request) {
  if (!request.problem.chosen) return {};
  if (const auto pass = ByBlocks::plan(request.problem, request.limits))
    return ForwardOffer(1, *pass, title);
  return ForwardOffer(1, ByQuery(request.problem, request.limits), title);
}

std::optional<BackwardOffer> backward(const Request& request) {
  const Problem& problem = request.problem;
  if (!problem.chosen) return {};
  const auto has_gradient = [](const auto& spec) { return spec && spec->gradient; };
  const BackwardConfig kernel{tiling(problem, widest_head(problem), 3 * kSlabColumns),
                              has_fixed_sums(problem),
                              std::ranges::any_of(problem.bias, has_gradient),
                              {problem.differentiates(0), problem.differentiates(1)}};
  ChosenBackward pass(kernel, request, problem.kv_heads);
  pass.blocks = ceil_div(task_count(problem, pass.work, kernel), BackwardConfig::kWarps);
  return BackwardOffer(1, pass, title);
}

}  // namespace

extern const Family kFamily{"chosen", forward, backward, true};

}  // namespace rapt::cuda::chosen
