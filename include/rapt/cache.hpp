// Filling the cache of keys and values that attention reads during generation.
#pragma once

#include <optional>

#include <rapt/error.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

/// The tensors that `append_kv` reads. Lengths, offsets and pages are int32 or int64, and stay on
/// the device.
struct AppendInputs {
  View k;            ///< (B, S, Hk, D), or (T, Hk, D) with `cu_seqlens`.
  View v{};          ///< As k, with a head size Dv of its own. Left out, with `v_cache`, if none.
  View seqlens_k{};  ///< (B): the rows that each sequence holds before the call. Or give `slots`.

  std::optional<View> cu_seqlens{};  ///< (B + 1) offsets of the packed k and v.
  std::optional<View> page_table{};  ///< (B, pages).

  // float32, and broadcast to (B, Hk). An fp8 cache stores wider values divided by them.
  std::optional<View> k_descale{};
  std::optional<View> v_descale{};

  // A rotary embedding of the first 2R channels of k and q.
  std::optional<View> rotary_cos{};        ///< float16, bfloat16 or float32 (positions, R).
  std::optional<View> rotary_sin{};        ///< Likewise.
  std::optional<View> rotary_positions{};  ///< (B): of the first new token. Unset: `seqlens_k`.
  std::optional<View> q{};                 ///< (B, Sq, H, D), or (T, H, D) with `cu_seqlens_q`.
  std::optional<View> cu_seqlens_q{};      ///< (B + 1) offsets of the packed q.

  /// (T), in place of lengths, offsets and pages: token t of a k of (T, Hk, D) goes to row
  /// slot % page size of page slot / page size. A token with a negative slot is not stored. Each
  /// token counts as a sequence, so B is T, and q is (T, H, D).
  std::optional<View> slots{};
  /// (B, S) or (T), in place of `rotary_positions`: a position for each row of k, and for the same
  /// row of q. A rotation with `slots` needs it.
  std::optional<View> token_positions{};
};

/// The tensors that `append_kv` writes. None may overlap an input.
struct AppendOutputs {
  /// (B, capacity, Hk, D), or (pool, page size, Hk, D) with `page_table`. Its type is k's, or fp8.
  View k_cache;
  View v_cache{};
  std::optional<View> seqlens_k{};  ///< The lengths after the call, and -1 for a bad sequence.
  std::optional<View> q{};          ///< The rotated queries. Given exactly when `q` is an input.
};

struct AppendOptions {
  Device device{};
  /// A pair is channels 2i and 2i + 1, in place of i and i + R.
  bool rotary_interleaved = false;
  /// Query i is rotated as new key i is. If not set, all are rotated as the first.
  bool queries_advance = true;
};

/// Writes each sequence's new keys and values behind those that its cache holds, in one launch.
///
/// A sequence is bad if it would outgrow its cache or the rotary tables, if its offsets make no
/// sense, or if a page or slot that it would write is not in the pool. The CPU then throws, and
/// writes nothing. A GPU writes none of that sequence's keys or values, makes its rotated queries
/// NaN, and reports it as <rapt/status.hpp> describes. The call needs no workspace and never
/// synchronises. The first one for a pair of types compiles a kernel.
///
/// A sequence whose first page is negative, and whose length is minus the number of its new tokens,
/// only pads the batch. Nothing is written for it, and its new length is 0.
RAPT_API void append_kv(const AppendInputs& inputs, const AppendOutputs& outputs,
                        const AppendOptions& options, const Context& context = {});

}  // namespace rapt
