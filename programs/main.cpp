// Runs attention on random inputs through the public C++ API, times it and checks the result.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <optional>
#include <span>
#include <sstream>
#include <string>

#include <CLI/CLI.hpp>
#include <rapt/attention.hpp>

#include "array.hpp"
#include "batch.hpp"
#include "memory.hpp"
#include "reference.hpp"

namespace {

namespace fs = std::filesystem;

struct Arguments {
  std::string mode;
  Settings settings;
  std::string dtype = "float16";
  std::string device = has_gpu() ? "cuda" : "cpu";
  int iterations = 20;
  bool check = true;
  unsigned seed = 0;
  std::string save;
};

std::map<std::string, rapt::DType> dtypes() {
  return {{"float16", rapt::DType::float16},
          {"bfloat16", rapt::DType::bfloat16},
          {"float32", rapt::DType::float32}};
}

/// The second spelling of an option is that of CUTLASS's example 41.
void declare(CLI::App& app, Arguments& arguments) {
  app.add_option("mode", arguments.mode,
                 "fixed: forward; variable: forward on packed sequences of random lengths; "
                 "backward: the gradients of fixed")
      ->required()
      ->check(CLI::IsMember({"fixed", "variable", "backward"}));

  const auto count = [&](const char* names, int& value, const char* help) {
    CLI::Option* option = app.add_option(names, value, help)->check(CLI::Range(1, 1 << 24));
    if (value != 0) option->capture_default_str();
  };
  Settings& settings = arguments.settings;
  count("--batch-size,--batch_size", settings.sequences, "Sequences");
  count("--heads,--head_number", settings.heads, "Query heads");
  count("--kv-heads", settings.kv_heads, "Key and value heads (default: --heads)");
  count("--head-size,--head_size", settings.head_dim, "Of queries and keys");
  count("--head-size-v,--head_size_v", settings.value_dim, "Of values (default: --head-size)");
  count("--seq-length,--seq_length", settings.queries, "Queries in a sequence; variable: at most");
  count("--seq-length-kv,--seq_length_kv", settings.keys, "Keys (default: --seq-length)");
  count("--iterations", arguments.iterations, "Timed runs");

  app.option_defaults()->always_capture_default();
  app.add_option("--dtype", arguments.dtype, "Element type")->check(CLI::IsMember(dtypes()));
  app.add_option("--device", arguments.device, "Where to run")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--seed", arguments.seed, "Of the inputs and the lengths");
  app.add_flag("--causal,!--no-causal", settings.causal, "Query i sees keys 0 to i (default)");
  app.add_flag("--check,--reference-check,!--no-check", arguments.check,
               "Compare with a double-precision reference (default)");
  app.add_option("--save", arguments.save, "A new folder for the tensors, as raw float32")
      ->check(CLI::NonexistentPath);
}

template <class Function>
double mean_milliseconds(rapt::Device device, int iterations, Function run) {
  run();
  synchronize(device);
  const auto start = std::chrono::steady_clock::now();
  for (int iteration = 0; iteration < iterations; ++iteration) run();
  synchronize(device);
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;
  return taken.count() / iterations;
}

/// Prints the plan and the time, and returns the inputs and the results by name.
Tensors run(const Batch& batch, const Arguments& arguments, std::mt19937& random) {
  const bool backward = arguments.mode == "backward";
  const rapt::Device device =
      arguments.device == "cpu" ? rapt::Device::cpu() : rapt::Device::cuda();
  std::map<std::string, Array> arrays;
  const auto output = [&](const char* name, const rapt::Extents& shape) {
    return arrays.try_emplace(name, device, dtypes().at(arguments.dtype), shape)
        .first->second.view();
  };
  const auto input = [&](const char* name, const rapt::Extents& shape) {
    const rapt::View view = output(name, shape);
    arrays.at(name).fill_normal(random);
    return view;
  };
  std::vector<Memory> offset_memory;
  const auto offsets = [&](std::span<const std::int64_t> values) -> std::optional<rapt::View> {
    if (!batch.variable) return std::nullopt;
    Memory& memory = offset_memory.emplace_back(device, values.size_bytes());
    memory.upload(values.data());
    return rapt::View{memory.buffer().data, rapt::DType::int64, {std::ssize(values)}};
  };

  const rapt::AttentionInputs inputs{.q = input("q", batch.q_shape(batch.head_dim)),
                                     .k = input("k", batch.k_shape(batch.head_dim)),
                                     .v = input("v", batch.k_shape(batch.value_dim)),
                                     .cu_seqlens_q = offsets(batch.q_offsets),
                                     .cu_seqlens_k = offsets(batch.k_offsets)};
  rapt::AttentionOptions options{.device = device, .causal = batch.causal, .training = backward};
  if (batch.causal) options.q_offset = 0;
  const rapt::AttentionPlan plan(inputs, options);
  std::cout << plan.explain() << '\n';

  const Memory saved(device, plan.saved_bytes());
  const Memory workspace(device,
                         std::max(plan.forward_workspace_bytes(), plan.backward_workspace_bytes()));
  const rapt::AttentionOutputs outputs{.out = output("out", plan.out_shape()),
                                       .saved = saved.buffer()};
  const rapt::Context context{.workspace = workspace.buffer()};

  double milliseconds = 0;
  if (backward) {
    const rapt::AttentionGradients gradients{.dout = input("dout", plan.out_shape()),
                                             .dq = output("dq", inputs.q.shape),
                                             .dk = output("dk", inputs.k.shape),
                                             .dv = output("dv", inputs.v.shape)};
    plan.forward(inputs, outputs, context);
    milliseconds = mean_milliseconds(device, arguments.iterations,
                                     [&] { plan.backward(inputs, outputs, gradients, context); });
  } else {
    milliseconds = mean_milliseconds(device, arguments.iterations,
                                     [&] { plan.forward(inputs, outputs, context); });
  }
  std::cout << (backward ? "backward: " : "forward: ") << milliseconds << " ms, "
            << batch.flops(backward) / milliseconds * 1e-9 << " TFLOP/s\n"
            << std::flush;

  Tensors tensors;
  for (const auto& [name, array] : arrays) tensors[name] = array.values();
  return tensors;
}

std::string as_json(const Batch& batch, const std::string& dtype) {
  std::ostringstream json;
  json << R"({"dtype": ")" << dtype << R"(", "causal": )" << std::boolalpha << batch.causal;
  for (const auto& [name, value] : {std::pair<const char*, std::int64_t>{"heads", batch.heads},
                                    {"kv_heads", batch.kv_heads},
                                    {"head_size", batch.head_dim},
                                    {"head_size_v", batch.value_dim},
                                    {"sequences", batch.sequences},
                                    {"total_queries", batch.q_offsets.back()},
                                    {"total_keys", batch.k_offsets.back()}}) {
    json << ", \"" << name << "\": " << value;
  }
  return json.str() + "}\n";
}

void write_file(const fs::path& path, const void* data, std::size_t bytes) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes));
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

