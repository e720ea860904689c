// The queue pairs: credits, submission, and draining completions for whoever is waiting.
//
// A team takes its credits first, so the rings always have room, and no lock is held across a wait.
#pragma once

#include "cache.cuh"
#include "fault.cuh"
#include "wire.cuh"

namespace gpusluice {
namespace detail {

// The words `Queue::submitted` and `Queue::completed`.
struct Cursor {
    static constexpr u32 index_mask = 0x7fff, upper_shift = 15, locked = 1u << 31;

    GPUSLUICE_DEVICE static u32 index(u32 word) { return word & index_mask; }
    GPUSLUICE_DEVICE static u32 upper(u32 word) { return word >> upper_shift & index_mask; }
};

GPUSLUICE_DEVICE u32 wrapped(const State& state, u32 index) { return index < state.depth ? index : index - state.depth; }
GPUSLUICE_DEVICE u32 first_slot_of(const State& state, u32 queue) { return queue * state.banks * 32; }
GPUSLUICE_DEVICE u8* staging_of(const State& state, u32 slot) { return state.staging + (u64(slot) << state.line_shift); }

// Copies between each chosen lane's staging and its way, two lines at a time. `copy_each` would need more registers,
// where a whole transfer's are already live.
template <bool ToStaging>
GPUSLUICE_DEVICE void copy_lines(const State& state, Team team, bool chosen, u32 slot, u32 way) {
    u32 left = team.ballot(chosen);
    if (left == 0) return;
    team.sync();
    GPUSLUICE_NO_UNROLL
    for (; left != 0; left &= left - 1) {
        const u32 one = lowest_bit(left);
        if (left & (left - 1)) left &= left - 1;
        const u32 other = lowest_bit(left);
        const u32 from[2] = {team.from(one, ToStaging ? way : slot), team.from(other, ToStaging ? way : slot)};
        const u32 to[2] = {team.from(one, ToStaging ? slot : way), team.from(other, ToStaging ? slot : way)};
        const auto at = [&](bool in_staging, u32 index, u32 offset) {
            return reinterpret_cast<Vector*>((in_staging ? staging_of(state, index) : bytes_in(state, index)) + offset);
        };
        GPUSLUICE_NO_UNROLL
        for (u32 offset = 16 * team.rank(); offset >> state.line_shift == 0; offset += 16 * team.size()) {
            const Vector first = *at(!ToStaging, from[0], offset);
            if (other != one) *at(ToStaging, to[1], offset) = *at(!ToStaging, from[1], offset);
            *at(ToStaging, to[0], offset) = first;
        }
    }
    team.sync();
}

// Follows a fence, or else only reads of the staging whose values have been stored since, and so have ended.
GPUSLUICE_DEVICE void return_credit(const State& state, u32 slot) { add_fenced(&state.credits[slot / 32], 1u << slot % 32); }

GPUSLUICE_DEVICE Status report_command(const State& state, u32 opcode, u64 line, Answer answer) {
    return report(state, Status::IoError, line << state.line_shift, bytes_of_line(state, line), opcode << 16 | answer.status());
}

struct Credit {
    u32 queue;  // the same for the whole team
    u32 slot;   // or `nowhere`
};

// Tries one bank of one queue, another for each `attempt`. `controller` is its first queue, or `nowhere` for a lane
// that wants no credit. Some lane wants one. With `whole` it takes enough for all, or the whole bank, or nothing.
GPUSLUICE_DEVICE Credit take_credits(const State& state, Team team, u32 controller, u32 attempt, bool whole) {
    const u32 chosen = team.from(lowest_bit(team.ballot(controller != nowhere)), controller);
    const u32 wanting = team.ballot(controller == chosen);
    const u64 spot = u64((team.from_leader(warp_number()) + attempt * 40503) * 0x9e3779b1u) * state.queue_count;
    const u32 queue = chosen + u32(spot >> 32), nth_bank = u32(u64(u32(spot)) * state.banks >> 32);
    const u32 bank = queue * state.banks + nth_bank;
    u32 taken = 0;
    if (team.leads()) {
        const bool is_running = halted(state) == Status::Ok;
        taken = load_relaxed(&state.credits[bank]);
        if (count_bits(taken) > count_bits(wanting)) taken &= (1u << nth_bit(taken, count_bits(wanting))) - 1;
        if (whole && count_bits(taken) < least(count_bits(wanting), state.depth - 1 - 32 * nth_bank)) taken = 0;
        taken = taken && is_running ? taken & keep_bits(&state.credits[bank], ~taken) : 0;
    }
    team.sync();
    taken = team.from_leader(taken);
    const bool served = controller == chosen && rank_in(wanting) < count_bits(taken);
    return {queue, served ? bank * 32 + nth_bit(taken, rank_in(wanting)) : nowhere};
}

// The controller must see the commands before it sees the new tail.
GPUSLUICE_DEVICE void ring(const State& state, const Queue& queue, bool has_head, u32 head, u32 tail) {
    if (state.flags & Registers) {
        if (has_head) store_register(queue.head_doorbell, head);
        return store_register(queue.tail_doorbell, tail);
    }
    if (has_head) store_fenced_system(queue.head_doorbell, head);
    store_release_system(queue.tail_doorbell, tail);
}

// The completion ring's head, once it shows room for `count` commands after `tail`. Their credits prove that the room is
// there, but with no fence between them a returned credit can be seen before the head that was stored earlier. A controller
// that was told the old head would wait for room for ever.
GPUSLUICE_DEVICE u32 head_with_room(const State& state, const Queue& queue, u32 tail, u32 count) {
    // After a controller has made up completions no head will do, and the wait for the answer then meets its deadline.
    for (u32 looks = 1u << 22;; --looks) {
        const u32 head = Cursor::index(load_guard(&queue.completed));
        if (wrapped(state, tail + state.depth - head) + count < state.depth || looks == 0) return head;
    }
}

// Writes a command for each lane that has a slot, and rings once. `way` is for the Slot.
GPUSLUICE_DEVICE bool submit(const State& state, Team team, Credit credit, u32 opcode, u64 line, u32 way) {
    Queue& queue = state.queues[credit.queue];
    const u32 senders = team.ballot(credit.slot != nowhere), first_slot = first_slot_of(state, credit.queue);
    Order order{};
    if (credit.slot != nowhere) {
        const Location at = locate(state, line);
        const u32 blocks = ((bytes_of_line(state, line) - 1) >> state.block_shift) + 1;
        order = {at.member->first_block + (at.offset >> state.block_shift), at.member->namespace_id,
                 Order::pack(opcode, blocks, credit.slot - first_slot)};
        state.slots[credit.slot] = {0, way};
        count(state, Commands);
        if (opcode == WriteCommand) count(state, WriteCommands);
    }

    u32 cursor;
    for (Patience patience;;) {
        cursor = team.from_leader(team.leads() ? set_bits(&queue.submitted, Cursor::locked) : 0);
        if (!(cursor & Cursor::locked)) break;
        if (!patience.wait(state, team, 64)) return false;
    }
    team.sync();
    const u32 head = team.leads() ? head_with_room(state, queue, Cursor::index(cursor), count_bits(senders)) : 0;
    // Four lanes write each command, so that whole commands cross the link.
    const u32 quarters = 4 * count_bits(senders);
    GPUSLUICE_NO_UNROLL
    for (u32 first = 0; first < quarters; first += team.size()) {
        const u32 quarter = first + team.rank(), sender = nth_bit(senders, least(quarter, quarters - 1) / 4);
        const Order theirs{team.from(sender, order.block), team.from(sender, order.namespace_id), team.from(sender, order.packed)};
        Vector* entry = queue.commands + 4 * wrapped(state, Cursor::index(cursor) + quarter / 4);
        if (quarter < quarters) entry[quarter % 4] = quarter_of(state, theirs, first_slot, quarter % 4);
    }
    team.sync();
    if (team.leads()) {
        const u32 tail = wrapped(state, Cursor::index(cursor) + quarters / 4);
        // It needs room for completions only when it has commands, so the head is rung here and not by each drain.
        ring(state, queue, head != Cursor::upper(cursor), head, tail);
        // The next holder's doorbell must not overtake this one.
        store_release(&queue.submitted, tail | head << Cursor::upper_shift);
        count(state, Doorbells);
    }
    return true;
}

// Takes the completions that have arrived, one for each lane, unless another team is doing so. Returns the lane's slot.
// An empty ring is looked at `looks` times, since taking the lock anew costs about as much as a look.
GPUSLUICE_DEVICE u32 take_completions(const State& state, Team team, u32 index, u32 looks, Answer& answer) {
    Queue& queue = state.queues[index];
    u32 cursor = 0, due = 0;
    if (team.leads()) {
        const u32 tail = Cursor::index(load_relaxed(&queue.submitted));
        cursor = set_bits(&queue.completed, Cursor::locked);
        // Only a hint, since the tail may be old.
        due = wrapped(state, tail + state.depth - Cursor::index(cursor));
    }
    cursor = team.from_leader(cursor);
    if (cursor & Cursor::locked) return nowhere;
    due = least(team.from_leader(due), team.size());
    team.sync();

    const u32 position = Cursor::index(cursor) + team.rank();
    // Worked out once, because each look empties the L1 cache.
    const auto* place = &queue.completions[wrapped(state, position)];
    const u32 old_phase = Cursor::upper(cursor) ^ (position >= state.depth);
    Completion entry{};
    u32 arrived;
    // An empty poll reads one entry, so that polling leaves the link to the data.
    for (u32 width = least(due, 1u);;) {
        if (team.rank() < width) entry = Completion::at(place);
        const u32 old = team.ballot(team.rank() >= width || entry.phase() == old_phase);
        arrived = count_bits(team.mask & (old - 1) & ~old);
        if (arrived == 0 ? due == 0 || --looks == 0 : width == due) break;
        if (arrived != 0) width = due;
    }
    team.sync();
    if (team.leads()) {
        const u32 head = Cursor::index(cursor) + arrived, phase = Cursor::upper(cursor) ^ (head >= state.depth);
        store_fenced(&queue.completed, wrapped(state, head) | phase << Cursor::upper_shift);
        if (arrived != 0) note_progress(state);
    }
    if (team.rank() >= arrived) return nowhere;
    if (entry.id() >= state.depth - 1) {
        halt(state, Status::IoError);
        return nowhere;
    }
    answer = entry.answer();
    return first_slot_of(state, index) + entry.id();
}

// Passes completions to the threads that wait for them, and finishes prefetches. Whether there were any.
// A lane that happens to take the completion of its `own` slot keeps the answer.
GPUSLUICE_DEVICE bool drain(const State& state, Team team, u32 queue, u32 own, Answer& own_answer) {
    Answer answer{0};
    u32 slot = take_completions(state, team, queue, team.any(own != nowhere) ? 4 : 1, answer);
    if (!team.any(slot != nowhere)) return false;
    if (slot == own && own != nowhere) own_answer = answer, slot = nowhere;
    if (!team.any(slot != nowhere)) return true;
    const u32 way = slot == nowhere || state.first_line != 0 ? nowhere : state.slots[slot].way;
    const bool lands = way != nowhere && answer.status() == 0;
    copy_lines<false>(state, team, lands, slot, way);
    team.fence();
    if (way != nowhere) {
        const Hold fill{Hold::Fill, way, {load_relaxed(&state.tags[way])}};
        if (!lands) report_command(state, ReadCommand, fill.tag.line(), answer);
        release(state, fill, lands, Tag::prefetched_by(QueueBytes + answer.source()));
        add_fenced(&state.queues[queue].prefetches, ~0u);
        return_credit(state, slot);
    } else if (slot != nowhere) {
        store_fenced(&state.slots[slot].answer, answer.bits);
    }
    return true;
}

GPUSLUICE_DEVICE bool drain(const State& state, Team team, u32 queue) {
    Answer none;
    return drain(state, team, queue, nowhere, none);
}

// Runs a command for at least one of the lanes that `want` one, and gives each of those its slot and its answer. A write
// takes its bytes from `way`. False if the volume has halted.
GPUSLUICE_DEVICE bool exchange(const State& state, Team team, bool want, u32 opcode, u64 line, u32 way, u32& slot,
                               Answer& answer, u32 grace = 0) {
    Credit credit{};
    answer = {0};
    bool sent = false, repeats = false;
    for (Patience patience;;) {
        if (!sent && !repeats) {
            // A crowd that took leftovers would break every batch into crumbs. Now and then one does, so that none starves.
            const bool whole = patience.polls % 256 != 255;
            credit = take_credits(state, team, want ? locate(state, line).member->first_queue : nowhere, patience.polls, whole);
            slot = credit.slot;
        }
        if (!sent) {
            sent = team.any(slot != nowhere);
            if (sent) {
                if (!repeats) want = slot != nowhere;
                const bool in_place = state.first_line != 0 && !repeats;
                copy_lines<true>(state, team, want && opcode == WriteCommand && !in_place, slot, way);
                if (!submit(state, team, {credit.queue, want ? slot : nowhere}, opcode, line, in_place ? way : nowhere)) return false;
                patience = {};
            }
        }
        // Other commands have their own threads to drain them, but a prefetch keeps its credit until someone does.
        const bool drains = sent || team.any(load_relaxed(&state.queues[credit.queue].prefetches) != 0);
        const bool drained = drains && drain(state, team, credit.queue, slot, answer);
        if (sent) {
            if (slot != nowhere && answer.bits == 0) answer.bits = load_acquire(&state.slots[slot].answer);
            if (!team.any(slot != nowhere && answer.bits == 0)) {
                if (state.first_line == 0 || repeats) return true;
                // In a GPU's memory a completion can show before its payload. A drive's read of the next command
                // cannot pass its earlier writes, so one lane reads its line once more, into its staging.
                const u32 readers = team.ballot(slot != nowhere && opcode == ReadCommand && answer.status() == 0);
                if (readers == 0) return true;
                want = lowest_bit(readers) == lanes::self(), repeats = true, sent = false;
                if (want) answer = {0};
                continue;
            }
        }
        if (!drained && !patience.wait(state, team, sent ? 32 : 512, grace)) return false;
    }
}

// One turn of a wait for lines that others hold. `queue` names a prefetch that this lane waits for, or is `nowhere`.
GPUSLUICE_DEVICE bool wait_for_lines(const State& state, Team team, Patience& patience, u32 queue) {
    const u32 stuck = team.ballot(queue != nowhere);
    if (stuck != 0 && drain(state, team, team.from(lowest_bit(stuck), queue))) return true;
    return patience.wait(state, team, 256);
}

}  // namespace detail
}  // namespace gpusluice
