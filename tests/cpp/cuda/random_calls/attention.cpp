// Random attention problems, in the classes of size that reach different kernels.
#include <algorithm>
#include <optional>

#include <rapt/attention.hpp>
#include <rapt/shapes.hpp>
#include <rapt/tangent.hpp>

#include "draw.hpp"

// tools/compare also builds this file against commits that have no such header.
#if __has_include(<rapt/weights.hpp>)
#include <rapt/weights.hpp>
#endif

namespace random_calls {
namespace {

using rapt::DType;
using rapt::Extents;
using rapt::View;

struct Sizes {
  Count sequences;
  Count queries;
  Count keys;
};

Sizes draw_sizes(Draw& draw) {
  const auto length = [&](Count first, Count last) {
    const Count value = draw.between(first, last);
    return draw.one_in(2) ? value : (value + 63) / 64 * 64;
  };
  const auto lengths = [&](Count sequences, Count first, Count last) -> Sizes {
    const Count queries = length(first, last);
    return {sequences, queries, draw.one_in(3) ? length(first, last) : queries};
  };
  if (draw.one_in(50)) return {draw.between(1, 2), draw.between(0, 1), draw.between(0, 1)};
  if (draw.on_cpu()) {
    if (draw.one_in(3)) return {draw.between(1, 4), draw.between(1, 8), length(1, 600)};
    return lengths(draw.between(1, 2), 1, draw.pick({40, 300}));
  }
  switch (draw.between(0, 6)) {
    case 0:  // Generation.
      return {draw.pick({1, 4, 64}), draw.pick({1, 1, 4, 16, 40}), length(1, 40000)};
    case 1:  // Many short sequences.
    case 2:
      return lengths(draw.pick({2, 64, 600}), 1, draw.pick({64, 128, 256}));
    case 3:  // Cross-attention to a few keys.
      return {draw.pick({1, 8}), length(300, 5000), length(1, 200)};
    case 4:  // Too little work to fill a GPU.
      return lengths(1, 200, 3000);
    default:
      return lengths(draw.pick({1, 2, 6, 40}), 257, 9000);
  }
}

Count draw_head_size(Draw& draw) {
  if (draw.one_in(8)) return draw.between(1, 260);
  if (draw.one_in(draw.on_cpu() ? 30 : 6)) return draw.pick({264, 320, 448, 512, 576, 1024});
  return draw.pick({16, 32, 40, 64, 64, 64, 80, 96, 128, 128, 128, 160, 192, 256});
}

View first_columns(View view, Count columns) {
  view.shape[-1] = columns;
  return view;
}

class Attention {
 public:
  explicit Attention(Draw& draw) : draw_(draw), sizes_(draw_sizes(draw)) {
    options_.device = draw.device();
    options_.training = draw.flag("training", 2);
    is_pair_ = options_.training && !draw.on_cpu() && draw.one_in(10);
    if (is_pair_) sizes_ = {128, draw.between(257, 500), draw.between(257, 500)};
    draw_heads();
    draw_positions();
    if (!is_latent_ || draw_.one_in(3)) {  // Their fastest kernels take only plain scores.
      draw_scores();
      draw_mask();
    }
    options_.alibi_gradient = options_.training && in_.alibi_slopes && draw_.one_in(2);
    options_.return_max_scores = draw_.flag("max_scores", 6);
    options_.keeps_residual = draw_.flag("residual", 4);
    // Lists have kernels of their own for latent heads, and for blocks under plain scores.
    const bool is_plain = !in_.bias && !in_.mask && !in_.packed_mask && !in_.page_table;
    if (draw_.flag("key_indices", is_latent_ ? 2 : is_plain ? 5 : 16)) draw_lists(in_, options_);
  }

