// The product of product.cuh on mma.sp, which every GPU from Ampere on has. It is made for decoding, where there
// are few rows of x and all that counts is to keep enough of w on its way from memory.
//
// A thread block has one tile. Its warps form TEAMS, which take the steps of K in turn, each through a pipeline of
// its own; so a narrow layer still fills the chip. On Hopper, the blocks of a cluster split K further.
//
// sm80_sparse_gemm.py defines, beside what product.cuh needs:
//   TILE_M        rows of x in a tile
//   BANDS         16-feature bands of w for each warp
//   WARPS_M/N     a team's warps along M and N
//   TEAMS         teams in a block
//   SPLITS        blocks in a cluster
//   STAGES        depth of a team's pipeline
//   SHARED_BYTES  dynamic shared memory of the launch
#include "product.cuh"

constexpr int TEAM_WARPS = WARPS_M * WARPS_N, WARPS = TEAM_WARPS * TEAMS;
constexpr int TILE_BANDS = BANDS * WARPS_N;
constexpr int GROUPS = TILE_M / 8 / WARPS_M;  // of 8 rows of x, for each warp

// A stage is the rows of x, then for each band its two halves of values and its positions.
constexpr int X_BYTES = TILE_M * 128;
constexpr int BAND_BYTES = BLOCK_BYTES / 4;
constexpr int STAGE_BYTES = X_BYTES + TILE_BANDS * BAND_BYTES;

using Sums = u32[BANDS][GROUPS][4];
using TileReduction = Reduction<TILE_BANDS, TILE_M / 8, TEAMS * SPLITS, WARPS>;

static_assert(TEAMS * STAGES * STAGE_BYTES <= SHARED_BYTES, "the launcher's layout differs");
static_assert(TEAMS * SPLITS == 1 || TileReduction::BYTES <= SHARED_BYTES, "no room for the partial sums");
static_assert(TILE_M % (8 * WARPS_M) == 0 && BANDS % WARPS_M == 0, "a team's loads must split evenly");
static_assert(TEAM_WARPS == 1 || TEAMS < 16, "too few named barriers");

#define SPARSE_MMA(SHAPE, SELECTOR)                                                                      \
  asm("mma.sp::ordered_metadata.sync.aligned." SHAPE ".row.col." QUOTE(SUM.OPERAND.OPERAND.SUM)          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, " #SELECTOR ";"   \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                                   \
      : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]),          \
        "r"(positions[SCALED ? half : 0]))

// Adds half a step to one fragment.
DEVICE void sparse_mma(u32 (&d)[4], const u32 (&w)[4], const u32 (&x)[4], const u32 (&positions)[POSITION_WORDS],
                       int half) {
  if constexpr (SCALED)
    SPARSE_MMA("m16n8k64", 0);
  else if (half == 0)
    SPARSE_MMA("m16n8k32", 0);
  else
    SPARSE_MMA("m16n8k32", 1);
}

// One thread's share of its team's copies.
struct Loader {
  static constexpr int MY_BANDS = TILE_BANDS / TEAM_WARPS;
  const Product& product;
  int first_row, warp, lane;
  const char* values[MY_BANDS];
  int to_positions[MY_BANDS];

  DEVICE Loader(const Product& product, int first_row, int first_band, int warp, int lane)
      : product(product), first_row(first_row), warp(warp), lane(lane) {
#pragma unroll
    for (int i = 0; i < MY_BANDS; ++i) {
      int band = first_band + warp * MY_BANDS + i;
      values[i] = product.blocks(band / 4) + band % 4 * 512 + lane * 16;
      to_positions[i] = VALUE_BYTES + band % 4 * (128 * POSITION_WORDS - 512);
    }
  }

  DEVICE void load(u32 stage, int step) const {
#pragma unroll
    for (int i = 0; i < MY_BANDS; ++i) {
      u32 to = stage + X_BYTES + (warp * MY_BANDS + i) * BAND_BYTES + lane * 16;
      const char* from = values[i] + u64(step) * BLOCK_BYTES;
      copy_async(to, from);
      copy_async(to + 512, from + VALUE_BYTES / 2);
      if (lane < 8 * POSITION_WORDS) copy_async(to + 1024, from + to_positions[i]);
    }

    // Columns beyond K become zeros. Rows beyond M are left as they are: their results fall outside y.
    int chunk = lane % 8, column = step * 128 + chunk * 16, valid = min(max(product.k_bytes - column, 0), 16);
#pragma unroll
    for (int i = 0; i < TILE_M; i += 4 * TEAM_WARPS) {
      int row = i + warp * 4 + lane / 8;
      if (row < TILE_M && first_row + row < product.m)
        copy_async(stage + row * 128 + (chunk ^ row % 8) * 16,
                   product.x + (first_row + row) * product.x_stride + (valid ? column : 0), valid);
    }
  }
};

DEVICE void multiply_stage(Sums& sums, u32 stage, int first_group, int first_band, int lane) {
  u32 bands = stage + X_BYTES + first_band * BAND_BYTES, positions[BANDS][POSITION_WORDS];
#pragma unroll
  for (int i = 0; i < BANDS; ++i) load_shared(positions[i], bands + i * BAND_BYTES + 1024 + lane * 4 * POSITION_WORDS);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // A band's core matrices lie by (rows, columns), and the instruction wants them by (columns, rows).
    u32 w[BANDS][4], x[4], core = lane / 8 % 2 * 2 + lane / 16;
#pragma unroll
    for (int i = 0; i < BANDS; ++i)
      load_matrices(w[i], bands + i * BAND_BYTES + half * 512 + core * 128 + lane % 8 * 16);
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) {
      load_matrices(x, stage + ((first_group + j) * 8 + lane % 8) * 128 + ((half * 4 + lane / 8) ^ lane % 8) * 16);
#pragma unroll
      for (int i = 0; i < BANDS; ++i) sparse_mma(sums[i][j], w[i], x, positions[i], half);
    }
  }
}

