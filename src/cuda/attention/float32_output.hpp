// A float32 output from 16-bit inputs.
//
// The main kernels write a 16-bit output and its residual to the workspace, as they would for
// backward, and a last kernel joins the two.
#pragma once

#include "core/problem.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/launch/call.hpp"

namespace rapt::cuda {

class Float32Output {
 public:
  /// Points `results` at the workspace.
  Float32Output(Call& call, Scalar rounded_type, const Strided& out, const Shape& shape,
                RowResults& results)
      : call_(call) {
    Shape padded = shape;
    padded.columns = round_up(shape.columns, WidenConfig::kColumns);
    results.out = contiguous(call.take<u16>(padded.elements()), padded, rounded_type);
    results.residual = contiguous(call.take<u8>(padded.elements()), padded, Scalar::boolean);
    params_ = {results.out, results.residual, out, shape};
    blocks_ = ceil_div(padded.elements(), WidenConfig::kColumns * WidenConfig::kThreads);
  }

  void write() const { call_.launch(WidenConfig{params_.rounded.type}, params_, blocks_); }

 private:
  Call& call_;
  WidenParams params_;
  i64 blocks_ = 0;
};

}  // namespace rapt::cuda
