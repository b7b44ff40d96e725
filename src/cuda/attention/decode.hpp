// The launches that read a cache for a few queries.
#pragma once

#include "cuda/attention/inputs.hpp"
#include "cuda/plan/decode.hpp"

namespace rapt::cuda {

void run_decode(Call& call, const Problem& problem, const DecodeChoice& choice,
                const Operands& operands, const Inputs& inputs, const RowResults& results);

}  // namespace rapt::cuda
