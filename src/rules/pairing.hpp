// The arithmetic of a rotary embedding, which `rotary` and `append_kv` share.
#pragma once

namespace rapt {

/// A channel's place in its pair.
struct PairedChannel {
  int pair = 0;  ///< The column of the tables that holds its angle.
  int partner = 0;
  bool second = false;
};

/// For one of a head's first `2 * pairs` channels. Pair i is channels i and i + `pairs`, or if
/// `interleaved`, 2i and 2i + 1.
constexpr PairedChannel paired(int channel, int pairs, bool interleaved) {
  if (interleaved) return {channel >> 1, channel ^ 1, (channel & 1) != 0};
  if (channel < pairs) return {channel, channel + pairs, false};
  return {channel - pairs, channel - pairs, true};
}

/// A channel after its pair has turned by an angle. Negating `sin` turns it back.
constexpr float rotated(float own, float partner, float cos, float sin, bool second) {
  return own * cos + (second ? partner : -partner) * sin;
}

}  // namespace rapt
