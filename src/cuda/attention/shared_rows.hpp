// A pass that reads each row once if v is a view of k, which only a call can show.
#pragma once

#include <optional>
#include <ostream>

#include "cuda/families/family.hpp"

namespace rapt::cuda {

/// Two plans for the same forward or backward pass, each with `launch` and `describe`. A dry run
/// traces both, so that the workspace and warming cover either.
template <class Apart, class Shared = Apart>
struct ApartOrShared {
  Apart apart;
  std::optional<Shared> shared{};  ///< For values that are the first columns of the keys.

  void launch(const auto& pass) const {
    if (shared && pass.call.is_dry_run()) {
      const Workspace::Mark mark = pass.call.mark();
      shared->launch(pass);
      pass.call.give_back(mark);
    } else if (shared && is_first_columns(pass.problem, pass.inputs.v(), pass.inputs.k())) {
      shared->launch(pass);
      return;
    }
    apart.launch(pass);
  }

  void describe(std::ostream& text, const Problem& problem) const {
    apart.describe(text, problem);
    if (!shared) return;
    text << "\nor, if v is a view of k, which is then read once:";
    shared->describe(text, problem);
  }
};

}  // namespace rapt::cuda
