#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/limits.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

enum class Spills : u8 { fail, allowed };

/// Why a kernel would run slowly on a card, or not at all, judged from the report of `ptxas -v`.
std::vector<std::string> faults_of(const KernelSpec& spec, const std::string& log,
                                   const DeviceLimits& limits, Spills spills);

/// The number before `unit`, as in "168 registers", summed over the report.
int reported(const std::string& log, const std::string& unit);

}  // namespace rapt::cuda
