// Moves a thread's slice of a row between global memory and registers.
//
// A vector load at the edge of an unaligned row takes in some bytes outside it. They share an
// aligned 16 bytes with an element of the row, so the load cannot fault, and their values are never
// used. Stores touch nothing but the result.
//
// Loads carry no cache hint, although most data is read once: on an H100, L1::no_allocate costs 3%
// on aligned rows and 10% on unaligned ones.
#pragma once

#include "cuda/kernels/ptx/cp_async.cuh"
#include "cuda/kernels/rows/slice.cuh"

namespace rapt::cuda {

/// The elements of a `RowSlice` in registers, packed as they are in memory.
template <Scalar kType>
struct RowFragment {
  static constexpr int kBytes = bytes_of(kType);
  static constexpr int kPerWord = 4 / kBytes;
  static constexpr int kWords = kVectorColumns / kPerWord;
  static constexpr int kBytesInVector = 4 * kWords;

  u32 words[kVectors][kWords] = {};

  /// Elements that are not visible hold anything, NaN included.
  [[nodiscard]] RAPT_INLINE auto at(int vector, int element) const {
    const u32 word = words[vector][element / kPerWord];
    if constexpr (kType == Scalar::boolean) {
      return (word & (0xffU << (element % kPerWord * 8))) != 0;
    } else if constexpr (kType == Scalar::float32) {
      return __uint_as_float(word);
    } else {
      return ptx::unpack<kType>(word, element % kPerWord);
    }
  }

  /// A copy for a second loop over the elements. Without it NVRTC 13.0 keeps them all unpacked from
  /// the first, which doubles the registers and spills. It cannot know that `blockIdx.y` is 0.
  [[nodiscard]] RAPT_INLINE RowFragment opaque() const {
    RowFragment copy;
    for_each_element([&](int v, int e) {
      if (e < kWords) copy.words[v][e] = kBytes == 4 ? words[v][e] : words[v][e] ^ blockIdx.y;
    });
    return copy;
  }

  /// One word of a vector whose elements are `value(vector, element)`, rounded.
  template <class Value>
  static RAPT_INLINE u32 rounded(int vector, int word, Value value) {
    if constexpr (kBytes == 4) {
      return __float_as_uint(value(vector, word));
    } else {
      return ptx::pack<kType>(value(vector, 2 * word), value(vector, 2 * word + 1));
    }
  }

  template <class Chunk>
  RAPT_INLINE void set(int vector, const Chunk& chunk) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[vector][w] = chunk.word[w];
  }
};

using MainFragment = RowFragment<kConfig.type>;

template <int kWords>
struct alignas(4 * kWords) Chunk {
  u32 word[kWords];
};

template <Scalar kType>
RAPT_INLINE u8* row_address(const RowTensor& tensor, const RowSlice& slice) {
  constexpr bool kOneAxis = kType != Scalar::boolean && !kConfig.multi_axis;
  const i64 offset = kOneAxis ? slice.row * tensor.rows.strides[0] : tensor.rows(slice.row);
  return static_cast<u8*>(tensor.data) + offset * bytes_of(kType);
}

/// Calls `body(vector, address)` for each vector to be read from a tensor that is not elementwise.
template <Scalar kType = kConfig.type, class Body>
RAPT_INLINE void for_each_read(const RowTensor& tensor, const RowSlice& slice, Body body) {
  using Fragment = RowFragment<kType>;
  const u8* first =
      ptx::computed_once(row_address<kType>(tensor, slice) + slice.first * Fragment::kBytes);
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    if (slice.reads(vector)) body(vector, first + vector * kRowThreads * Fragment::kBytesInVector);
  }
}

/// Loads element by element, for any stride.
template <Scalar kType>
RAPT_INLINE RowFragment<kType> gather(const u8* row, i64 stride, const RowSlice& slice) {
  constexpr int kBytes = RowFragment<kType>::kBytes;
  constexpr int kWords = RowFragment<kType>::kWords;
  RowFragment<kType> fragment;
  // Each iteration shifts one element into every vector from above, which keeps the loop rolled.
#pragma unroll 1
  for (int element = 0; element < kVectorColumns; ++element) {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const u8* address = row + (slice.start(vector) + element) * stride * kBytes;
      u32 bits = 0;
      if (slice.is_visible(vector, element)) {
        bits = kBytes == 1   ? *address
               : kBytes == 2 ? *reinterpret_cast<const u16*>(address)
                             : *reinterpret_cast<const u32*>(address);
      }
      u32* words = fragment.words[vector];
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        words[w] = __funnelshift_rc(words[w], w + 1 < kWords ? words[w + 1] : bits, 8 * kBytes);
      }
    }
  }
  return fragment;
}

/// Loads a tensor that has the shape of x.
template <bool kElementwise, Scalar kType = kConfig.type>
RAPT_INLINE RowFragment<kType> load_main(const RowTensor& tensor, const RowSlice& slice) {
  if constexpr (kElementwise) {
    return gather<kType>(row_address<kType>(tensor, slice), tensor.column, slice);
  } else {
    RowFragment<kType> fragment;
    for_each_read<kType>(tensor, slice, [&](int vector, const u8* address) {
      if constexpr (RowFragment<kType>::kWords == 4) {
        fragment.set(vector, ptx::ld_global_v4(address));
      } else {
        const auto chunk = *reinterpret_cast<const Chunk<2>*>(address);
        fragment.set(vector, chunk);
      }
    });
    return fragment;
  }
}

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

