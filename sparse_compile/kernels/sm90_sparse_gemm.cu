// y[M, N] = x[M, K] * w[N, K]^T + bias[N], where w is 2:4 along K and packed in 64x64 blocks (ops/blocks.py).
//
// Only wgmma's first operand can be sparse, so a tile is computed as w * x^T and transposed on its way out.
// The grid is persistent. In each thread block one thread feeds a ring of stages through the copy engine,
// and CONSUMERS warpgroups multiply, each on its own rows of w. The copy engine fills what lies outside x
// with zeros and drops what lies outside y, which is what makes any M, K and N work.
//
// sm90_sparse_gemm.py defines:
//   ELEMENT       f16 or bf16
//   TILE_M        rows of x in a tile
//   CONSUMERS     multiplying warpgroups
//   BLOCKS        64-row blocks of w for each of them
//   STAGES        depth of the ring
//   CLUSTER_M/N   neighbouring tiles along M (N) that load their common w (x) once; at most one exceeds 1
//   STORE_ROWS    rows of y in one store
//   SHARED_BYTES  dynamic shared memory of the launch
#include "sm90_ptx.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int TILE_BLOCKS = CONSUMERS * BLOCKS;

constexpr int VALUE_BYTES = 64 * 32 * 2;            // a block's kept values,
constexpr int BLOCK_BYTES = VALUE_BYTES + 128 * 4;  // then one word of positions for each thread
constexpr int X_BYTES = TILE_M * 128;
constexpr int LOAD_BYTES = X_BYTES + TILE_BLOCKS * BLOCK_BYTES;
constexpr int STAGE_BYTES = (LOAD_BYTES + 1023) / 1024 * 1024;  // the swizzle repeats every 1024 bytes
constexpr int STORE_BYTES = STORE_ROWS * 128;

// Shared memory: the stages, two store buffers for each consumer, then two barriers for each stage.
constexpr int STORES_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = STORES_AT + CONSUMERS * 2 * STORE_BYTES;

static_assert(BARRIERS_AT + STAGES * 16 == SHARED_BYTES, "the launcher's layout differs");
static_assert(SHARED_BYTES <= 227 * 1024, "over Hopper's shared memory");
static_assert(BLOCKS * TILE_M <= 384, "the accumulators do not fit in registers");
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1, "a cluster is one row or one column of tiles");
static_assert(TILE_BLOCKS % CLUSTER_M == 0 && TILE_M % (8 * CLUSTER_N) == 0, "a shared load must split evenly");
static_assert(TILE_M % STORE_ROWS == 0 && STORE_ROWS % 16 == 0, "stmatrix writes 16 rows of y");

// One thread's position in the ring. A stage is `full` once its bytes have landed, and `empty` once every
// consumer of the cluster has read it.
struct Ring {
  u32 base, stage = 0, parity = 0;

  DEVICE u32 x() const { return base + stage * STAGE_BYTES; }
  DEVICE u32 w(int block) const { return x() + X_BYTES + block * BLOCK_BYTES; }
  DEVICE u32 full() const { return base + BARRIERS_AT + stage * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

struct Tile {
  int row, block;  // first row of x, first block of w
};

// Clusters walk down y in bands 4096 features wide, so that those running together share operands in L2.
struct Schedule {
  static constexpr int BAND = 4096 / (64 * TILE_BLOCKS * CLUSTER_N);
  int down, across, rank;

  DEVICE Schedule(int m, int n)
      : down((m - 1) / (TILE_M * CLUSTER_M) + 1),
        across((n - 1) / (64 * TILE_BLOCKS * CLUSTER_N) + 1),
        rank(blockIdx.x % CLUSTER) {}

  template <typename Visit>
  DEVICE void for_each_tile(Visit visit) const {
    for (int index = blockIdx.x / CLUSTER; index < down * across; index += gridDim.x / CLUSTER) {
      int left = index / (BAND * down) * BAND, within = index % (BAND * down);
      int width = min(BAND, across - left);
      visit(Tile{(within / width * CLUSTER_M + rank % CLUSTER_M) * TILE_M,
                 ((left + within % width) * CLUSTER_N + rank % CLUSTER_N) * TILE_BLOCKS});
    }
  }
};

DEVICE void load_tile(Ring& ring, Tile tile, int rank, const TensorMap& x, const char* w, int n, int steps) {
  constexpr int MY_ROWS = TILE_M / CLUSTER_N, MY_BLOCKS = TILE_BLOCKS / CLUSTER_M;
  int first_row = rank % CLUSTER_N * MY_ROWS, first_block = rank % CLUSTER_M * MY_BLOCKS;

  // Past the end of w the last block stands in; its results fall outside y.
  const char* blocks[MY_BLOCKS];
#pragma unroll
  for (int i = 0; i < MY_BLOCKS; ++i)
    blocks[i] = w + u64(min(tile.block + first_block + i, (n - 1) / 64)) * steps * BLOCK_BYTES;

  for (int step = 0; step < steps; ++step, ring.advance()) {
    barrier_wait(ring.empty(), ring.parity ^ 1);
    barrier_expect_bytes(ring.full(), LOAD_BYTES);
    load_box<CLUSTER_N>(ring.x() + first_row * 128, x, step * 64, tile.row + first_row, ring.full());
#pragma unroll
    for (int i = 0; i < MY_BLOCKS; ++i)
      load_bytes<CLUSTER_M>(ring.w(first_block + i), blocks[i] + u64(step) * BLOCK_BYTES, BLOCK_BYTES,
                            ring.full());
  }
}

// Thread t of warp v holds features 16v + t/4 and 8 further; sums[4j..4j+3] are their rows 8j + 2(t%4) and + 1.
using Sums = float[TILE_M / 2];

DEVICE void multiply_tile(Sums (&sums)[BLOCKS], Ring& ring, int consumer, int thread, int steps) {
  u32 previous = 0;
#pragma unroll 2  // a step's positions must keep their registers while the next step's are loaded
  for (int step = 0; step < steps; ++step, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    u32 positions[BLOCKS];
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i)
      positions[i] = load_shared(ring.w(consumer * BLOCKS + i) + VALUE_BYTES + 4 * thread);

    auto values = [&](int i, int half) {
      return matrix_descriptor(ring.w(consumer * BLOCKS + i) + half * VALUE_BYTES / 2, 128, 256, Swizzle::None);
    };
    auto rows = [&](int half) { return matrix_descriptor(ring.x() + half * 64, 16, 1024, Swizzle::Bytes128); };
    mma_begin();
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i) sparse_mma<0>(sums[i], values(i, 0), rows(0), positions[i], step);
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i) sparse_mma<1>(sums[i], values(i, 1), rows(1), positions[i], 1);
    mma_commit();

