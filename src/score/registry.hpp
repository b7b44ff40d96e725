// Keeps the nodes of every score program that the process has planned, once for each structure.
//
// A kernel's configuration holds only their id. That is a hash of the nodes, so it is the same in
// every process, and the disk cache finds the kernel again.
#pragma once

#include <bit>
#include <map>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "rules/score.hpp"

namespace rapt::score {

class Registry {
 public:
  /// Never destroyed, since plans point into it.
  static Registry& get() {
    static auto& registry = *new Registry;
    return registry;
  }

  /// The id is 0 for no nodes.
  u64 add(const std::vector<ScoreNode>& nodes) {
    if (nodes.empty()) return 0;
    u64 id = std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(nodes.data()), std::span(nodes).size_bytes()});
    const std::scoped_lock lock(mutex_);
    while (programs_.try_emplace(id, nodes).first->second != nodes) ++id;
    return id;
  }

  std::span<const ScoreNode> nodes(u64 id) {
    if (id == 0) return {};
    const std::scoped_lock lock(mutex_);
    return programs_.at(id);
  }

 private:
  std::mutex mutex_;
  std::map<u64, std::vector<ScoreNode>> programs_{{0, {}}};
};

}  // namespace rapt::score
