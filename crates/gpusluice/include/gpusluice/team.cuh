// The lanes of a warp that go through the runtime in step. Whatever takes a Team is called by all of its lanes.
#pragma once

#include "atomic.cuh"
#include "lanes.cuh"

namespace gpusluice {
namespace detail {

// The position of set bit number `n`, counted from 0.
GPUSLUICE_DEVICE u32 nth_bit(u32 bits, u32 n) {
    if ((bits & (bits + 1)) == 0) return n;
    u32 position = 0;
    GPUSLUICE_NO_UNROLL
    for (u32 step = 16; step != 0; step /= 2) {
        if (count_bits(bits & ((1u << (position + step)) - 1)) <= n) position += step;
    }
    return position;
}

// How many of `mask`'s lanes come before this one.
GPUSLUICE_DEVICE u32 rank_in(u32 mask) { return count_bits(mask & ((1u << lanes::self()) - 1)); }

struct Team {
    u32 mask;

    // Whoever happens to be here at the same time, with the same `purpose`.
    GPUSLUICE_DEVICE static Team converged(u64 purpose) { return {lanes::match(lanes::converged(), purpose)}; }
    // Every lane that has not exited.
    GPUSLUICE_DEVICE static Team warp() { return {lanes::ballot(~0u, true)}; }

    GPUSLUICE_DEVICE u32 size() const { return count_bits(mask); }
    GPUSLUICE_DEVICE u32 rank() const { return rank_in(mask); }
    GPUSLUICE_DEVICE bool leads() const { return rank() == 0; }

    GPUSLUICE_DEVICE u32 ballot(bool vote) const { return lanes::ballot(mask, vote); }
    GPUSLUICE_DEVICE bool any(bool vote) const { return ballot(vote) != 0; }
    // The first lane that has the same value.
    GPUSLUICE_DEVICE u32 first_with(u64 value) const { return lowest_bit(lanes::match(mask, value)); }

    GPUSLUICE_DEVICE u32 from(u32 lane, u32 value) const { return lanes::shuffle(mask, value, lane); }
    GPUSLUICE_DEVICE u64 from(u32 lane, u64 value) const {
        const u64 low = from(lane, u32(value));
        return low | u64(from(lane, u32(value >> 32))) << 32;
    }
    GPUSLUICE_DEVICE u32 from_leader(u32 value) const { return from(lowest_bit(mask), value); }

    // Orders the lanes' accesses among themselves.
    GPUSLUICE_DEVICE void sync() const { lanes::sync(mask); }
    // Afterwards any lane can publish what all of them have done.
    GPUSLUICE_DEVICE void fence() const {
        sync();
        detail::fence();
    }
};

GPUSLUICE_DEVICE Vector load_unit(const u8* from, u32 unit_shift) {
    if (unit_shift == 4) return *reinterpret_cast<const Vector*>(from);
    return {{unit_shift == 2 ? *reinterpret_cast<const u32*>(from) : *from, 0, 0, 0}};
}

GPUSLUICE_DEVICE void store_unit(u8* to, u32 unit_shift, const Vector& value) {
    if (unit_shift == 4) {
        *reinterpret_cast<Vector*>(to) = value;
    } else if (unit_shift == 2) {
        *reinterpret_cast<u32*>(to) = value.word[0];
    } else {
        *to = u8(value.word[0]);
    }
}

// Each lane names a copy of up to 64 KiB, or of no bytes. The team shares the work out so that accesses coalesce, and
// each lane keeps `Depth` loads in flight. With `alone`, some buffer is on a stack, and each lane makes its own copy.
template <u32 Depth>
GPUSLUICE_DEVICE void copy_each(Team team, u8* to, const u8* from, u32 len, bool alone = false) {
#if !GPUSLUICE_GPU
    if (lanes::width == 1) return len ? void(memcpy(to, from, len)) : void();
#endif
    const u32 copies = team.ballot(len != 0);
    if (copies == 0) return;
    const u32 odd = len ? u32(u64(to) | u64(from)) | len : 0;
    const u32 unit_shift = !team.any(odd & 15) ? 4 : !team.any(odd & 3) ? 2 : 0;
    // Every copy gets the same power of two of units, so that a unit's number tells its copy.
    u32 span_shift = bit_width((team.from(lowest_bit(copies), len) >> unit_shift) - 1);
    while (team.any(len > 1u << (span_shift + unit_shift))) ++span_shift;
    const u32 units = (alone ? 1 : count_bits(copies)) << span_shift;
    const u32 stride = alone ? 1 : team.size(), own = alone ? 0 : team.rank();

    team.sync();
    GPUSLUICE_NO_UNROLL
    for (u32 first = 0; first < units; first += Depth * stride) {
        Vector held[Depth] = {};
        // A byte for each load: its copy's lane, and whether it was made.
        u32 owners = 0;
        GPUSLUICE_UNROLL
        for (u32 i = 0; i < Depth; ++i) {
            if (i != 0 && first + i * stride >= units) break;
            const u32 unit = first + i * stride + own;
            const u32 owner = alone ? lanes::self() : nth_bit(copies, least(unit, units - 1) >> span_shift);
            const u32 offset = (unit & ((1u << span_shift) - 1)) << unit_shift;
            const u8* source = reinterpret_cast<const u8*>(team.from(owner, u64(from)));
            const bool inside = offset < team.from(owner, len) && unit < units;
            if (inside) held[i] = load_unit(source + offset, unit_shift);
            owners |= (owner | inside << 7) << 8 * i;
        }
        GPUSLUICE_UNROLL
        for (u32 i = 0; i < Depth; ++i) {
            if (i != 0 && first + i * stride >= units) break;
            const u32 offset = ((first + i * stride + own) & ((1u << span_shift) - 1)) << unit_shift;
            u8* target = reinterpret_cast<u8*>(team.from(owners >> 8 * i & 31, u64(to)));
            if (owners >> 8 * i & 128) store_unit(target + offset, unit_shift, held[i]);
        }
    }
    team.sync();
}

}  // namespace detail
}  // namespace gpusluice
