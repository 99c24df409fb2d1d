// The product of product.cuh on Hopper's wgmma.sp.
//
// In each thread block one warp feeds a ring of stages through the copy engine, and CONSUMERS warpgroups multiply,
// each on its own features. The copy engine fills what lies outside x with zeros and drops what lies outside y, which
// is what makes any M, K and N work.
//
// The grid is persistent, and a tile leaves through the same ring, in chunks. Such a stage arrives holding the chunk's
// residual and row scales; the consumers write their results over it and go on to the next tile, while a spare warp
// for each of them stores it and hands it back. That holds up the next tile's loads, which matters where K is short,
// so with SLOTS the chunks have a ring of their own. With SPLITS > 1, a cluster instead shares the K of a single tile.
//
// sm90_sparse_gemm.py defines, beside what product.cuh and sm90_ptx.cuh need:
//   TILE_M        rows of x in a tile
//   CONSUMERS     multiplying warpgroups
//   BLOCKS        64-feature blocks of w for each of them
//   STAGES        depth of the ring
//   CLUSTER_M/N   neighbouring tiles along M (N) that load their common w (x) once: at most one pair
//   SPLITS        blocks that share a tile
//   SLOTS         depth of the chunks' own ring, or 0
//   CHUNK_ROWS    rows of y in a chunk
//   SHARED_BYTES  dynamic shared memory of the launch
#include "sm90_ptx.cuh"
#include "sm90_schedule.cuh"

// For compute-sanitizer's racecheck, which lets no lane free a stage for the copy engine on behalf of its warp.
#ifndef EVERY_LANE_ARRIVES
#define EVERY_LANE_ARRIVES 0
#endif

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int TILE_BLOCKS = CONSUMERS * BLOCKS;
constexpr int THREADS = 128 * (CONSUMERS + 1);

constexpr int X_BYTES = TILE_M * 128;
constexpr int W_BYTES = TILE_BLOCKS * BLOCK_BYTES;
constexpr int STAGE_BYTES = (X_BYTES + W_BYTES + 1023) / 1024 * 1024;  // the swizzle repeats every 1024 bytes
constexpr int MY_ROWS = (TILE_M / 8 + CLUSTER_N - 1) / CLUSTER_N * 8;  // of x to load: two shares may overlap
constexpr int CHUNKS = (TILE_M - 1) / CHUNK_ROWS + 1;
constexpr int BOX_BYTES = CHUNK_ROWS * 128;  // of a chunk, for each block
constexpr int SCALE_BYTES = (SCALED || TURNS_Y) * CHUNK_ROWS * 4;

// Shared memory: the stages, the slots, the slots' row scales, then the barriers of each stage and slot.
constexpr int SLOTS_AT = STAGES * STAGE_BYTES, SLOT_BYTES = TILE_BLOCKS * BOX_BYTES;
constexpr int SCALES_AT = SLOTS_AT + SLOTS * SLOT_BYTES;
constexpr int BARRIERS_AT = SCALES_AT + SLOTS * SCALE_BYTES;
constexpr int BARRIER_BYTES = 8 * (2 + CONSUMERS);

// Large tiles need the registers that the loading warpgroup can spare.
constexpr bool TRADES_REGISTERS = CONSUMERS > 1 && BLOCKS * TILE_M / 2 + 48 > 65536 / THREADS;

using TileReduction = Reduction<4 * TILE_BLOCKS, TILE_M / 8, SPLITS, 4 * CONSUMERS>;

static_assert(BARRIERS_AT + (STAGES + SLOTS) * BARRIER_BYTES == SHARED_BYTES, "the launcher's layout differs");
static_assert(SHARED_BYTES <= 227 * 1024, "over Hopper's shared memory");
static_assert(CONSUMERS <= 2 && BLOCKS * TILE_M <= 400, "the sums do not fit in registers");
static_assert(CLUSTER <= 2 && TILE_BLOCKS % CLUSTER_M == 0, "a shared load must split evenly");
static_assert(CHUNK_ROWS % 8 == 0 && SLOT_BYTES + SCALE_BYTES <= STAGE_BYTES, "a chunk must fit a stage");
static_assert(!SLOTS || (SPLITS == 1 && SCALE_BYTES % 128 == 0), "the copy engine writes at multiples of 128 bytes");
static_assert(!DENSE || Type::OPERAND == Type::s8, "only int8 has a dense instruction here");
static_assert(!TURNS_X || (TILE_M % 64 == 0 && CLUSTER_N == 1), "a turned x comes in boxes of 64x64");
static_assert(!TURNS_Y || (CHUNK_ROWS == 64 && SPLITS == 1 && !RESIDUAL), "a turned y leaves in boxes of 64x64");
static_assert(SPLITS == 1 || (CLUSTER == 1 && TileReduction::BYTES <= BARRIERS_AT), "cannot split this tile");

