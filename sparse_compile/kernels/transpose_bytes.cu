// Tensor cores take int8 only with the summed axis contiguous, so a backward pass needs its operands transposed. The
// rows of both matrices are multiples of 16 bytes, and the result's are filled up with zeros. A block has 128x128.
#include "ptx.cuh"

constexpr int EDGE = 128, THREADS = 256;

struct Transposing {
  const char* from;
  char* to;
  int rows, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const __grid_constant__ Transposing job) {
  const u64 from_stride = (job.columns + 15) / 16 * 16, to_stride = (job.rows + 15) / 16 * 16;
  const u32 blocks_across = (job.columns + EDGE - 1) / EDGE;
  const int top = blockIdx.x / blocks_across * EDGE, left = blockIdx.x % blocks_across * EDGE;
  const int down = threadIdx.x / 8, across = threadIdx.x % 8;
  __shared__ uint4 turned[EDGE][8];  // swizzled

  // A thread has 4 rows x 16 columns.
  wait_for_earlier_kernels();
  union {
    uint4 whole;
    u32 words[4];
  } lines[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = top + 4 * down + i, column = left + 16 * across;
    const bool is_inside = row < job.rows && column < job.columns;
    lines[i].whole = is_inside ? *(const uint4*)(job.from + row * from_stride + column) : uint4{};
  }
  let_next_kernel_start();

#pragma unroll
  for (int i = 0; i < 16; i += 2) {
    const u32 pick = i % 4 ? 0x7362 : 0x5140;
    const u32 upper = __byte_perm(lines[0].words[i / 4], lines[1].words[i / 4], pick);
    const u32 lower = __byte_perm(lines[2].words[i / 4], lines[3].words[i / 4], pick);
    ((u32*)turned[16 * across + i])[down ^ 4 * across] = __byte_perm(upper, lower, 0x5410);
    ((u32*)turned[16 * across + i + 1])[down ^ 4 * across] = __byte_perm(upper, lower, 0x7632);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < EDGE; i += THREADS / 8) {
    const int line = i + down, first = top + 16 * across;
    if (left + line < job.columns && first < job.rows)
      *(uint4*)(job.to + (left + line) * to_stride + first) = turned[line][across ^ line / 16];
  }
}
