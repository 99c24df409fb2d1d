// q[M, K] = x[M, K] / scale[M], where a row's scale takes its largest magnitude to the largest of OPERAND (s8 or
// e4m3). It is what ops/quantize.py says in plain torch, in one launch. Rows start on 16 bytes and have padding up to
// the next 16. Each row gets ROW_THREADS threads, and is read twice: the second time from the cache.
#include "matrix.cuh"

constexpr float LIMIT = Type::OPERAND == Type::s8 ? 127 : 448;
constexpr int THREADS = 256;

struct Rows {
  const char* x;
  char* q;
  float* scale;
  u64 x_stride, q_stride;  // in bytes
  int m, k;
};

DEVICE Eight load_eight(const Input* row, int column, int k) {
  Eight eight;
  if (column + 8 <= k) {
#pragma unroll
    for (int i = 0; i <= WIDE; ++i) eight.words[i] = ((const uint4*)(row + column))[i];
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) eight.inputs[i] = column + i < k ? row[column + i] : 0;
  }
  return eight;
}

DEVICE u32 narrow_four(const Input* inputs, float factor) {
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    float low = value_of(inputs[i]) * factor, high = value_of(inputs[i + 1]) * factor;
    u16 pair;
    if constexpr (Type::OPERAND == Type::s8)
      pair = __byte_perm(__float2int_rn(low), __float2int_rn(high), 0x40);
    else
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    word |= u32(pair) << 8 * i;
  }
  return word;
}

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const __grid_constant__ Rows rows) {
  const int row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS, thread = threadIdx.x % ROW_THREADS;
  const Input* x = (const Input*)(rows.x + row * rows.x_stride);
  wait_for_earlier_kernels();
  if (row >= rows.m) return;

  // Magnitudes compare as integers, among which NaN is the largest.
  u32 largest = 0;
#pragma unroll 4
  for (int column = thread * 8; column < rows.k; column += ROW_THREADS * 8) {
    Eight eight = load_eight(x, column, rows.k);
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, eight.inputs[i] & (WIDE ? 0x7fffffffu : 0x7fffu));
  }
  let_next_kernel_start();
  largest = __reduce_max_sync(~0u, largest);
  if constexpr (ROW_THREADS > 32) {
    static_assert(ROW_THREADS == 32 || ROW_THREADS == THREADS, "a row takes a warp or a whole block");
    __shared__ u32 of_warp[THREADS / 32];
    if (thread % 32 == 0) of_warp[thread / 32] = largest;
    __syncthreads();
    largest = __reduce_max_sync(~0u, of_warp[thread % (THREADS / 32)]);
  }

  const float scale = max_keeping_nan(value_of(largest), 1e-30f) * (1 / LIMIT), factor = 1 / scale;
  if (thread == 0) rows.scale[row] = scale;
#pragma unroll 4
  for (int column = thread * 8; column < rows.k; column += ROW_THREADS * 8) {
    Eight eight = load_eight(x, column, rows.k);
    *(uint2*)(rows.q + row * rows.q_stride + column) = {narrow_four(eight.inputs, factor),
                                                        narrow_four(eight.inputs + 4, factor)};
  }
}
