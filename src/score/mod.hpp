#pragma once

#include <rapt/score.hpp>

#include "score/expression.hpp"

namespace rapt::score {

/// A caller's function of `score`, as a float. Throws if its code is malformed.
Expression apply(const ScoreMod& mod, const Expression& score, const Problem& problem);

}  // namespace rapt::score
