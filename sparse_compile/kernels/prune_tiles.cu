// Prunes each 4x4 tile of a matrix to two in every row and column, exactly as ops/tiles.py says. It writes the matrix
// and its transpose as ELEMENT in the layout of ops/blocks.py, or with MASK only which entries are kept.
//
// A thread block has 64x64 entries, which are one packed block of either result. A thread has four tiles.
#include "matrix.cuh"

constexpr int THREADS = 64;
constexpr int CORES = 32, CORE_BYTES = 128, POSITION_BYTES = 512;  // a block's core matrices, then its positions
constexpr int BLOCK_BYTES = CORES * CORE_BYTES + POSITION_BYTES;
constexpr int CORE_PITCH = CORE_BYTES + 16;  // in shared memory, which spreads the cores over the banks

struct Pruning {
  Matrix matrix;
  char *packed, *transposed;  // with MASK, the first is bytes [rows, columns], both padded to 64
};

// The six pairs among four columns. Pairs i and 5 - i have none in common.
DEVICE constexpr int first_of(int pair) { return (pair > 2) + (pair > 4); }
DEVICE constexpr int second_of(int pair) { return pair < 3 ? pair + 1 : pair == 3 ? 2 : 3; }

// The best ways in which two rows can share columns out, so that each column goes to just one of them.
struct Shares {
  u32 of_pair[6], of_all = 0;

  DEVICE Shares(const u32 (&upper)[4], const u32 (&lower)[4]) {
#pragma unroll
    for (int i = 0; i < 6; ++i)
      of_pair[i] = max(upper[first_of(i)] + lower[second_of(i)], upper[second_of(i)] + lower[first_of(i)]);
#pragma unroll
    for (int i = 0; i < 3; ++i) of_all = max(of_all, of_pair[i] + of_pair[5 - i]);
  }
};

// The best of the 90 patterns, with bit 4r + c for row r and column c. A column is either kept by both rows of one
// half of the tile, or once in each half. None, two or all four are of the second kind.
DEVICE u32 best_pattern(const u32 (&keys)[4][4]) {
  u32 whole[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) whole[i / 4][i % 4] = keys[i / 4 * 2][i % 4] + keys[i / 4 * 2 + 1][i % 4];
  const Shares top(keys[0], keys[1]), bottom(keys[2], keys[3]), halves(whole[0], whole[1]);
  u32 best = max(halves.of_all, top.of_all + bottom.of_all);
#pragma unroll
  for (int i = 0; i < 6; ++i) best = max(best, top.of_pair[i] + bottom.of_pair[i] + halves.of_pair[5 - i]);
  return best & 0xffff;
}

DEVICE u32 transpose_bits(u32 bits) {
  u32 swap = (bits ^ bits >> 3) & 0x0a0a;
  bits ^= swap ^ swap << 3;
  swap = (bits ^ bits >> 6) & 0x00cc;
  return bits ^ swap ^ swap << 6;
}

struct Tile {
  u32 kept, lines[4][2];  // a line is four elements
  bool is_finite;

  DEVICE void prune(const float (&patch)[4][8], int column) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) largest = max_keeping_nan(largest, fabsf(patch[i / 4][column + i % 4]));
    const u32 exponent = __float_as_uint(largest) >> 23;
    const float scale = __uint_as_float(265 - max(exponent, 11u) << 23);  // takes the largest to under 4096
    is_finite = exponent < 255;

    u32 keys[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float size = fabsf(patch[i / 4][column + i % 4]);
      keys[i / 4][i % 4] = (__float_as_uint(__fmaf_ru(size, scale, 0x1p23f)) << 16) + (1u << i);
    }
    kept = best_pattern(keys);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* pair = &patch[i / 2][column + i % 2 * 2];
      lines[i / 2][i % 2] = is_finite ? narrow_pair(pair[0], pair[1]) : 0x7fff7fff;  // NaN in either type
    }
  }

  DEVICE Tile transposed() const {
    Tile other{transpose_bits(kept)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int line = i / 2, pair = i % 2;
      other.lines[line][pair] =
          __byte_perm(lines[2 * pair][line / 2], lines[2 * pair + 1][line / 2], line % 2 ? 0x7632 : 0x5410);
    }
    return other;
  }
};