void save(const fs::path& folder, const std::string& description, const Tensors& tensors) {
  fs::create_directories(folder);
  write_file(folder / "problem.json", description.data(), description.size());
  for (const auto& [name, values] : tensors) {
    write_file(folder / (name + ".f32"), values.data(), std::span(values).size_bytes());
  }
}

bool check(const Batch& batch, const Tensors& tensors, rapt::DType dtype) {
  bool passed = true;
  for (const auto& [name, expected] : reference_attention(batch, tensors)) {
    const double worst = expected.worst_error(tensors.at(name), dtype);
    std::cout << name << ": the worst error is " << worst << " of its tolerance\n";
    passed = passed && worst <= 1;
  }
  std::cout << (passed ? "Passed\n" : "Failed\n");
  return passed;
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Runs Rapt's attention on random inputs, times it and checks the result.");
  Arguments arguments;
  declare(app, arguments);
  CLI11_PARSE(app, argc, argv);
  arguments.settings.variable = arguments.mode == "variable";

  std::mt19937 random(arguments.seed);
  const Batch batch(arguments.settings, random);
  const std::string description = as_json(batch, arguments.dtype);
  std::cout.precision(3);
  std::cout << description;
  const Tensors tensors = run(batch, arguments, random);
  if (!arguments.save.empty()) save(arguments.save, description, tensors);
  return !arguments.check || check(batch, tensors, dtypes().at(arguments.dtype)) ? 0 : 1;
} catch (const std::bad_alloc&) {
  std::cerr << "error: this shape does not fit in memory\n";
  return 2;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
