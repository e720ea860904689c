// Reads a Table's rows, each once, and copies them to the other places that asked for them.
#include "batch.cuh"

namespace gpusluice {
namespace detail {

// Rows narrower than this go to a part of a warp each.
constexpr u32 wide_row_bytes = warp_lanes > 1 ? 256 : 0;
// Wider rows are shared out among warps in parts of this length.
constexpr u32 part_bytes = 16384;

// No source means zeros, and no target means nothing to do.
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

// Copies the row that `find` gives for each number below `count`. The sources are rows of the array at `base`.
template <class Find>
GPUSLUICE_DEVICE void copy_rows(const Batch& batch, Place place, const u8* base, u64 count, Find find) {
    if (batch.row_bytes < wide_row_bytes) {
        const u64 alignment = batch.row_bytes | u64(base) | u64(batch.buffer);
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

// Tells the volume of the rows, among `items`, that `is_counted` picks and that it has not seen go by.
template <class Pick>
GPUSLUICE_DEVICE u64 count_rows(const Batch& batch, Place place, u64 items, u32 as, u32 bytes_as, Pick is_counted) {
    u64 rows = 0;
    for (u64 item = place.grid_thread(); item < items; item += place.grid_threads()) rows += is_counted(item);
    if (rows != 0) {
        count(*batch.volume.state, Requests, rows);
        count(*batch.volume.state, as, rows);
        count(*batch.volume.state, bytes_as, rows * batch.row_bytes);
    }
    return rows;
}

// Through the cache, or the queues, or both.
GPUSLUICE_DEVICE void read_by_lines(const Batch& batch, Place place) {
    move_by_lines(batch, place, [&](u64 address, u8* to, u64 len) { return batch.volume.warp_read_each(address, to, len); });
}

// With a mapping and no cache there are no lines to think of.
GPUSLUICE_DEVICE void read_plainly(const Batch& batch, Place place) {
    if (is_stopped(batch) || batch.rows == 0) return;
    const u8* table = mapped_address(batch.volume);
    // The route can have changed since a graph was captured.
    if (!table) return void(report(*batch.volume.state, Status::Closed, 0, 0));
    copy_rows(batch, place, table, wanted(batch), [&](u64 item) {
        const u64 position = position_of(batch, item);
        const i64 id = id_at(batch, position);
        return RowMove{is_row(batch, id) ? batch.buffer + position * batch.row_bytes : nullptr, table + id * batch.row_bytes};
    });
    const auto is_fetched = [&](u64 item) { return batch.order || is_row(batch, id_at(batch, item)); };
    if (const u64 rows = count_rows(batch, place, wanted(batch), Misses, MappedBytes, is_fetched)) {
        count(*batch.volume.state, MappedFetches, rows);
        count(*batch.volume.state, MappedFetchedBytes, rows * batch.row_bytes);
    }
}

GPUSLUICE_DEVICE void fetch(const Batch& batch, Place place) {
    if (!batch.progress->is_refused) read_by_lines(batch, place);
}
GPUSLUICE_KERNEL(gpusluice_fetch, Batch, fetch)

GPUSLUICE_DEVICE void fetch_plainly(const Batch& batch, Place place) {
    if (!batch.progress->is_refused) read_plainly(batch, place);
}
GPUSLUICE_KERNEL(gpusluice_fetch_plainly, Batch, fetch_plainly)

// The whole of a short gather, with no scratch. Each block checks every id itself, so none waits for another.
GPUSLUICE_DEVICE void fetch_few(const Batch& batch, Place place) {
    // The state is loaded first and without branches, so that its latency overlaps that of the ids.
    const State& state = *batch.volume.state;
    const bool is_plain = (state.mapping != nullptr) & ((state.sets == 0) | (batch.skips_cache != 0));
    bool has_bad_id = false;
    for (u64 position = place.thread; position < batch.count; position += place.threads) has_bad_id |= is_bad(batch, id_at(batch, position));
    if (block_any(has_bad_id)) {
        for (u64 position = place.thread; place.block == 0 && position < batch.count; position += place.threads) {
            if (const i64 id = id_at(batch, position); is_bad(batch, id)) return note_bad_id(batch, id, position);
        }
        return;
    }
    is_plain ? read_plainly(batch, place) : read_by_lines(batch, place);
    copy_rows(batch, place, batch.buffer, batch.has_padding ? batch.count : 0, [&](u64 position) {
        return RowMove{is_padding(batch, id_at(batch, position)) ? batch.buffer + position * batch.row_bytes : nullptr, nullptr};
    });
}
GPUSLUICE_KERNEL(gpusluice_fetch_few, Batch, fetch_few)

// Fills the places of repeats and of padding.
GPUSLUICE_DEVICE void finish(const Batch& batch, Place place) {
    if (batch.progress->is_refused || !(batch.progress->has_repeats || batch.has_padding) || is_stopped(batch)) return;
    const auto original_of = [&](u64 position) -> u64 {
        const u32 entry = batch.order ? batch.entries[position] : not_a_row;
        return entry >= in_cache ? position : batch.seen[entry] - 1;
    };
    // Few positions have anything to do, so short rows are looked for by every lane at once.
    const bool is_short = batch.row_bytes <= 4096;
    for (u64 position = place.grid_thread(); is_short && position - lane() < batch.count; position += place.grid_threads()) {
        const u64 original = position < batch.count ? original_of(position) : position;
        copy_each<4>(Team::warp(), batch.buffer + position * batch.row_bytes, batch.buffer + original * batch.row_bytes,
                     original == position ? 0 : u32(batch.row_bytes));
    }
    copy_rows(batch, place, batch.buffer, is_short && !batch.has_padding ? 0 : batch.count, [&](u64 position) {
        u8* to = batch.buffer + position * batch.row_bytes;
        const u64 original = is_short ? position : original_of(position);
        if (original != position) return RowMove{to, batch.buffer + original * batch.row_bytes};
        return RowMove{is_padding(batch, id_at(batch, position)) ? to : nullptr, nullptr};
    });
    const bool is_plain = batch.volume.state->sets == 0 && batch.volume.state->flags & Mapped;
    const auto is_repeat = [&](u64 position) { return original_of(position) != position; };
    count_rows(batch, place, batch.count, Merged, is_plain ? MappedBytes : CacheBytes, is_repeat);
}
GPUSLUICE_KERNEL(gpusluice_finish, Batch, finish)

}  // namespace detail
}  // namespace gpusluice