struct Maps {
  TensorMap x, y, residual, x_scale;
#if DENSE
  TensorMap w;
#endif
};

// One thread's position in a ring. A stage is `full` once its bytes have landed, and `empty` once every consumer
// warp of the SHARERS blocks that load it is done with it. A chunk is `written` by each consumer.
template <int DEPTH, int FIRST_BARRIERS, int SHARERS>
struct Cursor {
  u32 base, stage = 0, parity = 0;

  DEVICE u32 full() const { return base + BARRIERS_AT + (FIRST_BARRIERS + stage) * BARRIER_BYTES; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 written(int consumer) const { return full() + 16 + 8 * consumer; }
  DEVICE void advance() {
    if (++stage == DEPTH) stage = 0, parity ^= 1;
  }

  DEVICE void set_up_barriers() const {
    if (threadIdx.x >= DEPTH) return;
    const Cursor mine{base, threadIdx.x};
    barrier_init(mine.full(), 1);
    barrier_init(mine.empty(), (EVERY_LANE_ARRIVES ? 128 : 4) * CONSUMERS * SHARERS);
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) barrier_init(mine.written(consumer), 128);
    barrier_publish_init();
  }

  // Tells those blocks that WARPS warps are done with a stage.
  template <int WARPS = 1>
  DEVICE static void hand_back(u32 empty, int lane) {
    __syncwarp();
    if constexpr (EVERY_LANE_ARRIVES) {
      for (int warp = 0; warp < WARPS; ++warp) {
        barrier_arrive(empty);
        if constexpr (SHARERS > 1) barrier_arrive_at(empty, blockIdx.x % 2 ^ 1);
      }
      return;
    }
    if (lane >= WARPS * SHARERS) return;
    if constexpr (SHARERS > 1)
      barrier_arrive_at(empty, lane % SHARERS);
    else
      barrier_arrive(empty);
  }
};

struct Ring : Cursor<STAGES, 0, CLUSTER> {
  DEVICE u32 x() const { return base + stage * STAGE_BYTES; }
  DEVICE u32 w(int block) const { return x() + X_BYTES + block * BLOCK_BYTES; }
  DEVICE u32 box(int block) const { return x() + block * BOX_BYTES; }
  DEVICE u32 row_scales() const { return box(TILE_BLOCKS); }
};

#if SLOTS
struct ChunkRing : Cursor<SLOTS, STAGES, 1> {
  DEVICE u32 box(int block) const { return base + SLOTS_AT + stage * SLOT_BYTES + block * BOX_BYTES; }
  DEVICE u32 row_scales() const { return base + SCALES_AT + stage * SCALE_BYTES; }
};
#else
using ChunkRing = Ring;
#endif

// The last chunk overlaps the one before, unless CHUNK_ROWS divides the tile.
DEVICE constexpr int chunk_row(int chunk) { return chunk < CHUNKS - 1 ? chunk * CHUNK_ROWS : TILE_M - CHUNK_ROWS; }

