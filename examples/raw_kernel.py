"""A CuPy kernel follows linked lists through a file: each address depends on the last read.

python examples/raw_kernel.py FILE [ROUTE]     # writes FILE, of 64 MiB
"""

import sys

import cupy
import numpy as np

import gpusluice as gs

SOURCE = """
#include <gpusluice/volume.cuh>

struct Node { unsigned long long next, value; };

extern "C" __global__ void follow(gpusluice::Volume volume, int hops, unsigned long long* sums) {
    const gpusluice::Array<Node> nodes(volume);
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    Node node{thread, 0};
    for (int hop = 0; hop < hops; ++hop) {
        if (nodes.read(node.next, &node) != gpusluice::Status::Ok) return;
        sums[thread] += node.value;
    }
}
"""
NODES, WALKERS, HOPS = 4 << 20, 1 << 16, 16


def main(path: str, route: str = "auto") -> None:
    random = np.random.default_rng(0)
    nodes = np.stack([random.permutation(NODES), random.integers(0, 1000, NODES)], axis=1)
    with open(path, "xb") as file:
        nodes.tofile(file)

    follow = cupy.RawKernel(SOURCE, "follow", options=("-std=c++17", f"-I{gs.include_dir()}"))
    sums = cupy.zeros(WALKERS, cupy.int64)
    with gs.Volume(path, cache="8MiB", route=route) as volume:
        follow((WALKERS // 128,), (128,), (volume.handle, np.int32(HOPS), sums))
        volume.check()
        print(volume.receipt())

    places, expected = np.arange(WALKERS), np.zeros(WALKERS, np.int64)
    for _ in range(HOPS):
        places, values = nodes[places].T
        expected += values
    if not np.array_equal(sums.get(), expected):
        sys.exit("the sums differ from numpy's")
    print(f"{WALKERS} sums match")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
