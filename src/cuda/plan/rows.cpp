#include "cuda/plan/rows.hpp"

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>
#include <sstream>

#include "core/check.hpp"
#include "cuda/plan/static_schedule.hpp"

namespace rapt::cuda {
namespace {

constexpr int kWarp = 32;
// What an SM of every supported GPU holds.
constexpr int kRegisters = 65536;
constexpr int kMaxThreads = 1536;
constexpr int kMaxCtas = 16;
constexpr int kFirstWithClusters = 90;
/// The loads that an SM's pipelines should keep in flight. On an H100, less leaves memory idle, and
/// three times as much is 5% slower.
constexpr int kBytesInFlight = 24 * 1024;

/// Which of a norm's operands are narrower than the others.
Narrow narrow_of(const RowProblem& problem, bool backward) {
  const Scalar x = problem.type;
  const Scalar y = problem.output_type();
  const Scalar residual = problem.residual.value_or(x);
  const Scalar sum = problem.sum_type();
  if (x == y && x == residual) return {};
  const auto is = [](Scalar type) { return type != Scalar::float32; };
  const Scalar type = is(x) ? x : is(y) ? y : residual;
  if (!backward) {
    return {.type = type, .values = is(x), .result = is(y), .addend = is(residual), .sum = is(sum)};
  }
  return {.type = type,
          .values = is(problem.from_output ? y : sum),
          .dy = is(y),
          .result = is(x),
          .addend = is(sum),
          .sum = is(residual)};
}

/// Everything about a kernel but its tiling.
RowsConfig features_of(const RowProblem& problem, Direction direction) {
  const bool backward = direction == Direction::backward;
  RowsConfig config;
  config.narrow = narrow_of(problem, backward);
  config.type = config.narrow.type == Scalar::float32 ? problem.type : Scalar::float32;
  if (problem.operation == RowOperation::softmax) {
    config.kernel = backward ? RowKernel::softmax_backward : RowKernel::softmax_forward;
    config.causal = problem.rule.causal_rows > 0;
    config.has_mask = problem.has_mask && !backward;
    return config;
  }
  config.kernel = backward ? RowKernel::norm_backward : RowKernel::norm_forward;
  config.centred = problem.operation == RowOperation::layer_norm;
  config.from_output = backward && problem.from_output;
  config.has_weight = problem.weight.has_value();
  config.has_bias = problem.bias && (!backward || config.from_output || problem.scale_gradient);
  if (config.has_weight) config.weight_type = *problem.weight;
  if (config.has_bias) config.bias_type = *problem.bias;
  config.weight_gradient = backward && problem.weight_gradient;
  config.bias_gradient = backward && problem.bias_gradient;
  config.has_addend = backward ? problem.sum_gradient : problem.residual.has_value();
  config.has_sum = backward ? problem.residual_gradient : problem.residual.has_value();
  config.has_scale = problem.scale.has_value();
  config.has_shift = problem.shift && !backward;
  if (config.has_scale) config.scale_type = *problem.scale;
  if (config.has_shift) config.shift_type = *problem.shift;
  config.scale_gradient = backward && problem.scale_gradient;
  config.shift_gradient = backward && problem.shift_gradient;
  return config;
}

/// The vectors that cover a row at its worst misalignment.
int vectors_of_row(const RowsConfig& config, int width) {
  const int columns = config.vector_columns();
  return ceil_div(max(width, 1) + columns - std::gcd(width, columns), columns);
}

/// Roughly the registers that a thread takes, as ptxas reports them.
int registers_of(const RowsConfig& config, int vectors, bool persistent,
                 const DeviceLimits& limits) {
  const int columns = config.vector_columns();
  const auto words = [&](bool present, Scalar type) {
    return present ? columns * bytes_of(type) / 4 : 0;
  };
  const int parameters =
      words(config.has_weight, config.weight_type) + words(config.has_bias, config.bias_type) +
      words(config.has_scale, config.scale_type) + words(config.has_shift, config.shift_type);
  const int addend = words(config.has_addend, config.type_of(config.narrow.addend));
  // For GPUs after Hopper, NVRTC 13.0 holds more of a fragment unpacked.
  const int margin = limits.architecture > kFirstWithClusters ? 8 * (vectors + 1) : 0;
  // A persistent thread keeps 1 + scale unpacked.
  const int factors = config.has_scale && persistent ? vectors * columns : 0;
  const int fixed =
      margin + factors + (persistent && (config.unaligned || config.from_output) ? 40 : 32);
  switch (config.kernel) {
    case RowKernel::norm_forward:
      if (persistent) return fixed + vectors * (10 + parameters + addend);
      return fixed + vectors * (6 + parameters / (config.by_sample() ? 1 : 4) + addend / 4);
    case RowKernel::norm_backward:
      return fixed + vectors * ((config.sums_columns() ? 4 : 2) * columns + parameters + addend);
    case RowKernel::rotary: {
      const int table = words(true, config.rotary.table_type);
      const bool rereads = config.rotary.partners == PartnerSource::vectors;
      return fixed + vectors * (8 + parameters) +
             config.rotary.turning_vectors * (rereads ? 2 * table + 8 + parameters : table);
    }
    case RowKernel::rotary_norm_backward:
      return fixed + vectors * (4 * columns + parameters + words(true, config.rotary.table_type));
    case RowKernel::cross_entropy_forward:
    case RowKernel::cross_entropy_backward:
      return fixed + 32 + vectors * parameters;
    default:
      return fixed + (vectors - 1) * 8;
  }
}

/// Rounds up to a power of two within a warp, else to whole warps, with four sizes to an octave.
int round_threads(int row_threads) {
  const auto power = static_cast<int>(std::bit_ceil<unsigned>(row_threads));
  return row_threads <= kWarp ? power : round_up(row_threads, max(power / 8, kWarp));
}

bool is_norm(const RowsConfig& config) {
  return config.kernel == RowKernel::norm_forward || config.kernel == RowKernel::norm_backward;
}

/// The fewest threads for a short row. Fewer make stores narrow, and more lengthen the all-reduce.
int min_threads(const RowsConfig& config) {
  if (!config.unaligned) return 4;
  // Eight rows to a warp start and end on whole vectors, so all their edges can be joined.
  if (is_norm(config) && config.keeps_columns()) return 4;
  return config.keeps_columns() ? 8 : 16;
}

/// Limits within which to look for a tiling.
struct Policy {
  bool persistent = false;
  int max_vectors = 4;    ///< For each thread.
  int max_threads = 256;  ///< Of one CTA, on one row.
  bool clusters = true;
  int resident_threads = 1024;  ///< Wanted on an SM.
};

/// The policies to try, best first.
std::vector<Policy> policies_of(const RowsConfig& config) {
  if (config.kernel == RowKernel::rotary_norm_backward) {
    // Many warps with few vectors each hide the latency of the tables, which are not prefetched.
    return {{.persistent = config.sums_columns(), .max_vectors = 2, .clusters = false}};
  }
  if (config.kernel == RowKernel::rotary) return {{.clusters = false}};
  if (config.kernel == RowKernel::cross_entropy_forward ||
      config.kernel == RowKernel::cross_entropy_backward) {
    return {{.max_vectors = config.has_weight ? 2 : 4, .clusters = false}};
  }
  if (config.sums_columns()) {
    // The edges of unaligned rows take more instructions, and so more warps to issue them.
    const int threads = config.unaligned ? 384 : 256;
    return {{.persistent = true, .max_threads = threads, .resident_threads = threads},
            {.persistent = true, .max_vectors = 6, .resident_threads = 256}};
  }
  const Policy one_cta{.max_threads = 512, .clusters = false};
  const Policy widest{
      .persistent = true, .max_vectors = 10, .max_threads = 512, .resident_threads = 512};
  if (!config.keeps_columns()) return {one_cta, {}, {.max_threads = 512}, widest};
  // Shifting the weight and bias to match an unaligned row, or loading those of a wide row from L2,
  // costs too much to do for every row.
  const Policy keeps_parameters{.persistent = true, .resident_threads = 512};
  if (config.unaligned) return {keeps_parameters, widest};
  return {one_cta, keeps_parameters, widest};
}

/// Fills in the rows of a CTA, the CTAs of an SM and the pipeline's stages.
RowTiling with_occupancy(RowsConfig config, const Policy& policy, const DeviceLimits& limits) {
  RowTiling& tiling = config.tiling;
  const int cta_threads = config.sums_columns() && !config.unaligned ? 256 : 128;
  tiling.cta_rows = tiling.row_threads > kWarp ? 1 : cta_threads / tiling.row_threads;
  const int threads = config.threads();

  // Each of an SM's four schedulers holds whole warps in its own quarter of the registers.
  const int registers =
      round_up(registers_of(config, tiling.vectors, policy.persistent, limits), 8);
  const int fit = min(kRegisters / 4 / kWarp / registers * 4 * kWarp, kMaxThreads) / threads;
  const int resident = policy.resident_threads * (tiling.vectors < 3 ? 3 : 2) / 2;
  const int wanted = policy.persistent ? resident / threads : ceil_div(resident, threads);
  tiling.ctas_per_sm = clamp(min(fit, wanted), 1, kMaxCtas);

  if (policy.persistent) {
    const int room = limits.shared_bytes_each(tiling.ctas_per_sm) - config.pipeline_at();
    int stages = ceil_div(kBytesInFlight, tiling.ctas_per_sm * config.stage_bytes());
    // A few warps alone on an SM have nothing to do while they wait for their cluster.
    if (config.sums_columns() && tiling.cluster > 1) stages = max(stages, 2);
    tiling.stages = clamp(stages, 1, max(room / config.stage_bytes(), 1));
  }
  return tiling;
}

/// The first policy that holds a whole row, in the smallest cluster. If none does, a tiling for
/// one segment of a row in two passes.
RowTiling choose_tiling(RowsConfig config, int width, const DeviceLimits& limits) {
  const int row_vectors = vectors_of_row(config, width);
  const std::vector<Policy> policies = policies_of(config);
  const auto max_vectors = [&](const Policy& policy) {
    const int budget = min(kRegisters / policy.max_threads / 8 * 8, 255);
    int most = policy.max_vectors;
    while (most > 1 && registers_of(config, most, policy.persistent, limits) > budget) --most;
    return most;
  };
  // Column sums over unaligned rows may need a multiple of eight groups. An H100 holds 15 clusters
  // of eight CTAs, but 17 of six.
  const int max_cluster = config.unaligned && config.sums_columns() ? 6 : RowsConfig::kMaxCluster;

  RowTiling& tiling = config.tiling;
  for (const Policy& policy : policies) {
    for (const int cluster : {1, 2, 4, max_cluster}) {
      if (cluster > 1 && !(policy.clusters && limits.architecture >= kFirstWithClusters)) break;
      const int needed = ceil_div(row_vectors, cluster * max_vectors(policy));
      const int threads = round_threads(max(needed, min(row_vectors, min_threads(config))));
      if (threads > policy.max_threads) continue;
      const int vectors = ceil_div(row_vectors, cluster * threads);
      tiling = {.row_threads = threads, .vectors = vectors, .cluster = cluster};
      tiling = with_occupancy(config, policy, limits);
      if (config.shared_bytes() <= limits.shared_bytes) return tiling;
    }
  }
  tiling = {.row_threads = 256, .vectors = max_vectors(policies.front())};
  return with_occupancy(config, policies.front(), limits);
}

/// Whether to take the rows that share a row of the mask together. That scatters the accesses to x,
/// so it pays only for long rows whose mask would leave L2 between one use and the next.
bool orders_by_mask(const RowProblem& problem, const DeviceLimits& limits) {
  constexpr int kMinWidth = 1024;
  const RowMap& order = problem.mask_order;
  return order.axes > 1 && problem.rule.width >= kMinWidth &&
         order.strides[0] * problem.rule.width > limits.l2_bytes / 8;
}

bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// Whether every row has the misalignment that it would have in a contiguous tensor.
bool is_vectorisable(const RowTensor& tensor, int width, int columns) {
  bool fits = is_aligned(tensor.data, kVectorBytes) && (tensor.column == 1 || width == 1);
  i64 contiguous = width;
  for (int axis = 0; axis < tensor.rows.axes; ++axis) {
    fits = fits && (tensor.rows.strides[axis] - contiguous) % columns == 0;
    contiguous *= tensor.rows.sizes[axis];
  }
  return fits;
}

/// Whether the mask or a parameter can be read in chunks. Kernels for unaligned rows align them.
bool reads_in_chunks(const RowTensor& tensor, const RowsConfig& config, int width) {
  if (tensor.column != 1 && width > 1) return false;
  if (config.unaligned) return true;
  const int bytes = bytes_of(tensor.type);
  const int chunk = min(config.vector_columns() * bytes, kVectorBytes);
  bool aligned = is_aligned(tensor.data, chunk);
  for (int axis = 0; axis < tensor.rows.axes; ++axis) {
    aligned = aligned && tensor.rows.strides[axis] * bytes % chunk == 0;
  }
  return aligned;
}

/// The groups for each of several samples, a multiple of `period`, that finish soonest. A whole
/// number of groups for each sample seldom fills one wave, but may nearly fill a few.
i64 groups_of_sample(i64 samples, i64 tiles, int resident, int period) {
  constexpr int kMostWaves = 4;
  constexpr int kTilesOfOverhead = 4;  // A group's prologue and epilogue.
  const auto time_of = [&](i64 groups) {
    return ceil_div(samples * groups, resident) * (ceil_div(tiles, groups) + kTilesOfOverhead);
  };
  i64 best = period;
  for (i64 waves = 1; waves <= kMostWaves; ++waves) {
    const i64 groups = max<i64>(waves * resident / samples / period, 1) * period;
    if (time_of(groups) < time_of(best)) best = groups;
  }
  return best;
}

i64 tiles_of_sample(const RowsConfig& config, const RowRule& rule) {
  return ceil_div(config.by_sample() ? rule.sample_rows : rule.rows, config.tiling.cta_rows);
}

}  // namespace

RowsPlan plan_rows(const RowProblem& problem, Direction direction, const DeviceLimits& limits) {
  RowsConfig config = features_of(problem, direction);
  config.mask_order = config.has_mask && orders_by_mask(problem, limits);
  return plan_rows(config, problem.rule, limits);
}

RowTiling retune_occupancy(const RowsConfig& config, const DeviceLimits& limits) {
  return with_occupancy(config, policies_of(config).front(), limits);
}

RowsPlan plan_rows(RowsConfig config, const RowRule& rule, const DeviceLimits& limits) {
  config.unaligned = rule.width % config.vector_columns() != 0;
  config.tiling = choose_tiling(config, rule.width, limits);
  const RowTiling& tiling = config.tiling;
  config.joins_edges = int{is_norm(config) && config.unaligned && tiling.row_threads < kWarp &&
                           rule.width > config.vector_columns()};
  const int segments =
      ceil_div(vectors_of_row(config, rule.width), tiling.row_threads * tiling.vectors);
  RowsPlan plan{.reduce = {}, .main = config, .segments = max(segments, tiling.cluster)};
  if (config.by_sample()) plan.samples = rule.samples;
  // The gradients of the scale and the shift take a CTA for every few columns of each sample.
  const i64 sum_ctas = 2 * ceil_div(rule.width, ColumnSumsConfig::kColumns);
  if (plan.samples * max(tiles_of_sample(config, rule) * plan.segments, sum_ctas) >
      std::numeric_limits<int>::max()) {
    fail(Error::Kind::unsupported, "x has ", rule.rows, " rows of ", rule.width,
         ", which is more than one launch can cover; split it");
  }
  if (segments > tiling.cluster) {
    RowsConfig& reduce = plan.reduce.emplace(config);
    reduce.pass = RowPass::reduce;
    reduce.tiling.stages = 0;
    reduce.weight_gradient = reduce.bias_gradient = false;
    reduce.scale_gradient = reduce.shift_gradient = reduce.has_sum = false;
    reduce.has_addend = config.has_addend && !config.backward();
    plan.main.pass = RowPass::apply;
    plan.partial_bytes = rule.rows * segments * RowsConfig::kPartialBytes;
  }
  schedule_rows(plan, rule, limits.multiprocessors * tiling.ctas_per_sm / plan.segments);
  return plan;
}

void schedule_rows(RowsPlan& plan, const RowRule& rule, int resident) {
  const RowsConfig& config = plan.main;
  const int cta_rows = config.tiling.cta_rows;
  const i64 tiles = tiles_of_sample(config, rule);
  plan.groups = StaticSchedule::even(tiles, tiles);
  if (config.tiling.stages == 0) return;
  // A thread that keeps its columns needs the same misalignment in all its rows.
  const int columns = config.keeps_columns() ? config.vector_columns() : 1;
  const int period = columns / static_cast<int>(std::gcd(i64{cta_rows} * rule.width, columns));
  // Whole waves of groups keep the GPU full, but each group adds a row of column sums.
  const int groups = config.sums_columns() ? max(resident / period, 1) * period
                                           : std::lcm(max(resident, 1), period);
  // Other work that holds a single SM can keep a whole large cluster from being resident.
  const int large = config.tiling.cluster > 4 ? resident / 2 : resident * 3 / 4;
  if (plan.samples > 1) {
    plan.groups = StaticSchedule::even(
        tiles, groups_of_sample(plan.samples, tiles, max(resident, 1), period));
  } else {
    plan.groups = tapered_schedule(tiles, resident, large, period)
                      .value_or(StaticSchedule::even(tiles, groups));
  }
  if (config.sums_columns()) {
    plan.sum_bytes = sizeof(float) * plan.samples * plan.groups.blocks() * rule.width;
  }
}

RowsConfig fit_to_layout(RowsConfig config, const RowRule& rule, const RowOperands& operands) {
  const auto elementwise = [&](const RowTensor& tensor) {
    config.multi_axis = config.multi_axis || tensor.rows.axes > 1;
    return !is_vectorisable(tensor, rule.width, config.vector_columns());
  };
  const auto elementwise_auxiliary = [&](bool used, const RowTensor& tensor) {
    return used && !reads_in_chunks(tensor, config, rule.width);
  };
  config.elementwise = {.values = elementwise(operands.values),
                        .dy = config.backward() && elementwise(operands.dy),
                        .result = config.pass != RowPass::reduce && elementwise(operands.result),
                        .auxiliary = elementwise_auxiliary(config.has_mask, operands.mask) ||
                                     elementwise_auxiliary(config.has_weight, operands.weight) ||
                                     elementwise_auxiliary(config.has_bias, operands.bias) ||
                                     elementwise_auxiliary(config.has_scale, operands.scale) ||
                                     elementwise_auxiliary(config.has_shift, operands.shift),
                        .addend = config.has_addend && elementwise(operands.addend),
                        .sum = config.has_sum && elementwise(operands.sum)};
  const auto is_contiguous = [&](const RowTensor& tensor, bool is_elementwise) {
    return !is_elementwise && tensor.rows.axes <= 1 &&
           (tensor.rows.axes == 0 || tensor.rows.strides[0] == rule.width);
  };
  if (!is_contiguous(operands.result, config.elementwise.result) ||
      (config.has_sum && !is_contiguous(operands.sum, config.elementwise.sum))) {
    config.joins_edges = 0;
  }
  return config;
}

KernelSpec spec_of(const RowsConfig& config) {
  static_assert(std::has_unique_object_representations_v<RowsConfig>);
  constexpr std::array<std::array<const char*, 2>, 8> kFiles{{
      {"cuda/kernels/rows/softmax_forward.cu", "rapt_softmax_forward"},
      {"cuda/kernels/rows/softmax_backward.cu", "rapt_softmax_backward"},
      {"cuda/kernels/rows/norm_forward.cu", "rapt_norm_forward"},
      {"cuda/kernels/rows/norm_backward.cu", "rapt_norm_backward"},
      {"cuda/kernels/rows/rotary.cu", "rapt_rotary"},
      {"cuda/kernels/rows/rotary_norm_backward.cu", "rapt_rotary_norm_backward"},
      {"cuda/kernels/rows/cross_entropy_forward.cu", "rapt_cross_entropy_forward"},
      {"cuda/kernels/rows/cross_entropy_backward.cu", "rapt_cross_entropy_backward"},
  }};
  const auto [source, entry] = kFiles.at(static_cast<std::size_t>(config.kernel));
  return {source, entry, std::as_bytes(std::span(&config, 1)), config.threads(),
          config.shared_bytes()};
}

std::vector<KernelSpec> kernels_of(const RowsPlan& plan) {
  std::vector specs{spec_of(plan.main)};
  if (plan.reduce) specs.push_back(spec_of(*plan.reduce));
  const RowsConfig& main = plan.main;
  if (main.weight_gradient || main.bias_gradient) specs.push_back(spec_of(kColumnSums));
  if (main.scale_gradient || main.shift_gradient) specs.push_back(spec_of(kSampleSums));
  return specs;
}

std::string describe(const RowsPlan& plan) {
  const RowTiling& tiling = plan.main.tiling;
  std::ostringstream text;
  text << tiling.row_threads << " threads of " << tiling.vectors << " x 16 bytes";
  if (plan.reduce) {
    text << " in each of " << plan.segments << " CTAs per row, in two passes";
  } else if (tiling.cluster > 1) {
    text << " in each of a cluster of " << tiling.cluster << " CTAs per row";
  } else {
    text << " per row, " << tiling.cta_rows << " row(s) per CTA";
  }
  if (tiling.stages > 0) {
    text << "; " << plan.samples * plan.groups.blocks() * plan.segments << " persistent CTAs with "
         << tiling.stages << " stage(s)";
  }
  if (plan.main.mask_order) text << "; rows that share a mask run together";
  return text.str();
}

}  // namespace rapt::cuda