DEVICE void load_operands(Ring& ring, Tile tile, Lookahead next, Steps steps, const Product& product,
                          const Maps& maps) {
  constexpr int MY_BLOCKS = TILE_BLOCKS / CLUSTER_M;
  const int rank_m = blockIdx.x % CLUSTER_M, rank_n = blockIdx.x % CLUSTER_N;
  const int my_row = rank_n * (TILE_M - MY_ROWS);

  const char* blocks[MY_BLOCKS];
#pragma unroll
  for (int i = 0; i < MY_BLOCKS; ++i)
    blocks[i] = product.blocks(tile.block + rank_m * MY_BLOCKS + i) + u64(steps.first) * BLOCK_BYTES;

#pragma unroll 1
  for (int step = steps.first; step < steps.first + steps.count; ++step, ring.advance()) {
    barrier_wait(ring.empty(), ring.parity ^ 1);
    if (is_elected()) {
      barrier_expect_bytes(ring.full(), CLUSTER_N * MY_ROWS * 128 + W_BYTES);
#if DENSE
      const int mine = rank_m * MY_BLOCKS;
      load_box<(CLUSTER_M > 1)>(ring.w(mine), maps.w, step * 128, (tile.block + mine) * 64, ring.full());
#else
#pragma unroll
      for (int i = 0; i < MY_BLOCKS; ++i)
        load_bytes<(CLUSTER_M > 1)>(ring.w(rank_m * MY_BLOCKS + i), blocks[i], BLOCK_BYTES, ring.full());
#endif
      if constexpr (TURNS_X) {
#pragma unroll
        for (int row = 0; row < TILE_M; row += 64)
          load_box(ring.x() + row * 128, maps.x, tile.row + row, step * 64, ring.full());
      } else {
        load_box<(CLUSTER_N > 1)>(ring.x() + my_row * 128, maps.x, step * 128, tile.row + my_row, ring.full());
        if (next.steps & 1) prefetch_box(maps.x, step * 128, next.row + my_row);
      }
    }
    next.steps >>= 1;
#pragma unroll
    for (int i = 0; i < MY_BLOCKS; ++i) blocks[i] += BLOCK_BYTES;
  }
}

DEVICE void load_chunks(ChunkRing& ring, Tile tile, const Maps& maps) {
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; ++chunk, ring.advance()) {
    int row = tile.row + chunk_row(chunk);
    barrier_wait(ring.empty(), ring.parity ^ 1);
    if (is_elected()) {
      constexpr int BYTES = RESIDUAL * TILE_BLOCKS * BOX_BYTES + SCALE_BYTES;
      BYTES ? barrier_expect_bytes(ring.full(), BYTES) : barrier_arrive(ring.full());
      if constexpr (SCALE_BYTES > 0) load_box(ring.row_scales(), maps.x_scale, row, 0, ring.full());
      for (int i = 0; i < RESIDUAL * TILE_BLOCKS; ++i)
        load_box(ring.box(i), maps.residual, (tile.block + i) * 64, row, ring.full());
    }
  }
}

// `parities` has a bit for each stage, because in a shared ring only some of its turns are chunks.
DEVICE void store_chunks(ChunkRing& ring, u32& parities, Tile tile, const TensorMap& y, int consumer, int lane) {
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; ++chunk, ring.advance()) {
    barrier_wait(ring.written(consumer), parities >> ring.stage & 1);
    if (is_elected()) {
      for (int i = consumer * BLOCKS, j = 0; j < BLOCKS; ++i, ++j) {
        const int feature = (tile.block + i) * 64, row = tile.row + chunk_row(chunk);
        store_box(y, TURNS_Y ? row : feature, TURNS_Y ? feature : row, ring.box(i));
      }
      wait_for_store_reads();
    }
    ring.hand_back<4>(ring.empty(), lane);
    parities ^= 1 << ring.stage;
  }
}

// For each block, a warp holds one fragment for every 8 rows of x.
using Sums = u32[BLOCKS][TILE_M / 2];

// A step's products stay in flight while the stage before is handed back. The largest sparse 8-bit tiles lack the
// registers for that, and there the other consumer's products fill the gap.
constexpr int IN_FLIGHT = DENSE || !(SCALED && BLOCKS * TILE_M >= 384);

DEVICE void start_products(Sums& sums, const Ring& ring, int consumer, int thread, int step) {
  const Descriptor x(ring.x(), TURNS_X ? 64 * 128 : 16, 1024, Swizzle::Bytes128);
#if DENSE
  const Descriptor w(ring.w(consumer * BLOCKS), 16, 1024, Swizzle::Bytes128);
  mma_begin();
#pragma unroll
  for (int offset = 0; offset < 128; offset += 32)
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i)
      dense_mma(sums[i], w.at(i * BLOCK_BYTES + offset), x.at(offset), offset ? 1 : step);
