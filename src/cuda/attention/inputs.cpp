#include "cuda/attention/inputs.hpp"

namespace rapt::cuda {
namespace {

Shape key_shape(const Problem& problem, int columns) {
  if (!problem.paging) return problem.shape_on(problem.k, problem.kv_heads, columns);
  return {1, problem.paging->pool, problem.kv_heads, problem.paging->page_size, columns};
}

}  // namespace

Shapes::Shapes(const Problem& problem)
    : q(problem.shape_on(problem.q, problem.heads, problem.head_dim)),
      k(key_shape(problem, problem.head_dim)),
      v(key_shape(problem, problem.value_dim)),
      out(problem.shape_on(problem.q, problem.heads, problem.value_dim)) {}

Inputs::Inputs(Call& call, const Problem& problem, const Operands& operands, const Strided& dout)
    : call_(call),
      problem_(problem),
      operands_(operands),
      scores_{.rule = problem.score,
              .scale_log2 = scales_first(problem) ? kLog2E : problem.score.scale * kLog2E,
              .mask = operands.mask_bits,
              .bias = {operands.bias[0], operands.bias[1]},
              .sinks = operands.sinks,
              .dropout = problem.dropout.value_or(DropoutRule{}),
              .dropout_key = operands.dropout_key} {
  std::ranges::copy(operands.captured, std::begin(scores_.captured));
  const Shapes shapes(problem);
  shapes_ = {shapes.q, shapes.k, shapes.v, shapes.out};
  aligned_ = {operands.q, operands.k, operands.v, dout};
  for (int i = 0; i < kCount; ++i) {
    if (aligned_.at(i).present) aligned_.at(i) = staged_input(call, aligned_.at(i), shapes_.at(i));
  }
  if (problem.mask && !problem.mask_is_packed) {
    scores_.mask.shape = *problem.mask;
    scores_.mask.data = call.take<std::byte>(scores_.mask.bytes());
    launch_pack_mask(call, operands.mask, scores_.mask);
  }
  if (problem.mask && scores_.mask.data != nullptr) scores_.block_mask = scores_.mask.block_mask();
}

void Inputs::to_hi_lo(int terms, Guard own, Guard later) {
  constexpr i64 kMostBlocks = 4096;  // Enough for any GPU, and few to start if the guard fails.
  guard_ = later;
  terms_ = terms;
  for (int i = 0; i < kCount; ++i) {
    Source& source = sources_.at(i);
    source.layout = aligned_.at(i);
    if (terms == 1 || !source.layout.present) continue;

    Shape shape = shapes_.at(i);
    const HiLoConfig config{padded_columns(shape.columns), terms};
    const i64 rows = shape.matrices() * shape.rows;
    const HiLoParams params{.guard = own,
                            .tensor = source.layout,
                            .shape = shape,
                            .used_columns = shape.columns,
                            .terms = call_.take<u16>(rows * terms * config.columns),
                            .row_scales = call_.take<float>(rows),
                            .too_wide = terms == 2 ? too_wide_ : nullptr,
                            .cause = i == kDout ? TooWide::kOnlyDout : TooWide::kInputs};
    call_.launch(config, params, std::min(ceil_div(rows, config.block_rows()), kMostBlocks));
    shape.columns = terms * config.columns;
    source.layout = contiguous(params.terms, shape, Scalar::float16);
    shape.columns = 1;
    source.row_scales = contiguous(params.row_scales, shape, Scalar::float32);
  }
}

const Strided& Inputs::aligned_bias(int which) {
  Shape shape = problem_.bias.at(which).value_or(BiasSpec{}).shape;
  Strided& aligned = aligned_bias_.at(which);
  if (!aligned.present) {
    // A bias that was expanded over the batch or the heads is copied, if at all, only once.
    const Strided& bias = scores_.bias[which];
    if (bias.outer == 0) shape.outer = 1;
    if (bias.inner == 0) shape.inner = 1;
    if (bias.head == 0) shape.heads = 1;
    aligned = staged_input(call_, bias, shape);
  }
  return aligned;
}

void launch_pack_mask(Call& call, const Strided& mask, const MaskBits& bits) {
  call.launch(PackMaskConfig{}, PackMaskParams{mask, bits, has_aligned_rows(mask)},
              ceil_div(bits.entry_count() * 32, PackMaskConfig::kThreads));
}

}  // namespace rapt::cuda