extern "C" __global__ void
#if SPLITS > 1
    __cluster_dims__(SPLITS, 1, 1)
#endif
        __launch_bounds__(32 * WARPS, 1) NAME(const __grid_constant__ Product product) {
  extern __shared__ __align__(128) char shared[];
  const u32 base = __cvta_generic_to_shared(shared);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % TEAM_WARPS, team = threadIdx.x / 32 / TEAM_WARPS;

  // Tiles go down y in runs of up to 8, so that those running together share operands in L2.
  const int rank = blockIdx.x % SPLITS, tile = blockIdx.x / SPLITS;
  const int down = (product.m - 1) / TILE_M + 1, across = (product.n - 1) / (16 * TILE_BANDS) + 1;
  const int top = tile / (8 * across) * 8, within = tile % (8 * across), height = min(8, down - top);
  const int first_row = (top + within % height) * TILE_M, first_band = within / height * TILE_BANDS;

  const Steps steps(product, rank);
  const Loader loader(product, first_row, first_band, warp, lane);
  const u32 stages = base + team * STAGES * STAGE_BYTES;
  auto load = [&](int turn) {
    if (turn * TEAMS + team < steps.count)
      loader.load(stages + turn % STAGES * STAGE_BYTES, steps.first + turn * TEAMS + team);
    commit_copies();
  };

  wait_for_earlier_kernels();
#pragma unroll
  for (int turn = 0; turn < STAGES - 1; ++turn) load(turn);
  prefetch_features(product, first_band * 16, TILE_BANDS * 16);

  Sums sums = {};
  const int my_group = warp / WARPS_N * GROUPS, my_band = warp % WARPS_N * BANDS;
  for (int turn = 0; turn * TEAMS + team < steps.count; ++turn) {
    // After this barrier the turn's stage has landed, and the stage before is free.
    wait_for_copies<STAGES - 2>();
    if constexpr (TEAM_WARPS == 1)
      __syncwarp();
    else
      group_sync(team, 32 * TEAM_WARPS);
    load(turn + STAGES - 1);
    multiply_stage(sums, stages + turn % STAGES * STAGE_BYTES, my_group, my_band, lane);
  }
  let_next_kernel_start();

  if constexpr (TEAMS * SPLITS > 1) {
    TileReduction reduction{base};
    reduction.open();
#pragma unroll
    for (int i = 0; i < BANDS * GROUPS; ++i)
      reduction.post(sums[i / GROUPS][i % GROUPS], my_band + i / GROUPS, my_group + i % GROUPS, rank * TEAMS + team);
    reduction.collect(product, first_row, first_band * 16, rank);
  } else {
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) {
      Outlet outlets[BANDS];
#pragma unroll
      for (int i = 0; i < BANDS; ++i)
        outlets[i].load(product, first_row + (my_group + j) * 8, (first_band + my_band + i) * 16);
#pragma unroll
      for (int i = 0; i < BANDS; ++i) outlets[i].store(product, sums[i][j]);
    }
  }
}
