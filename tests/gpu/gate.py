"""A kernel that holds a stream until the host opens it or its deadline passes. Tests order events with it."""

import numpy as np

SOURCE = r"""
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void hold(volatile int* open, volatile int* expired, unsigned long long nanoseconds) {
    for (const auto start = now(); !*open; __nanosleep(1000))
        if (now() - start > nanoseconds) {
            *expired = 1;
            return;
        }
}
"""


class Gate:
    def __init__(self):
        import cupy

        self._kernel = cupy.RawKernel(SOURCE, "hold")
        self._flags = np.frombuffer(cupy.cuda.alloc_pinned_memory(8), np.int32, 2)
        # A first launch waits for running kernels.
        self.hold(cupy.cuda.Stream.null, 0)
        cupy.cuda.Stream.null.synchronize()

    def hold(self, stream, seconds=3.0):
        self._flags[:] = 0
        address = self._flags.ctypes.data
        with stream:
            self._kernel((1,), (1,), (np.uint64(address), np.uint64(address + 4), np.uint64(seconds * 1e9)))

    def open(self):
        """Lets the stream go on, and says whether it was still being held."""
        held = not self._flags[1]
        self._flags[0] = 1
        return held