    // This step's products stay in flight while the stage before is handed back.
    mma_wait<1>();
    if (step > 0 && thread < CLUSTER) barrier_arrive_at(previous, thread);
    previous = ring.empty();
  }
  mma_wait<0>();
  if (thread < CLUSTER) barrier_arrive_at(previous, thread);
#pragma unroll
  for (int i = 0; i < BLOCKS; ++i)
#pragma unroll
    for (int j = 0; j < TILE_M / 2; ++j) pin(sums[i][j]);
}

// Sends one block's sums to y, STORE_ROWS rows at a time, through two buffers used in turn.
DEVICE void store_block(const Sums& sums, const float (&bias)[2], const TensorMap& y, Tile at, u32 buffers,
                        u32& turn, int consumer, int thread) {
  int lane = thread % 32;
  int my_row = lane / 16 * 8 + lane % 8, my_chunk = thread / 32 * 2 + lane / 8 % 2;  // a chunk is 8 features
  u32 my_offset = my_row * 128 + (my_chunk ^ my_row % 8) * 16;                       // the 128-byte swizzle

#pragma unroll
  for (int row = 0; row < TILE_M; row += STORE_ROWS, turn ^= 1) {
    u32 buffer = buffers + turn * STORE_BYTES;
#pragma unroll
    for (int j = 0; j < STORE_ROWS; j += 16) {
      auto pair = [&](int i) {
        const float* two = sums + (row + j) / 2 + 2 * i;
        return narrow_pair(two[0] + bias[i % 2], two[1] + bias[i % 2]);
      };
      store_transposed(buffer + j * 128 + my_offset, pair(0), pair(1), pair(2), pair(3));
    }
    // One barrier says both that this buffer is written and that the other is free again.
    show_writes_to_copy_engine();
    if (thread == 0) wait_for_store_reads<0>();
    warpgroup_sync(consumer);
    if (thread == 0) store_box(y, at.block * 64, at.row + row, buffer);
  }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(128 * (CONSUMERS + 1), 1)
    sm90_sparse_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y, const char* w,
                     const u16* bias, int m, int n, int k) {
  extern __shared__ __align__(1024) char shared[];
  Ring ring{u32(__cvta_generic_to_shared(shared))};
  const Schedule schedule(m, n);
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
  const int steps = (k + 63) / 64;

  if (threadIdx.x < STAGES) {
    Ring mine{ring.base, threadIdx.x};
    barrier_init(mine.full(), 1);
    barrier_init(mine.empty(), CONSUMERS * CLUSTER);
    barrier_publish_init();
  }
  cluster_sync();

  if (warpgroup == CONSUMERS) {
    if constexpr (CONSUMERS > 1) shrink_registers<40>();
    if (thread == 0)
      schedule.for_each_tile([&](Tile tile) { load_tile(ring, tile, schedule.rank, x, w, n, steps); });
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<232>();
    Sums sums[BLOCKS];
    u32 turn = 0;
    schedule.for_each_tile([&](Tile tile) {
      int first_block = tile.block + warpgroup * BLOCKS;

      // Fetched before the product, which hides the latency.
      u16 raw_bias[BLOCKS][2];
#pragma unroll
      for (int i = 0; i < 2 * BLOCKS; ++i) {
        int feature = (first_block + i / 2) * 64 + thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8;
        raw_bias[i / 2][i % 2] = bias && feature < n ? bias[feature] : 0;
      }

      multiply_tile(sums, ring, warpgroup, thread, steps);

#pragma unroll
      for (int i = 0; i < BLOCKS; ++i)
        store_block(sums[i], {widen(raw_bias[i][0]), widen(raw_bias[i][1])}, y, Tile{tile.row, first_block + i},
                    ring.base + STORES_AT + warpgroup * 2 * STORE_BYTES, turn, warpgroup, thread);
    });
    if (thread == 0) wait_for_store_reads<0>();
  }

  // A block must outlive its neighbours' arrivals at its barriers.
  if constexpr (CLUSTER > 1) cluster_sync();
}
