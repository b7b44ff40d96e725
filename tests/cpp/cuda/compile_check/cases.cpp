#include "cases.hpp"

#include <map>
#include <sstream>
#include <stdexcept>

#include <rapt/system.hpp>

#include "core/check.hpp"
#include "core/mask_problem.hpp"
#include "core/signature.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/attention/weights.hpp"
#include "cuda/kernels/block_mask/config.hpp"
#include "cuda/kernels/passes/cache_config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/list_sequences_config.hpp"
#include "cuda/plan/cross_entropy.hpp"
#include "cuda/plan/rotary.hpp"
#include "cuda/plan/rows.hpp"
#include "cuda/tangent/plan.hpp"

namespace rapt::cuda {
namespace {

class Words {
 public:
  explicit Words(const std::string& line) {
    std::istringstream stream(line);
    for (std::string word; stream >> word;) {
      const std::size_t equals = word.find('=');
      unread_[word.substr(0, equals)] =
          equals == std::string::npos ? 1 : std::stoll(word.substr(equals + 1));
    }
  }

  std::int64_t number(const std::string& name, std::int64_t otherwise) {
    const auto word = unread_.extract(name);
    return word ? word.mapped() : otherwise;
  }
  bool has(const std::string& name) { return number(name, 0) != 0; }

  DType type() {
    if (has("fp32")) return DType::float32;
    if (has("fp16")) return DType::float16;
    has("bf16");
    return DType::bfloat16;
  }

  void finish() const {
    if (!unread_.empty()) throw std::invalid_argument("unknown word " + unread_.begin()->first);
  }

