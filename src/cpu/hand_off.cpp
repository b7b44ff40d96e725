// Out of line, so that no copy of the standard library's waiting code is compiled with the kernels.
#include "cpu/hand_off.hpp"

namespace rapt::cpu {

void HandOff::start(const HandOff* before, Range key_tiles) {
  before_ = before;
  key_tiles_ = key_tiles;
  lowest_released_ = key_tiles.end;
}

void HandOff::acquire(int key_tile) const {
  // It is enough to wait for the nearest block that has the tile, which waited for the others.
  const HandOff* other = before_;
  while (other != nullptr && !other->key_tiles_.contains(key_tile)) other = other->before_;
  if (other == nullptr) return;
  for (int lowest = other->lowest_released_; lowest > key_tile; lowest = other->lowest_released_) {
    other->lowest_released_.wait(lowest);
  }
}

void HandOff::release(int key_tile) {
  lowest_released_ = key_tile;
  lowest_released_.notify_all();
}

}  // namespace rapt::cpu
