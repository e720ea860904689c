// A whole warp copies one range, in the widest accesses that any alignment allows.
#pragma once

#include "platform.cuh"

namespace gpusluice {
namespace detail {

#if GPUSLUICE_GPU

// The 16 bytes that start `shift` bytes into `low` and run on into `high`.
GPUSLUICE_DEVICE Vector straddle(const Vector& low, const Vector& high, u32 shift) {
    u32 word[8] = {low.word[0],  low.word[1],  low.word[2],  low.word[3],
                   high.word[0], high.word[1], high.word[2], high.word[3]};
    // Constant indices keep the words in registers.
#pragma unroll
    for (u32 i = 0; i < 6; ++i) word[i] = shift & 8 ? word[i + 2] : word[i];
#pragma unroll
    for (u32 i = 0; i < 5; ++i) word[i] = shift & 4 ? word[i + 1] : word[i];
    Vector joined;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) joined.word[i] = __funnelshift_r(word[i], word[i + 1], (shift & 3) * 8);
    return joined;
}

// All 32 lanes call this with the same arguments. Each keeps `Depth` loads in flight, to cover the link's latency.
// No byte outside either range is touched.
template <u32 Depth>
GPUSLUICE_DEVICE void warp_copy(u8* to, const u8* from, u32 len) {
    const u32 shift = u32(u64(from) - u64(to)) & 15;
    u32 head = u32(-u64(to)) & 15;
    if (shift > head) head += 16;
    head = least(head, len);
    // Where the two sides are out of step, each vector that is written takes the next one that is read as well.
    const u32 readable = (len - head + shift) / 16;
    const u32 vectors = shift == 0 || readable == 0 ? readable : readable - 1;
    const u32 useful_lanes = shift == 0 ? warp_lanes : warp_lanes - 1;
    const Vector* source = reinterpret_cast<const Vector*>(from + head - shift);
    Vector* target = reinterpret_cast<Vector*>(to + head);

    for (u32 first = 0; first < vectors; first += Depth * useful_lanes) {
        Vector held[Depth] = {};
#pragma unroll
        for (u32 i = 0; i < Depth; ++i) {
            const u32 at = first + i * useful_lanes + lane();
            if (at < readable) held[i] = source[at];
        }
#pragma unroll
        for (u32 i = 0; i < Depth; ++i) {
            if (shift != 0) {
                Vector next;
#pragma unroll
                for (u32 w = 0; w < 4; ++w) next.word[w] = __shfl_down_sync(~0u, held[i].word[w], 1);
                held[i] = straddle(held[i], next, shift);
            }
            const u32 at = first + i * useful_lanes + lane();
            if (at < vectors && lane() < useful_lanes) target[at] = held[i];
        }
    }
    // Each edge is under 32 bytes.
    const u32 tail = head + vectors * 16 + lane();
    if (lane() < head) to[lane()] = from[lane()];
    if (tail < len) to[tail] = from[tail];
}

#else

template <u32 Depth>
inline void warp_copy(u8* to, const u8* from, u32 len) {
    memcpy(to, from, len);
}

#endif

}  // namespace detail
}  // namespace gpusluice
