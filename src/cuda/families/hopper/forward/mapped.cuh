// Tiles of K or V that come by TMA: in one box, or in one from each page.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"

namespace rapt::cuda::hopper {

/// Where a step's rows lie. In a paged cache, each of the first lanes knows of one box.
struct Boxes {
  static constexpr int kRows = kConfig.box(kKTile).rows;
  static constexpr int kCount = kKeys / kRows;

  int first;  ///< Within the sequence, or within the page.
  int rows = 0;
  int page = 0;

  RAPT_INLINE Boxes(const PageTable& pages, const Sequence& sequence, int key) : first(key) {
    if constexpr (kConfig.paged) {
      u32 row = key + min(ptx::lane_here(), kCount - 1) * kRows;
      rows = clamp<int>(sequence.k_rows - row, 0, kRows);
      // A box past the end arrives as zeros, whatever its page.
      row = min<u32>(row, sequence.k_rows - 1);
      first = divmod(row, pages.page_size) / kRows * kRows;
      page = static_cast<int>(pages.entry(sequence.batch, row));
    }
  }
};

/// One key head of an item, from `column` on.
template <TileShape kTile>
class Mapped {
 public:
  RAPT_INLINE Mapped(const Source& source, const Item& work_tile, int column)
      : source_(source),
        whole_(key_rows(source, work_tile.sequence, work_tile.kv_head, kTile.element_bytes)),
        head_(work_tile.kv_head),
        column_(column) {}

  RAPT_INLINE void fill(const Stage& stage, u32 tile, const Boxes& boxes) const {
    if constexpr (!kConfig.paged)
      return hopper::fill<kTile>(stage, tile, whole_, boxes.first, column_);
    const MappedRows::Place own =
        MappedRows(source_, kTile.element_bytes, {0, boxes.page}, head_, boxes.first, boxes.rows)
            .place();
    in_one_lane([&] { ptx::mbarrier_arrive_expect_tx(stage.full(), kTile.bytes()); });
#pragma unroll
    for (int box = 0; box < Boxes::kCount; ++box) {
      const MappedRows rows(source_, {ptx::shfl(own.first_row, box), ptx::shfl(own.fine, box),
                                      ptx::shfl(own.coarse, box)});
      in_one_lane([&] {
        rows.load<kTile>(tile + kTile.plain_offset(box * Boxes::kRows, 0), 0, stage.full(),
                         column_);
      });
    }
  }

 private:
  const Source& source_;
  MappedRows whole_;
  int head_;
  int column_;
};

}  // namespace rapt::cuda::hopper
