// The thin layer between the runtime and what runs it: a GPU (nvcc, NVRTC), or host threads (any C++17 compiler).
// On the host a thread is a warp of one lane.
#pragma once

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define GPUSLUICE_GPU 1
#define GPUSLUICE_DEVICE __device__ __forceinline__
#else
#define GPUSLUICE_GPU 0
#define GPUSLUICE_DEVICE inline
#include <string.h>
#include <time.h>
#endif

namespace gpusluice {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

namespace detail {

// The widest access that one thread makes.
struct alignas(16) Vector {
    u32 word[4];
};

template <class T>
GPUSLUICE_DEVICE T least(T a, T b) {
    return b < a ? b : a;
}

#if GPUSLUICE_GPU

constexpr u32 warp_lanes = 32;

GPUSLUICE_DEVICE u32 lane() {
    u32 id;
    asm("mov.u32 %0, %%laneid;" : "=r"(id));
    return id;
}

GPUSLUICE_DEVICE u64 now_nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

GPUSLUICE_DEVICE void pause(u32 nanoseconds) { __nanosleep(nanoseconds); }

// For words in host memory. PCIe has no read-modify-write, so each has one writer.
GPUSLUICE_DEVICE u32 load_acquire_system(const u32* word) {
    u32 value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

GPUSLUICE_DEVICE void store_release_system(u32* word, u32 value) {
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

// For words in device memory. They order nothing else, and return the old value.
template <class T>
GPUSLUICE_DEVICE T add_relaxed(T* word, T amount) {
    return atomicAdd(word, amount);
}

template <class T>
GPUSLUICE_DEVICE T compare_exchange_relaxed(T* word, T expected, T desired) {
    return atomicCAS(word, expected, desired);
}

#else

constexpr u32 warp_lanes = 1;

inline u32 lane() { return 0; }

inline u64 now_nanoseconds() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return u64(time.tv_sec) * 1000000000 + u64(time.tv_nsec);
}

inline void pause(u32 nanoseconds) {
    timespec time{0, long(nanoseconds)};
    nanosleep(&time, nullptr);
}

inline u32 load_acquire_system(const u32* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

inline void store_release_system(u32* word, u32 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }

template <class T>
inline T add_relaxed(T* word, T amount) {
    return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
}

template <class T>
inline T compare_exchange_relaxed(T* word, T expected, T desired) {
    __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

#endif

}  // namespace detail
}  // namespace gpusluice
