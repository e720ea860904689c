// What the kernels of a Table share. The layouts here are those of src/table/batch.rs.
#pragma once

#include <gpusluice/volume.cuh>

#include "kernel.cuh"

namespace gpusluice {
namespace detail {

// The first id that was out of range. Calls that nobody waits for share one.
struct BadId {
    u64 is_set, id, position;
    u32 stopped;  // a bit for each Purpose of which the host has stopped a batch
};

// Zero at first.
struct Progress {
    u32 is_refused, has_repeats, unique;
};

struct Batch {
    Volume volume;
    u64 base;  // the address of row 0. It is 0 in a file, so also wherever there is a mapping
    u64 rows, row_bytes;
    const void* ids;
    u64 count;
    i64 padding_id;
    u8* buffer;  // a row for each position among the ids
    BadId* bad_id;
    Progress* progress;
    u32* seen;     // a hash table with an entry for each distinct id: a position, plus one
    u32* buckets;  // of neighbouring ids
    u32* entries;  // for each position its entry in `seen`, or one of the two marks below
    u32* order;    // the positions in `seen`, by address; null for a batch that is taken as it comes
    const u64* first_rows;  // of each file, where there are several
    u32 file_count, file_shift;  // a file's first row is at its number, shifted by so much
    u32 seen_bits, bucket_count, bucket_shift;
    u32 id_bytes, has_padding;
    u32 purpose;
    u32 ordered_blocks, busy_lanes;  // see `move_by_lines`
    u64 skips_cache;                 // of a short gather, where there is one mapping
};
static_assert(sizeof(Batch) == 168, "src/table/batch.rs");

constexpr u32 not_a_row = nowhere, in_cache = nowhere - 1;

enum Purpose : u32 { Gather, Scatter, Prefetch };

GPUSLUICE_DEVICE i64 id_at(const Batch& batch, u64 position) {
    return batch.id_bytes == 8 ? static_cast<const i64*>(batch.ids)[position]
                               : static_cast<const int*>(batch.ids)[position];
}

GPUSLUICE_DEVICE bool is_padding(const Batch& batch, i64 id) { return batch.has_padding && id == batch.padding_id; }

// The range is looked at again, since a caller's race can change an id after it was checked.
GPUSLUICE_DEVICE bool is_row(const Batch& batch, i64 id) { return u64(id) < batch.rows && !is_padding(batch, id); }

GPUSLUICE_DEVICE bool is_bad(const Batch& batch, i64 id) { return u64(id) >= batch.rows && !is_padding(batch, id); }

GPUSLUICE_DEVICE void note_bad_id(const Batch& batch, i64 id, u64 position) {
    if (compare_exchange_relaxed(&batch.bad_id->is_set, 0ull, 1ull) != 0) return;
    batch.bad_id->id = u64(id);
    batch.bad_id->position = position;
}

struct RowOfFile {
    u64 file, row;
};

GPUSLUICE_DEVICE RowOfFile find_row(const Batch& batch, u64 id) {
    u32 file = 0;
    for (u32 end = batch.file_count; end - file > 1;) {
        const u32 middle = (file + end) / 2;
        if (batch.first_rows[middle] <= id) file = middle;
        else end = middle;
    }
    return {file, file == 0 ? id : id - batch.first_rows[file]};
}

GPUSLUICE_DEVICE u64 address_of(const Batch& batch, i64 id) {
    const RowOfFile at = find_row(batch, u64(id));
    return batch.base + (at.file << batch.file_shift) + at.row * batch.row_bytes;
}

GPUSLUICE_DEVICE void note_stop(const Batch& batch) { set_bits(&batch.bad_id->stopped, 1u << batch.purpose); }

// Whether the host has stopped the volume's kernels. That lasts until the device is idle, so a batch's later kernels
// never use what an earlier one has left unfinished.
GPUSLUICE_DEVICE bool is_stopped(const Batch& batch) {
    const State& state = *batch.volume.state;
    if (!(state.flags & Open) || halted(state) != Status::Aborted) return false;
    if (lane() == 0) note_stop(batch);
    return true;
}

// How many positions there are to move, and each of them.
GPUSLUICE_DEVICE u64 wanted(const Batch& batch) { return batch.order ? batch.progress->unique : batch.count; }
GPUSLUICE_DEVICE u64 position_of(const Batch& batch, u64 item) { return batch.order ? batch.order[item] : item; }

// Gives rows to lanes, a line of a long row to each, and has whole warps call `move(address, buffer, len)` for a Status.
//
// The first `ordered_blocks` take the wanted rows, `busy_lanes` to a warp at a time: the fewer, the narrower the span of
// addresses in flight. They leave most of the GPU idle, so any further blocks meanwhile take the rows that are cached.
template <class Move>
GPUSLUICE_DEVICE void move_by_lines(const Batch& batch, Place place, Move move) {
    if (Team::warp().any(is_stopped(batch))) return;
    const u32 shift = batch.volume.state->line_shift;
    const u64 whole_lines = batch.row_bytes >> shift;
    const u64 parts = whole_lines == 0 ? 1 : whole_lines + ((batch.row_bytes | batch.base) << (64 - shift) == 0 ? 0 : 2);
    const bool takes_cached = place.block >= batch.ordered_blocks;
    if (takes_cached) place.block -= batch.ordered_blocks;
    place.blocks = takes_cached ? place.blocks - batch.ordered_blocks : batch.ordered_blocks;
    const u32 busy = takes_cached ? warp_lanes : least(batch.busy_lanes, warp_lanes);
    const u64 items = (takes_cached ? batch.count : wanted(batch)) * parts;

    for (u64 first = place.grid_thread() / warp_lanes * busy; first < items; first += place.grid_threads() / warp_lanes * busy) {
        const u64 item = least(first + lane(), items - 1), number = parts == 1 ? item : item / parts;
        const u64 position = takes_cached ? number : position_of(batch, number);
        const bool is_mine = lane() < busy && first + lane() < items && (!takes_cached || batch.entries[position] == in_cache);
        const i64 id = id_at(batch, position);
        // Beside the load of the id, this one takes no time.
        if (Team::warp().any(is_stopped(batch))) return;
        const u64 row = address_of(batch, id);
        u64 start = row, end = row + batch.row_bytes;
        if (parts != 1) {
            const u64 line = (row >> shift) + item % parts;
            start = least(line << shift > row ? line << shift : row, end), end = least((line + 1) << shift, end);
        }
        const u64 len = is_mine && is_row(batch, id) ? end - start : 0;
        if (move(start, batch.buffer + position * batch.row_bytes + (start - row), len) == Status::Aborted) note_stop(batch);
    }
}

}  // namespace detail
}  // namespace gpusluice
