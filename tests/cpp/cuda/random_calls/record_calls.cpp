// Prints what the random calls do: their launches on a GPU, or a hash of each result on the CPU.
//
// Each line is a kind, a tab and the rest. A "problem" is followed by its "call"s, and a call by
// its "launch"es or "result"s. A problem that the library refuses ends with an "error".
#include <algorithm>
#include <bit>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "random_calls.hpp"

namespace {

void print_launches(const random_calls::Call& call) {
  for (const random_calls::Range& range : call.ranges) {
    if (range.name != "workspace" && range.name != "saved") continue;
    std::cout << "result\t" << range.name << "_bytes=" << range.bytes << '\n';
  }
  for (const fake::Launch& launch : call.launches) {
    std::cout << "launch\t" << describe(call, launch) << '\n';
  }
}

void print_bits(const random_calls::Call& call) {
  for (const random_calls::Range& range : call.ranges) {
    if (!range.writable || range.name == "workspace") continue;
    const std::string_view bytes(std::bit_cast<const char*>(range.begin), range.bytes);
    std::cout << "result\t" << range.name << '=' << std::hash<std::string_view>{}(bytes) << '\n';
  }
}

void print_problem(int seed, rapt::Device device) {
  const bool on_cpu = device == rapt::Device::cpu();
  std::string title = "problem\tseed " + std::to_string(seed);
  if (!on_cpu)
    title += " on sm_" + std::to_string(random_calls::kGpus.at(device.index).architecture);
  std::cout << title << '\n';
  try {
    random_calls::run(seed, device, [&](const random_calls::Call& call) {
      if (call.operation == "merge forward") std::cout << title << ", merge\n";
      std::cout << "call\t" << call.operation << ": " << call.problem << '\n';
      (on_cpu ? print_bits : print_launches)(call);
    });
  } catch (const random_calls::Refusal& refusal) {
    std::string text = refusal.what();
    std::ranges::replace(text, '\n', ' ');
    std::cout << "error\t" << text << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view where = argc == 4 ? argv[1] : "";
  if (where != "cpu" && where != "gpu") {
    throw std::invalid_argument("usage: record_calls cpu|gpu FIRST_SEED SEEDS");
  }
  const int first = std::stoi(argv[2]);
  for (int seed = first, end = first + std::stoi(argv[3]); seed < end; ++seed) {
    if (where == "cpu") {
      print_problem(seed, rapt::Device::cpu());
      continue;
    }
    for (int gpu = 0; gpu < std::ssize(random_calls::kGpus); ++gpu) {
      print_problem(seed, rapt::Device::cuda(gpu));
    }
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