#else
  u32 positions[BLOCKS][POSITION_WORDS];
#pragma unroll
  for (int i = 0; i < BLOCKS; ++i)
    load_shared(positions[i], ring.w(consumer * BLOCKS + i) + VALUE_BYTES + 4 * POSITION_WORDS * thread);

  const Descriptor w(ring.w(consumer * BLOCKS), 128, 256, Swizzle::None);
  auto values = [&](int i, int half) { return w.at(i * BLOCK_BYTES + half * VALUE_BYTES / 2); };
  auto rows = [&](int half) { return x.at(half * (TURNS_X ? 32 * 128 : 64)); };
  mma_begin();
#pragma unroll
  for (int i = 0; i < BLOCKS; ++i) sparse_mma<0>(sums[i], values(i, 0), rows(0), positions[i], step);
#pragma unroll
  for (int i = 0; i < BLOCKS; ++i) sparse_mma<1>(sums[i], values(i, 1), rows(1), positions[i], 1);
#endif
}

DEVICE void multiply_tile(Sums& sums, Ring& ring, int consumer, int thread, int steps) {
  u32 previous = 0;
  int step = 0;
#pragma unroll 2  // a step's positions must keep their registers while the next step's are loaded
  do {
    barrier_wait(ring.full(), ring.parity);
    start_products(sums, ring, consumer, thread, step);
    mma_commit();

    mma_wait<IN_FLIGHT>();
    if (step >= IN_FLIGHT) ring.hand_back(IN_FLIGHT ? previous : ring.empty(), thread % 32);
    previous = ring.empty();
    ring.advance();
  } while (++step < steps);
  mma_wait<0>();
  if constexpr (IN_FLIGHT) ring.hand_back(previous, thread % 32);
#pragma unroll
  for (int i = 0; i < BLOCKS * TILE_M / 2; ++i) pin(sums[i / (TILE_M / 2)][i % (TILE_M / 2)]);
}

// What a chunk holds for 8 rows of a warp's results.
struct Inputs {
  u32 row_scales[2], residuals[BLOCKS][2];
};

DEVICE void write_chunks(const Sums& sums, const Features (&features)[BLOCKS], ChunkRing& ring, int consumer,
                         int thread) {
  // Rows of a box are 8 runs of 8 features, in the order of the 128-byte swizzle. Turned, it is the reverse.
  const int lane = thread % 32, my_run = thread / 32 * 2 + lane / 8 % 2;
  const u32 my_offset = lane % 8 * 128 + (my_run ^ lane % 8) * 16;
  auto address = [&](int i, int row) {
    const u32 turned = (thread / 32 * 16 + lane % 16) * 128 + (row / 8 ^ lane % 8) * 16;
    return ring.box(consumer * BLOCKS + i) + (TURNS_Y ? turned : row * 128 + my_offset);
  };
  auto load = [&](Inputs& inputs, int row) {
    if constexpr (SCALE_BYTES > 0) load_shared(inputs.row_scales, ring.row_scales() + (row + lane % 4 * 2) * 4);
#pragma unroll
    for (int i = 0; i < RESIDUAL * BLOCKS; ++i) load_transposed(inputs.residuals[i], address(i, row));
  };

#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    Inputs now, next;
    load(next, 0);
#pragma unroll
    for (int row = 0; row < CHUNK_ROWS; row += 8) {
      // The compiler would not move these loads above the stores.
      now = next;
      if (row + 8 < CHUNK_ROWS) load(next, row + 8);
#pragma unroll
      for (int i = 0; i < BLOCKS; ++i) {
        u32 pairs[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          pairs[j] = features[i].finish(sums[i] + (chunk_row(chunk) + row) / 2, j, now.row_scales);
          if constexpr (RESIDUAL) pairs[j] = add_pairs(pairs[j], now.residuals[i][j]);
        }
        store_matrices<!TURNS_Y>(address(i, row), pairs);
      }
    }
    show_writes_to_copy_engine();
    barrier_arrive(ring.written(consumer));
  }
}

