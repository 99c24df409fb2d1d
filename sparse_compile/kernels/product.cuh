// What both sparse kernels compute, and how their sums become y:
//
//   y[M, N] = activation(x[M, K] * w[N, K]^T * x_scale[M] * w_scale[N] + bias[N]) + residual[M, N]
//
// w is 2:4 along K and packed in blocks of 64 features (ops/blocks.py). Only a tensor core's first operand can be
// sparse, so the kernels compute w * x^T and transpose it on its way out. A step is 128 bytes of K.
//
// product.py defines:
//   OPERAND     f16, bf16, s8 or e4m3: the type of x and w. Only the last two have scales.
//   SUM         f32 or s32
//   ELEMENT     f16 or bf16: the type of y, bias and residual
//   ACTIVATION  one of Activation
//   RESIDUAL    0 or 1
//   DENSE       1 for int8 training on Hopper: w is not sparse but plain rows, with the stride of x and maybe no scales
//   TURNED      for pruned inputs on Hopper, in 16 bits: which of x and y is stored transposed, or none. A turned y
//               has its bias along M, in fp32, in the place of x_scale.
#pragma once
#include "ptx.cuh"

enum class Turned { none, x, y };
enum class Activation { none, relu, gelu, gelu_tanh, silu };

constexpr bool SCALED = Type::OPERAND == Type::s8 || Type::OPERAND == Type::e4m3;
constexpr bool TURNS_X = Turned::TURNED == Turned::x, TURNS_Y = Turned::TURNED == Turned::y;
constexpr int POSITION_WORDS = SCALED ? 2 : 1;            // for each thread of a warpgroup
constexpr int VALUE_BYTES = 64 * 64;                      // a block's kept values,
constexpr int POSITION_BYTES = 128 * 4 * POSITION_WORDS;  // then their positions
constexpr int BLOCK_BYTES = DENSE ? 64 * 128 : VALUE_BYTES + POSITION_BYTES;

// Rows of x, y and the residual start on 16 bytes.
struct Product {
  const char *x, *w;
  const u16 *bias, *residual;
  const float *x_scale, *w_scale;
  u16* y;
  u64 x_stride, residual_stride, y_stride;  // in bytes
  int m, n, k_bytes;

  DEVICE bool has_w_scale() const { return SCALED && (!DENSE || w_scale); }
  DEVICE int steps() const { return (k_bytes + 127) / 128; }

  // The blocks of these 64 features. Past the end of w the last ones stand in; their results fall outside y.
  DEVICE const char* blocks(int index) const { return w + u64(min(index, (n - 1) / 64)) * steps() * BLOCK_BYTES; }
};

// The steps that block `rank` of SPLITS takes.
struct Steps {
  int first, count;

  DEVICE Steps(const Product& product, int rank)
      : first(product.steps() * rank / SPLITS), count(product.steps() * (rank + 1) / SPLITS - first) {}
};

DEVICE float activate(float x) {
  constexpr Activation KIND = Activation::ACTIVATION;
  if constexpr (KIND == Activation::none) return x;
  if constexpr (KIND == Activation::relu) return max_keeping_nan(x, 0);

  // The others are x/2 * (1 + tanh(inner)), which takes one special-function instruction.
  float half = 0.5f * x, inner = half;
  if constexpr (KIND == Activation::gelu_tanh) inner = x * fmaf(x * x, 0.0356774081f, 0.797884561f);
  if constexpr (KIND == Activation::gelu) {
    // A minimax fit that is within 2.6e-5 of the erf form. Beyond 7 its last term would turn it around.
    float square = fminf(x * x, 49);
    inner = x * fmaf(square, fmaf(square, -3.51517e-4f, 3.700565e-2f), 0.7975079f);
  }
  return fmaf(half, fast_tanh(inner), half);
}

// A fragment is a warp's sums for 16 features x 8 rows of x, as bits of SUM. Lane 4g + t holds four: feature g with
// rows 2t and 2t + 1, then feature g + 8 with the same.

// What a lane needs to know about its two features, of the 16 from `first`.
struct Features {
  bool has_bias;
  u16 bias[2];
  float scale[2];

  // Without a bias, w is read in its place. A zero in the same register would make the warp wait for the loads here.
  DEVICE void load(const Product& product, int first) {
    has_bias = product.bias;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int feature = min(first + threadIdx.x % 32 / 4 + 8 * i, product.n - 1);
      bias[i] = *(has_bias ? product.bias + feature : (const u16*)product.w);
      if constexpr (SCALED) scale[i] = product.has_w_scale() ? product.w_scale[feature] : 1;
    }
  }

  // Feature i's two results, before the residual.
  DEVICE u32 finish(const u32* fragment, int i, const u32 (&row_scales)[2]) const {
    float results[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      u32 bits = fragment[2 * i + row];
      float sum = Type::OPERAND == Type::s8 ? float(int(bits)) : __uint_as_float(bits);
      if constexpr (SCALED) sum = sum * __uint_as_float(row_scales[row]) * scale[i];
      results[row] = activate(sum + (TURNS_Y ? __uint_as_float(row_scales[row]) : widen(has_bias ? bias[i] : 0)));
    }
    return narrow_pair(results[0], results[1]);
  }
};

