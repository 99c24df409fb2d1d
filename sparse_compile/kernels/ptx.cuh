// One wrapper for each instruction that is not particular to the Hopper kernel. Shared memory is addressed by
// 32-bit offsets. The includer defines ELEMENT (f16 or bf16), the type of the output.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define QUOTE_(...) #__VA_ARGS__
#define QUOTE(...) QUOTE_(__VA_ARGS__)

enum class Type { f16, bf16, s8, e4m3 };

// Overlapping launches. On Hopper a kernel starts while the one before it ends, and until
// `wait_for_earlier_kernels` it may touch global memory by prefetches alone.

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void prefetch_bytes(const char* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Barriers. Named barrier 0 is __syncthreads'.

DEVICE void group_sync(u32 group, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "r"(threads) : "memory");
}

// Waits for the threads of the cluster that have not exited. Only with PUBLISH do they see earlier writes.
template <bool PUBLISH>
DEVICE void cluster_sync() {
  if constexpr (PUBLISH)
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Copies

// Copies 16 bytes, of which the first `valid` are read and the others are zero.
DEVICE void copy_async(u32 to, const char* from, u32 valid = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Shared memory

template <int WORDS>
DEVICE void load_shared(u32 (&to)[WORDS], u32 address) {
  if constexpr (WORDS == 1)
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to[0]) : "r"(address) : "memory");
  else if constexpr (WORDS == 2)
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(address) : "memory");
  else
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

// Stores four words in block `rank` of the cluster, or without REMOTE in this one.
template <bool REMOTE>
DEVICE void store_shared(u32 address, u32 rank, const u32* words) {
  if constexpr (REMOTE)
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "st.shared::cluster.v4.u32 [remote], {%2, %3, %4, %5}; }" ::"r"(address),
        "r"(rank), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  else
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3])
                 : "memory");
}

// Loads four matrices of 8 rows x 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 (&to)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

// Registers

// Transposes the 8x8 matrix of which each lane of a warp holds two neighbours.
DEVICE u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

DEVICE float widen(u16 element) {
  if constexpr (Type::ELEMENT == Type::bf16) return __uint_as_float(u32(element) << 16);
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(element));
  return wide;
}

DEVICE u32 narrow_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." QUOTE(ELEMENT) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// As a product with one, because Ampere cannot add bf16.
DEVICE u32 add_pairs(u32 a, u32 b) {
  constexpr u32 ONES = Type::ELEMENT == Type::bf16 ? 0x3f803f80 : 0x3c003c00;
  asm("fma.rn." QUOTE(ELEMENT) "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(ONES), "r"(b));
  return a;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
