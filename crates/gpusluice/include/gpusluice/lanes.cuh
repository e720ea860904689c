// What lanes of a warp can do together, on a GPU and on the host's warps of one lane.
#pragma once

#include "platform.cuh"

#if !GPUSLUICE_GPU
#include <sched.h>
#endif

namespace gpusluice {
namespace detail {

#if GPUSLUICE_GPU

GPUSLUICE_DEVICE u32 count_bits(u32 bits) { return __popc(bits); }
GPUSLUICE_DEVICE u32 lowest_bit(u32 bits) { return __ffs(bits) - 1; }
GPUSLUICE_DEVICE u32 bit_width(u32 bits) { return 32 - __clz(bits); }

// Differs between warps that run at the same time.
GPUSLUICE_DEVICE u32 warp_number() {
    u32 processor, warp;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(processor));
    asm volatile("mov.u32 %0, %%warpid;" : "=r"(warp));
    return processor + warp * 256;
}

#define GPUSLUICE_UNROLL _Pragma("unroll")
#define GPUSLUICE_NO_UNROLL _Pragma("unroll 1")

#else

inline u32 count_bits(u32 bits) { return u32(__builtin_popcount(bits)); }
inline u32 lowest_bit(u32 bits) { return u32(__builtin_ffs(int(bits))) - 1; }
inline u32 bit_width(u32 bits) { return bits ? 32 - u32(__builtin_clz(bits)) : 0; }
inline u32 warp_number() { return u32(sched_getcpu()); }

#define GPUSLUICE_UNROLL
#define GPUSLUICE_NO_UNROLL

#endif

// A build may bring its own `lanes`, such as a simulated warp.
#ifndef GPUSLUICE_OWN_LANES
namespace lanes {
#if GPUSLUICE_GPU

constexpr u32 width = warp_lanes;
GPUSLUICE_DEVICE u32 self() { return lane(); }
GPUSLUICE_DEVICE u32 converged() { return __activemask(); }
GPUSLUICE_DEVICE u32 ballot(u32 mask, bool vote) { return __ballot_sync(mask, vote); }
GPUSLUICE_DEVICE u32 match(u32 mask, u64 value) { return __match_any_sync(mask, value); }
GPUSLUICE_DEVICE u32 shuffle(u32 mask, u32 value, u32 from) { return __shfl_sync(mask, value, from); }
GPUSLUICE_DEVICE void sync(u32 mask) { __syncwarp(mask); }
GPUSLUICE_DEVICE bool is_private(const void* pointer) { return __isLocal(pointer); }
GPUSLUICE_DEVICE void rest(u32 nanoseconds) { pause(nanoseconds); }

#else

constexpr u32 width = 1;
inline u32 self() { return 0; }
inline u32 converged() { return 1; }
inline u32 ballot(u32, bool vote) { return vote; }
inline u32 match(u32, u64) { return 1; }
inline u32 shuffle(u32, u32 value, u32) { return value; }
inline void sync(u32) {}
inline bool is_private(const void*) { return false; }

// The shortest sleep takes 50 microseconds, and whoever is awaited may need this core.
inline void rest(u32 nanoseconds) { nanoseconds < 8192 ? void(sched_yield()) : pause(nanoseconds); }

#endif
}  // namespace lanes
#endif

}  // namespace detail
}  // namespace gpusluice