 private:
  std::map<std::string, std::int64_t> unread_;
};

View shaped(DType dtype, const Extents& shape) { return {.dtype = dtype, .shape = shape}; }

AttentionInputs attention_inputs(Words& words) {
  const DType type = words.type();
  const auto batch = words.number("batch", 4);
  const auto heads = words.number("heads", 16);
  const auto kv_heads = words.number("kv_heads", heads);
  const auto queries = words.number("q", 4096);
  const auto keys = words.number("k", queries);
  const auto head_dim = words.number("d", 128);
  const auto value_dim = words.number("dv", head_dim);

  const bool packed = words.has("packed");
  const auto rows = [&](std::int64_t length, std::int64_t head_count, std::int64_t columns) {
    return shaped(type, packed ? Extents{batch * length, head_count, columns}
                               : Extents{batch, length, head_count, columns});
  };
  AttentionInputs inputs{.q = rows(queries, heads, head_dim),
                         .k = rows(keys, kv_heads, head_dim),
                         .v = rows(keys, kv_heads, value_dim)};
  if (packed) inputs.cu_seqlens_q = inputs.cu_seqlens_k = shaped(DType::int32, {batch + 1});
  if (words.has("seqlens")) inputs.seqlens_q = inputs.seqlens_k = shaped(DType::int32, {batch});
  if (const auto page_size = words.number("page", 0)) {
    const auto pages = keys / page_size;
    inputs.k = shaped(type, {batch * pages, page_size, kv_heads, head_dim});
    inputs.v = shaped(type, {batch * pages, page_size, kv_heads, value_dim});
    inputs.page_table = shaped(DType::int32, {batch, pages});
    inputs.seqlens_k = shaped(DType::int32, {batch});
    inputs.cu_seqlens_k.reset();
  }
  if (words.has("fp8")) inputs.q.dtype = DType::float8_e4m3;
  if (words.has("fp8_cache") || inputs.q.dtype == DType::float8_e4m3) {
    inputs.k.dtype = inputs.v.dtype = DType::float8_e4m3;
  }
  if (words.has("descale")) inputs.k_descale = shaped(DType::float32, {batch, kv_heads});
  if (words.has("q_offsets")) inputs.q_offsets = shaped(DType::int32, {batch});
  if (const auto entries = words.number("chosen", 0)) {
    inputs.key_indices = rows(queries, kv_heads, entries);
    inputs.key_indices->dtype = DType::int32;
  }

  const Extents by_key{batch, 1, 1, keys};
  const Extents by_score{batch, heads, queries, keys};
  if (words.has("mask")) inputs.mask = shaped(DType::boolean, {batch, 1, queries, keys});
  // With "block", a mask of lists alone, which differ from head to head.
  if (const auto block = words.number("block", 0); words.has("block_mask")) {
    inputs.packed_mask =
        PackedMask{{}, {1, block > 0 ? heads : 1, queries, keys}, BlockSize{block, block}};
  }
  if (words.has("key_mask")) inputs.mask = shaped(DType::boolean, by_key);
  if (words.has("bias")) inputs.bias = shaped(type, by_score);
  if (words.has("fp32_bias")) inputs.bias = shaped(DType::float32, by_score);
  if (words.has("shared_bias")) inputs.bias = shaped(type, {1, heads, queries, keys});
  if (words.has("pair_bias")) inputs.bias = shaped(DType::float32, {1, heads, queries, keys});
  if (words.has("key_bias"))
    (inputs.bias ? inputs.second_bias : inputs.bias) = shaped(type, by_key);
  if (words.has("alibi")) inputs.alibi_slopes = shaped(DType::float32, {heads});
  if (words.has("sinks")) inputs.sinks = shaped(DType::float32, {heads});
  return inputs;
}

/// A table by distance, unless a word names another function. Kernels run the "long" one in a loop,
/// over local memory.
mod::Value score_function(Words& words) {
  using namespace mod;
  const Value x = mod::score();
  const Value distance = key() - query();
  const auto gate = [](const Value& position) { return load(3, {sequence(), head(), position}); };
  if (words.has("slopes")) return x + load(1, {head()}) * distance;
  if (words.has("tanh")) return 30 * tanh(x / 30);
  if (words.has("gates")) return x + gate(query()) - gate(key());
  if (words.has("hops")) return x + load(0, {head(), load(4, {sequence(), query(), key()})});
  if (words.has("buckets"))
    return x + load(0, {head(), Value("to_long", {log(abs(distance)) / 0.1})});
  Value result = x + load(0, {head(), clamp(distance, -128, 128) + 128});
  if (!words.has("long")) return result;
  return where(load(2, {query()}) == load(2, {key()}), result, result / load(1, {key()}));
}

Problem read_problem(Words& words) {
  AttentionInputs inputs = attention_inputs(words);
  AttentionOptions options{.device = Device::cuda(),
                           .causal = words.has("causal"),
                           .deterministic = words.has("deterministic"),
                           .training = !words.has("inference"),
                           .bias_gradient = words.has("dbias"),
                           .second_bias_gradient = words.has("dbias2"),
                           .alibi_gradient = words.has("dalibi"),
                           .return_max_scores = words.has("max_scores")};
  options.index_block = words.number("index_block", 1);
  if (words.has("window")) options.window.left = 256;
  if (words.has("softcap")) options.softcap = 30;
  if (words.has("score_mod")) {
    inputs.score_tensors = {shaped(DType::float32, {16, 257}), shaped(DType::bfloat16, {4096}),
                            shaped(DType::int64, {4096}), shaped(DType::float32, {4, 16, 4096}),
                            shaped(DType::int32, {4, 4096, 4096})};
    const bool learns = options.training && !words.has("frozen");
    options.score_tensor_gradients = {learns, learns, false, learns};
    options.score_mod = compile(score_function(words));
  }
  if (words.has("dropout")) {
    options.dropout_p = 0.1;
    inputs.dropout_key = shaped(DType::int64, {1});
  }
  return Signature(inputs, options).problem;
}

std::vector<OwnedSpec> attention_kernels(Words& words, const DeviceLimits& limits) {
  const Problem problem = read_problem(words);
  const DryRuns runs(problem, plan_schemes(problem, limits));
  const std::vector<KernelSpec> specs = runs.kernels();
  return {specs.begin(), specs.end()};
}

std::vector<OwnedSpec> weights_kernels(Words& words) {
  return {OwnedSpec(spec_of(weights_config(read_problem(words)))),
          OwnedSpec(spec_of(ListSequencesConfig{}))};
}

/// Whatever the case gives a gradient has a tangent, and so have q, k and v unless "fixed".
std::vector<OwnedSpec> tangent_kernels(Words& words, const DeviceLimits& limits) {
  TangentProblem problem{read_problem(words), !words.has("fixed_q"), !words.has("fixed_k"),
                         !words.has("fixed_v")};
  problem.training = false;
  const DryRuns runs(problem, tangent_schemes(problem, limits));
  const std::vector<KernelSpec> specs = runs.kernels();
  return {specs.begin(), specs.end()};
}

RowProblem row_problem(RowOperation operation, Words& words) {
  RowProblem problem;
  problem.operation = operation;
  problem.type = scalar_of(words.type());
  problem.rule.rows = words.number("rows", 16384);
  problem.rule.width = static_cast<int>(words.number("width", 4096));
  if (operation == RowOperation::softmax) {
    problem.has_mask = words.has("mask");
    if (words.has("causal")) problem.rule.causal_rows = problem.rule.width;
  } else if (!words.has("no_parameters")) {
    problem.weight = words.has("fp32_parameters") ? Scalar::float32 : problem.type;
    if (operation == RowOperation::layer_norm) problem.bias = problem.weight;
    problem.weight_gradient = true;
    problem.bias_gradient = problem.bias.has_value();
    problem.from_output = words.has("from_output");
  }
  if (operation == RowOperation::softmax) return problem;
  if (words.has("fp32_output")) problem.output = Scalar::float32;
  if (words.has("bf16_output")) problem.output = Scalar::bfloat16;
  if (words.has("residual")) problem.residual = problem.type;
  if (words.has("fp32_residual")) problem.residual = Scalar::float32;
  problem.sum_gradient = problem.residual.has_value();
  problem.residual_gradient = problem.sum_type() != problem.type;
  if (words.has("modulated")) {
    problem.scale = problem.shift = words.has("fp32_modulation") ? Scalar::float32 : problem.type;
    problem.scale_gradient = problem.shift_gradient = true;
    problem.rule.samples = 4;
    problem.rule.sample_rows = problem.rule.rows / 4;
  }
  return problem;
}

std::vector<OwnedSpec> row_kernels(RowOperation operation, Words& words,
                                   const DeviceLimits& limits) {
  const RowProblem problem = row_problem(operation, words);
  const bool strided = words.has("strided");
  std::vector<OwnedSpec> kernels;
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    RowsPlan plan = plan_rows(problem, direction, limits);
    // Operands left as they are made have no stride that allows a wide access.
    if (strided) plan.main = fit_to_layout(plan.main, problem.rule, {});
    for (const KernelSpec& spec : kernels_of(plan)) kernels.emplace_back(spec);
  }
  return kernels;
}

/// Unless the case is "strided", every tensor's rows are contiguous and aligned.
RowTensor row_operand(Scalar type, bool strided) {
  return {.rows = {}, .column = strided ? 2 : 1, .type = type};
}

std::vector<OwnedSpec> rotary_kernels(Words& words, const DeviceLimits& limits) {
  const bool strided = words.has("strided");
  RotaryCall call;
  RotaryProblem& problem = call.problem;
  problem.rule = {.rows = 1 << 20, .width = static_cast<int>(words.number("d", 128))};
  problem.type = scalar_of(words.type());
  problem.table_type = words.has("narrow_tables") ? problem.type : Scalar::float32;
  problem.interleaved = words.has("interleaved");
  problem.normalises = words.has("norm");
  if (problem.normalises && !words.has("no_parameters")) {
    problem.weight = words.has("fp32_parameters") ? Scalar::float32 : problem.type;
  }
  call.tables.pairs = static_cast<int>(words.number("pairs", problem.rule.width / 2));
  call.tables.cos = call.tables.sin = {row_operand(problem.table_type, strided)};
  RowOperands& operands = call.operands;
  operands.values = operands.dy = operands.result = row_operand(problem.type, strided);
  operands.weight = row_operand(problem.weight.value_or(Scalar::float32), strided);

  std::vector<OwnedSpec> kernels;
  for (const bool backward : {false, true}) {
    problem.norm_backward = backward && problem.normalises;
    problem.weight_gradient = backward && problem.weight;
    kernels.emplace_back(spec_of(fit_to_call(plan_rotary(problem, limits).main, call, limits)));
  }
  return kernels;
}

std::vector<OwnedSpec> cross_entropy_kernels(Words& words, const DeviceLimits& limits) {
  alignas(kVectorBytes) static float some_weight = 1;
  const bool strided = words.has("strided");
  LossCall call{.rows = 4096};
  call.logits = call.dlogits = row_operand(scalar_of(words.type()), strided);
  call.rule.classes = static_cast<int>(words.number("width", 4096));
  call.rule.softcap = words.has("softcap") ? 30 : 0;
  call.rule.smoothing = words.has("smoothing") ? 0.1F : 0;
  call.rule.weight = row_operand(Scalar::float32, strided);
  if (words.has("weights")) call.rule.weight.data = &some_weight;

  std::vector<OwnedSpec> kernels{OwnedSpec(spec_of(SumLossesConfig{}))};
  for (const bool backward : {false, true}) {
    call.backward = backward;
    kernels.emplace_back(spec_of(plan_cross_entropy(call, limits).config));
  }
  return kernels;
}

std::vector<OwnedSpec> append_kernels(Words& words) {
  AppendConfig config{.type = scalar_of(words.type()), .width = Append::kWide};
  config.by_token = words.has("by_token") ? 1 : 0;
  config.cache_type = words.has("fp8_cache") ? Scalar::float8_e4m3 : config.type;
  return {OwnedSpec(spec_of(config))};
}

std::vector<OwnedSpec> merge_kernels(Words& words) {
  const u16 width = words.has("strided") ? 1 : MergeResultsConfig::kVectorWidth;
  const bool has_table = words.number("partials", 2) > MergeResultsParams::kPartials;
  return {OwnedSpec(spec_of(MergeResultsConfig{width, false, has_table})),
          OwnedSpec(spec_of(MergeResultsConfig{width, true, has_table}))};
}

/// Lists if there is a "block" size, and a function of documents, or with "long" of a float grid.
std::vector<OwnedSpec> mask_builder_kernels(Words& words) {
  using namespace mod;
  const auto block = static_cast<int>(words.number("block", 0));
  BlockLists lists;
  if (block > 0) lists = {{{.counts = {.present = true}}}, block, block};
  Problem function;
  function.tables = {TableSpec{{4096}, Scalar::int64}, TableSpec{{4096, 2}, Scalar::float32}};
  if (words.has("mask_mod")) {
    Value shown = (load(0, {query()}) == load(0, {key()})) & (key() <= query());
    if (words.has("long")) {
      const auto gap = [](int axis) { return load(1, {query(), axis}) - load(1, {key(), axis}); };
      shown = shown | (Value("sqrt", {gap(0) * gap(0) + gap(1) * gap(1)}) < 2.5) |
              ((query() - key()) % 7 == floor_divide(query(), 32));
    }
    score::describe_mask(compile(shown), function);
  }
  return {OwnedSpec(spec_of(FingerprintConfig{})),
          OwnedSpec(spec_of(StartMaskConfig{function.program})),
          OwnedSpec(spec_of(MaskRowsConfig::of(function.program, lists)))};
}

std::vector<OwnedSpec> read_kernels(Words& words, const DeviceLimits& limits) {
  if (words.has("softmax")) return row_kernels(RowOperation::softmax, words, limits);
  if (words.has("layer_norm")) return row_kernels(RowOperation::layer_norm, words, limits);
  if (words.has("rms_norm")) return row_kernels(RowOperation::rms_norm, words, limits);
  if (words.has("rotary")) return rotary_kernels(words, limits);
  if (words.has("cross_entropy")) return cross_entropy_kernels(words, limits);
  if (words.has("attention_weights")) return weights_kernels(words);
  if (words.has("append")) return append_kernels(words);
  if (words.has("merge")) return merge_kernels(words);
  if (words.has("build_mask")) return mask_builder_kernels(words);
  if (words.has("widen")) return {OwnedSpec(spec_of(WidenConfig{scalar_of(words.type())}))};
  if (words.has("tangent")) return tangent_kernels(words, limits);
  return attention_kernels(words, limits);
}

/// Each of `firsts` joined with each of `seconds`.
void cross(std::vector<std::string>& cases, std::initializer_list<const char*> firsts,
           std::initializer_list<const char*> seconds) {
  for (const std::string first : firsts) {
    for (const char* second : seconds) cases.push_back(first + " " + second);
  }
}

void add_attention(std::vector<std::string>& cases) {
  cross(cases,
        {"d=8", "d=32", "d=40", "d=64", "d=72", "d=96", "d=128", "d=160", "d=192", "d=256",
         "d=192 dv=128", "d=64 dv=256"},
        {"bf16", "fp16 causal packed kv_heads=4"});
  const char* everything =
      "window dropout mask shared_bias key_bias dbias dbias2 alibi softcap sinks deterministic";
  cross(cases, {"d=64", "d=128", "d=256"},
        {"causal", "inference", "q=64 batch=64", "q=128 batch=64", "q=512 batch=32",
         "q=1 k=8192 kv_heads=2 inference", "window seqlens q_offsets", "deterministic", "dropout",
         "mask", "key_mask", "bias", "shared_bias dbias", "fp32_bias dbias", "key_bias dbias",
         "alibi causal", "softcap sinks", "fp16 causal packed dropout", everything});
  cross(cases, {"batch=384 heads=4 q=384 dbias"},
        {"d=32 pair_bias key_mask", "d=48 fp16 shared_bias dropout mask"});
  cross(cases, {"bias dbias"}, {"d=32 fp16", "d=64", "d=128"});
  cross(cases, {"d=64", "d=128", "d=256"}, {"alibi dalibi causal"});
  cross(cases, {"d=64 q=64 batch=64"}, {"alibi dalibi"});
  cross(cases, {"score_mod"}, {"d=64", "d=128 causal", "inference q=1 k=8192 mask"});
  cross(cases, {"score_mod"}, {"gates d=64 causal", "hops d=64", "hops d=128"});
  cross(cases, {"block_mask"}, {"d=128 causal", "d=128 block=64", "inference q=1 k=8192"});
  cross(cases, {"max_scores inference"}, {"d=128 causal", "d=64 q=128 batch=64", "q=1 k=8192"});
  cross(cases, {"d=64 dalibi", "d=128 dalibi", "d=256 dalibi", "fp32 d=64 dalibi"}, {everything});
  cross(cases, {"d=64", "d=128", "d=256", "d=512"}, {"batch=1 kv_heads=1 q=1024"});
  cross(cases, {"d=64", "d=128 dropout mask bias softcap", "d=512"},
        {"batch=1 heads=2 q=1 k=4096"});
  cross(cases, {"d=64"}, {"batch=9 heads=2 q=1 k=4096 deterministic sinks"});

  cross(cases, {"d=264", "d=320", "d=64 dv=384", "d=448 dv=128", "d=576 dv=512", "d=1024"},
        {"bf16"});
  cross(cases, {"d=512", "d=520"}, {"bf16", "fp16 causal packed dropout", everything});
  cross(cases, {"d=576 dv=512"}, {"causal packed", everything});
  cross(cases, {"d=512"}, {"window dropout mask shared_bias key_bias alibi softcap"});
  cross(cases, {"fp32"}, {"d=7", "d=128", "d=200 causal", "d=1024", "d=128 causal packed dropout"});
  cross(cases, {"fp32 d=64"}, {"", "q=64 batch=64", "batch=1 kv_heads=1 q=1024", everything});
  cross(cases, {"fp32"},
        {"d=96 dv=32 mask alibi", "d=64 fp32_bias", "d=96 key_bias",
         "d=128 batch=1 kv_heads=1 q=1024"});
}

void add_caches(std::vector<std::string>& cases) {
  const char* everything = "window dropout mask bias key_bias alibi softcap sinks";
  cross(cases, {"inference q=1 k=8192 kv_heads=4 page=16"},
        {"d=64 fp8", "d=72 fp16", "d=128", "d=128 fp8_cache", "d=256 fp8_cache", "d=576 dv=512",
         everything});
  cross(cases, {"inference q=4 k=8192 causal kv_heads=1 d=576 dv=512"},
        {"page=64", "page=16 heads=32 max_scores"});
  cross(cases, {"inference q=1 k=8192 heads=32 kv_heads=1 d=576 dv=512"},
        {"page=64 seqlens", "fp8_cache", "mask dropout"});
  cross(cases, {"inference k=8192"},
        {"q=8 kv_heads=2 d=128", "q=1 kv_heads=1 d=192 dv=128 deterministic"});
  cross(cases, {"inference packed causal k=8192 page=16"},
        {"d=128 fp8_cache", "d=256", "d=576 dv=512 fp8", "d=64 fp32"});
  cross(
      cases, {"inference"},
      {"fp8 d=64", "fp8 d=128 causal descale", "fp8 d=256", "fp8 d=96 mask bias", "fp8_cache d=128",
       "fp8 d=40 page=16 causal", "page=16 d=128 causal", "page=16 d=64 dv=96 alibi"});
  cross(cases, {"inference fp32"},
        {"q=1 k=8192 kv_heads=4", "q=16 k=900 d=256", "q=1 k=8192 d=40 page=16",
         "q=2 k=900 d=64 dropout mask bias softcap"});
  cross(cases, {"inference q=100 k=8192 batch=16"},
        {"d=64 seqlens mask", "d=128 page=16 fp8_cache"});
  cross(cases, {"append"}, {"fp16", "fp8_cache", "by_token"});
  cross(cases, {"widen"}, {"fp16", "bf16"});
}

void add_chosen(std::vector<std::string>& cases) {
  cross(cases, {"chosen=512"},
        {"d=576 dv=512 kv_heads=1 deterministic", "d=256 fp16 packed causal", "fp32 d=72",
         "d=128 dropout mask bias key_bias dbias dbias2 alibi dalibi softcap sinks max_scores",
         "d=64 score_mod gates block_mask", "inference q=1 k=8192 kv_heads=1 d=256 page=16 fp8"});
  cross(cases, {"chosen=2048 kv_heads=1 heads=64"},
        {"d=576 dv=512", "d=512 fp16 packed max_scores index_block=4",
         "d=576 dv=512 inference q=1 k=8192 page=64 fp8_cache descale"});
  cross(cases, {"chosen=16 index_block=64 causal heads=64 kv_heads=4"},
        {"d=128", "d=72 dv=64 fp16"});
}

/// Keys that fit one tile, and a problem too small to fill a GPU.
void add_short(std::vector<std::string>& cases) {
  cross(cases, {"batch=256"},
        {"d=32 q=49 shared_bias dbias", "d=64 q=197", "d=64 q=256 inference", "d=40 q=4096 k=77",
         "d=64 q=60 packed dropout", "d=80 q=20 causal key_mask", "d=256 q=32",
         "d=64 q=128 shared_bias dbias key_mask dropout"});
  cross(cases, {"batch=1 heads=1"}, {"d=80 q=1408", "d=256 fp16 q=300 dropout"});
  cross(cases, {"packed batch=4 heads=4"}, {"d=64 q=80", "d=128 q=1024 causal mask inference"});
}

void add_rotary_and_loss(std::vector<std::string>& cases) {
  cross(cases, {"rotary", "rotary norm"},
        {"d=128", "d=80 fp16 narrow_tables", "d=64 interleaved", "d=80 pairs=10"});
  cross(cases, {"rotary norm"},
        {"d=256 pairs=32 fp32_parameters", "d=1023 fp32 no_parameters", "d=128 strided"});
  cross(cases, {"cross_entropy"},
        {"width=3", "width=1000 fp16 smoothing", "width=50257", "width=151936",
         "width=32000 fp32 strided", "width=256000 softcap",
         "width=50257 softcap smoothing weights"});
}

void add_rows(std::vector<std::string>& cases) {
  cross(cases, {"softmax", "layer_norm"},
        {"width=7", "width=128 fp16", "width=768", "width=1001", "width=4096 fp32",
         "width=16384 fp16", "width=50257", "width=300000", "width=1024 strided"});
  cross(cases, {"width=1024", "width=8191"},
        {"softmax mask", "softmax causal fp16", "rms_norm", "layer_norm no_parameters",
         "layer_norm fp32_parameters from_output"});
  cross(cases, {"width=4096", "width=1001"},
        {"rms_norm residual", "layer_norm fp32_residual fp32_parameters modulated"});
  cases.insert(cases.end(),
               {"layer_norm width=77", "layer_norm width=768 fp32_parameters fp32_output",
                "layer_norm width=1536 no_parameters modulated fp32_modulation"});
}

}  // namespace

