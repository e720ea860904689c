// Gathers rows of a table. The layouts here are those of src/table/batch.rs.
//
// Random reads of host memory are bound by address translation, not by the link, so a large batch is taken in address
// order: `sift` removes repeats and counts the rest into buckets, `scan` and `place` finish that counting sort, `fetch`
// reads each row once, and `repeat` copies it to the other places that asked for it.
#include <gpusluice/copy.cuh>

#include "kernel.cuh"

namespace gpusluice {
namespace detail {

// What a call found. Calls that nobody waits for share one.
struct Findings {
    u64 has_bad_id, bad_id, bad_position;
    u64 rows, repeats;
};

struct Batch {
    const u8* table;
    u64 rows, row_bytes;
    const void* ids;
    u64 count;
    i64 padding_id;
    u8* out;
    Findings* findings;
    u32* is_refused;  // zero at first, like `unique`, `seen` and `buckets`
    u32* unique;
    u32* seen;     // a hash table of positions, plus one
    u32* buckets;
    u32* first;    // for each position, the one that fetches its row
    u32* order;    // positions by address; null for a batch that is taken as it comes
    u32 seen_bits, bucket_count, bucket_shift;
    u32 id_bytes, has_padding;
};
static_assert(sizeof(Batch) == 136, "src/table/batch.rs");

GPUSLUICE_DEVICE i64 id_at(const Batch& batch, u64 position) {
    return batch.id_bytes == 8 ? static_cast<const i64*>(batch.ids)[position]
                               : static_cast<const int*>(batch.ids)[position];
}

GPUSLUICE_DEVICE bool is_padding(const Batch& batch, i64 id) { return batch.has_padding && id == batch.padding_id; }

// Adds up one count for each thread with one atomic for each warp.
GPUSLUICE_DEVICE void add_counts(u64* total, u32 count) {
#if GPUSLUICE_GPU
    for (u32 step = warp_lanes / 2; step > 0; step /= 2) count += __shfl_down_sync(~0u, count, step);
#endif
    if (lane() == 0 && count != 0) add_relaxed(total, u64(count));
}

// Runs before anything is written, so that a batch with a bad id changes nothing.
GPUSLUICE_DEVICE void validate(const Batch& batch, Place place) {
    for (u64 position = place.grid_thread(); position < batch.count; position += place.grid_threads()) {
        const i64 id = id_at(batch, position);
        if (u64(id) < batch.rows || is_padding(batch, id)) continue;
        compare_exchange_relaxed(batch.is_refused, 0u, 1u);
        if (compare_exchange_relaxed(&batch.findings->has_bad_id, 0ull, 1ull) == 0) {
            batch.findings->bad_id = u64(id);
            batch.findings->bad_position = position;
        }
        return;
    }
}
GPUSLUICE_KERNEL(gpusluice_validate, Batch, validate)

// Padding sorts first.
GPUSLUICE_DEVICE u32* bucket_of(const Batch& batch, i64 id) {
    return batch.buckets + (u64(id) < batch.rows ? u64(id) >> batch.bucket_shift : 0);
}

GPUSLUICE_DEVICE u32 peek(const u32* word) {
#if GPUSLUICE_GPU
    return *static_cast<const volatile u32*>(word);
#else
    return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

// The position that came first with `id`: this one, if none did.
GPUSLUICE_DEVICE u32 first_with(const Batch& batch, i64 id, u32 position) {
    for (u32 slot = u32(u64(id) * 0x9e3779b97f4a7c15ull >> (64 - batch.seen_bits));; ++slot) {
        u32* entry = batch.seen + (slot & ((1u << batch.seen_bits) - 1));
        // Looking first spares a hot row's entry a queue of atomics.
        u32 other = peek(entry);
        if (other == 0) other = compare_exchange_relaxed(entry, 0u, position + 1);
        if (other == 0) return position;
        if (id_at(batch, other - 1) == id) return other - 1;
    }
}

GPUSLUICE_DEVICE void sift(const Batch& batch, Place place) {
    if (*batch.is_refused) return;
    u32 repeats = 0;
    for (u64 position = place.grid_thread(); position < batch.count; position += place.grid_threads()) {
        const i64 id = id_at(batch, position);
        const u32 first = batch.first[position] = first_with(batch, id, u32(position));
        if (first == position) add_relaxed(bucket_of(batch, id), 1u);
        repeats += first != position && !is_padding(batch, id);
    }
    add_counts(&batch.findings->repeats, repeats);
}
GPUSLUICE_KERNEL(gpusluice_sift, Batch, sift)

// One block turns the buckets' counts into their starts.
GPUSLUICE_DEVICE void scan(const Batch& batch, Place place) {
    GPUSLUICE_SHARED u32 starts[1024];
    const u32 share = (batch.bucket_count + place.threads - 1) / place.threads;
    const u32 begin = least(place.thread * share, batch.bucket_count), end = least(begin + share, batch.bucket_count);
    u32 sum = 0;
    for (u32 i = begin; i < end; ++i) sum += batch.buckets[i];
    starts[place.thread] = sum;
    block_barrier();
    if (place.thread == 0) {
        u32 total = 0;
        for (u32 i = 0; i < place.threads; ++i) total += starts[i], starts[i] = total - starts[i];
        *batch.unique = total;
    }
    block_barrier();
    sum = starts[place.thread];
    for (u32 i = begin; i < end; ++i) sum += batch.buckets[i], batch.buckets[i] = sum - batch.buckets[i];
}
GPUSLUICE_KERNEL(gpusluice_scan, Batch, scan)

GPUSLUICE_DEVICE void place_in_order(const Batch& batch, Place place) {
    if (*batch.is_refused) return;
    for (u64 position = place.grid_thread(); position < batch.count; position += place.grid_threads()) {
        if (batch.first[position] != position) continue;
        batch.order[add_relaxed(bucket_of(batch, id_at(batch, position)), 1u)] = u32(position);
    }
}
GPUSLUICE_KERNEL(gpusluice_place, Batch, place_in_order)

// Rows narrower than this go to a part of a warp each.
constexpr u32 wide_row_bytes = warp_lanes > 1 ? 256 : 0;
// Wider rows are shared out among warps in parts of this length.
constexpr u32 part_bytes = 16384;

// Where a row comes from and goes to. No source means zeros, and no target means nothing to do.
struct RowMove {
    u8* to;
    const u8* from;
};

template <class Unit, class Find>
GPUSLUICE_DEVICE void copy_narrow_rows(const Batch& batch, Place place, u64 count, Find find) {
    const u32 units = u32(batch.row_bytes) / sizeof(Unit);
    u32 team_bits = 0;
    while ((1u << team_bits) < least(units, warp_lanes)) ++team_bits;
    for (u64 item = place.grid_thread() >> team_bits; item < count; item += place.grid_threads() >> team_bits) {
        const RowMove row = find(item);
        for (u32 unit = place.thread & ((1u << team_bits) - 1); row.to && unit < units; unit += 1u << team_bits) {
            reinterpret_cast<Unit*>(row.to)[unit] = row.from ? reinterpret_cast<const Unit*>(row.from)[unit] : Unit{};
        }
    }
}

// Copies the row that `find` gives for each number below `count`.
template <class Find>
GPUSLUICE_DEVICE void copy_rows(const Batch& batch, Place place, u64 count, Find find) {
    if (batch.row_bytes < wide_row_bytes) {
        const u64 alignment = batch.row_bytes | u64(batch.table) | u64(batch.out);
        if (alignment % 16 == 0) return copy_narrow_rows<Vector>(batch, place, count, find);
        if (alignment % 4 == 0) return copy_narrow_rows<u32>(batch, place, count, find);
        return copy_narrow_rows<u8>(batch, place, count, find);
    }
    const u64 parts = (batch.row_bytes + part_bytes - 1) / part_bytes;
    for (u64 item = place.grid_thread() / warp_lanes; item < count * parts; item += place.grid_threads() / warp_lanes) {
        const RowMove row = find(parts == 1 ? item : item / parts);
        const u64 start = parts == 1 ? 0 : item % parts * part_bytes;
        const u32 len = u32(least<u64>(batch.row_bytes - start, part_bytes));
        if (!row.to) continue;
        if (row.from) warp_copy<2>(row.to + start, row.from + start, len);
        else for (u32 i = lane(); i < len; i += warp_lanes) row.to[start + i] = 0;
    }
}

GPUSLUICE_DEVICE void fetch(const Batch& batch, Place place) {
    if (*batch.is_refused) return;
    u32 rows = 0;
    for (u64 position = place.grid_thread(); position < batch.count; position += place.grid_threads()) {
        rows += !is_padding(batch, id_at(batch, position));
    }
    add_counts(&batch.findings->rows, rows);
    copy_rows(batch, place, batch.order ? *batch.unique : batch.count, [&](u64 item) {
        const u64 position = batch.order ? batch.order[item] : item;
        const i64 id = id_at(batch, position);
        const bool is_row = !is_padding(batch, id) && u64(id) < batch.rows;
        return RowMove{batch.out + position * batch.row_bytes, is_row ? batch.table + id * batch.row_bytes : nullptr};
    });
}
GPUSLUICE_KERNEL(gpusluice_fetch, Batch, fetch)

GPUSLUICE_DEVICE void repeat(const Batch& batch, Place place) {
    if (*batch.is_refused || *batch.unique == batch.count) return;
    copy_rows(batch, place, batch.count, [&](u64 position) {
        const u64 first = batch.first[position];
        return RowMove{first == position ? nullptr : batch.out + position * batch.row_bytes,
                       batch.out + first * batch.row_bytes};
    });
}
GPUSLUICE_KERNEL(gpusluice_repeat, Batch, repeat)

}  // namespace detail
}  // namespace gpusluice
