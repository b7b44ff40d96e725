#include "cuda/attention/plan.hpp"

#include <algorithm>
#include <array>

#include "core/check.hpp"

// Each name is the namespace of a folder in cuda/families.
#define RAPT_FAMILIES(each)                                                                       \
  each(decode) each(short_keys) each(hopper) each(latent) each(wide) each(float32) each(portable) \
      each(chosen)

namespace rapt::cuda {

#define RAPT_DECLARE(name)     \
  namespace name {             \
  extern const Family kFamily; \
  }
RAPT_FAMILIES(RAPT_DECLARE)

namespace {

#define RAPT_ADDRESS(name) &name::kFamily,
constexpr std::array kFamilies{RAPT_FAMILIES(RAPT_ADDRESS)};

/// The cheapest offer, and if that takes only some sequences, the cheapest for the rest.
template <class AnOffer>
std::vector<AnOffer> choose(std::optional<AnOffer> (*Family::*pass)(const Request&),
                            Request request) {
  std::vector<AnOffer> chosen;
  do {
    std::optional<AnOffer> best;
    for (const Family* family : kFamilies) {
      if (request.problem.chosen && !family->takes_key_indices) continue;
      auto offer = family->*pass != nullptr ? (family->*pass)(request) : std::nullopt;
      if (!offer || (offer->only && request.taken)) continue;
      offer->family = family->name;
      if (!best || offer->cost < best->cost) best = std::move(offer);
    }
    // The portable family takes every problem without lists.
    if (!best) fail(Error::Kind::unsupported, "key_indices is given, but no GPU kernel takes it");
    chosen.push_back(std::move(*best));
    request.taken = chosen.back().only;
  } while (request.taken);
  return chosen;
}

Scheme plan_scheme(const Problem& problem, const DeviceLimits& limits, int terms) {
  // Scores from fp8 GEMMs are as coarse as their LSE.
  Scheme scheme{
      terms, choose(&Family::forward, {problem, limits, terms,
                                       problem.max_scores && problem.type == Scalar::float8_e4m3})};
  if (problem.type == Scalar::float8_e4m3 && !problem.max_scores) {
    scheme.forward_with_lse = choose(&Family::forward, {problem, limits, terms, true});
  }
  if (!problem.training) return scheme;
  Problem backward = problem;
  backward.max_scores = false;  // It would only make other configurations of the same kernels.
  scheme.backward = choose(&Family::backward, {backward, limits, terms});
  return scheme;
}

}  // namespace

Schemes plan_schemes(const Problem& problem, const DeviceLimits& limits) {
  // Which scheme runs depends on every value in the batch, so repeatable bits need the one that
  // can take them all. The kernels for chosen keys read float32 as it is.
  const bool has_terms = problem.type == Scalar::float32 && !problem.chosen;
  const int terms = !has_terms ? 1 : problem.deterministic ? 3 : 2;
  Schemes schemes;
  schemes.push_back(plan_scheme(problem, limits, terms));
  Scheme& first = schemes.front();
  if (!problem.training && std::ranges::none_of(first.forward, &ForwardOffer::needs_terms))
    first.terms = 1;
  if (first.terms == 2) schemes.push_back(plan_scheme(problem, limits, 3));
  return schemes;
}

}  // namespace rapt::cuda
