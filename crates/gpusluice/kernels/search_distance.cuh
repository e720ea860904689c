// Distances from a query: estimated from a point's code, or exact from its vector. Less is nearer under every rule.
#pragma once

#include "kernel.cuh"
#include "search_job.cuh"

#if !GPUSLUICE_GPU
#include <math.h>
#endif

namespace gpusluice {
namespace search {

using detail::Place;
namespace lanes = detail::lanes;

template <class T, u32 N>
struct alignas(sizeof(T) * N) Pack {
    T part[N];
};

GPUSLUICE_DEVICE float warp_sum(float value) {
#if GPUSLUICE_GPU
    GPUSLUICE_UNROLL
    for (u32 apart = lanes::width / 2; apart != 0; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
#endif
    return value;
}

GPUSLUICE_DEVICE float element_at(Element element, const u8* vector, u32 i) {
    if (element == Element::Float32) return reinterpret_cast<const float*>(vector)[i];
    return element == Element::Int8 ? float(static_cast<signed char>(vector[i])) : float(vector[i]);
}

// A vector of zeros has no direction, and is equally far from everything.
GPUSLUICE_DEVICE float inverse_length(float squared) { return squared > 0 ? 1 / sqrtf(squared) : 0; }

// For each chunk and centre, what that part of the query adds to an estimate. A barrier must follow.
GPUSLUICE_DEVICE void fill_table(const Index& index, Place place, const float* query, float to_unit, float* table) {
    using Quad = Pack<float, 4>;
    constexpr u32 quads = centres / 4;
    const bool subtracts = index.rule == Rule::L2 || index.rule == Rule::Lifted;
    const float scale = index.rule == Rule::L2 ? 1 : to_unit;
    for (u32 i = place.thread; i < index.chunks * quads; i += place.threads) {
        const Quad* column = reinterpret_cast<const Quad*>(index.pivots) + i % quads;
        Quad sum{};
        for (u32 dim = index.bounds[i / quads], end = index.bounds[i / quads + 1]; dim < end; ++dim) {
            const Quad pivot = column[dim * quads];
            const float own = query[dim] * scale;
            GPUSLUICE_UNROLL
            for (u32 j = 0; j < 4; ++j) {
                sum.part[j] += subtracts ? (own - pivot.part[j]) * (own - pivot.part[j]) : -own * pivot.part[j];
            }
        }
        reinterpret_cast<Quad*>(table)[i] = sum;
    }
}

// Loads the code `Words` words at a time, which the count of chunks allows.
template <class Word, u32 Words>
GPUSLUICE_DEVICE float sum_by_words(const float* table, const u8* code, u32 chunks) {
    constexpr u32 step = sizeof(Word) * Words;
    float sum = 0;
    for (u32 first = 0; first < chunks; first += step, table += step * centres) {
        const Pack<Word, Words> words = *reinterpret_cast<const Pack<Word, Words>*>(code + first);
        GPUSLUICE_UNROLL
        for (u32 i = 0; i < step; ++i) {
            sum += table[i * centres + u8(words.part[i / sizeof(Word)] >> i % sizeof(Word) * 8)];
        }
    }
    return sum;
}

GPUSLUICE_DEVICE float sum_by_code(const float* table, const u8* code, u32 chunks) {
    if (chunks % 16 == 0) return sum_by_words<u32, 4>(table, code, chunks);
    return chunks % 4 == 0 ? sum_by_words<u32, 1>(table, code, chunks) : sum_by_words<u8, 1>(table, code, chunks);
}

// By one thread.
GPUSLUICE_DEVICE float estimate(const Index& index, const float* table, u32 point) {
    const u8* code = index.codes + u64(point) * index.chunks;
    const float sum = sum_by_code(table, code, index.chunks);
    return index.rule == Rule::Cosine ? sum * inverse_length(sum_by_code(index.norms, code, index.chunks)) : sum;
}

// By a whole warp.
GPUSLUICE_DEVICE float exact(const Index& index, const float* query, float to_unit, const u8* vector) {
    float sum = 0, squared = 0;
    for (u32 dim = lanes::self(); dim < index.width; dim += lanes::width) {
        const float own = query[dim], theirs = element_at(index.element, vector, dim);
        sum += index.rule == Rule::L2 ? (own - theirs) * (own - theirs) : own * theirs;
        squared += theirs * theirs;
    }
    sum = warp_sum(sum);
    if (index.rule == Rule::Cosine) return 1 - sum * to_unit * inverse_length(warp_sum(squared));
    return index.rule == Rule::L2 ? sum : -sum * index.scale;
}

}  // namespace search
}  // namespace gpusluice
