// Which tiles of y a thread block of sm90_sparse_gemm.cu takes, and in what order.
#pragma once
#include "product.cuh"

struct Tile {
  int row, block;  // first row of x, first block of w
};

// Clusters walk down y in bands of 4096 features, so that those running together share operands in L2. Rows and
// columns count a cluster's tiles as one.
struct Schedule {
  static constexpr u32 CLUSTER = CLUSTER_M * CLUSTER_N, TILE_BLOCKS = CONSUMERS * BLOCKS;
  static constexpr u32 BAND = 4096 / (64 * TILE_BLOCKS * CLUSTER_N), SIZE = CLUSTER * SPLITS;
  u32 down, across, index;
  u32 left, width, row, column;  // of the band, and within it
  u32 more_rows, more_columns;   // to this cluster's next tile

  DEVICE Schedule(const Product& product)
      : down(u32(product.m - 1) / (TILE_M * CLUSTER_M) + 1),
        across(u32(product.n - 1) / (64 * TILE_BLOCKS * CLUSTER_N) + 1),
        index(blockIdx.x / SIZE) {
    enter_band();
  }

  // These divisions take hundreds of cycles, for which the tensor cores would stand idle after each tile.
  DEVICE void enter_band() {
    left = index / (BAND * down) * BAND, width = min(BAND, across - left);
    const u32 within = index - left * down, clusters = gridDim.x / SIZE;
    row = within / width, column = within % width;
    more_rows = clusters / width, more_columns = clusters % width;
  }

  // False after the last tile.
  DEVICE bool advance() {
    if (SPLITS > 1 || (index += gridDim.x / SIZE) >= down * across) return false;
    row += more_rows, column += more_columns;
    if (column >= width) column -= width, ++row;
    if (row >= down) enter_band();
    return true;
  }

  DEVICE Tile tile() const {
    const u32 rank = blockIdx.x % CLUSTER;
    return {int((row * CLUSTER_M + rank % CLUSTER_M) * TILE_M),
            int(((left + column) * CLUSTER_N + rank % CLUSTER_N) * TILE_BLOCKS)};
  }

  template <typename Visit>
  DEVICE void for_each_tile(Visit visit) const {
    Schedule now = *this;
    do visit(now.tile());
    while (now.advance());
  }
};

// The first steps of a block's next tile, whose x it brings into L2. They are loaded while the tile before is being
// stored, when a miss takes longer than the ring lasts. The tiles of one row share them out.
struct Lookahead {
  static constexpr u32 STEPS = 8;
  int row = 0;
  u32 steps = 0;  // a bit for each

  Lookahead() = default;

  DEVICE Lookahead(const Schedule& next) : row(next.tile().row) {
    for (u32 step = next.column; step < STEPS; step += next.width) steps |= 1 << step;
  }
};
