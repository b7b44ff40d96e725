// Causal attention on the CPU. All scores are equal, so each output is the mean of the values so
// far, and the program prints 2 3 4 5.
#include <cstddef>
#include <iostream>
#include <vector>

#include <rapt/attention.hpp>

int main() try {
  std::vector<float> zeros(4);
  std::vector<float> values{2, 4, 6, 8};
  std::vector<float> out(4);
  const auto view = [](std::vector<float>& data) {
    return rapt::View{.data = data.data(), .dtype = rapt::DType::float32, .shape = {1, 4, 1, 1}};
  };

  const rapt::AttentionInputs inputs{.q = view(zeros), .k = view(zeros), .v = view(values)};
  const rapt::AttentionPlan plan(inputs, {.device = rapt::Device::cpu(), .causal = true});
  std::vector<std::byte> workspace(plan.forward_workspace_bytes());
  plan.forward(inputs, {.out = view(out)}, {.workspace = {workspace.data(), workspace.size()}});

  for (const float mean : out) std::cout << mean << ' ';
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