  void run() {
    const rapt::AttentionPlan plan(in_, options_);
    const bool widens =
        !options_.training && !options_.keeps_residual && draw_.flag("float32_out", 6);
    const DType out_dtype = widens ? DType::float32 : plan.out_dtype();
    rapt::AttentionOutputs out{.out = draw_.output("out", out_dtype, plan.out_shape())};
    rapt::Extents lse_shape = plan.lse_shape();
    if (draw_.one_in(2)) lse_shape.push_back(3);
    if (draw_.one_in(2)) out.lse = draw_.output("lse", DType::float32, lse_shape);
    if (options_.return_max_scores)
      out.max_scores = draw_.output("max_scores", DType::float32, plan.lse_shape());
    if (options_.keeps_residual && out_dtype != DType::float32) {
      out.residual = draw_.buffer("residual", rapt::residual_bytes(plan.out_shape()));
    }
    if (options_.training) out.saved = draw_.buffer("saved", plan.saved_bytes());
    if (has_every_operation() && draw_.flag("tangents", 8)) {
      forward_with_tangents(plan, out);
    } else {
      draw_.call("attention forward", plan.forward_workspace_bytes(in_, out),
                 [&](const rapt::Context& context) { plan.forward(in_, out, context); });
    }
    if (!options_.training) return;

    if (out.lse && draw_.flag("without_saved", 4)) out.saved = {};
    rapt::AttentionGradients grads{.dout = draw_.input("dout", out.out.dtype, out.out.shape),
                                   .dq = draw_.output_like("dq", in_.q),
                                   .dk = draw_.output_like("dk", in_.k)};
    const bool sums = has_lists_ && in_.v.data == in_.k.data && draw_.flag("one_gradient", 2);
    grads.dv = sums ? first_columns(grads.dk, in_.v.shape[-1]) : draw_.output_like("dv", in_.v);
    if (draw_.one_in(5)) grads.dlse = draw_.input("dlse", DType::float32, plan.lse_shape());
    if (options_.bias_gradient) grads.dbias = draw_.output_like("dbias", *in_.bias);
    if (options_.second_bias_gradient) {
      grads.dsecond_bias = draw_.output_like("dsecond_bias", *in_.second_bias);
    }
    if (in_.sinks && !draw_.one_in(4)) grads.dsinks = draw_.output_like("dsinks", *in_.sinks);
    if (options_.alibi_gradient) {
      grads.dalibi_slopes = draw_.output_like("dalibi_slopes", *in_.alibi_slopes);
    }
    draw_.call("attention backward", plan.backward_workspace_bytes(in_, out, grads),
               [&](const rapt::Context& context) { plan.backward(in_, out, grads, context); });
  }

  void run_weights() {
#if __has_include(<rapt/weights.hpp>)
    if (!has_every_operation() || !draw_.flag("weights", 6)) return;
    const Extents shape = join(batch_, {draw_.one_in(2) ? 1 : heads_, sizes_.queries, sizes_.keys});
    const View weights = draw_.output("weights", in_.q.dtype, shape);
    draw_.call("attention_weights", rapt::attention_weights_workspace_bytes(in_, weights, options_),
               [&](const rapt::Context& context) {
                 rapt::attention_weights(in_, weights, options_, context);
               });
#endif
  }

 private:
  /// Tangents and weights.
  [[nodiscard]] bool has_every_operation() const {
    return !in_.page_table && in_.k.dtype != DType::float8_e4m3 && !has_lists_;
  }

  /// A template, since tools/compare also builds this file against commits that have no lists.
  void draw_lists(auto& in, auto& options) {
    if constexpr (requires { in.key_indices; }) {
      // The CPU reads the entries, which would have to follow each sequence's length.
      if (draw_.on_cpu() && (in_.cu_seqlens_k || in_.seqlens_k)) return;
      const Count block = draw_.note("index_block", draw_.pick({1, 1, 4, 24, 64, 64, 128}));
      const Count slots = draw_.on_cpu() ? draw_.between(0, 150) : draw_.pick({0, 50, 640, 2048});
      const Extents queries =
          in_.cu_seqlens_q ? Extents{in_.q.shape[0]} : join(batch_, {sizes_.queries});
      const Extents list{draw_.one_in(2) ? 1 : kv_heads_, (slots + block - 1) / block};
      in.key_indices = draw_.integers("key_indices", join(queries, list), -1,
                                      (sizes_.keys + block - 1) / block - 1);
      options.index_block = block;
      has_lists_ = true;
    }
  }

  void forward_with_tangents(const rapt::AttentionPlan& like, const rapt::AttentionOutputs& out) {
    const auto of = [&](const std::string& name, const std::optional<View>& primal) {
      if (!primal || draw_.one_in(4)) return std::optional<View>();
      return std::optional(draw_.input(name + "_tangent", primal->dtype, primal->shape));
    };
    rapt::AttentionTangents tangents{of("q", in_.q),
                                     of("k", in_.k),
                                     of("v", in_.v),
                                     of("bias", in_.bias),
                                     of("second_bias", in_.second_bias),
                                     of("sinks", in_.sinks),
                                     of("alibi_slopes", in_.alibi_slopes)};
    tangents.out = draw_.output("out_tangent", like.out_dtype(), like.out_shape());
    if (out.lse) tangents.lse = draw_.output("lse_tangent", DType::float32, like.lse_shape());
    const rapt::AttentionTangentPlan plan(in_, tangents, options_);
    draw_.call("attention with tangents", plan.workspace_bytes(in_, out, tangents),
               [&](const rapt::Context& context) { plan.forward(in_, out, tangents, context); });
  }

