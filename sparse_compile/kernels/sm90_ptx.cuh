// One wrapper for each instruction that only the Hopper kernel uses. The includer defines TILE_M, the n of the
// wgmma, and lists its TILE_M / 2 accumulators in SUM_NAMES and SUM_OPERANDS.
#pragma once
#include "product.cuh"

struct alignas(64) TensorMap {
  char opaque[128];
};

// True in one lane of a warp. Behind a test of the lane's number, each copy would be wrapped in a slow loop.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// Barriers

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

DEVICE void barrier_publish_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier), "r"(parity)
      : "memory");
}

DEVICE void barrier_expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the copy of `barrier` that block `rank` of this cluster holds.
DEVICE void barrier_arrive_at(u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank)
      : "memory");
}

// Copy engine. With SHARED, the data lands, and is counted, at the same offsets in both blocks of a pair.

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void prefetch_box(const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

template <bool SHARED = false>
DEVICE void load_box(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  if constexpr (SHARED)
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier),
        "h"(u16(3))
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
}

template <bool SHARED>
DEVICE void load_bytes(u32 to, const char* from, u32 bytes, u32 barrier) {
  if constexpr (SHARED)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(u16(3))
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

DEVICE void store_box(const TensorMap& map, int column, int row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
               "r"(column), "r"(row), "r"(from)
               : "memory");
}

// Returns once this thread's stores have read shared memory.
DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void show_writes_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Registers and shared memory

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Two 8x8 matrices. Lane l < 16 gives the address of row l % 8 of matrix l / 8.

DEVICE void load_transposed(u32 (&pairs)[2], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(pairs[0]), "=r"(pairs[1])
               : "r"(row_address)
               : "memory");
}

template <bool TRANSPOSED>
DEVICE void store_matrices(u32 row_address, const u32 (&pairs)[2]) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row_address), "r"(pairs[0]),
                 "r"(pairs[1])
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row_address), "r"(pairs[0]),
                 "r"(pairs[1])
                 : "memory");
}

// Tensor cores

enum class Swizzle : u32 { None = 0, Bytes128 = 1 };

// Tells wgmma where an operand lies in shared memory.
struct Descriptor {
  u32 low, high;

  DEVICE Descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, Swizzle swizzle)
      : low((address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16), high(stride_bytes >> 4 | u32(swizzle) << 30) {}

  DEVICE u64 at(u32 offset) const { return u64(high) << 32 | low + offset / 16; }
};

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a read of an accumulator above the wait for it.
DEVICE void pin(u32& accumulator) { asm volatile("" : "+r"(accumulator)::"memory"); }

// The first four operands are declared read-write only so that their numbers do not depend on TILE_M.
#define D(i) "+r"(d[i])
#define SPARSE_MMA(K, SELECTOR, OPTIONS)                                                                      \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %3, 0;\n"                                                  \
               "wgmma.mma_async.sp.sync.aligned.m64n" QUOTE(TILE_M) K "." QUOTE(SUM.OPERAND.OPERAND)          \
               " {" QUOTE(SUM_NAMES) "}, %0, %1, %2, " #SELECTOR ", add" OPTIONS "; }"                        \
               : "+l"(sparse), "+l"(dense), "+r"(word), "+r"(add), SUM_OPERANDS)

// d[64 x TILE_M] = sparse * dense (+ d, if `add`), over one HALF of a step.
template <int HALF>
DEVICE void sparse_mma(u32 (&d)[TILE_M / 2], u64 sparse, u64 dense, const u32 (&positions)[POSITION_WORDS], u32 add) {
  u32 word = positions[SCALED ? HALF : 0];
  if constexpr (Type::OPERAND == Type::s8)
    SPARSE_MMA("k64", 0, "");
  else if constexpr (Type::OPERAND == Type::e4m3)
    SPARSE_MMA("k64", 0, ", 1, 1");
  else if constexpr (TURNS_X && HALF == 0)
    SPARSE_MMA("k32", 0, ", 1, 1, 0, 1");
  else if constexpr (TURNS_X)
    SPARSE_MMA("k32", 1, ", 1, 1, 0, 1");
  else if constexpr (HALF == 0)
    SPARSE_MMA("k32", 0, ", 1, 1, 0, 0");
  else
    SPARSE_MMA("k32", 1, ", 1, 1, 0, 0");
}

// The same for dense int8, over a quarter of a step.
DEVICE void dense_mma(u32 (&d)[TILE_M / 2], u64 left, u64 right, u32 add) {
  u32 unused = 0;
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %3, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n" QUOTE(TILE_M) "k32.s32.s8.s8 {" QUOTE(SUM_NAMES) "}, %0, %1, add; }"
               : "+l"(left), "+l"(right), "+r"(unused), "+r"(add), SUM_OPERANDS);
}
