// A gradient in int8 twice, as ops/int8.py says: by rows, and transposed, by columns. Along each line it is first
// multiplied by `weights`. It takes two launches, each with a block for every 128x128 entries:
//   PASS 0 raises `largest`, which starts at zero, to each line's largest magnitude;
//   PASS 1 rounds. Its blocks run backwards, so that the first find their entries still in L2.
#include "matrix.cuh"

constexpr int EDGE = 128, THREADS = 256;

// The rows or the columns. Lines of q are filled with zeros up to a multiple of 16. Without q, the side is left out.
struct Side {
  u32* largest;  // as bits, among which NaN is the largest. It is padded to EDGE.
  const float* weights;
  char* q;
  float* scale;

  DEVICE float scale_of(int line) const {
    return max_keeping_nan(__uint_as_float(largest[line]), 1e-30f) * (1.f / 127);
  }

  DEVICE void store(int line, int lines, int first, int length, uint2 eight) const {
    const u64 padded = (length + 15) / 16 * 16;
    if (line < lines && first < padded) *(uint2*)(q + line * padded + first) = eight;
  }
};

struct Rounding {
  Matrix matrix;
  Side sides[2];
};

template <typename Value>
DEVICE uint2 round_eight(Value value, float factor) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = __byte_perm(__float_as_uint(fmaf(value(2 * i), factor, ROUNDER)),
                           __float_as_uint(fmaf(value(2 * i + 1), factor, ROUNDER)), 0x40);
  return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) NAME(const __grid_constant__ Rounding job) {
  const Matrix& matrix = job.matrix;
  const u32 block = PASS ? gridDim.x - 1 - blockIdx.x : blockIdx.x, blocks_across = (matrix.columns + EDGE - 1) / EDGE;
  const int top = block / blocks_across * EDGE, left = block % blocks_across * EDGE;
  const int down = threadIdx.x / 16, across = threadIdx.x % 16;
  // Each thread also looks after one row or one column of the block.
  const bool has_column = threadIdx.x >= EDGE;
  const Side &mine = job.sides[has_column], &crossing = job.sides[!has_column];
  const int my_line = (has_column ? left : top) + threadIdx.x % EDGE;
  const bool is_inside = my_line < (has_column ? matrix.columns : matrix.rows);

  wait_for_earlier_kernels();
  __shared__ float weights[2][EDGE], factors[2][EDGE];  // of each row, and of each column
  const float my_weight = crossing.q && is_inside ? crossing.weights[my_line] : 0;
  const float scale = PASS ? mine.scale_of(my_line) : 1;
  Eight lines[8];
  float patch[8][8];
  matrix.fetch(lines, top + 8 * down, left + 8 * across);
  matrix.to_floats(patch, lines, left + 8 * across);
  let_next_kernel_start();
  weights[has_column][threadIdx.x % EDGE] = my_weight;
  if constexpr (PASS) factors[has_column][threadIdx.x % EDGE] = 1 / scale;
  __syncthreads();
  auto in_row = [&](int i, int j) { return patch[i][j] * weights[1][8 * across + j]; };
  auto in_column = [&](int i, int j) { return patch[j][i] * weights[0][8 * down + j]; };

  if constexpr (PASS == 0) {
    // What each patch finds for each line. The pitch keeps both the writes and the reads off each other's banks.
    __shared__ float found[2][16][EDGE + 1];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float of_row = 0, of_column = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        of_row = max_keeping_nan(of_row, fabsf(in_row(i, j)));
        of_column = max_keeping_nan(of_column, fabsf(in_column(i, j)));
      }
      found[0][across][16 * i + down] = of_row, found[1][down][16 * i + across] = of_column;
    }
    __syncthreads();
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      largest = max_keeping_nan(largest, found[has_column][i][threadIdx.x % 8 * 16 + threadIdx.x % EDGE / 8]);
    if (mine.q) atomicMax(mine.largest + my_line, __float_as_uint(largest));
  } else {
    __shared__ uint2 turned[EDGE][16];  // swizzled
    if (mine.q && is_inside && (has_column ? top : left) == 0) mine.scale[my_line] = scale;
    if (job.sides[0].q) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        job.sides[0].store(top + 8 * down + i, matrix.rows, left + 8 * across, matrix.columns,
                           round_eight([&](int j) { return in_row(i, j); }, factors[0][8 * down + i]));
    }
    if (!job.sides[1].q) return;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      turned[8 * across + i][down ^ across] =
          round_eight([&](int j) { return in_column(i, j); }, factors[1][8 * across + i]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      job.sides[1].store(left + 8 * down + i, matrix.columns, top + 8 * across, matrix.rows,
                         turned[8 * down + i][across ^ down]);
  }
}
