// Plans a set of calls for GPUs that need not be present, compiles their kernels, and fails if one
// spills, serialises its matrix products or exceeds the card's limits.
#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <sstream>

#include <CLI/CLI.hpp>

#include "cases.hpp"
#include "cuda/runtime/compiler.hpp"
#include "faults.hpp"

namespace rapt::cuda {
namespace {

struct Arguments {
  std::vector<std::string> cases;
  std::vector<std::string> cards{"sm_90a"};
  std::size_t every = 1;
  bool allow_spills = false;
  bool verbose = false;
  std::string dump;
};

struct Job {
  std::string title;
  DeviceLimits limits;
  OwnedSpec kernel;
};

class Check {
 public:
  explicit Check(Arguments arguments) : arguments_(std::move(arguments)) {}

  bool run() {
    for (const std::string& card : arguments_.cards) {
      const auto& given = arguments_.cases;
      for (const auto& line : given.empty() ? covering_set() : given) plan(card, line);
      sample();
    }
#pragma omp parallel for schedule(dynamic)
    for (std::size_t index = 0; index < jobs_.size(); ++index) compile(index);
    std::cout << "NVRTC " << compiler_.version() << ": planned " << planned_.size()
              << " kernels, compiled " << jobs_.size() << " (" << spilling_
              << " use local memory), found " << faults_ << " faults\n";
    return faults_ == 0;
  }

 private:
  void plan(const std::string& card, const std::string& line) {
    const DeviceLimits limits = cards().at(card);
    const std::string title = card + " [" + line + "] ";
    try {
      for (const OwnedSpec& kernel : kernels_of(line, limits)) {
        const KernelSpec spec = kernel.spec();
        if (!planned_.insert(compiler_.key(spec, limits.architecture)).second) continue;
        // Sampling never drops a kernel that is bound to fail.
        auto& list = spec.shared_bytes > limits.shared_bytes ? jobs_ : candidates_[spec.source];
        list.push_back({title + spec.entry, limits, kernel});
      }
    } catch (const std::exception& error) {
      report(title, {error.what()});
    }
  }

  /// Takes at least one kernel from each file, and starts elsewhere for each card.
  void sample() {
    for (const auto& [source, jobs] : candidates_) {
      const std::size_t step = std::min(arguments_.every, jobs.size());
      for (std::size_t i = cards_sampled_ % step; i < jobs.size(); i += step) {
        jobs_.push_back(jobs[i]);
      }
    }
    candidates_.clear();
    ++cards_sampled_;
  }

  void compile(std::size_t index) {
    const Job& job = jobs_[index];
    const KernelSpec spec = job.kernel.spec();
    try {
      const CompiledKernel compiled = compiler_.compile(spec, job.limits.architecture);
      std::ostringstream title;
      title << job.title << ": " << spec.threads << " threads, "
            << reported(compiled.log, "registers") << " registers, " << spec.shared_bytes
            << " bytes shared";
      if (!arguments_.dump.empty()) {
        const std::string stem = arguments_.dump + "/" + spec.entry + "-" + std::to_string(index);
        std::ofstream(stem + ".cu") << translation_unit(spec);
        std::ofstream(stem + ".cubin", std::ios::binary) << compiled.image;
        std::ofstream(stem + ".log") << title.str() << '\n' << compiled.log;
      }
      if (reported(compiled.log, "bytes stack frame") > 0) ++spilling_;
      const Spills spills = arguments_.allow_spills ? Spills::allowed : Spills::fail;
      report(title.str(), faults_of(spec, compiled.log, job.limits, spills));
    } catch (const std::exception& error) {
      report(job.title, {error.what()});
    }
  }

  void report(const std::string& title, const std::vector<std::string>& faults) {
    if (faults.empty() && !arguments_.verbose) return;
#pragma omp critical
    {
      faults_ += faults.size();
      std::cout << (faults.empty() ? "ok   " : "FAIL ") << title << '\n';
      for (const std::string& fault : faults) std::cout << "       " << fault << '\n';
      std::cout.flush();
    }
  }

  Arguments arguments_;
  Compiler compiler_;
  std::set<std::string> planned_;
  std::map<std::string, std::vector<Job>> candidates_;
  std::size_t cards_sampled_ = 0;
  std::vector<Job> jobs_;
  std::atomic<int> spilling_ = 0;
  std::size_t faults_ = 0;
};

}  // namespace
}  // namespace rapt::cuda

int main(int argc, char** argv) try {
  using rapt::cuda::Arguments;
  CLI::App app("Compiles Rapt's kernels without a GPU, and checks the compiler's report.");
  Arguments arguments;
  app.add_option("cases", arguments.cases,
                 "Calls such as 'bf16 d=128 causal dropout' (default: the covering set)");
  app.add_option("--cards", arguments.cards, "The GPUs to plan for, separated by commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(rapt::cuda::cards()))
      ->capture_default_str();
  app.add_option("--every", arguments.every, "Plan all, but compile one kernel in this many")
      ->check(CLI::PositiveNumber);
  app.add_flag("--allow-spills", arguments.allow_spills, "Count spills, but do not fail on them");
  app.add_flag("-v,--verbose", arguments.verbose, "List the kernels that pass too");
  app.add_option("--dump", arguments.dump, "A new folder for each kernel's source, cubin and log")
      ->check(CLI::NonexistentPath);
  CLI11_PARSE(app, argc, argv);

  if (!arguments.dump.empty()) std::filesystem::create_directories(arguments.dump);
  return rapt::cuda::Check(std::move(arguments)).run() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
