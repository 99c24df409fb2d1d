// An input that is fp32 if WIDE, and otherwise of ELEMENT.
#pragma once
#include "ptx.cuh"

#if WIDE
using Input = u32;
#else
using Input = u16;
#endif

DEVICE float value_of(Input bits) { return WIDE ? __uint_as_float(bits) : widen(bits); }

union Eight {
  uint4 words[1 + WIDE];
  Input inputs[8];
};

// A matrix that each thread reads in patches of ROWS x 8. Rows start on 16 bytes, and have padding up to the next 16.
struct Matrix {
  const char* data;
  u64 stride;  // in bytes
  int rows, columns;

  // Starts the loads. Only `to_floats` waits for them.
  template <int ROWS>
  DEVICE void fetch(Eight (&lines)[ROWS], int row, int column) const {
    const char* corner = data + row * stride + u64(column) * sizeof(Input);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
#pragma unroll
      for (int j = 0; j <= WIDE; ++j) {
        const bool is_inside = row + i < rows && column + 4 * j < columns;
        lines[i].words[j] = is_inside ? ((const uint4*)(corner + i * stride))[j] : uint4{};
      }
    }
  }

  // What lies outside is zero.
  template <int ROWS>
  DEVICE void to_floats(float (&patch)[ROWS][8], const Eight (&lines)[ROWS], int column) const {
#pragma unroll
    for (int i = 0; i < ROWS * 8; ++i) patch[i / 8][i % 8] = value_of(lines[i / 8].inputs[i % 8]);
    if (column + 8 <= columns) return;
#pragma unroll
    for (int i = 0; i < ROWS * 8; ++i) patch[i / 8][i % 8] = column + i % 8 < columns ? patch[i / 8][i % 8] : 0;
  }
};
