// Moves a thread's share of a row between global memory and registers.
//
// A wide load at the edge of a ragged row takes in some bytes beside it. They share an aligned
// 16 bytes with an element of the row, so the load cannot fault, and their values are never used.
// Stores touch nothing but the row.
//
// Loads carry no cache hint, although most data is read once. On an H100, L1::no_allocate cost 3%
// on aligned rows and 10% on ragged ones.
#pragma once

#include "cuda/kernels/ptx/stream.cuh"
#include "cuda/kernels/rows/frame.cuh"

namespace rapt::cuda {

/// The columns of a `Frame` in any element type, packed as they are in memory.
template <Scalar kType>
struct Tile {
  static constexpr int kBytes = bytes_of(kType);
  static constexpr int kPerWord = 4 / kBytes;
  static constexpr int kWords = kPacketColumns / kPerWord;

  u32 words[kPackets][kWords] = {};

  /// Elements that the frame does not see hold anything, NaN included.
  [[nodiscard]] RAPT_INLINE auto at(int packet, int element) const {
    const u32 word = words[packet][element / kPerWord];
    if constexpr (kType == Scalar::boolean) {
      return (word & (0xffU << (element % kPerWord * 8))) != 0;
    } else if constexpr (kType == Scalar::float32) {
      return __uint_as_float(word);
    } else {
      return ptx::unpack<kType>(word, element % kPerWord);
    }
  }

  /// For a second sweep over the tile. Otherwise NVRTC 13.0 keeps every element unpacked from the
  /// first, which takes twice the registers and spills. It cannot know that `blockIdx.y` is 0.
  [[nodiscard]] RAPT_INLINE Tile again() const {
    Tile copy;
    for_each_element([&](int p, int e) {
      if (e < kWords) copy.words[p][e] = kBytes == 4 ? words[p][e] : words[p][e] ^ blockIdx.y;
    });
    return copy;
  }

  template <class Chunk>
  RAPT_INLINE void set(int packet, const Chunk& chunk) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[packet][w] = chunk.word[w];
  }
};

using MainTile = Tile<kConfig.type>;

template <Scalar kType>
RAPT_INLINE u8* row_address(const RowTensor& tensor, const Frame& frame) {
  constexpr bool kEven = kType != Scalar::boolean && !kConfig.uneven;
  const i64 offset = kEven ? frame.row * tensor.rows.strides[0] : tensor.rows(frame.row);
  return static_cast<u8*>(tensor.data) + offset * bytes_of(kType);
}

/// Calls `body(packet, address)` for each packet that is read from a tensor that is not scattered.
template <class Body>
RAPT_INLINE void for_each_read(const RowTensor& tensor, const Frame& frame, Body body) {
  const u8* first =
      ptx::computed_once(row_address<kConfig.type>(tensor, frame) + frame.first * MainTile::kBytes);
#pragma unroll
  for (int packet = 0; packet < kPackets; ++packet) {
    if (frame.reads(packet)) body(packet, first + packet * kLanes * kPacketBytes);
  }
}

/// Loads element by element, for any stride.
template <Scalar kType>
RAPT_INLINE Tile<kType> gather(const u8* row, i64 stride, const Frame& frame) {
  constexpr int kBytes = Tile<kType>::kBytes;
  constexpr int kWords = Tile<kType>::kWords;
  Tile<kType> tile;
  // Each round shifts one more element into every packet from above, which keeps the loop rolled.
#pragma unroll 1
  for (int element = 0; element < kPacketColumns; ++element) {
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      const u8* address = row + (frame.start(packet) + element) * stride * kBytes;
      u32 bits = 0;
      if (frame.sees(packet, element)) {
        bits = kBytes == 1   ? *address
               : kBytes == 2 ? *reinterpret_cast<const u16*>(address)
                             : *reinterpret_cast<const u32*>(address);
      }
      u32* words = tile.words[packet];
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        words[w] = __funnelshift_rc(words[w], w + 1 < kWords ? words[w + 1] : bits, 8 * kBytes);
      }
    }
  }
  return tile;
}

/// Loads x, y or dy.
template <bool kScattered>
RAPT_INLINE MainTile load_main(const RowTensor& tensor, const Frame& frame) {
  if constexpr (kScattered) {
    return gather<kConfig.type>(row_address<kConfig.type>(tensor, frame), tensor.column, frame);
  } else {
    MainTile tile;
    for_each_read(tensor, frame, [&](int packet, const u8* address) {
      tile.set(packet, ptx::ld_global_v4(address));
    });
    return tile;
  }
}