std::map<std::string, DeviceLimits> cards() {
  const auto limits = [](const char* name) { return limits_of(named_gpu(name).index); };
  return {{"sm_80", limits("a100")},  {"sm_86", limits("a40")},   {"sm_89", limits("rtx4090")},
          {"sm_90a", limits("h100")}, {"sm_100", limits("b200")}, {"sm_120", limits("rtx5090")}};
}

Problem attention_problem(const std::string& line) {
  Words words(line);
  const Problem problem = read_problem(words);
  words.finish();
  return problem;
}

std::string explain(const std::string& line, const DeviceLimits& limits) {
  const Problem problem = attention_problem(line);
  return describe(problem, plan_schemes(problem, limits));
}

std::vector<OwnedSpec> kernels_of(const std::string& line, const DeviceLimits& limits) {
  Words words(line);
  std::vector<OwnedSpec> kernels = read_kernels(words, limits);
  words.finish();
  return kernels;
}

std::vector<std::string> covering_set() {
  std::vector<std::string> cases;
  add_attention(cases);
  add_short(cases);
  add_caches(cases);
  add_chosen(cases);
  add_rows(cases);
  add_rotary_and_loss(cases);
  cross(cases, {"attention_weights inference"},
        {"d=64", "d=200 fp16 dropout mask bias key_bias alibi softcap",
         "d=72 fp32 block_mask score_mod"});
  cross(cases, {"merge", "merge strided"}, {"partials=2", "partials=9"});
  cross(cases, {"tangent"},
        {"d=64", "d=128 causal packed", "d=72 dv=40 fp16 fixed_k fixed_v", "d=64 fixed_q fixed_k",
         "d=64 dropout mask", "d=128 bias dbias", "d=64 alibi dalibi softcap",
         "d=64 score_mod block_mask", "d=256", "fp32 d=128 dropout"});
  cross(cases, {"build_mask"}, {"mask_mod", "block=128", "block=4", "block=48 mask_mod long"});
  return cases;
}

}  // namespace rapt::cuda
