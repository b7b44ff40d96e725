// The CPU back end of forward mode. It writes only the tangents: the outputs come from the ordinary
// forward pass, whose scores the backward pass must find again bit for bit.
#include "cpu/tangent.hpp"

#include "cpu/batch.hpp"
#include "cpu/scratch.hpp"
#include "cpu/sparse_keys.hpp"

namespace rapt::cpu {
namespace {

/// The blocks of every key head, the last first: under a causal mask it has the most keys.
std::vector<Block> blocks_of(const Batch& batch, int block_tiles) {
  const Problem& problem = batch.call.problem;
  std::vector<Block> blocks;
  for (const Sequence* sequence : batch.by_size) {
    const Tiling tiling(sequence->q_rows, problem.group());
    for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      for (i64 end = tiling.count(); end > 0; end -= block_tiles) {
        const auto tiles = static_cast<int>(min<i64>(end, block_tiles));
        Block& block =
            blocks.emplace_back(Block::of(*sequence, kv_head, tiling, end - tiles, tiles));
        block.keys = SparseKeys(batch.call, block).span();
      }
    }
  }
  return blocks;
}

class Tangent final : public TangentBackend {
 public:
  explicit Tangent(const TangentProblem& problem) : problem_(problem) {}

  [[nodiscard]] bool writes_outputs() const override { return false; }
  [[nodiscard]] std::size_t saved_bytes() const override { return Call::saved_bytes(problem_); }
  [[nodiscard]] std::size_t workspace_bytes(const Operands& /*operands*/,
                                            const Operands& /*tangents*/) const override {
    return 0;
  }
  [[nodiscard]] std::string explain() const override { return "one pass with GEMMs in float32"; }
  [[nodiscard]] std::string_view family() const override { return "cpu"; }

  void run(const Operands& operands, const Operands& tangents,
           const Context& context) const override {
    constexpr int kBlockTiles = 4;  // Enough to hide the packing of K, V and their tangents.
    const Batch batch(problem_, operands, context);
    const TangentCall call{batch.call, tangents, problem_.moves_scores()};
    const std::vector<Block> blocks = blocks_of(batch, kBlockTiles);
    const Scratch scratch(batch.threads,
                          floats_for<TangentKeyBuffers>(call.problem) +
                              kBlockTiles * floats_for<TangentTileBuffers>(call.problem));
    const auto kernel = dispatch([]<Isa isa> { return &run_tangent<isa>; });
    parallel_for(std::ssize(blocks), batch.threads, [&](i64 index, int thread) {
      kernel(call, blocks[index], Arena(scratch[thread]));
    });
    clear(batch.q_gaps, tangents.out, problem_.value_dim, batch.threads);
    if (tangents.lse.present) clear(batch.q_gaps, tangents.lse, 1, batch.threads);
  }

 private:
  TangentProblem problem_;
};

}  // namespace

std::unique_ptr<TangentBackend> plan_tangent(const TangentProblem& problem) {
  return std::make_unique<Tangent>(problem);
}

}  // namespace rapt::cpu
