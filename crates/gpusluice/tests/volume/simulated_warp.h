// A warp of 32 lanes on one host thread, so that the runtime's collective code is tested without a GPU.
//
// Lanes are coroutines that run in a seeded random order and converge by chance. A collective that its lanes do not all
// make, or make differently, ends the process, where a GPU would hang or give garbage.
#pragma once

// The checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include <sched.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include <functional>
#include <vector>

#include <gpusluice/platform.cuh>

namespace simulation {

using gpusluice::u32;
using gpusluice::u64;

enum Collective { None, Ballot, Match, Shuffle, Sync };

struct Lane {
    // A context only starts the lane, because switching by one costs a system call.
    ucontext_t context;
    jmp_buf paused;
    bool has_started = false;
    std::vector<char> stack = std::vector<char>(64 << 10);
    Collective waits_in = None;
    u32 mask = 0, group = 0;
    u64 offered = 0, received[32] = {};
};

struct Warp {
    Lane lanes[32];
    jmp_buf scheduler;
    std::function<void(u32)> body;
    u32 current = 0, alive = ~0u, gathering = 0;
    u64 seed;
    bool rested = false;

    u32 random() { return u32((seed = seed * 6364136223846793005ull + 1442695040888963407ull) >> 33); }
    __attribute__((noinline)) void yield() {
        if (!_setjmp(lanes[current].paused)) _longjmp(scheduler, 1);
    }
    __attribute__((noinline)) void resume(Lane& lane) {
        if (_setjmp(scheduler)) return;
        if (lane.has_started) _longjmp(lane.paused, 1);
        lane.has_started = true;
        setcontext(&lane.context);
    }

    // Lets the lanes of `lane`'s collective go, if all that are alive have come to it.
    bool try_complete(const Lane& lane) {
        const u32 members = lane.mask & alive;
        for (u32 i = 0; i < 32; ++i) {
            if (members >> i & 1 && (lanes[i].waits_in != lane.waits_in || lanes[i].mask != lane.mask)) return false;
        }
        u64 offers[32];
        for (u32 i = 0; i < 32; ++i) offers[i] = members >> i & 1 ? lanes[i].offered : 0;
        for (u32 i = 0; i < 32; ++i) {
            if (!(members >> i & 1)) continue;
            memcpy(lanes[i].received, offers, sizeof offers);
            lanes[i].waits_in = None;
        }
        return true;
    }
};

inline thread_local Warp* warp;

inline void require(bool holds, const char* rule) {
    if (holds) return;
    fprintf(stderr, "simulated warp: %s\n", rule);
    abort();
}

inline const u64* meet(Collective collective, u32 mask, u64 offered) {
    Lane& lane = warp->lanes[warp->current];
    require(mask >> warp->current & 1, "a lane is not in its own mask");
    lane.waits_in = collective, lane.mask = mask, lane.offered = offered;
    if (!warp->try_complete(lane)) warp->yield();
    return lane.received;
}

inline void prepare(Lane& lane) {
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack.data(), 0, lane.stack.size()};
    makecontext(&lane.context, [] { warp->body(warp->current), warp->alive &= ~(1u << warp->current), warp->yield(); }, 0);
}

inline void run_warp(u64 seed, std::function<void(u32)> body) {
    Warp state;
    warp = &state, state.body = body, state.seed = seed;
    for (Lane& lane : state.lanes) prepare(lane);
    while (state.alive) {
        bool ran = false;
        for (u32 turn = 0, start = state.random(), stride = state.random() | 1; turn < 32; ++turn) {
            Lane& lane = state.lanes[state.current = (start + turn * stride) % 32];
            // A lane may have been waiting for one that has exited since.
            if (!(state.alive >> state.current & 1) || (lane.waits_in != None && !state.try_complete(lane))) continue;
            ran = true;
            state.resume(lane);
        }
        require(ran, "lanes wait in collectives that cannot complete");
        if (state.rested) sched_yield();
        state.rested = false;
    }
    warp = nullptr;
}

}  // namespace simulation

#define GPUSLUICE_OWN_LANES
namespace gpusluice::detail::lanes {

using simulation::meet;
using simulation::warp;

constexpr u32 width = 32;
inline u32 self() { return warp->current; }

inline u32 converged() {
    simulation::Lane& lane = warp->lanes[self()];
    lane.group = 0;
    warp->gathering |= 1u << self();
    for (u32 turns = warp->random() % 16; turns != 0 && lane.group == 0; --turns) warp->yield();
    if (lane.group != 0) return lane.group;
    for (u32 i = 0; i < 32; ++i) {
        if (warp->gathering >> i & 1) warp->lanes[i].group = warp->gathering;
    }
    warp->gathering = 0;
    return lane.group;
}

inline u32 lanes_offering(simulation::Collective collective, u32 mask, u64 offered, u64 wanted) {
    const u64* offers = meet(collective, mask, offered);
    u32 found = 0;
    for (u32 i = 0; i < 32; ++i) found |= u32(offers[i] == wanted) << i;
    return found & mask;
}

inline u32 ballot(u32 mask, bool vote) { return lanes_offering(simulation::Ballot, mask, vote, true); }
inline u32 match(u32 mask, u64 value) { return lanes_offering(simulation::Match, mask, value, value); }

inline u32 shuffle(u32 mask, u32 value, u32 from) {
    simulation::require(from < 32 && mask >> from & 1, "a shuffle reads a lane outside its mask");
    return u32(meet(simulation::Shuffle, mask, value)[from]);
}

inline void sync(u32 mask) { meet(simulation::Sync, mask, 0); }

inline bool is_private(const void* pointer) {
    const std::vector<char>& stack = warp->lanes[self()].stack;
    return u64(pointer) - u64(stack.data()) < stack.size();
}

inline void rest(u32) { warp->rested = true, warp->yield(); }

}  // namespace gpusluice::detail::lanes