// A fragment's way from registers straight to y. Its reads come apart, so that many can be under way at once.
struct Outlet {
  Features features;
  u32 row_scales[2], residuals[2];
  int row, feature;  // of this lane, once the fragment is transposed

  // A pair may end one beyond N, where rows have padding.
  DEVICE bool is_inside(const Product& product, int i) const { return row < product.m && feature + 8 * i < product.n; }

  DEVICE void load(const Product& product, int first_row, int first_feature) {
    int lane = threadIdx.x % 32;
    row = first_row + lane / 4, feature = first_feature + lane % 4 * 2;
    features.load(product, first_feature);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (SCALED)
        row_scales[i] = __float_as_uint(product.x_scale[min(first_row + lane % 4 * 2 + i, product.m - 1)]);
      if constexpr (RESIDUAL) {
        const u16* pair = product.residual + row * (product.residual_stride / 2) + feature + 8 * i;
        residuals[i] = is_inside(product, i) ? pair[0] | (feature + 8 * i + 1 < product.n ? pair[1] << 16 : 0) : 0;
      }
    }
  }

  DEVICE void store(const Product& product, const u32* fragment) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      u32 pair = transpose(features.finish(fragment, i, row_scales));
      if constexpr (RESIDUAL) pair = add_pairs(pair, residuals[i]);
      if (is_inside(product, i)) *(u32*)(product.y + row * (product.y_stride / 2) + feature + 8 * i) = pair;
    }
  }
};

// Starts the reads that the end of a short kernel would otherwise wait for.
DEVICE void prefetch_features(const Product& product, int first, int count) {
  int offset = threadIdx.x * 8;
  if (offset >= count || first + offset >= product.n) return;
  if (product.bias) prefetch(product.bias + first + offset);
  if (product.has_w_scale()) prefetch(product.w_scale + first + offset);
}

// Adds up a tile of BANDS_ x GROUPS fragments whose K was split into PARTS, over warps and the SPLITS blocks of a
// cluster. Each block collects every SPLITS-th fragment, always in the same order, so results repeat bit for bit.
// The inbox takes the place of the pipeline's stages.
template <int BANDS_, int GROUPS, int PARTS, int WARPS>
struct Reduction {
  static constexpr int FRAGMENTS = BANDS_ * GROUPS;
  static constexpr int BYTES = (FRAGMENTS + SPLITS - 1) / SPLITS * PARTS * 512;
  u32 inbox;

  template <bool PUBLISH>
  DEVICE static void sync() {
    if constexpr (SPLITS > 1)
      cluster_sync<PUBLISH>();
    else
      __syncthreads();
  }

  DEVICE u32 address(int fragment, int part) const {
    return inbox + (fragment / SPLITS * PARTS + part) * 512 + threadIdx.x % 32 * 16;
  }

  DEVICE void open() const { sync<false>(); }

  DEVICE void post(const u32* sums, int band, int group, int part) const {
    int fragment = group * BANDS_ + band;
    store_shared<(SPLITS > 1)>(address(fragment, part), fragment % SPLITS, sums);
  }

  DEVICE void collect(const Product& product, int first_row, int first_feature, int rank) const {
    constexpr int ROUNDS = (FRAGMENTS - 1) / (SPLITS * WARPS) + 1;
    auto fragment = [&](int round) { return (round * WARPS + threadIdx.x / 32) * SPLITS + rank; };
    Outlet outlets[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      if (fragment(i) < FRAGMENTS)
        outlets[i].load(product, first_row + fragment(i) / BANDS_ * 8, first_feature + fragment(i) % BANDS_ * 16);
    sync<true>();

#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      if (fragment(i) >= FRAGMENTS) break;
      u32 total[4], more[4];
      load_shared(total, address(fragment(i), 0));
#pragma unroll
      for (int part = 1; part < PARTS; ++part) {
        load_shared(more, address(fragment(i), part));
#pragma unroll
        for (int j = 0; j < 4; ++j)
          total[j] = Type::OPERAND == Type::s8 ? total[j] + more[j]
                                               : __float_as_uint(__uint_as_float(total[j]) + __uint_as_float(more[j]));
      }
      outlets[i].store(product, total);
    }
  }
};
