#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>

namespace {

using Row = std::span<const float>;

double dot(Row a, Row b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus{},
                               [](double x, double y) { return x * y; });
}

/// Adds `weight` times `terms` to row `row` of `sum`. `size` is the weight before cancellation.
void add(Expected& sum, std::size_t row, double weight, double size, Row terms) {
  double* values = &sum.values[row * terms.size()];
  double* squares = &sum.squares[row * terms.size()];
  for (std::size_t column = 0; column < terms.size(); ++column) {
    const double term = terms[column];
    values[column] += weight * term;
    squares[column] += size * size * term * term;
  }
}

/// Rows are numbered over (rows, heads), so the keys of one head lie `kv_heads` apart.
class Reference {
 public:
  Reference(const Batch& batch, const Tensors& tensors)
      : batch_(batch), q_(tensors.at("q")), k_(tensors.at("k")), v_(tensors.at("v")) {
    results.emplace("out", q_.size() / batch.head_dim * batch.value_dim);
    if (!tensors.contains("dout")) return;
    dout_ = tensors.at("dout");
    for (const std::string name : {"q", "k", "v"}) {
      results.emplace("d" + name, tensors.at(name).size());
    }
  }

  /// Calls for different arguments touch different results.
  void run(int sequence, int kv_head) {
    const int group = batch_.heads / batch_.kv_heads;
    const std::int64_t first = batch_.q_offsets[sequence];
    const std::size_t first_key = batch_.k_offsets[sequence] * batch_.kv_heads + kv_head;
    for (std::int64_t row = first; row < batch_.q_offsets[sequence + 1]; ++row) {
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        const std::size_t query = row * batch_.heads + head;
        const auto probs = forward(query, first_key, batch_.visible_keys(sequence, row - first));
        if (!dout_.empty()) backward(query, first_key, probs);
      }
    }
  }

  std::map<std::string, Expected> results;

 private:
  static Row row_of(Row tensor, std::size_t row, int columns) {
    return tensor.subspan(row * columns, columns);
  }

  std::vector<double> forward(std::size_t query, std::size_t first_key, std::size_t keys) {
    const Row q = row_of(q_, query, batch_.head_dim);
    std::vector<double> probs(keys);
    for (std::size_t j = 0, key = first_key; j < keys; ++j, key += batch_.kv_heads) {
      probs[j] = scale_ * dot(q, row_of(k_, key, batch_.head_dim));
    }
    const double maximum = std::ranges::max(probs);
    for (double& p : probs) p = std::exp(p - maximum);
    const double total = std::reduce(probs.begin(), probs.end());

    Expected& out = results.at("out");
    for (std::size_t j = 0, key = first_key; j < keys; ++j, key += batch_.kv_heads) {
      probs[j] /= total;
      add(out, query, probs[j], probs[j], row_of(v_, key, batch_.value_dim));
    }
    return probs;
  }

  void backward(std::size_t query, std::size_t first_key, std::span<const double> probs) {
    const Row q = row_of(q_, query, batch_.head_dim);
    const Row dout = row_of(dout_, query, batch_.value_dim);
    const double* out = &results.at("out").values[query * batch_.value_dim];
    double delta = 0;
    double delta_squares = 0;
    for (int column = 0; column < batch_.value_dim; ++column) {
      const double term = out[column] * dout[column];
      delta += term;
      delta_squares += term * term;
    }

    Expected& dq = results.at("dq");
    Expected& dk = results.at("dk");
    Expected& dv = results.at("dv");
    for (std::size_t j = 0, key = first_key; j < probs.size(); ++j, key += batch_.kv_heads) {
      const double dprob = dot(dout, row_of(v_, key, batch_.value_dim));
      const double dscore = scale_ * probs[j] * (dprob - delta);
      const double size = std::abs(dscore) + scale_ * probs[j] * std::sqrt(delta_squares);
      add(dq, query, dscore, size, row_of(k_, key, batch_.head_dim));
      add(dk, key, dscore, size, q);
      add(dv, key, probs[j], probs[j], dout);
    }
  }

  const Batch& batch_;
  double scale_ = 1 / std::sqrt(batch_.head_dim);
  Row q_;
  Row k_;
  Row v_;
  Row dout_;
};

}  // namespace

double Expected::worst_error(std::span<const float> actual, rapt::DType dtype) const {
  // float32 is allowed more than its own precision, since exp magnifies the error of a score.
  const double precision = dtype == rapt::DType::bfloat16  ? 0x1p-7
                           : dtype == rapt::DType::float16 ? 0x1p-10
                                                           : 0x1p-18;
  constexpr double kUnderflow = 1e-6;  // float16 loses its precision near zero.
  double worst = 0;
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (!std::isfinite(actual[index])) return std::numeric_limits<double>::infinity();
    const double tolerance =
        precision * (std::abs(values[index]) + 3 * std::sqrt(squares[index])) + kUnderflow;
    worst = std::max(worst, std::abs(actual[index] - values[index]) / tolerance);
  }
  return worst;
}

std::map<std::string, Expected> reference_attention(const Batch& batch, const Tensors& tensors) {
  Reference reference(batch, tensors);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    for (int kv_head = 0; kv_head < batch.kv_heads; ++kv_head) reference.run(sequence, kv_head);
  }
  return std::move(reference.results);
}
