// The problem that the command line describes.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include <rapt/tensor.hpp>

struct Settings {
  int sequences = 16;
  int heads = 12;
  int kv_heads = 0;  ///< 0: as `heads`.
  int head_dim = 64;
  int value_dim = 0;  ///< 0: as `head_dim`.
  int queries = 1024;
  int keys = 0;  ///< 0: as `queries`, sequence by sequence.
  bool causal = true;
  bool variable = false;  ///< The two lengths are upper bounds, and the sequences are packed.
};

/// Whether packed or not, row r of sequence s is row `offsets[s] + r` of a (rows, H, D) tensor.
struct Batch : Settings {
  Batch(const Settings& settings, std::mt19937& random);

  std::vector<std::int64_t> q_offsets{0};
  std::vector<std::int64_t> k_offsets{0};

  [[nodiscard]] rapt::Extents q_shape(int columns) const;
  [[nodiscard]] rapt::Extents k_shape(int columns) const;

  /// How many of its sequence's keys a query sees. Causal attention is aligned top-left.
  [[nodiscard]] std::int64_t visible_keys(int sequence, std::int64_t row) const;

  /// In the GEMMs of one pass, over visible scores only.
  [[nodiscard]] double flops(bool backward) const;
};
