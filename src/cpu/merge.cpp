// Merging partial results on the CPU: each row is converted to floats, and summed there.
#include <algorithm>

#include "core/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/rows.hpp"
#include "cpu/scratch.hpp"
#include "rules/floats.hpp"
#include "rules/residual.hpp"

namespace rapt::cpu {
namespace {

/// Calls `visit.operator()<kType>(bytes)` with a row's residual, if the output has one.
void visit_residual(const MergeRow& row, const MergeTensors& tensors, auto visit) {
  if (!tensors.residual.present) return;
  u8* const bytes = tensors.residual.at<u8>(row.offset(tensors.residual));
  if (tensors.out.type == Scalar::float16) return visit.template operator()<Scalar::float16>(bytes);
  visit.template operator()<Scalar::bfloat16>(bytes);
}

void restore(const MergeRow& row, const MergeTensors& tensors, float* values, int columns) {
  visit_residual(row, tensors, [=]<Scalar kType>(const u8* bytes) {
#pragma omp simd
    for (int i = 0; i < columns; ++i) values[i] = with_callers_residual<kType>(values[i], bytes[i]);
  });
}

void store_residual(const MergeRow& row, const MergeTensors& tensors, const float* values,
                    int columns) {
  visit_residual(row, tensors, [=]<Scalar kType>(u8* bytes) {
#pragma omp simd
    for (int i = 0; i < columns; ++i) {
      bytes[i] = static_cast<u8>(residual_in_third_byte<kType>(bits_from_float(values[i])) >> 16);
    }
  });
}

}  // namespace

void merge(const Merge& merge, std::span<const MergeTensors> partials, const Context& context) {
  constexpr i64 kRowsPerTask = 64;
  const RowKernels kernels = row_kernels();
  const int columns = merge.shape.columns;
  const int threads = thread_count(context, 4.0 * merge.shape.elements() * merge.partials);
  const Scratch scratch(2 * threads, columns);
  parallel_for(ceil_div(merge.rows(), kRowsPerTask), threads, [&](i64 task, int thread) {
    float* const merged = scratch[2 * thread];  // The row of `out`, or in backward, of `dout`.
    float* const values = scratch[2 * thread + 1];
    const i64 end = min((task + 1) * kRowsPerTask, merge.rows());
    for (i64 index = task * kRowsPerTask; index < end; ++index) {
      const MergeRow row(merge, partials.data(), index);
      const auto row_of = [&](const Strided& x) { return Elements::of(x, row.offset(x), columns); };
      if (merge.backward) {
        kernels.load_floats(row_of(merge.merged.dout), merged);
        row.backward(true, [&](const MergeTensors& partial, float weight) {
          kernels.load_floats(row_of(partial.out), values);
          restore(row, partial, values, columns);
          float dot = 0;
#pragma omp simd reduction(+ : dot)
          for (int column = 0; column < columns; ++column) {
            dot += merged[column] * values[column];
            values[column] = weight * merged[column];
          }
          kernels.store_floats(values, row_of(partial.dout));
          return dot;
        });
        continue;
      }
      std::fill_n(merged, columns, 0.0F);
      for (int i = 0; i < merge.partials; ++i) {
        kernels.load_floats(row_of(partials[i].out), values);
        restore(row, partials[i], values, columns);
        const float weight = row.weight(i);
        for (int column = 0; column < columns; ++column) merged[column] += weight * values[column];
      }
      kernels.store_floats(merged, row_of(merge.merged.out));
      store_residual(row, merge.merged, merged, columns);
      row.store_lse();
    }
  });
}

}  // namespace rapt::cpu
