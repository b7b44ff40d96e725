#include "faults.hpp"

#include <regex>
#include <sstream>

namespace rapt::cuda {

int reported(const std::string& log, const std::string& unit) {
  const std::regex pattern("([0-9]+) " + unit);
  int total = 0;
  for (std::sregex_iterator match(log.begin(), log.end(), pattern), end; match != end; ++match) {
    total += std::stoi((*match)[1]);
  }
  return total;
}

std::vector<std::string> faults_of(const KernelSpec& spec, const std::string& log,
                                   const DeviceLimits& limits, Spills spills) {
  constexpr int kRegistersPerBlock = 65536;
  std::vector<std::string> faults;
  const auto at_most = [&](int limit, int amount, const std::string& what) {
    if (amount > limit) {
      faults.push_back(std::to_string(amount) + " " + what + " (limit " + std::to_string(limit) +
                       ")");
    }
  };
  if (log.find("entry function '" + std::string(spec.entry) + "'") == std::string::npos) {
    faults.push_back(std::string("ptxas did not compile an entry point named ") + spec.entry);
  }
  if (spills == Spills::fail) {
    at_most(0, reported(log, "bytes spill stores"), "bytes of spills");
    at_most(0, reported(log, "bytes stack frame"), "bytes of local memory");
  }
  at_most(kRegistersPerBlock, round_up(reported(log, "registers"), 8) * spec.threads,
          "registers in a block");
  at_most(limits.shared_bytes, spec.shared_bytes + reported(log, "bytes smem"),
          "bytes of shared memory");

  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("Potential Performance Loss") != std::string::npos ||
        line.find("serialized") != std::string::npos) {
      faults.push_back(line);
    }
  }
  return faults;
}

}  // namespace rapt::cuda
