// A case is a line of words, such as "bf16 d=128 causal dropout", that stands for one call.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/problem.hpp"
#include "cuda/launch/trace.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

/// One GPU of each architecture, by the name of its compiler target.
std::map<std::string, DeviceLimits> cards();

/// Every head size class, type and option, alone and in the combinations that strain registers.
std::vector<std::string> covering_set();

/// Throws for a word that it does not know.
Problem attention_problem(const std::string& line);

std::string explain(const std::string& line, const DeviceLimits& limits);

/// The kernels that the planner chooses for a case. Throws for a word it does not know.
std::vector<OwnedSpec> kernels_of(const std::string& line, const DeviceLimits& limits);

}  // namespace rapt::cuda
