// The vectorised steps of building a block mask: those that evaluate its function.
#pragma once

#include <array>

#include "core/mask_problem.hpp"
#include "cpu/isa.hpp"

namespace rapt::cpu {

/// The outcomes of a mask function in one entry: a word for each query, and in it a bit for each
/// key.
struct EntryOutcomes {
  std::array<u64, SparseMask::kSide> shown{};
  std::array<u64, SparseMask::kSide> bad{};
};

/// Writes the summary of one row or column of entries.
template <Isa>
void summarise_entry(const MaskProblem& problem, i64 matrix, MaskSide side, int entry);

template <Isa>
EntryOutcomes evaluate_entry(const MaskProblem& problem, i64 matrix, Range queries, Range keys);

}  // namespace rapt::cpu
