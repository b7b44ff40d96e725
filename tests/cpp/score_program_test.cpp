// Score programs other than the built-in ones, against the plain formula in double precision.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "core/backend.hpp"
#include "core/signature.hpp"
#include "score/expression.hpp"

namespace rapt {
namespace {

constexpr int kHeads = 3;
constexpr int kQueries = 7;
constexpr int kKeys = 70;
constexpr int kDim = 4;
constexpr double kScale = 0.4;

// Each is written once, for doubles and for expressions. Together they use every operation.

template <class T>
T before_bias(T score, T distance, T gain, T three) {
  using std::tanh;
  return tanh(score * gain / three) * three + distance * gain / three / three / three;
}

template <class T>
T after_bias(T score, T distance, T decay, T three) {
  using std::abs;
  return score * three / (three + abs(score - three * three)) - decay * abs(distance) / three;
}

enum Tensor : u8 { kQ, kK, kV, kBias, kGain, kDecay, kDout, kTensors };
using Values = std::array<std::vector<float>, kTensors>;

/// The dot product of the output with `kDout`. The bias has one value for each head and query.
double plain_loss(const Values& x) {
  double loss = 0;
  for (int row = 0; row < kHeads * kQueries; ++row) {
    const int head = row / kQueries;
    double sum = 0;
    double weighted = 0;
    for (int key = 0; key < kKeys; ++key) {
      double product = 0;
      double dp = 0;
      for (int i = 0; i < kDim; ++i) {
        product += double{x[kQ][row * kDim + i]} * x[kK][key * kDim + i];
        dp += double{x[kDout][row * kDim + i]} * x[kV][key * kDim + i];
      }
      const double distance = row % kQueries + kKeys - kQueries - key;
      const double biased =
          before_bias<double>(product * kScale, distance, x[kGain][head], 3) + x[kBias][row];
      const double probability = std::exp(after_bias<double>(biased, distance, x[kDecay][head], 3));
      sum += probability;
      weighted += probability * dp;
    }
    loss += weighted / sum;
  }
  return loss;
}

void set_program(Problem& problem) {
  score::Graph before(kScale);
  score::Graph after(std::nullopt);
  std::vector<float> scalars;
  problem.program = {before.function(before_bias(before.score(), before.distance(),
                                                 before.captured(0), before.scalar(3)),
                                     scalars),
                     after.function(after_bias(after.score(), after.distance(), after.captured(1),
                                               after.scalar(3)),
                                    scalars)};
  std::ranges::copy(scalars, std::begin(problem.score.scalars));
  problem.captured.fill(BiasSpec{.shape = {.heads = kHeads}, .gradient = true});
}

/// Returns the gradients, with the output in place of `kDout`.
Values run_on_cpu(Values& x) {
  Values result = x;
  const auto view = [](std::vector<float>& values, const Extents& shape) {
    return View{values.data(), DType::float32, shape};
  };
  const Extents queries{1, kHeads, kQueries, kDim};
  const Extents keys{1, 1, kKeys, kDim};
  const Extents rows{1, kHeads, kQueries, 1};
  const AttentionInputs inputs{.q = view(x[kQ], queries),
                               .k = view(x[kK], keys),
                               .v = view(x[kV], keys),
                               .bias = view(x[kBias], rows)};
  Signature signature(
      inputs, {.layout = Layout::bhsd, .scale = kScale, .training = true, .bias_gradient = true});
  Problem problem = signature.problem;
  set_program(problem);
  const auto backend = cpu::plan_attention(problem);
  std::vector<double> saved(backend->saved_bytes());
  const AttentionOutputs outputs{.out = view(result[kDout], queries),
                                 .saved = {saved.data(), saved.size()}};
  const auto per_head = [](std::vector<float>& values) {
    return contiguous(values.data(), {.heads = kHeads}, Scalar::float32);
  };
  Operands operands = signature.operands(inputs, outputs, true);
  operands.captured = {per_head(x[kGain]), per_head(x[kDecay])};
  backend->forward(operands, {});
  GradientOperands gradients = signature.operands({.dout = view(x[kDout], queries),
                                                   .dq = view(result[kQ], queries),
                                                   .dk = view(result[kK], keys),
                                                   .dv = view(result[kV], keys),
                                                   .dbias = view(result[kBias], rows)});
  gradients.dcaptured = {per_head(result[kGain]), per_head(result[kDecay])};
  backend->backward(operands, gradients, {});
  return result;
}

TEST(ScoreProgram, GivesTheOutputAndEveryGradientOfThePlainFormula) {
  constexpr std::array kSizes{kHeads * kQueries * kDim, kKeys * kDim, kKeys * kDim,
                              kHeads * kQueries,        kHeads,       kHeads,
                              kHeads * kQueries * kDim};
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<float> uniform(-1, 1);
  Values x;
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    x[tensor].resize(kSizes[tensor]);
    std::ranges::generate(x[tensor], [&] { return uniform(generator); });
  }
  const Values found = run_on_cpu(x);

  // The loss is linear in dO, so its derivative by that is the output.
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    for (std::size_t i = 0; i < x[tensor].size(); ++i) {
      Values up = x;
      Values down = x;
      const double step = double{up[tensor][i] += 0x1p-12F} - (down[tensor][i] -= 0x1p-12F);
      const double wanted = (plain_loss(up) - plain_loss(down)) / step;
      ASSERT_NEAR(found[tensor][i], wanted, 1e-6 + 1e-4 * std::abs(wanted))
          << "tensor " << tensor << ", element " << i;
    }
  }
}

/// Kernels are compiled for a program's nodes, so those must not depend on any value.
TEST(ScoreProgram, HasTheSameNodesForAllScalars) {
  const auto capped = [](double scale, double value) {
    score::Graph graph(scale);
    std::vector<float> scalars;
    const score::Expression cap = graph.scalar(value);
    const ScoreFunction function = graph.function(tanh(graph.score() / cap) * cap, scalars);
    EXPECT_EQ(scalars, (std::vector{static_cast<float>(scale / value), static_cast<float>(value)}));
    return std::bit_cast<std::array<u8, sizeof(function)>>(function);
  };
  EXPECT_EQ(capped(1, 1), capped(0.125, 32));
  EXPECT_EQ(capped(0, 1), capped(2, 2));
}

TEST(ScoreProgram, KnowsWhenItsDerivativeIsOne) {
  score::Graph graph(std::nullopt);
  std::vector<float> scalars;
  const score::Expression score = graph.score();
  EXPECT_TRUE(graph.function(score, scalars).is_identity());
  EXPECT_TRUE(graph.function(score - tanh(graph.distance()), scalars).has_unit_derivative());
  EXPECT_FALSE(graph.function(score * graph.scalar(1), scalars).has_unit_derivative());
}

}  // namespace
}  // namespace rapt
