// Atomics on device memory, and the few ordered accesses to host memory that the queues need.
//
// A GPU pays for each fence, so one `fence` may precede many `_fenced` operations, which are relaxed there. On the
// host they are releases, because ThreadSanitizer does not follow bare fences.
#pragma once

#include "platform.cuh"

namespace gpusluice {
namespace detail {

struct Pair {
    u64 first, second;
};

#if GPUSLUICE_GPU

#define GPUSLUICE_AT(pointer) "l"(__cvta_generic_to_global(pointer))
#define GPUSLUICE_ATOMICS(T, bits, r)                                                                             \
    GPUSLUICE_DEVICE T load_relaxed(const T* word) {                                                              \
        T value;                                                                                                  \
        asm volatile("ld.relaxed.gpu.global.b" bits " %0, [%1];" : "=" r(value) : GPUSLUICE_AT(word) : "memory"); \
        return value;                                                                                             \
    }                                                                                                             \
    GPUSLUICE_DEVICE T load_acquire(const T* word) {                                                              \
        T value;                                                                                                  \
        asm volatile("ld.acquire.gpu.global.b" bits " %0, [%1];" : "=" r(value) : GPUSLUICE_AT(word) : "memory"); \
        return value;                                                                                             \
    }                                                                                                             \
    GPUSLUICE_DEVICE void store_fenced(T* word, T value) {                                                        \
        asm volatile("st.relaxed.gpu.global.b" bits " [%0], %1;" : : GPUSLUICE_AT(word), r(value) : "memory");    \
    }                                                                                                             \
    GPUSLUICE_DEVICE void add_fenced(T* word, T value) {                                                          \
        asm volatile("red.relaxed.gpu.global.add.u" bits " [%0], %1;" : : GPUSLUICE_AT(word), r(value) : "memory"); \
    }                                                                                                             \
    GPUSLUICE_DEVICE bool replace_acquire(T* word, T expected, T desired) {                                       \
        T found;                                                                                                  \
        asm volatile("atom.acquire.gpu.global.cas.b" bits " %0, [%1], %2, %3;"                                    \
                     : "=" r(found) : GPUSLUICE_AT(word), r(expected), r(desired) : "memory");                    \
        return found == expected;                                                                                 \
    }
GPUSLUICE_ATOMICS(u32, "32", "r")
GPUSLUICE_ATOMICS(u64, "64", "l")
#undef GPUSLUICE_ATOMICS

// Two neighbours in one access. Each is atomic by itself.
GPUSLUICE_DEVICE Pair load_pair_relaxed(const u64* words) {
    Pair pair;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(pair.first), "=l"(pair.second) : GPUSLUICE_AT(words) : "memory");
    return pair;
}

// For hints: nothing waits for the outcome.
GPUSLUICE_DEVICE void try_replace(u64* word, u64 expected, u64 desired) {
    asm volatile("{ .reg .b64 found; atom.relaxed.gpu.global.cas.b64 found, [%0], %1, %2; }"
                 : : GPUSLUICE_AT(word), "l"(expected), "l"(desired) : "memory");
}

// For locks and credits. All that these guard are stores and atomics that depend on the result, which a GPU cannot make
// early. So it is spared an acquire, which would empty its L1 cache. The first two return the old value.
GPUSLUICE_DEVICE u32 set_bits(u32* word, u32 bits) {
    asm volatile("atom.relaxed.gpu.global.or.b32 %0, [%1], %0;" : "+r"(bits) : GPUSLUICE_AT(word) : "memory");
    return bits;
}

GPUSLUICE_DEVICE u32 keep_bits(u32* word, u32 bits) {
    asm volatile("atom.relaxed.gpu.global.and.b32 %0, [%1], %0;" : "+r"(bits) : GPUSLUICE_AT(word) : "memory");
    return bits;
}

GPUSLUICE_DEVICE u32 load_guard(const u32* word) { return load_relaxed(word); }

GPUSLUICE_DEVICE void tally(u64* word, u64 amount) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" : : GPUSLUICE_AT(word), "l"(amount));
}

GPUSLUICE_DEVICE void fence() { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

// Unlike a fence, this leaves the L1 cache alone.
GPUSLUICE_DEVICE void store_release(u32* word, u32 value) {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" : : GPUSLUICE_AT(word), "r"(value) : "memory");
}

GPUSLUICE_DEVICE void store_fenced_system(u32* word, u32 value) {
    asm volatile("st.relaxed.sys.global.b32 [%0], %1;" : : GPUSLUICE_AT(word), "r"(value) : "memory");
}

// A drive's register, which must see each store once, and in order with all else. Compilers before CUDA 12.2 lack `mmio`.
GPUSLUICE_DEVICE void store_register(u32* word, u32 value) {
    asm volatile("fence.acq_rel.sys;" : : : "memory");
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
    asm volatile("st.mmio.relaxed.sys.global.b32 [%0], %1;" : : GPUSLUICE_AT(word), "r"(value) : "memory");
#else
    store_fenced_system(word, value);
#endif
    asm volatile("fence.acq_rel.sys;" : : : "memory");
}

// Eight bytes are the most that one trip acquires: a vector is split into several loads.
GPUSLUICE_DEVICE u64 load_acquire_system(const u64* word) {
    u64 value;
    asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : GPUSLUICE_AT(word) : "memory");
    return value;
}
#undef GPUSLUICE_AT

#else

template <class T>
inline T load_relaxed(const T* word) {
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

template <class T>
inline T load_acquire(const T* word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

template <class T>
inline void store_fenced(T* word, T value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

template <class T>
inline void add_fenced(T* word, T value) {
    __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
}

template <class T>
inline bool replace_acquire(T* word, T expected, T desired) {
    return __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
}

inline Pair load_pair_relaxed(const u64* words) { return {load_relaxed(words), load_relaxed(words + 1)}; }
inline void try_replace(u64* word, u64 expected, u64 desired) { compare_exchange_relaxed(word, expected, desired); }
inline u32 set_bits(u32* word, u32 bits) { return __atomic_fetch_or(word, bits, __ATOMIC_ACQUIRE); }
inline u32 keep_bits(u32* word, u32 bits) { return __atomic_fetch_and(word, bits, __ATOMIC_ACQUIRE); }
inline u32 load_guard(const u32* word) { return load_acquire(word); }
inline void tally(u64* word, u64 amount) { add_relaxed(word, amount); }

inline void fence() {
#ifndef __SANITIZE_THREAD__
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
#endif
}

inline void store_release(u32* word, u32 value) { store_fenced(word, value); }
inline void store_fenced_system(u32* word, u32 value) { store_fenced(word, value); }
inline void store_register(u32* word, u32 value) { store_release(word, value); }
inline u64 load_acquire_system(const u64* word) { return load_acquire(word); }

#endif

}  // namespace detail
}  // namespace gpusluice
