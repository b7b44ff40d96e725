#include "batch.hpp"

#include <algorithm>

Batch::Batch(const Settings& settings, std::mt19937& random) : Settings(settings) {
  if (kv_heads == 0) kv_heads = heads;
  if (value_dim == 0) value_dim = head_dim;
  if (keys == 0) keys = queries;
  const auto length = [&](int most) {
    return variable ? std::uniform_int_distribution(1, most)(random) : most;
  };
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int rows = length(queries);
    q_offsets.push_back(q_offsets.back() + rows);
    k_offsets.push_back(k_offsets.back() + (keys == queries ? rows : length(keys)));
  }
}

rapt::Extents Batch::q_shape(int columns) const {
  if (variable) return {q_offsets.back(), heads, columns};
  return {sequences, queries, heads, columns};
}

rapt::Extents Batch::k_shape(int columns) const {
  if (variable) return {k_offsets.back(), kv_heads, columns};
  return {sequences, keys, kv_heads, columns};
}

std::int64_t Batch::visible_keys(int sequence, std::int64_t row) const {
  const std::int64_t all = k_offsets[sequence + 1] - k_offsets[sequence];
  return causal ? std::min(all, row + 1) : all;
}

double Batch::flops(bool backward) const {
  double scores = 0;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (std::int64_t row = 0; row < q_offsets[sequence + 1] - q_offsets[sequence]; ++row) {
      scores += static_cast<double>(visible_keys(sequence, row));
    }
  }
  const double columns = backward ? 3.0 * head_dim + 2.0 * value_dim : head_dim + value_dim;
  return 2 * scores * heads * columns;
}