DEVICE void consume_tile(Ring& ring, ChunkRing& chunks, Tile tile, Steps steps, const Product& product, int consumer) {
  const int thread = threadIdx.x % 128;
  Sums sums;
  auto band = [&](int i) { return (consumer * BLOCKS + i) * 4 + thread / 32; };
  if constexpr (SPLITS == 1) {
    Features features[BLOCKS];  // fetched before the product, which hides the latency
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i) features[i].load(product, tile.block * 64 + band(i) * 16);
    multiply_tile(sums, ring, consumer, thread, steps.count);
    write_chunks(sums, features, chunks, consumer, thread);
  } else {
    prefetch_features(product, tile.block * 64, TILE_BLOCKS * 64);
    multiply_tile(sums, ring, consumer, thread, steps.count);
    TileReduction reduction{ring.base};
    reduction.open();
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i)
#pragma unroll
      for (int group = 0; group < TILE_M / 8; ++group)
        reduction.post(sums[i] + 4 * group, band(i), group, blockIdx.x % SPLITS);
    reduction.collect(product, tile.row, tile.block * 64, blockIdx.x % SPLITS);
  }
}

// Each block must get at least one step.
extern "C" __global__ void
#if CLUSTER_M * CLUSTER_N * SPLITS > 1
    __cluster_dims__(CLUSTER * SPLITS, 1, 1)
#endif
        __launch_bounds__(THREADS, 1) NAME(const __grid_constant__ Product product, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  // Through the shuffles, the compiler knows that a warp agrees on these, and works them out only once.
  Ring ring{{__shfl_sync(~0u, u32(__cvta_generic_to_shared(shared)), 0)}};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int spare_warp = warp - 4 * CONSUMERS;

  ring.set_up_barriers();
#if SLOTS
  ChunkRing chunks{{ring.base}};
  chunks.set_up_barriers();
#else
  ChunkRing& chunks = ring;
#endif
  const Steps steps(product, blockIdx.x % SPLITS);
  Schedule schedule(product);
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_sync<false>();

  if (spare_warp < 0) {
    if constexpr (TRADES_REGISTERS) grow_registers<232>();
    wait_for_earlier_kernels();
    schedule.for_each_tile([&](Tile tile) { consume_tile(ring, chunks, tile, steps, product, warp / 4); });
    return;
  }

  if constexpr (TRADES_REGISTERS) shrink_registers<40>();
  if (spare_warp == 0) {
    wait_for_earlier_kernels();
    for (bool has_more = true; has_more;) {
      const Tile tile = schedule.tile();
      has_more = schedule.advance();
      load_operands(ring, tile, has_more ? Lookahead(schedule) : Lookahead(), steps, product, maps);
      if constexpr (SPLITS == 1 && !SLOTS) load_chunks(chunks, tile, maps);
    }
    let_next_kernel_start();

    // An arrival at a block that has exited is a fault, and a relaxed cluster barrier can overtake one.
    for (int stage = 0; CLUSTER > 1 && stage < STAGES; ++stage, ring.advance())
      barrier_wait(ring.empty(), ring.parity ^ 1);
  } else if (spare_warp == 3) {
    // These need not wait for the kernel before.
    if (is_elected()) prefetch_map(maps.x);
    if (!DENSE && lane < TILE_BLOCKS)
      prefetch_bytes(product.blocks(schedule.tile().block + lane) + u64(steps.first) * BLOCK_BYTES,
                     min(steps.count, 8) * BLOCK_BYTES);
    if constexpr (SLOTS > 0) {
      wait_for_earlier_kernels();
      schedule.for_each_tile([&](Tile tile) { load_chunks(chunks, tile, maps); });
    }
  } else if (SPLITS == 1 && spare_warp <= CONSUMERS) {
    if (is_elected()) prefetch_map(maps.y);
    u32 parities = 0;
    schedule.for_each_tile([&](Tile tile) {
      if constexpr (!SLOTS) ring.stage = (ring.stage + steps.count) % STAGES;
      store_chunks(chunks, parities, tile, maps.y, spare_warp - 1, lane);
    });
  }
  // The reduction's two barriers, so that the loads are ordered before the sums that take their place.
  if constexpr (SPLITS > 1) cluster_sync<false>(), cluster_sync<false>();
}
