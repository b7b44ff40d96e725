#include "cuda/plan/rows.hpp"

#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>
#include <sstream>
#include <vector>

#include "core/check.hpp"
#include "cuda/plan/static_schedule.hpp"

namespace rapt::cuda {
namespace {

constexpr int kWarp = 32;
// What a multiprocessor of every supported GPU holds.
constexpr int kRegisters = 65536;
constexpr int kMostThreads = 1536;
constexpr int kMostBlocks = 16;
constexpr int kFirstWithClusters = 90;
/// What the teams of a multiprocessor should have asked for ahead. On an H100, less leaves memory
/// idle, and three times as much is 5% slower.
constexpr int kBytesAhead = 24 * 1024;

/// Everything about a kernel but its tiling.
RowsConfig features_of(const RowProblem& problem, Direction direction) {
  const bool backward = direction == Direction::backward;
  RowsConfig config;
  config.type = problem.type;
  config.varlen = problem.rule.width % config.packet_columns() != 0;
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
  config.has_bias = problem.bias && (!backward || config.from_output);
  if (config.has_weight) config.weight_type = problem.weight.value_or(problem.type);
  if (config.has_bias) config.bias_type = problem.bias.value_or(problem.type);
  config.weight_gradient = backward && problem.weight_gradient;
  config.bias_gradient = backward && problem.bias_gradient;
  return config;
}

/// The packets that cover a row at its worst phase.
int packets_of_row(const RowsConfig& config, int width) {
  const int columns = config.packet_columns();
  return ceil_div(max(width, 1) + columns - std::gcd(width, columns), columns);
}

/// Roughly the registers that a thread takes, as ptxas reports them.
int registers_of(const RowsConfig& config, int packets, bool stays, const DeviceLimits& limits) {
  const int columns = config.packet_columns();
  const auto words = [&](bool present, Scalar type) {
    return present ? columns * bytes_of(type) / 4 : 0;
  };
  const int parameters =
      words(config.has_weight, config.weight_type) + words(config.has_bias, config.bias_type);
  // For GPUs after Hopper, NVRTC 13.0 holds more of a tile unpacked.
  const int margin = limits.architecture > kFirstWithClusters ? 8 * (packets + 1) : 0;
  const int fixed = margin + (stays && (config.varlen || config.from_output) ? 40 : 32);
  switch (config.kernel) {
    case RowKernel::norm_forward:
      return fixed + packets * (stays ? 10 + parameters : 6 + parameters / 4);
    case RowKernel::norm_backward:
      return fixed + packets * ((config.sums_columns() ? 4 : 2) * columns + parameters);
    default:
      return fixed + (packets - 1) * 8;
  }
}

/// Rounds up to a number of threads that a team can have, with four steps to an octave.
int round_lanes(int lanes) {
  const auto power = static_cast<int>(std::bit_ceil<unsigned>(lanes));
  return lanes <= kWarp ? power : round_up(lanes, max(power / 8, kWarp));
}

/// The fewest lanes for a short row. Fewer make stores narrow, and more make the exchange long.
int least_lanes(const RowsConfig& config) {
  if (!config.varlen) return 4;
  return config.keeps_columns() ? 8 : 16;
}

/// A family of tilings.
struct Style {
  bool stays = false;  ///< A team takes row after row, and fetches ahead.
  int most_packets = 4;
  int most_lanes = 256;
  bool clusters = true;
  int resident_threads = 1024;  ///< Wanted on a multiprocessor.
};

/// The styles to try, best first.
std::vector<Style> styles_of(const RowsConfig& config) {
  if (config.sums_columns()) {
    // The edges of ragged rows take more instructions, and so more warps to issue them.
    const int threads = config.varlen ? 384 : 256;
    return {{.stays = true, .most_lanes = threads, .resident_threads = threads},
            {.stays = true, .most_packets = 6, .resident_threads = 256}};
  }
  const Style one_block{.most_lanes = 512, .clusters = false};
  const Style widest{.stays = true, .most_packets = 10, .most_lanes = 512, .resident_threads = 512};
  if (!config.keeps_columns()) return {one_block, {}, {.most_lanes = 512}, widest};
  // Shifting the parameters into a ragged row's phase, or fetching those of a wide row from L2,
  // costs more than a team should pay for a single row.
  const Style keeps_parameters{.stays = true, .resident_threads = 512};
  if (config.varlen) return {keeps_parameters, widest};
  return {one_block, keeps_parameters, widest};
}

/// Fills in how many teams share a block and how many blocks a multiprocessor, and the depth.
RowTiling completed(RowsConfig config, const Style& style, const DeviceLimits& limits) {
  RowTiling& tiling = config.tiling;
  const int shared_block = config.sums_columns() && !config.varlen ? 256 : 128;
  tiling.teams = tiling.lanes > kWarp ? 1 : shared_block / tiling.lanes;
  const int threads = config.threads();

  // Each of a multiprocessor's four schedulers holds whole warps in its own quarter of the
  // registers.
  const int registers = round_up(registers_of(config, tiling.packets, style.stays, limits), 8);
  const int fit = min(kRegisters / 4 / kWarp / registers * 4 * kWarp, kMostThreads) / threads;
  const int resident = style.resident_threads * (tiling.packets < 3 ? 3 : 2) / 2;
  const int wanted = style.stays ? resident / threads : ceil_div(resident, threads);
  tiling.blocks = clamp(min(fit, wanted), 1, kMostBlocks);

  if (style.stays) {
    const int room = limits.shared_bytes_each(tiling.blocks) - config.ring_at();
    int depth = ceil_div(kBytesAhead, tiling.blocks * config.stage_bytes());
    // A few warps alone on a multiprocessor have nothing to do while they wait for their cluster.
    if (config.sums_columns() && tiling.cluster > 1) depth = max(depth, 2);
    tiling.depth = clamp(depth, 1, max(room / config.stage_bytes(), 1));
  }
  return tiling;
}

/// The first style that holds a whole row, in the smallest cluster. Failing all, a tiling for one
/// segment of a row in two passes.
RowTiling choose_tiling(RowsConfig config, int width, const DeviceLimits& limits) {
  const int row_packets = packets_of_row(config, width);
  const std::vector<Style> styles = styles_of(config);
  const auto most_packets = [&](const Style& style) {
    const int budget = min(kRegisters / style.most_lanes / 8 * 8, 255);
    int packets = style.most_packets;
    while (packets > 1 && registers_of(config, packets, style.stays, limits) > budget) --packets;
    return packets;
  };
  // Sums over ragged rows may need a multiple of eight groups. An H100 holds 15 clusters of eight
  // blocks, but 17 of six.
  const int largest_cluster = config.varlen && config.sums_columns() ? 6 : RowsConfig::kMaxCluster;

  RowTiling& tiling = config.tiling;
  for (const Style& style : styles) {
    for (const int cluster : {1, 2, 4, largest_cluster}) {
      if (cluster > 1 && !(style.clusters && limits.architecture >= kFirstWithClusters)) break;
      const int lanes = round_lanes(max(ceil_div(row_packets, cluster * most_packets(style)),
                                        min(row_packets, least_lanes(config))));
      if (lanes > style.most_lanes) continue;
      const int packets = ceil_div(row_packets, cluster * lanes);
      tiling = {.lanes = lanes, .packets = packets, .cluster = cluster};
      tiling = completed(config, style, limits);
      if (config.shared_bytes() <= limits.shared_bytes) return tiling;
    }
  }
  tiling = {.lanes = 256, .packets = most_packets(styles.front())};
  return completed(config, styles.front(), limits);
}

/// Whether to take the rows that share a row of the mask together. That scatters the accesses to x,
/// so it pays only for long rows whose mask would leave L2 between one use and the next.
bool follows_mask(const RowProblem& problem, const DeviceLimits& limits) {
  constexpr int kLeastWidth = 1024;
  const RowMap& order = problem.mask_order;
  return order.axes > 1 && problem.rule.width >= kLeastWidth &&
         order.strides[0] * problem.rule.width > limits.l2_bytes / 8;
}

RowsPlan lay_out(const RowsConfig& config, const RowRule& rule, const DeviceLimits& limits) {
  const RowTiling& tiling = config.tiling;
  const int segments = ceil_div(packets_of_row(config, rule.width), tiling.lanes * tiling.packets);
  RowsPlan plan{.summarise = {}, .main = config, .segments = max(segments, tiling.cluster)};
  if (ceil_div(rule.rows, tiling.teams) * plan.segments > std::numeric_limits<int>::max()) {
    fail(Error::Kind::unsupported, "x has ", rule.rows, " rows of ", rule.width,
         ", which is more than one launch can cover; split it");
  }
  if (segments > tiling.cluster) {
    RowsConfig& summarise = plan.summarise.emplace(config);
    summarise.pass = RowPass::summarise;
    summarise.tiling.depth = 0;
    summarise.weight_gradient = summarise.bias_gradient = false;
    plan.main.pass = RowPass::finish;
    plan.summary_bytes = rule.rows * segments * RowsConfig::kSummaryBytes;
  }
  share_rows(plan, rule, limits.multiprocessors * tiling.blocks / plan.segments);
  return plan;
}

bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// Whether every row lies within its packets as that row of a contiguous tensor would.
bool is_in_phase(const RowTensor& tensor, int width, int columns) {
  bool in_phase = is_aligned(tensor.data, kPacketBytes) && (tensor.column == 1 || width == 1);
  i64 contiguous = width;
  for (int axis = 0; axis < tensor.rows.axes; ++axis) {
    in_phase = in_phase && (tensor.rows.strides[axis] - contiguous) % columns == 0;
    contiguous *= tensor.rows.sizes[axis];
  }
  return in_phase;
}

/// Whether the mask or a parameter can be read in chunks. Ragged kernels align those themselves.
bool reads_in_chunks(const RowTensor& tensor, const RowsConfig& config, int width) {
  if (tensor.column != 1 && width > 1) return false;
  if (config.varlen) return true;
  const int bytes = bytes_of(tensor.type);
  const int chunk = min(config.packet_columns() * bytes, kPacketBytes);
  bool aligned = is_aligned(tensor.data, chunk);
  for (int axis = 0; axis < tensor.rows.axes; ++axis) {
    aligned = aligned && tensor.rows.strides[axis] * bytes % chunk == 0;
  }
  return aligned;
}

}  // namespace

RowsPlan plan_rows(const RowProblem& problem, Direction direction, const DeviceLimits& limits) {
  RowsConfig config = features_of(problem, direction);
  config.tiling = choose_tiling(config, problem.rule.width, limits);
  config.mask_order = config.has_mask && follows_mask(problem, limits);
  return lay_out(config, problem.rule, limits);
}

void share_rows(RowsPlan& plan, const RowRule& rule, int resident) {
  const RowsConfig& config = plan.main;
  const int teams = config.tiling.teams;
  const i64 items = ceil_div(rule.rows, teams);
  plan.groups = StaticSchedule::even(items, items);
  if (config.tiling.depth == 0) return;
  // All the rows of a team must have the same phase.
  const int columns = config.keeps_columns() ? config.packet_columns() : 1;
  const int period = columns / static_cast<int>(std::gcd(i64{teams} * rule.width, columns));
  // Whole waves of groups keep the GPU full, but each group costs a row of sums.
  const int groups = config.sums_columns() ? max(resident / period, 1) * period
                                           : std::lcm(max(resident, 1), period);
  // One multiprocessor that other work holds can take the place of a whole large cluster away.
  const int whole = config.tiling.cluster > 4 ? resident / 2 : resident * 3 / 4;
  plan.groups = tapered_schedule(items, resident, whole, period)
                    .value_or(StaticSchedule::even(items, groups));
  if (config.sums_columns()) plan.sum_bytes = sizeof(float) * plan.groups.blocks() * rule.width;
}

RowsConfig fit_to_layout(RowsConfig config, const RowRule& rule, const RowOperands& operands) {
  const auto scattered = [&](const RowTensor& tensor) {
    config.uneven = config.uneven || tensor.rows.axes > 1;
    return !is_in_phase(tensor, rule.width, config.packet_columns());
  };
  const auto scattered_side = [&](bool used, const RowTensor& tensor) {
    return used && !reads_in_chunks(tensor, config, rule.width);
  };
  config.scattered = {.values = scattered(operands.values),
                      .dy = config.backward() && scattered(operands.dy),
                      .result = config.pass != RowPass::summarise && scattered(operands.result),
                      .side = scattered_side(config.has_mask, operands.mask) ||
                              scattered_side(config.has_weight, operands.weight) ||
                              scattered_side(config.has_bias, operands.bias)};
  return config;
}

std::string describe(const RowsPlan& plan) {
  const RowTiling& tiling = plan.main.tiling;
  std::ostringstream text;
  text << tiling.lanes << " threads of " << tiling.packets << " x " << kPacketBytes << " bytes";
  if (plan.summarise) {
    text << " in each of " << plan.segments << " blocks to a row, in two passes";
  } else if (tiling.cluster > 1) {
    text << " in each of a cluster of " << tiling.cluster << " blocks to a row";
  } else {
    text << " to a row, " << tiling.teams << " to a block";
  }
  if (tiling.depth > 0) {
    text << "; " << plan.groups.blocks() * plan.segments << " blocks stay and fetch "
         << tiling.depth << " ahead";
  }
  if (plan.main.mask_order) text << "; rows that share a mask run together";
  return text.str();
}

}  // namespace rapt::cuda