// For a line's four bits: which bytes it keeps, and above them the positions of the two.
DEVICE u32 recipe_of(u32 bits) {
  const u32 first = __ffs(bits) - 1 & 3, second = 31 - __clz(bits) & 3;
  return 0x1010 + first * 0x22 + second * 0x2200 + (first + 4 * second << 16);
}

struct Block {
  alignas(16) char cores[CORES * CORE_PITCH], positions[POSITION_BYTES];

  // Four lines of the patch in band `down` and `across`. Each lane holds the recipe for the low bits of its number.
  DEVICE void put(const Tile& left, const Tile& right, int down, int across, int first_line, u32 recipes) {
    char* values = cores + (across / 4 * 16 + down * 2 + across / 2 % 2) * CORE_PITCH + across % 2 * 8;
    char* position = positions + down / 2 * 128 + across / 2 * 4 + down % 2 * 2 + across % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 a = __shfl_sync(~0u, recipes, left.kept >> 4 * i), b = __shfl_sync(~0u, recipes, right.kept >> 4 * i);
      *(uint2*)(values + (first_line + i) * 16) = {__byte_perm(left.lines[i][0], left.lines[i][1], a),
                                                   __byte_perm(right.lines[i][0], right.lines[i][1], b)};
      position[(first_line + i) * 16] = (a >> 16) + (b >> 16 << 4);
    }
  }

  DEVICE void store(char* to) const {
#pragma unroll
    for (int i = 0; i < CORES * CORE_BYTES / 16; i += THREADS) {
      const int piece = i + threadIdx.x;
      ((uint4*)to)[piece] = *(const uint4*)(cores + piece / 8 * CORE_PITCH + piece % 8 * 16);
    }
    ((uint2*)(to + CORES * CORE_BYTES))[threadIdx.x] = ((const uint2*)positions)[threadIdx.x];
  }
};

// Four bits as four bytes. A tile that is not finite keeps everything.
DEVICE u32 mask_bytes(const Tile& tile, int line) {
  return ((tile.is_finite ? tile.kept >> 4 * line : 15) & 15) * 0x204081 & 0x01010101;
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) NAME(const __grid_constant__ Pruning pruning) {
  const u32 blocks_down = (pruning.matrix.rows + 63) / 64, blocks_across = (pruning.matrix.columns + 63) / 64;
  const u32 block_row = blockIdx.x / blocks_across, block_column = blockIdx.x % blocks_across;
  const int down = threadIdx.x / 8, across = threadIdx.x % 8;
  const int row = block_row * 64 + down * 8, column = block_column * 64 + across * 8;
  const u32 recipes = recipe_of(threadIdx.x % 16);

  __shared__ Block blocks[2];
  Eight lines[4];
  Tile upper[2], lower[2] = {};
  wait_for_earlier_kernels();
  pruning.matrix.fetch(lines, row, column);

  // A weight is often a single wave of blocks, so its loads overlap the search only if each thread sees to that.
#pragma unroll 1
  for (int line = 0; line < 8; line += 4) {
    float patch[4][8];
    pruning.matrix.to_floats(patch, lines, column);
    if (line == 0) pruning.matrix.fetch(lines, row + 4, column);
#pragma unroll
    for (int i = 0; i < 2; ++i) upper[i] = lower[i], lower[i].prune(patch, 4 * i);
    if constexpr (MASK) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        *(uint2*)(pruning.packed + u64(row + line + i) * blocks_across * 64 + column) = {mask_bytes(lower[0], i),
                                                                                         mask_bytes(lower[1], i)};
    } else {
      blocks[0].put(lower[0], lower[1], down, across, line, recipes);
    }
  }
  let_next_kernel_start();
  if constexpr (MASK) return;

#pragma unroll
  for (int i = 0; i < 2; ++i) blocks[1].put(upper[i].transposed(), lower[i].transposed(), across, down, 4 * i, recipes);
  __syncthreads();
  blocks[0].store(pruning.packed + u64(blockIdx.x) * BLOCK_BYTES);
  blocks[1].store(pruning.transposed + (u64(block_column) * blocks_down + block_row) * BLOCK_BYTES);
}
