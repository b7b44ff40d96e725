// Score programs other than the built-in ones, against the plain formula in double precision.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "core/backend.hpp"
#include "core/signature.hpp"
#include "rules/scatter_sum.hpp"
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
  score::Graph::finish(
      before_bias(before.score(), before.distance(), before.captured(0), before.scalar(3)),
      after_bias(after.score(), after.distance(), after.captured(1), after.scalar(3)), problem);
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
  operands.scalars = problem.score;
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
    const View x{.shape = {1, 1, 1, 8}};
    const Problem problem = Signature({x, x, x}, {.scale = scale, .softcap = value}).problem;
    EXPECT_EQ(problem.score.at<float>(0), static_cast<float>(scale / value));
    EXPECT_EQ(problem.score.at<float>(1), static_cast<float>(value));
    return std::bit_cast<std::array<u8, sizeof(ScoreProgram)>>(problem.program);
  };
  EXPECT_EQ(capped(1, 1), capped(0.125, 32));
  EXPECT_EQ(capped(0, 1), capped(2, 2));
}

TEST(ScoreProgram, HasAUnitDerivativeOnlyIfItAddsATermWithoutTheScore) {
  const auto after_bias = [](const mod::Value& result) {
    const View x{.shape = {1, 1, 1, 8}};
    return Signature({x, x, x}, {.score_mod = compile(result)}).problem.program.after_bias;
  };
  const mod::Value score = mod::score();
  EXPECT_TRUE(after_bias(score).is_identity());
  EXPECT_TRUE(after_bias(score - tanh(mod::key())).has_unit_derivative());
  EXPECT_FALSE(after_bias(score * 1.0).has_unit_derivative());
  // Kernels subtract the LSE before a function that only adds, which this one would notice.
  EXPECT_FALSE(after_bias(score + (score > 0)).has_unit_derivative());
}

TEST(ScoreMod, ReadsAStridedTableAndGivesItsGradient) {
  std::array<float, 2> zeros{};
  std::array<float, 2> values{0, 1};
  std::array<float, 3> table{std::log(3.0F), -1, 0};  // Every other element is used.
  std::array<float, 2> dtable{};
  std::array<float, 2> dk{};
  std::array<float, 2> dv{};
  float out = 0;
  float dout = 1;
  float dq = 0;
  const auto rows = [](float* data, int count) {
    return View{data, DType::float32, {1, count, 1, 1}};
  };
  const AttentionInputs inputs{.q = rows(zeros.data(), 1),
                               .k = rows(zeros.data(), 2),
                               .v = rows(values.data(), 2),
                               .score_tensors = {View{table.data(), DType::float32, {2}, {2}}}};
  const AttentionPlan plan(inputs,
                           {.training = true,
                            .score_mod = compile(mod::score() + mod::load(0, {-1 - mod::key()})),
                            .score_tensor_gradients = {true}});
  alignas(16) std::array<char, 64> saved{};
  const AttentionOutputs outputs{.out = rows(&out, 1), .saved = {saved.data(), saved.size()}};
  plan.forward(inputs, outputs);
  plan.backward(inputs, outputs,
                {.dout = rows(&dout, 1),
                 .dq = rows(&dq, 1),
                 .dk = rows(dk.data(), 2),
                 .dv = rows(dv.data(), 2),
                 .dscore_tensors = {View{dtable.data(), DType::float32, {2}}}});
  EXPECT_NEAR(out, 0.75, 1e-6);
  EXPECT_NEAR(dtable[0], 3.0 / 16, 1e-6);
  EXPECT_NEAR(dtable[1], -3.0 / 16, 1e-6);
}

TEST(ScoreMod, RefusesMalformedCode) {
  const View x{.shape = {1, 1, 1, 8}};
  for (const char* code : {"add 0 1", "score;add 0", "score;tanh x", "int", "load 0", "load 99",
                           "load", "score;;score", " ", "score;tanh -1"}) {
    EXPECT_THROW(AttentionPlan({x, x, x}, {.score_mod = {code}}), Error) << code;
  }
}

TEST(ScatterSum, AddsUpItsCopies) {
  constexpr int kCopies = 4;
  constexpr int kPitch = 2 * ScatterSum::words(true);
  for (const bool exact : {false, true}) {
    std::array<u64, std::size_t{kCopies} * kPitch> words{};
    const ScatterSum sum{words.data(), exact, kCopies, kPitch};
    for (u32 number = 0; number < 7; ++number) {
      sum.copy(number).add(1, static_cast<float>(number) - 2.5F,
                           [](auto* to, auto value) { *to += value; });
    }
    EXPECT_EQ(sum.total(0), 0);
    EXPECT_EQ(sum.total(1), 3.5F);
  }
}

TEST(ScatterSum, IsExactOverTheWholeRangeOfFloats) {
  std::array<u64, ScatterSum::words(true)> words{};
  const ScatterSum sum{words.data(), true};
  const auto add = [&](float term) {
    sum.add(0, term, [](auto* to, auto value) { *to += value; });
  };
  for (const float term : {3e38F, 0x1p-149F, -1.5F, -3e38F, 0x1.8p-140F, 1.5F}) add(term);
  EXPECT_EQ(sum.total(0), 0x1p-149F + 0x1.8p-140F);
  add(kInfinity);
  EXPECT_TRUE(std::isnan(sum.total(0)));
}

}  // namespace
}  // namespace rapt