  /// One side's batch and row axes, around its heads.
  [[nodiscard]] Extents shape_of(bool packed, Count rows, Count heads, Count size) const {
    if (packed) return {packed_rows(rows), heads, size};
    const bool heads_first = options_.layout == rapt::Layout::bhsd;
    return join(batch_, heads_first ? Extents{heads, rows, size} : Extents{rows, heads, size});
  }

  [[nodiscard]] Count packed_rows(Count longest) const {
    return sizes_.sequences * longest - (sizes_.sequences - 1) * (longest / 3);
  }

  void draw_heads() {
    const bool inference = !options_.training;
    const bool paged = inference && sizes_.keys > 0 && draw_.one_in(4);
    const bool q_packed = draw_.one_in(4);
    const bool k_packed = !paged && (q_packed ? !draw_.one_in(5) : draw_.one_in(20));
    batch_ = {sizes_.sequences};
    if (!q_packed && !k_packed && sizes_.sequences % 2 == 0 && draw_.one_in(5)) {
      batch_ = {2, sizes_.sequences / 2};
    }
    if (draw_.flag("bhsd", 3)) options_.layout = rapt::Layout::bhsd;

    kv_heads_ = draw_.on_cpu() ? draw_.pick({1, 2}) : draw_.pick({1, 2, 3, 8, 16});
    heads_ = kv_heads_ * (draw_.on_cpu() ? draw_.pick({1, 1, 3}) : draw_.pick({1, 1, 1, 4, 7}));
    Count size = draw_head_size(draw_);
    Count value_size = draw_.one_in(6) ? draw_head_size(draw_) : size;
    if (is_pair_) size = value_size = draw_.pick({32, 32, 64});
    is_latent_ = !draw_.on_cpu() && draw_.one_in(16);
    if (is_latent_) {
      kv_heads_ = 1;
      heads_ = draw_.pick({8, 16, 64, 128});
      size = draw_.pick({512, 576});
      value_size = 512;
    }

    DType type = draw_.one_in(2) ? DType::bfloat16 : draw_.float_type();
    const bool fp8 = inference && type != DType::float32 && draw_.one_in(4);
    const DType kv_type = fp8 ? DType::float8_e4m3 : type;
    if (fp8 && draw_.one_in(2)) type = kv_type;

    in_.q = draw_.input("q", type, shape_of(q_packed, sizes_.queries, heads_, size));
    Extents keys = shape_of(k_packed, sizes_.keys, kv_heads_, size);
    if (paged) {
      const Count page_size = draw_.pick({1, 16, 24, 64, 256});
      const Count pages = (sizes_.keys + page_size - 1) / page_size;
      sizes_.keys = pages * page_size;
      keys = {sizes_.sequences * pages, page_size, kv_heads_, size};
      in_.page_table = draw_.page_table(join(batch_, {pages}));
    }
    in_.k = draw_.input("k", kv_type, keys);
    keys[-1] = value_size;
    const bool is_view = value_size <= size && (is_latent_ ? !draw_.one_in(4) : draw_.one_in(10));
    in_.v = is_view ? first_columns(in_.k, value_size) : draw_.input("v", kv_type, keys);

    const auto offsets = [&](const char* name, Count longest) {
      return draw_.offsets(name, sizes_.sequences, packed_rows(longest), longest);
    };
    if (q_packed) in_.cu_seqlens_q = offsets("cu_seqlens_q", sizes_.queries);
    if (k_packed) in_.cu_seqlens_k = offsets("cu_seqlens_k", sizes_.keys);

    const Extents scales = join(batch_, {kv_heads_});
    if (fp8 && draw_.one_in(2)) in_.q_descale = draw_.descale("q_descale", scales);
    if (fp8 && draw_.one_in(2)) in_.k_descale = draw_.descale("k_descale", scales);
    if (fp8 && draw_.one_in(2)) in_.v_descale = draw_.descale("v_descale", scales);
  }

