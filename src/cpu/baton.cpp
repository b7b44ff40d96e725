// Out of line, so that no copy of the standard library's waiting code is compiled with the kernels.
#include "cpu/baton.hpp"

namespace rapt::cpu {

void Baton::start(const Baton* before, Range key_tiles) {
  before_ = before;
  key_tiles_ = key_tiles;
  lowest_passed_ = key_tiles.end;
}

void Baton::take(int key_tile) const {
  // The nearest block that has the tile waited for the others in its turn.
  const Baton* other = before_;
  while (other != nullptr && !other->key_tiles_.contains(key_tile)) other = other->before_;
  if (other == nullptr) return;
  for (int lowest = other->lowest_passed_; lowest > key_tile; lowest = other->lowest_passed_) {
    other->lowest_passed_.wait(lowest);
  }
}

void Baton::pass(int key_tile) {
  lowest_passed_ = key_tile;
  lowest_passed_.notify_all();
}

}  // namespace rapt::cpu
