#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <rapt/error.hpp>
#include <rapt/score.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

/// The order of the sequence and head axes in q, k, v, the output and their gradients.
enum class Layout : std::uint8_t { bshd, bhsd };

/// A query at key position c sees keys c - left to c + right. An unset side is open.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};

  bool operator==(const Window&) const = default;
};

/// Where this problem starts inside a larger, sharded one. It shifts the dropout pattern, so that
/// the shards together drop what the whole would. `row` and `column` are multiples of 16.
struct Origin {
  std::int64_t sequence = 0;
  std::int64_t head = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;

  bool operator==(const Origin&) const = default;
};

/// The queries and keys in one block of a mask.
struct BlockSize {
  std::int64_t queries = 0;
  std::int64_t keys = 0;

  bool operator==(const BlockSize&) const = default;
};

/// A mask after `pack_mask`, or after `build_block_mask` of <rapt/block_mask.hpp>.
struct PackedMask {
  Buffer buffer{};
  Extents shape{};  ///< Of the mask that was packed.
  /// Set for a block mask. If lists alone decide it, this is the size of their blocks, and tiles
  /// are chosen to fit them. Otherwise it is 0 x 0.
  std::optional<BlockSize> sparse{};
};

/// The tensors that attention reads. "..." stands for one or two batch axes.
///
/// q, k and v have one float type, except that k and v may be fp8 under a 16-bit q. A call with
/// fp8 has no backward pass.
struct AttentionInputs {
  View q;  ///< (..., Sq, H, D), or (T, H, D) with `cu_seqlens_q`.
  View k;  ///< (..., Sk, Hk, D), or (T, Hk, D) with `cu_seqlens_k`. Hk divides H.
  View v;  ///< As k, with a head size Dv of its own.

  std::optional<View> mask{};               ///< Boolean (..., H, Sq, Sk), any axis 1. True attends.
  std::optional<PackedMask> packed_mask{};  ///< In place of `mask`.
  std::optional<View> bias{};               ///< Any float type, shaped like a mask.
  std::optional<View> second_bias{};        ///< Only together with `bias`.
  std::optional<View> alibi_slopes{};       ///< Any float type, (H) or (..., H).
  std::optional<View> sinks{};              ///< Any float type, (H).
  std::optional<View> dropout_key{};        ///< One int64. Needed when `dropout_p` is not 0.

  // int32 or int64. They stay on the device.
  std::optional<View> cu_seqlens_q{};  ///< (n + 1) offsets of the packed queries.
  std::optional<View> cu_seqlens_k{};  ///< (n + 1) offsets of the packed keys.
  std::optional<View> seqlens_q{};     ///< (...) or (n): the queries in use.
  std::optional<View> seqlens_k{};     ///< (...) or (n): the keys in use.
  std::optional<View> q_offsets{};     ///< (...) or (n): `q_offset` for each sequence.
  /// (..., pages) or (n, pages): the pages that hold each sequence's keys, in order. In either
  /// layout, k and v are then (pool, page size, Hk, D). Forward only.
  std::optional<View> page_table{};

  // With fp8 keys and values: what q, k and v are multiplied by. float32, broadcast to (..., Hk).
  std::optional<View> q_descale{};
  std::optional<View> k_descale{};
  std::optional<View> v_descale{};

  /// What `score_mod` loads from: bool, integer or float tensors of any shape.
  std::array<std::optional<View>, kMaxScoreTensors> score_tensors{};

  /// The keys that each query attends to: int32 or int64, (..., Sq, Hk or 1, n) in either layout,
  /// or (T, Hk or 1, n) with `cu_seqlens_q`. Entry e chooses `index_block` keys of the query's own
  /// sequence, from e * `index_block` on. A negative entry is skipped, a repeated one counts each
  /// time, and one that starts at or past the sequence's end is a bad length.
  std::optional<View> key_indices{};
};

struct AttentionOptions {
  Device device{};
  Layout layout = Layout::bshd;
  bool causal = false;
  Window window{};
  /// Query i sits at key position i + q_offset. Unset: used keys minus used queries.
  std::optional<std::int64_t> q_offset{};
  std::optional<double> scale{};  ///< Unset: 1 / sqrt(D).
  std::optional<double> softcap{};
  double dropout_p = 0;
  /// The same bits on every run, and for a sequence whatever else is in its batch.
  bool deterministic = false;
  /// Forward fills `saved`, and the backward kernels are chosen and compiled too.
  bool training = false;
  bool bias_gradient = false;         ///< Backward computes `dbias`.
  bool second_bias_gradient = false;  ///< Backward computes `dsecond_bias`.
  /// Backward computes `dalibi_slopes`. The plan that filled `saved` must have had it too.
  bool alibi_gradient = false;
  Origin origin{};
  ScoreMod score_mod{};
  std::array<bool, kMaxScoreTensors>
      score_tensor_gradients{};    ///< Which `dscore_tensors` are computed.
  bool return_max_scores = false;  ///< Forward fills `max_scores`.

  /// The residual of a 16-bit output is in `AttentionOutputs::residual`, and not part of `saved`.
  bool keeps_residual = false;
  std::int64_t index_block = 1;  ///< The keys that one entry of `key_indices` chooses.

