// How `rotary` runs on a GPU: pure functions of the call and the device's limits.
#pragma once

#include <cstdint>

#include "core/rotary_backend.hpp"
#include "cuda/plan/rows.hpp"

namespace rapt::cuda {

inline RowsPlan plan_rotary(const RotaryProblem& problem, const DeviceLimits& limits) {
  RowsConfig config;
  config.kernel = problem.norm_backward ? RowKernel::rotary_norm_backward : RowKernel::rotary;
  config.type = problem.type;
  config.rotary = {.table_type = problem.table_type,
                   .normalises = problem.normalises,
                   .interleaved = problem.interleaved};
  config.has_weight = problem.weight.has_value();
  config.weight_type = problem.weight.value_or(Scalar::float32);
  config.weight_gradient = problem.weight_gradient;
  return plan_rows(config, problem.rule, limits);
}

/// Whether each run of `count` angles that starts at a multiple of it is aligned and contiguous.
inline bool reads_in_chunks(const SequenceTensor& table, int count) {
  const int elements = min(count, kVectorBytes / bytes_of(table.type));
  i64 strides = table.step;
  for (int axis = 0; axis < table.rows.axes; ++axis) strides |= table.rows.strides[axis];
  return table.column == 1 && strides % elements == 0 &&
         reinterpret_cast<std::uintptr_t>(table.data) % (elements * bytes_of(table.type)) == 0;
}

/// The planned `config`, adapted to the number of pairs and to where the tensors lie.
inline RowsConfig fit_to_call(RowsConfig config, const RotaryCall& call,
                              const DeviceLimits& limits) {
  const RotaryTables& tables = call.tables;
  RotaryFeatures& rotary = config.rotary;
  const int columns = config.vector_columns();
  const int stride = config.tiling.row_threads * columns;
  const int misalignment = config.unaligned ? columns - 1 : 0;
  rotary.turning_vectors = static_cast<u8>(
      min(ceil_div(2 * tables.pairs + misalignment, stride), config.tiling.vectors));

  const int angles = rotary.interleaved ? columns / 2 : columns;
  if (!config.unaligned && tables.pairs > 0 && tables.pairs % angles == 0) {
    const bool holds = rotary.interleaved || tables.pairs % stride == 0;
    rotary.partners = holds ? PartnerSource::registers : PartnerSource::vectors;
    rotary.tables_in_chunks =
        reads_in_chunks(tables.cos, angles) && reads_in_chunks(tables.sin, angles);
  }
  if (!config.backward()) config.tiling = retune_occupancy(config, limits);
  return fit_to_layout(config, call.problem.rule, call.operands);
}

}  // namespace rapt::cuda
