// The meaning of the axes of q, k, v and the tensors that describe a batch. Attention and
// `append_kv` share it.
#pragma once

#include <optional>

#include <rapt/attention.hpp>

#include "core/check.hpp"
#include "core/problem.hpp"

namespace rapt {

/// q, k or v, with its axes named.
struct Heads {
  Extents batch;  ///< Empty if the tensor is packed, and the pool if it is paged.
  int rows = 0;
  int heads = 0;
  int dim = 0;
};

/// The size of an axis, which must be at most `kMaxRows`.
int narrow(const char* name, const Extents& shape, int axis);

/// `offsets` names the argument that makes this tensor packed.
Heads heads_of(const char* name, const View& view, Layout layout, const char* offsets, bool packed);

/// (B, capacity, Hk, D), or if it is paged, (pool, page size, Hk, D).
Heads cache_of(const char* name, const View& view, bool paged);

/// The batch axes of one side: its own, or one axis of packed sequences.
Extents batch_of(const Heads& side, const char* name, const std::optional<View>& offsets);

Paging paging_of(const View& page_table, const Heads& cache, const Extents& batch);

void check_all_but_last(const char* name, const View& view, const char* like_name,
                        const View& like);
void check_per_sequence(const char* name, const Extents& shape, const Extents& batch);
void check_per_kv_head(const char* name, const Extents& shape, Extents batch, int kv_heads);

/// The canonical form of a view whose last axis, if it has any, is that of the heads.
Strided per_head(const char* name, const View& view, Access access);

}  // namespace rapt
