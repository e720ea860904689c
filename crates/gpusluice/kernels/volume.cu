// What the host asks of a Volume's runtime: write-back, flush and repair. Launched by src/volume/session.rs.
#include <gpusluice/volume.cuh>

#include "kernel.cuh"

namespace gpusluice {
namespace detail {

// Finishes this lane's way if it is being prefetched, and writes it back if its line is dirty and lies in [first, end). A dirty
// line beyond that adds one to `later`. False once the volume has halted.
GPUSLUICE_DEVICE bool settle_way(const State& state, Team team, u64 way, bool pending, u64 first, u64 end, u64& later) {
    for (Patience patience; team.any(pending);) {
        Hold hold{};
        if (pending) {
            const Tag tag{load_relaxed(&state.tags[way])};
            const bool is_dirty = tag.phase() != Tag::Filling && (tag.bits & Tag::dirty) != 0 && tag.line() >= first;
            later += is_dirty && tag.line() >= end;
            pending = tag.prefetch_queue() != nowhere || (is_dirty && tag.line() < end);
            if (pending) hold = tag.is_idle() ? hold_to_clean(state, u32(way), tag) : busy(tag.prefetch_queue());
        }
        if (team.any(pending) && !team.any(hold.kind == Hold::Clean)) {
            if (!wait_for_lines(state, team, patience, pending ? hold.way : nowhere)) return false;
        }
        while (team.any(hold.kind == Hold::Clean)) {
            u32 slot;
            Answer answer{0};
            if (!exchange(state, team, hold.kind == Hold::Clean, WriteCommand, hold.tag.line(), hold.way, slot, answer)) return false;
            team.fence();
            if (slot == nowhere) continue;
            if (answer.status() != 0) report_command(state, WriteCommand, hold.tag.line(), answer);
            release(state, hold, answer.status() == 0, 0);
            return_credit(state, slot);
            hold.kind = Hold::None, pending = false;
        }
    }
    return true;
}

// Scattered writes make Linux dirty and write the same large pages again and again, so lines go back a part of the volume at a time.
constexpr u32 settle_parts = 64;
// Each part takes a pass over the cache. So once under 1/32 of the ways are dirty, one pass takes all that are left.
constexpr u32 few_dirty_divisor = 32;

// Finishes prefetches and writes back dirty lines. A line whose write fails stays dirty.
GPUSLUICE_DEVICE void settle(const Volume& volume, Place place) {
    const State& state = *volume.state;
    const Team team = Team::warp();
    const u64 ways = u64(state.sets) * state.ways, part = (state.len >> state.line_shift) / settle_parts + 1;
    for (u64 first = 0, end = part;;) {
        u64 later = 0;
        for (u64 way = place.grid_thread(); team.any(way < ways); way += place.grid_threads()) {
            if (!settle_way(state, team, way, way < ways, first, end, later)) return;
        }
        if (!team.any(later != 0)) return;
        first = end;
        end = team.any(later * few_dirty_divisor * place.grid_threads() > ways) ? end + part : no_line;
    }
}
GPUSLUICE_KERNEL(gpusluice_volume_settle, Volume, settle)

// A flush may have gigabytes of the page cache to write, and completes only once.
constexpr u32 flush_grace = 4;

// Sends Flush to each member that holds any of the volume.
GPUSLUICE_DEVICE void flush(const Volume& volume, Place place) {
    const State& state = *volume.state;
    const Team team = Team::warp();
    for (u64 member = place.grid_thread(); team.any(member < state.member_count); member += place.grid_threads()) {
        const u64 line = member << state.stripe_shift;
        for (bool pending = member < state.member_count && line << state.line_shift < state.len; team.any(pending);) {
            u32 slot;
            Answer answer{0};
            if (!exchange(state, team, pending, FlushCommand, line, nowhere, slot, answer, flush_grace)) return;
            team.fence();
            if (slot == nowhere) continue;
            if (answer.status() != 0) report_command(state, FlushCommand, line, answer);
            return_credit(state, slot);
            pending = false;
        }
    }
}
GPUSLUICE_KERNEL(gpusluice_volume_flush, Volume, flush)

// Frees the ways that threads held when the volume halted. Dirty lines stay dirty. Nothing else is running.
GPUSLUICE_DEVICE void repair(const Volume& volume, Place place) {
    const State& state = *volume.state;
    for (u64 way = place.grid_thread(); way < u64(state.sets) * state.ways; way += place.grid_threads()) {
        const Tag tag{state.tags[way]};
        state.tags[way] = tag.phase() >= Tag::Valid ? tag.filled((tag.bits & Tag::dirty) | tag.prefetch_mark()) : tag.emptied();
    }
}
GPUSLUICE_KERNEL(gpusluice_volume_repair, Volume, repair)

}  // namespace detail
}  // namespace gpusluice
