// The interface between the planner and a family of attention kernels.
//
// A family is a folder with its kernels, their configurations, and a `family.cpp` that defines
// `kFamily`. The planner asks every family what it offers for a problem, and takes the cheapest.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <string>

#include "cuda/attention/inputs.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

/// Some of the sequences of a varlen batch, chosen by their lengths on the device.
struct Subset {
  int most_queries = 0;    ///< If not 0, those with up to this many queries.
  LengthLimits lengths{};  ///< Or those within these limits.
};

struct Request {
  const Problem& problem;
  const DeviceLimits& limits;
  int terms = 1;                  ///< The 16-bit terms of each input: see kernels/tiles/hi_lo.cuh.
  bool needs_lse = false;         ///< Rules out fp8 GEMMs, whose sums are too coarse for an LSE.
  std::optional<Subset> taken{};  ///< By a cheaper family. The offer has to cover all the rest.
};

/// What a family's forward launches are given. Every tensor has a layout that kernels can use.
struct ForwardCall {
  Call& call;
  const Problem& problem;
  const Operands& operands;
  Inputs& inputs;
  RowResults results;
};

struct BackwardCall : ForwardCall {
  GradientOperands gradients;
  /// These replace `results` if only dO needs float32's wide-range scheme.
  std::optional<RowResults> repeated{};
  bool sums_key_gradients = false;  ///< Of the caller's tensors, which staging may have replaced.
};

/// A family's plan for one pass. It holds no reference to the request.
template <class Arguments>
struct Offer {
  /// `pass` has the members `launch` and `describe`.
  template <class Pass>
  Offer(double cost, Pass pass, std::function<std::string()> title)
      : cost(cost), title(std::move(title)) {
    const auto shared = std::make_shared<const Pass>(std::move(pass));
    launch = [shared](const Arguments& arguments) { shared->launch(arguments); };
    describe = [shared](auto& text, const auto& problem) { shared->describe(text, problem); };
  }

  /// Its time over that of the portable kernels. This only has to rank the families that take a
  /// problem, so it is a typical ratio, not an estimate for the problem.
  double cost;
  const char* family = "";       ///< Its name, which the planner fills in.
  std::optional<Subset> only{};  ///< Set if it leaves the other sequences to another family.
  bool reads_saved = true;       ///< For backward.
  bool needs_terms = true;       ///< Otherwise it reads float32 as it is.
  std::function<void(const Arguments&)> launch;
  /// For `explain`: which kernels these are and why, and then a line for each, after a newline.
  std::function<std::string()> title;
  std::function<void(std::ostream&, const Problem&)> describe;
};

using ForwardOffer = Offer<ForwardCall>;
using BackwardOffer = Offer<BackwardCall>;

/// Each function is pure, and returns nothing for a problem that the family does not take.
struct Family {
  const char* name;
  std::optional<ForwardOffer> (*forward)(const Request&) = nullptr;
  std::optional<BackwardOffer> (*backward)(const Request&) = nullptr;
  bool takes_key_indices = false;  ///< Otherwise it is not asked about `Problem::chosen`.
};

}  // namespace rapt::cuda
