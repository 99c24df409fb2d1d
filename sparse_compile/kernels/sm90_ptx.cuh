// One wrapper for each Hopper instruction that the kernels use. Shared memory is addressed by 32-bit offsets.
// The includer defines ELEMENT (f16 or bf16) and TILE_M (the n of the wgmma).
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct alignas(64) TensorMap {
  char opaque[128];
};

#define DEVICE __device__ __forceinline__
#define QUOTE_(x) #x
#define QUOTE(x) QUOTE_(x)
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)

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

// Arrives at the copy of `barrier` that block `rank` of this cluster holds.
DEVICE void barrier_arrive_at(u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank)
      : "memory");
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Named barrier 0 is __syncthreads'.
DEVICE void warpgroup_sync(u32 warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

// Copy engine. With RECEIVERS > 1 the data lands, and is counted, at the same offsets in that many blocks.

template <int RECEIVERS>
DEVICE void load_box(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  if constexpr (RECEIVERS > 1)
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier),
        "h"(u16((1 << RECEIVERS) - 1))
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
}

template <int RECEIVERS>
DEVICE void load_bytes(u32 to, const char* from, u32 bytes, u32 barrier) {
  if constexpr (RECEIVERS > 1)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier),
        "h"(u16((1 << RECEIVERS) - 1))
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

DEVICE void store_box(const TensorMap& map, int column, int row, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map), "r"(column), "r"(row), "r"(from)
      : "memory");
}

// Returns once at most PENDING of this thread's stores still read shared memory.
template <int PENDING>
DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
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

DEVICE u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

DEVICE float widen(u16 element) {
  float wide;
  asm("cvt.f32." QUOTE(ELEMENT) " %0, %1;" : "=f"(wide) : "h"(element));
  return wide;
}

DEVICE u32 narrow_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." QUOTE(ELEMENT) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Stores four 8x8 matrices, each transposed. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void store_transposed(u32 row_address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// Tensor cores

enum class Swizzle : u64 { None = 0, Bytes128 = 1 };

DEVICE u64 matrix_descriptor(u32 address, u64 leading_bytes, u64 stride_bytes, Swizzle swizzle) {
  return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 | u64(swizzle) << 62;
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a read of an accumulator above the wait for it.
DEVICE void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }

// A wgmma of width n names n / 2 accumulators. Its four other operands are declared read-write only so
// that they come first: then each width's list of names extends the list of the width before.
#define NAMES_16 \
  "%4, %5, %6, %7, %8, %9, %10, %11"
#define NAMES_64 NAMES_16 \
  ", %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30," \
  " %31, %32, %33, %34, %35"
#define NAMES_128 NAMES_64 \
  ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54," \
  " %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67"
#define NAMES_192 NAMES_128 \
  ", %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86," \
  " %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99"
#define NAMES_256 NAMES_192 \
  ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130, " \
  "%131"

#define EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define THIRTY_TWO(i) EIGHT(i), EIGHT(i + 8), EIGHT(i + 16), EIGHT(i + 24)
#define OPERANDS_16 EIGHT(0)
#define OPERANDS_64 THIRTY_TWO(0)
#define OPERANDS_128 OPERANDS_64, THIRTY_TWO(32)
#define OPERANDS_192 OPERANDS_128, THIRTY_TWO(64)
#define OPERANDS_256 OPERANDS_192, THIRTY_TWO(96)

#define SPARSE_MMA(SELECTOR)                                                                                \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %3, 0;\n"                                                \
               "wgmma.mma_async.sp.sync.aligned.m64n" QUOTE(TILE_M) "k32.f32." QUOTE(ELEMENT) "."           \
               QUOTE(ELEMENT) " {" PASTE(NAMES_, TILE_M) "}, %0, %1, %2, " #SELECTOR ", add, 1, 1, 0, 0; }" \
               : "+l"(sparse), "+l"(dense), "+r"(positions), "+r"(add), PASTE(OPERANDS_, TILE_M))

// d[64 x TILE_M] = sparse[64 x 32] * dense[32 x TILE_M] (+ d, if `add`). One word of `positions` a thread
// covers 64 columns; HALF says which 32 these are.
template <int HALF>
DEVICE void sparse_mma(float (&d)[TILE_M / 2], u64 sparse, u64 dense, u32 positions, u32 add) {
  if constexpr (HALF == 0)
    SPARSE_MMA(0);
  else
    SPARSE_MMA(1);
}