template <int kWords>
struct alignas(4 * kWords) Chunk {
  u32 word[kWords];
};

/// Drops the first `bytes` bytes from `run`, which are fewer than `kWords` words.
template <int kWords, int kRunWords>
RAPT_INLINE void shift_down(u32 (&run)[kRunWords], int bytes) {
  constexpr int kStep = max(kWords / 2, 1);
#pragma unroll
  for (int w = 0; w < kRunWords - kStep; ++w) {
    if constexpr (kWords > 1) {
      run[w] = (bytes & (4 * kStep)) != 0 ? run[w + kStep] : run[w];
    } else {
      run[w] = __funnelshift_r(run[w], run[w + 1], 8 * bytes);
    }
  }
  if constexpr (kWords > 1) shift_down<kStep>(run, bytes);
}

/// Loads a row of the mask or a parameter. Beside ragged rows these have a phase of
/// their own, so a packet takes one aligned chunk more than it holds, and is shifted into place.
template <Scalar kType>
RAPT_INLINE Tile<kType> load_side(u8* row, i64 stride, const Frame& frame) {
  if constexpr (kConfig.scattered.side) return gather<kType>(row, stride, frame);
  constexpr int kBytes = Tile<kType>::kBytes;
  constexpr int kChunkWords = min(Tile<kType>::kWords, 4);
  constexpr int kChunkBytes = 4 * kChunkWords;
  constexpr int kChunks = Tile<kType>::kWords / kChunkWords + (kConfig.varlen ? 1 : 0);

  u8* exact = row + frame.first * kBytes;
  const int skew = kConfig.varlen ? reinterpret_cast<u64>(exact) % kChunkBytes : 0;
  const u8* first = ptx::computed_once(exact - skew);
  Tile<kType> tile;
#pragma unroll
  for (int packet = 0; packet < kPackets; ++packet) {
    struct {
      u32 word[kChunks * kChunkWords] = {};
    } run;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const int ahead = packet * kLanes * kPacketColumns * kBytes + c * kChunkBytes;
      const int begin = frame.first * kBytes - skew + ahead;
      const bool overlaps = (packet > 0 || begin > -kChunkBytes) && begin < frame.visible * kBytes;
      if (!frame.reads(packet) || (kConfig.varlen && !overlaps)) continue;
      const auto chunk = *reinterpret_cast<const Chunk<kChunkWords>*>(first + ahead);
#pragma unroll
      for (int w = 0; w < kChunkWords; ++w) run.word[c * kChunkWords + w] = chunk.word[w];
    }
    if constexpr (kConfig.varlen) shift_down<kChunkWords>(run.word, skew);
    tile.set(packet, run);
  }
  return tile;
}

/// Rounds `value(packet, element)` and stores it in every column of the row that the thread holds.
template <class Value>
RAPT_INLINE void store_result(const RowTensor& tensor, const Frame& frame, Value value) {
  constexpr bool kScattered = kConfig.scattered.result;
  constexpr int kBytes = MainTile::kBytes;
  const i64 step = (kScattered ? tensor.column : 1) * kBytes;
  u8* first = ptx::computed_once(row_address<kConfig.type>(tensor, frame) + frame.first * step);
#pragma unroll
  for (int packet = 0; packet < kPackets; ++packet) {
    ptx::Words words;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      if constexpr (kBytes == 4) {
        words.word[w] = __float_as_uint(value(packet, w));
      } else {
        words.word[w] = ptx::pack<kConfig.type>(value(packet, 2 * w), value(packet, 2 * w + 1));
      }
    }
    u8* address = first + packet * kLanes * kPacketColumns * step;
    if (!kScattered && frame.owns(packet, 0) && frame.owns(packet, kPacketColumns - 1)) {
      ptx::st_global_v4(address, words);
    } else if ((kScattered || kConfig.varlen) && frame.start(packet) < frame.width) {
#pragma unroll
      for (int element = 0; element < kPacketColumns; ++element) {
        if (!frame.owns(packet, element)) continue;
        if constexpr (kBytes == 4) {
          *reinterpret_cast<u32*>(address + element * step) = words.word[element];
        } else {
          *reinterpret_cast<u16*>(address + element * step) =
              static_cast<u16>(words.word[element / 2] >> (element % 2 * 16));
        }
      }
    }
  }
}

}  // namespace rapt::cuda