/// Loads a row of the mask or of a norm's parameter. With unaligned rows these are misaligned
/// differently from x, so a vector loads one aligned chunk extra and is shifted into place.
template <Scalar kType>
RAPT_INLINE RowFragment<kType> load_auxiliary(u8* row, i64 stride, const RowSlice& slice) {
  if constexpr (kConfig.elementwise.auxiliary) return gather<kType>(row, stride, slice);
  constexpr int kBytes = RowFragment<kType>::kBytes;
  constexpr int kChunkWords = min(RowFragment<kType>::kWords, 4);
  constexpr int kChunkBytes = 4 * kChunkWords;
  constexpr int kChunks = RowFragment<kType>::kWords / kChunkWords + (kConfig.unaligned ? 1 : 0);

  u8* exact = row + slice.first * kBytes;
  const int skew = kConfig.unaligned ? reinterpret_cast<u64>(exact) % kChunkBytes : 0;
  const u8* first = ptx::computed_once(exact - skew);
  RowFragment<kType> fragment;
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    struct {
      u32 word[kChunks * kChunkWords] = {};
    } run;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const int ahead = vector * kRowThreads * kVectorColumns * kBytes + c * kChunkBytes;
      const int begin = slice.first * kBytes - skew + ahead;
      const bool overlaps = (vector > 0 || begin > -kChunkBytes) && begin < slice.visible * kBytes;
      if (!slice.reads(vector) || (kConfig.unaligned && !overlaps)) continue;
      const auto chunk = *reinterpret_cast<const Chunk<kChunkWords>*>(first + ahead);
#pragma unroll
      for (int w = 0; w < kChunkWords; ++w) run.word[c * kChunkWords + w] = chunk.word[w];
    }
    if constexpr (kConfig.unaligned) shift_down<kChunkWords>(run.word, skew);
    fragment.set(vector, run);
  }
  return fragment;
}

/// An unaligned row ends within the vector in which the next one starts. If one warp holds both
/// rows, the thread at the end of the first stores that whole vector. Storing both parts element by
/// element takes a write to L2 for each, which for a short row is more than all its vectors take.
/// Rows must be at least a vector wide.
template <class Fragment>
class EdgeJoiner {
 public:
  /// The whole warp calls it, with each thread's first vector.
  RAPT_INLINE void share(const ptx::Words& words, const RowSlice& slice) {
    const int next = (ptx::lane() & -kRowThreads) + kRowThreads;
    const int source = next % ptx::kWarpThreads;
    const u32 next_width = ptx::shfl(static_cast<u32>(slice.width), source);
    has_next_ = next < ptx::kWarpThreads && next_width > 0;
#pragma unroll
    for (int w = 0; w < Fragment::kWords; ++w) head_[w] = ptx::shfl(words.word[w], source);
  }

  /// Whether a thread of the previous row stores this thread's first vector.
  static RAPT_INLINE bool is_taken(const RowSlice& slice) {
    return slice.first < 0 && ptx::lane() >= kRowThreads;
  }

  /// If the row ends within this vector, fills it with the start of the next, and says so.
  RAPT_INLINE bool complete(ptx::Words& words, const RowSlice& slice, int vector) const {
    const int own = slice.width - slice.start(vector);
    if (!has_next_ || own <= 0 || own >= kVectorColumns) return false;
#pragma unroll
    for (int w = 0; w < Fragment::kWords; ++w) {
      const int elements = own - w * Fragment::kPerWord;
      const u32 mask = elements >= Fragment::kPerWord ? ~0U : elements > 0 ? 0xffffU : 0U;
      words.word[w] = (words.word[w] & mask) | (head_[w] & ~mask);
    }
    return true;
  }

 private:
  u32 head_[Fragment::kWords] = {};
  bool has_next_ = false;
};

/// Rounds `value(vector, element)` and stores it in every column of the row that the thread holds.
template <bool kElementwise = kConfig.elementwise.result,
          Scalar kType = kConfig.type_of(kConfig.narrow.result), class Value>
RAPT_INLINE void store_result(const RowTensor& tensor, const RowSlice& slice, Value value) {
  using Fragment = RowFragment<kType>;
  constexpr int kBytes = Fragment::kBytes;
  const i64 step = (kElementwise ? tensor.column : 1) * kBytes;
  u8* first = ptx::computed_once(row_address<kType>(tensor, slice) + slice.first * step);
  EdgeJoiner<Fragment> edges;
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    ptx::Words words;
#pragma unroll
    for (int w = 0; w < Fragment::kWords; ++w) words.word[w] = Fragment::rounded(vector, w, value);
    u8* address = first + vector * kRowThreads * kVectorColumns * step;
    bool is_joined = false;
    if constexpr (kConfig.joins_edges) {
      if (vector == 0) edges.share(words, slice);
      if (vector == 0 && edges.is_taken(slice)) continue;
      is_joined = edges.complete(words, slice, vector);
    }
    if (is_joined ||
        (!kElementwise && slice.owns(vector, 0) && slice.owns(vector, kVectorColumns - 1))) {
      if constexpr (Fragment::kWords == 4) {
        ptx::st_global_v4(address, words);
      } else {
        *reinterpret_cast<Chunk<2>*>(address) = {{words.word[0], words.word[1]}};
      }
    } else if ((kElementwise || kConfig.unaligned) && slice.start(vector) < slice.width) {
#pragma unroll
      for (int element = 0; element < kVectorColumns; ++element) {
        if (!slice.owns(vector, element)) continue;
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
