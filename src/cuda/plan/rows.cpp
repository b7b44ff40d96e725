#include "cuda/plan/rows.hpp"

#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>
#include <sstream>

#include "core/check.hpp"

namespace rapt::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kRegisters = 65536;  ///< Of a multiprocessor.
constexpr int kFirstWithClusters = 90;
/// The driver takes this much shared memory for each block.
constexpr int kReservedSharedBytes = 1024;

/// Everything about a kernel but its tiling.
RowsConfig features_of(const RowProblem& problem, Direction direction) {
  const bool backward = direction == Direction::backward;
  RowsConfig config;
  config.type = problem.type;
  config.ragged = problem.rule.width % config.packet_columns() != 0;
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
  return ceil_div(greater(width, 1) + columns - std::gcd(width, columns), columns);
}

/// The registers that a thread needs for each packet that it holds.
int registers_per_packet(const RowsConfig& config, bool stays) {
  const int columns = config.packet_columns();
  const auto parameter = [&](bool present, Scalar type) {
    return present && (stays || config.backward()) ? columns * bytes_of(type) / 4 : 0;
  };
  return 8 + parameter(config.has_weight, config.weight_type) +
         parameter(config.has_bias, config.bias_type) + (config.sums_columns() ? 2 * columns : 0);
}

RowTiling choose_tiling(const RowsConfig& config, int width, const DeviceLimits& limits) {
  constexpr int kOverhead = 32;
  const int row_packets = packets_of_row(config, width);
  const int max_cluster = limits.architecture >= kFirstWithClusters ? RowsConfig::kMaxCluster : 1;
  const bool stays = config.sums_columns();
  const int cost = registers_per_packet(config, stays);
  const int registers = stays ? 128 : 64;
  const int most = clamped((registers - kOverhead) / cost, 1, 4);

  const int wanted = static_cast<int>(
      std::bit_ceil<unsigned>(greater(ceil_div(row_packets, most), lesser(row_packets, 4))));
  RowTiling tiling;
  tiling.cluster = clamped(wanted / (stays ? 512 : 256), 1, max_cluster);
  tiling.lanes = wanted / tiling.cluster;
  if (tiling.lanes > (stays ? 512 : 1024)) {
    tiling.cluster = 1;
    tiling.lanes = 256;
    tiling.packets = most;
  } else {
    tiling.packets = ceil_div(row_packets, wanted);
  }
  tiling.teams = tiling.lanes > kWarp ? 1 : (stays ? 256 : 128) / tiling.lanes;
  const int threads = tiling.lanes * tiling.teams;
  tiling.blocks = greater(kRegisters / registers / threads, 1);
  if (stays) {
    RowsConfig sized = config;
    sized.tiling = tiling;
    const int room = (limits.shared_bytes + kReservedSharedBytes) / tiling.blocks -
                     kReservedSharedBytes - sized.ring_at();
    tiling.depth = clamped(room / sized.stage_bytes(), 1, 2);
  }
  return tiling;
}

RowsPlan lay_out(const RowsConfig& config, const RowRule& rule, const DeviceLimits& limits) {
  const RowTiling& tiling = config.tiling;
  const int segments = ceil_div(packets_of_row(config, rule.width), tiling.lanes * tiling.packets);
  RowsPlan plan{.summarise = {}, .main = config, .segments = greater(segments, tiling.cluster)};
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
  plan.groups = groups_of(config, rule, limits.multiprocessors * tiling.blocks / plan.segments);
  if (config.sums_columns()) plan.sum_bytes = sizeof(float) * plan.groups * rule.width;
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
  if (config.ragged) return true;
  const int bytes = bytes_of(tensor.type);
  const int chunk = lesser(config.packet_columns() * bytes, kPacketBytes);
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
  config.mask_order = config.has_mask && problem.mask_order.axes > 1 && problem.rule.width > 4096;
  return lay_out(config, problem.rule, limits);
}

int groups_of(const RowsConfig& config, const RowRule& rule, int resident) {
  const int teams = config.tiling.teams;
  const i64 one_row_each = ceil_div(rule.rows, teams);
  if (config.tiling.depth == 0) return static_cast<int>(one_row_each);
  // A team's rows are `groups * teams` apart, and must all have the same phase.
  const int columns = config.packet_columns();
  const int multiple = columns / static_cast<int>(std::gcd(i64{teams} * rule.width, columns));
  return static_cast<int>(lesser<i64>(one_row_each, greater(resident / multiple, 1) * multiple));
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
    text << "; " << plan.groups * plan.segments << " blocks stay and fetch " << tiling.depth
         << " ahead";
  }
  if (plan.main.mask_order) text << "; rows that share a mask run together";
  return text.str();
}

}  // namespace rapt::cuda
