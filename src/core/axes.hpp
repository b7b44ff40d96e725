// The meaning of the axes of q, k, v and the tensors that describe a batch. Attention,
// `append_kv` and `merge` share it.
#pragma once

#include <optional>

#include <rapt/attention.hpp>
#include <rapt/shapes.hpp>

#include "core/check.hpp"
#include "core/problem.hpp"

namespace rapt {

inline constexpr int kMaxHeadDim = 1024;

inline constexpr auto kHead = &Strided::head;
inline constexpr auto kRow = &Strided::row;
inline constexpr auto kColumn = &Strided::column;

/// q, k or v, with its axes named.
struct Heads {
  Extents batch;  ///< Empty if the tensor is packed, and the pool if it is paged.
  int rows = 0;
  int heads = 0;
  int dim = 0;
};

inline Extents leading(const Extents& shape, int count) {
  return Extents(std::span(shape.begin(), count));
}

/// The size of an axis, which must be at most `kMaxRows`.
inline int axis_size(const char* name, const Extents& shape, int axis) {
  if (shape[axis] > kMaxRows) {
    bad_value(name, " has shape ", shape, ", but no axis may be longer than ", kMaxRows);
  }
  return static_cast<int>(shape[axis]);
}

inline Heads name_axes(const char* name, const Extents& shape, bool heads_first) {
  check_extents(name, shape);
  Heads result{.batch = leading(shape, shape.rank() - 3),
               .rows = axis_size(name, shape, heads_first ? -2 : -3),
               .heads = axis_size(name, shape, heads_first ? -3 : -2),
               .dim = axis_size(name, shape, -1)};
  if (result.heads == 0) bad_value(name, " has shape ", shape, ", but needs at least one head");
  if (result.dim < 1 || result.dim > kMaxHeadDim) {
    bad_value(name, " has head size ", result.dim, ", but it must be from 1 to ", kMaxHeadDim);
  }
  return result;
}

/// `offsets` names the argument that makes this tensor packed.
inline Heads heads_of(const char* name, const View& view, Layout layout, const char* offsets,
                      bool packed) {
  const Extents& shape = view.shape;
  if (packed && shape.rank() != 3) {
    bad_value(name, " has shape ", shape, ", but with ", offsets, " it must be (T, H, D)");
  }
  if (!packed && shape.rank() != 4 && shape.rank() != 5) {
    bad_value(name, " has shape ", shape, ", but must be ",
              layout == Layout::bshd ? "(..., S, H, D)" : "(..., H, S, D)",
              " with one or two batch axes, or (T, H, D) with ", offsets);
  }
  return name_axes(name, shape, layout == Layout::bhsd && !packed);
}

/// (B, capacity, Hk, D), or if it is paged, (pool, page size, Hk, D).
inline Heads cache_of(const char* name, const View& view, bool paged) {
  const Extents& shape = view.shape;
  if (paged && (shape.rank() != 4 || shape[1] < 1)) {
    bad_value(name, " has shape ", shape, ", but with page_table it must be ",
              "(pool, page size, Hk, D), with a page size of at least 1");
  }
  if (shape.rank() != 4) {
    bad_value(name, " has shape ", shape, ", but must be (B, capacity, Hk, D)");
  }
  axis_size(name, shape, 0);
  return name_axes(name, shape, /*heads_first=*/false);
}

/// The batch axes of a tensor: its own, or one axis of packed sequences.
inline Extents batch_of(const Heads& side, const char* name, const std::optional<View>& offsets) {
  if (!offsets) return side.batch;
  check_type(name, *offsets, kIntegers);
  if (offsets->shape.rank() != 1 || offsets->shape[0] < 1) {
    bad_value(name, " has shape ", offsets->shape, ", but must hold n + 1 offsets on one axis");
  }
  return {offsets->shape[0] - 1};
}

inline Paging paging_of(const View& page_table, const Heads& cache, const Extents& batch) {
  const Extents& shape = page_table.shape;
  check_type("page_table", page_table, kIntegers);
  check_extents("page_table", shape);
  if (shape.rank() != batch.rank() + 1 || leading(shape, batch.rank()) != batch) {
    bad_value("page_table has shape ", shape, ", but needs a row of pages for each sequence of ",
              "a batch of shape ", batch);
  }
  if (shape[-1] > kMaxRows / cache.rows) {
    bad_value("page_table has ", shape[-1], " pages of ", cache.rows,
              " rows for each sequence, but a sequence may hold at most ", kMaxRows, " rows");
  }
  return {static_cast<int>(cache.batch[0]), cache.rows, static_cast<int>(shape[-1])};
}

inline void check_v_matches_k(const Extents& v, const Extents& k) {
  if (leading(v, v.rank() - 1) != leading(k, k.rank() - 1)) {
    bad_value("v has shape ", v, ", but must match k's shape ", k, " on every axis but the last");
  }
}

inline void check_per_sequence(const char* name, const Extents& shape, const Extents& batch) {
  if (shape != batch) {
    bad_value(name, " has shape ", shape, ", but needs one value for each sequence: ", batch);
  }
}

inline void check_per_kv_head(const char* name, const Extents& shape, Extents batch, int kv_heads) {
  batch.push_back(kv_heads);
  if (!broadcasts(shape, batch)) {
    bad_value(name, " has shape ", shape, ", but must broadcast to the batch and the key heads, ",
              batch);
  }
}

/// The residual of a 16-bit output, as a tensor of bytes with the output's axes.
inline View residual_view(std::string_view name, const Buffer& buffer, Extents shape) {
  check_buffer(name, buffer, residual_bytes(shape));
  shape[-1] = round_up(shape[-1], i64{16});
  return {buffer.data, DType::boolean, shape};
}

/// Converts a view whose last axis, if it has any, is that of the heads.
inline Strided per_head(const char* name, const View& view, Access access) {
  if (view.shape.rank() == 0) return strided_of(name, view, {}, access);
  return strided_of(name, view, {kHead}, access);
}

}  // namespace rapt