  void draw_positions() {
    options_.causal = draw_.flag("causal", 2);
    if (draw_.one_in(8)) options_.window.left = draw_.note("left", draw_.pick({0, 20, 256, 4096}));
    if (draw_.one_in(12)) options_.window.right = draw_.note("right", draw_.pick({0, 20, 256}));

    // The CPU reads the lengths, and a packed sequence may be too short for any but 0.
    const auto lengths = [&](const char* name, bool packed, Count rows) {
      return draw_.integers(name, batch_, 0, packed ? 0 : rows);
    };
    const auto has_lengths = [&](bool packed) { return draw_.one_in(packed ? 20 : 6); };
    const bool q_packed = in_.cu_seqlens_q.has_value();
    const bool k_packed = in_.cu_seqlens_k.has_value();
    if (has_lengths(q_packed)) in_.seqlens_q = lengths("seqlens_q", q_packed, sizes_.queries);
    if (in_.page_table ? !draw_.one_in(5) : has_lengths(k_packed)) {
      in_.seqlens_k = lengths("seqlens_k", k_packed, sizes_.keys);
    }
    const bool is_ambiguous = in_.seqlens_k && !in_.seqlens_q && sizes_.queries == sizes_.keys;
    if (draw_.one_in(12)) {
      in_.q_offsets = draw_.integers("q_offsets", batch_, -20, sizes_.keys);
    } else if (is_ambiguous || draw_.one_in(12)) {
      options_.q_offset = draw_.note("q_offset", draw_.between(-20, sizes_.keys));
    }
  }

  [[nodiscard]] Extents score_shape() {
    return draw_.broadcast(join(batch_, {heads_, sizes_.queries, sizes_.keys}));
  }

  View draw_bias(const char* name) {
    const bool like_q = in_.q.dtype != DType::float8_e4m3 && draw_.one_in(2);
    const DType type = like_q ? in_.q.dtype : draw_.float_type();
    Extents shape = score_shape();
    if (draw_.one_in(2)) shape[0] = 1;  // As a learnt table of positions is.
    return draw_.input(name, type, shape);
  }

  void draw_scores() {
    const int rarity = draw_.pick<int>({20, 8, 2});
    options_.deterministic = draw_.flag("deterministic", 6);
    if (draw_.one_in(8)) options_.scale = draw_.note("scale", draw_.pick<double>({1, 0.05, -0.2}));
    if (draw_.one_in(rarity)) options_.softcap = draw_.note("softcap", 30.0);
    if (draw_.one_in(rarity)) {
      options_.dropout_p = draw_.note("dropout_p", draw_.pick<double>({0.1, 0.5}));
      in_.dropout_key = draw_.input("dropout_key", DType::int64, {1}, [](Count) { return 12345; });
      if (draw_.flag("origin", 4)) options_.origin = {1, 2, 32, 48};
    }
    if (draw_.one_in(rarity)) {
      const Extents shape = join(draw_.one_in(2) ? batch_ : Extents{}, {heads_});
      in_.alibi_slopes = draw_.input("alibi_slopes", draw_.float_type(), shape,
                                     [](Count index) { return 0.5 / (1 + index % 16); });
    }
    if (draw_.one_in(rarity)) in_.sinks = draw_.input("sinks", draw_.float_type(), {heads_});
    // Short sequences have several ways of their own to sum a bias gradient.
    if (!is_pair_ && draw_.one_in(sizes_.keys <= 128 ? 2 : std::min(rarity, 4))) {
      in_.bias = draw_bias("bias");
      options_.bias_gradient = options_.training && !draw_.one_in(4);
    }
    if (is_pair_) {
      const Extents ones = batch_.rank() == 1 ? Extents{1, 1} : Extents{1, 1, 1};
      in_.bias = draw_.input("bias", DType::float32, join(ones, {sizes_.queries, sizes_.keys}));
      options_.bias_gradient = true;
    }
    if (in_.bias && draw_.one_in(3)) {
      in_.second_bias = draw_bias("second_bias");
      options_.second_bias_gradient = options_.training && draw_.one_in(2);
    }
  }

  void draw_mask() {
    if (draw_.one_in(8)) {
      in_.packed_mask = draw_block_mask(
          draw_, join(draw_.broadcast(join(batch_, {heads_})), {sizes_.queries, sizes_.keys}));
      return;
    }
    if (!draw_.one_in(4)) return;
    const View mask = draw_.input("mask", DType::boolean, score_shape());
    if (!draw_.one_in(3)) {
      in_.mask = mask;
      return;
    }
    const rapt::Buffer buffer = draw_.buffer("packed_mask", rapt::packed_mask_bytes(mask.shape));
    draw_.call("pack_mask", 0, [&](const rapt::Context& context) {
      in_.packed_mask = rapt::pack_mask(mask, buffer, draw_.device(), context);
    });
  }

  Draw& draw_;
  Sizes sizes_;
  Extents batch_;
  Count heads_ = 0;
  Count kv_heads_ = 0;
  bool is_latent_ = false;  ///< One wide key head.
  bool is_pair_ = false;    ///< Many sequences share a learnt bias.
  bool has_lists_ = false;
  rapt::AttentionInputs in_;
  rapt::AttentionOptions options_;
};

}  // namespace

void draw_attention(Draw& draw) {
  Attention attention(draw);
  attention.run();
  attention.run_weights();
}

}  // namespace random_calls
