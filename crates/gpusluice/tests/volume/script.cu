// Runs a list of calls for each thread. script.rs writes the lists, and rig.rs compiles this for each way of running.
#ifdef SIMULATE_WARPS
#include "simulated_warp.h"
#endif
#include <gpusluice/volume.cuh>

using namespace gpusluice;

enum Verb : u32 {
    Skip, Read, Write, Prefetch, ReadToStack, WriteFromStack, GetElement, SetElement, Trap,
    WarpRead, WarpWrite, ReadEach, WriteEach, LoadEach,
};

struct Call {
    Verb verb;
    Status status;
    u64 address, len, buffer;
};

struct Script {
    Volume volume;
    Call* calls;
    u8* buffers;
    u64 threads, steps;
};

// Seven elements of three bytes, from byte 5 of the volume.
struct Pixel {
    u8 channels[3];
};

GPUSLUICE_DEVICE Status run(Volume volume, const Call& call, u8* buffer) {
    alignas(16) u8 stack[80];
    u8* near = stack + call.buffer % 16;
    const Array<Pixel> pixels(volume, 5, 7);
    switch (call.verb) {
    case Read:
    case ReadToStack: {
        const Status status = volume.read(call.address, call.verb == Read ? buffer : near, call.len);
        for (u64 i = 0; call.verb == ReadToStack && i < call.len; ++i) buffer[i] = near[i];
        return status;
    }
    case Write:
    case WriteFromStack:
        for (u64 i = 0; call.verb == WriteFromStack && i < call.len; ++i) near[i] = buffer[i];
        return volume.write(call.address, call.verb == Write ? buffer : near, call.len);
    case Prefetch: return volume.prefetch(call.address, call.len), Status::Ok;
    case GetElement: return *reinterpret_cast<Pixel*>(buffer) = pixels[call.address], Status::Ok;
    case SetElement: return pixels.set(call.address, *reinterpret_cast<Pixel*>(buffer));
    case WarpRead: return volume.warp_read(call.address, buffer, call.len);
    case WarpWrite: return volume.warp_write(call.address, buffer, call.len);
    case ReadEach: return volume.warp_read_each(call.address, buffer, call.len);
    case WriteEach: return volume.warp_write_each(call.address, buffer, call.len);
    case LoadEach: return detail::warp_load_each(volume, call.address, call.len);
#if GPUSLUICE_GPU
    case Trap: __trap();
#endif
    default: return Status::Ok;
    }
}

GPUSLUICE_DEVICE void run_thread(const Script& script, u64 thread) {
    for (u64 step = 0; thread < script.threads && step < script.steps; ++step) {
        Call& call = script.calls[step * script.threads + thread];
        call.status = run(script.volume, call, script.buffers + call.buffer);
    }
}

#if GPUSLUICE_GPU
extern "C" __global__ void script(const Script script) {
    run_thread(script, u64(blockIdx.x) * blockDim.x + threadIdx.x);
}
#else
extern "C" __attribute__((visibility("default"))) void script(const Script* script, u32 block, u32) {
#ifdef SIMULATE_WARPS
    simulation::run_warp(block, [&](u32 lane) { run_thread(*script, block * 32 + lane); });
#else
    run_thread(*script, block);
#endif
}
#endif