  bool operator==(const AttentionOptions&) const = default;
};

/// What forward writes and backward reads.
struct AttentionOutputs {
  /// Like q, with head size Dv. bfloat16 if q is fp8. Unless the plan is for training it may be
  /// float32 instead, with 15 or more significant bits, for results that are to be merged. That
  /// needs more workspace than `forward_workspace_bytes()` without arguments gives.
  View out;
  /// float32 (..., H, Sq), or (H, T) for packed queries: `lse_shape()`.
  ///
  /// One float loses a row's log-sum beside a huge maximum. With a further last axis of 3, the view
  /// holds three terms whose sum is the LSE: that float, what must be added to it to give the
  /// maximum, and the log-sum. Use them to merge results. If backward has neither them nor `saved`,
  /// a row whose LSE is 2^17 or more in size makes the gradients NaN.
  std::optional<View> lse{};
  /// `saved_bytes()` of memory, when training. Backward without it works from `lse`, which lets it
  /// take results that were merged over several blocks of keys.
  Buffer saved{};
  /// With `keeps_residual`: `residual_bytes(out.shape)` of memory for what rounding to 16 bits took
  /// from `out`. Forward or `merge` writes it, and backward or `merge` reads it, on one device.
  Buffer residual{};
  /// float32, of `lse_shape()`: each row's greatest visible score, or -inf. Sinks do not count.
  /// Forward needs it exactly if the plan has `return_max_scores`. Backward ignores it.
  std::optional<View> max_scores{};
};

/// The gradients that backward reads (`dout`, `dlse`) and writes (the rest). Each has the shape
/// and type of the tensor it belongs to.
struct AttentionGradients {
  View dout;
  std::optional<View> dlse{};
  View dq;
  View dk;
  /// With `key_indices`, if v is a view of the first columns of k, this may be the same view of
  /// `dk`, which then receives the sum of both gradients.
  View dv;
  std::optional<View> dbias{};
  std::optional<View> dsecond_bias{};
  std::optional<View> dsinks{};
  std::optional<View> dalibi_slopes{};
  std::array<std::optional<View>, kMaxScoreTensors> dscore_tensors{};  ///< Contiguous.
};

/// Attention for one set of shapes, types and options.
///
/// Making a plan validates, chooses kernels and compiles them. A plan is immutable, cheap to copy
/// and safe to share between threads. Running it never allocates device memory or synchronises.
class RAPT_API AttentionPlan {
 public:
  /// Reads only the shapes and types of `inputs`; their data may be null.
  AttentionPlan(const AttentionInputs& inputs, const AttentionOptions& options);

  [[nodiscard]] Extents out_shape() const;
  [[nodiscard]] DType out_dtype() const;
  [[nodiscard]] Extents lse_shape() const;
  [[nodiscard]] std::size_t saved_bytes() const;

  /// The workspace that contiguous tensors need.
  [[nodiscard]] std::size_t forward_workspace_bytes() const;
  [[nodiscard]] std::size_t backward_workspace_bytes() const;

  /// The workspace that these views need. It is larger when one has to be copied first: on a GPU,
  /// when its rows are not contiguous or not aligned to 16 bytes.
  [[nodiscard]] std::size_t forward_workspace_bytes(const AttentionInputs& inputs,
                                                    const AttentionOutputs& outputs) const;
  [[nodiscard]] std::size_t backward_workspace_bytes(const AttentionInputs& inputs,
                                                     const AttentionOutputs& outputs,
                                                     const AttentionGradients& gradients) const;

  /// Which kernels run, and why.
  [[nodiscard]] std::string explain() const;

  /// The family of the kernels that run, such as "hopper" or "cpu". Two that share a varlen batch
  /// are joined, as in "decode+hopper". The text lasts as long as the plan.
  [[nodiscard]] std::string_view forward_family(bool with_lse = false) const;
  [[nodiscard]] std::string_view backward_family() const;

  /// Whether the plan was made with these options, and with inputs of these shapes and types.
  [[nodiscard]] bool matches(const AttentionInputs& inputs, const AttentionOptions& options) const;

  void forward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context = {}) const;
  void backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                const AttentionGradients& gradients, const Context& context = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// The 16 plans that were used last: a model repeats a few shapes, layer after layer. It has no
/// lock, and a result is valid until its next use.
class RAPT_API AttentionPlanCache {
 public:
  /// Null if no plan matches.
  const AttentionPlan* find(const AttentionInputs& inputs, const AttentionOptions& options);
  const AttentionPlan& insert(AttentionPlan plan);

 private:
  std::vector<AttentionPlan> plans_;  ///< The most recently used comes first.
};

/// The size of the buffer that `pack_mask` fills for a mask of this shape.
RAPT_API std::size_t packed_mask_bytes(const Extents& shape);

/// Turns a boolean mask into the form the kernels read, once for any number of calls on `device`.
RAPT_API PackedMask pack_mask(const View& mask, Buffer buffer, Device device,
                              const Context& context = {});

}  // namespace rapt
