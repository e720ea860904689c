// The best keys so far, in order, kept by a whole block.
#pragma once

#include "kernel.cuh"

namespace gpusluice {
namespace search {

using detail::Place;

constexpr u64 no_key = ~0ull;

// Integers that compare as the floats do. Whatever is not a number comes with infinity.
GPUSLUICE_DEVICE u32 ordinal_of(float value) {
    u32 bits;
    memcpy(&bits, &value, 4);
    if ((bits & 0x7fffffff) > 0x7f800000) bits = 0x7f800000;
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

GPUSLUICE_DEVICE float value_of(u32 ordinal) {
    const u32 bits = ordinal >> 31 ? ordinal & ~(1u << 31) : ~ordinal;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

GPUSLUICE_DEVICE u32 count_below(const u64* keys, u32 count, u64 key) {
    u32 below = 0;
    for (u32 i = 0; i < count; ++i) below += keys[i] < key;
    return below;
}

// Every thread has its own copy of this, and all copies stay equal. A merge goes from one half of `room` to the other.
struct List {
    u64* room;
    u32 capacity, len, side;

    GPUSLUICE_DEVICE u64* keys() const { return room + side * capacity; }

    // The place of the first key that is not below `key`.
    GPUSLUICE_DEVICE u32 place_of(u64 key) const {
        const u64* sorted = keys();
        u32 low = 0;
        for (u32 high = len; low < high;) {
            const u32 middle = (low + high) / 2;
            sorted[middle] < key ? low = middle + 1 : high = middle;
        }
        return low;
    }

    // `fresh` are in any order, and differ from each other and from the list's. A barrier must follow.
    GPUSLUICE_DEVICE void merge(Place place, const u64* fresh, u32 count) {
        if (count == 0) return;
        const u64* old = keys();
        u64* merged = room + (side ^ 1) * capacity;
        for (u32 i = place.thread; i < len + count; i += place.threads) {
            const u64 key = i < len ? old[i] : fresh[i - len];
            const u32 rank = (i < len ? i : place_of(key)) + count_below(fresh, count, key);
            if (rank < capacity) merged[rank] = key;
        }
        len = detail::least(len + count, capacity), side ^= 1;
    }
};

}  // namespace search
}  // namespace gpusluice
