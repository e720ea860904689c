// Breadth-first search and connected components over a graph in CSR form. A warp takes a vertex at a time.
//
// The edges of vertex v are those from first[v] up to first[v + 1]. `first` is in device memory. The edges' targets are in
// a Volume, or with IN_MEMORY in memory that the GPU can reach. examples/graph.py launches these.
#include <gpusluice/volume.cuh>

using gpusluice::u32;
using gpusluice::u64;

constexpr u32 unreached = ~0u, most_warps_in_block = 8;

// Calls `visit(target)` on some lane for each edge of the range.
#ifdef IN_MEMORY
using Edges = const u32*;

template <class Visit>
__device__ void for_each_edge(Edges edges, u64 first, u64 end, Visit visit) {
    // Loads that start on a line of 128 bytes cross the link in the fewest packets.
    for (u64 line = first / warpSize * warpSize; line < end; line += warpSize) {
        if (const u64 edge = line + threadIdx.x % warpSize; edge >= first && edge < end) visit(edges[edge]);
        // Lanes that drifted apart in `visit` would each load for themselves.
        __syncwarp();
    }
}
#else
using Edges = gpusluice::Volume;

// After a failed read the host's `check` raises.
template <class Visit>
__device__ void for_each_edge(Edges edges, u64 first, u64 end, Visit visit) {
    __shared__ u32 windows[most_warps_in_block][256];
    // No edge is read twice, so a mapped file is read past the cache.
    gpusluice::Array<u32>(edges).warp_for_each(first, end - first, windows[threadIdx.x / warpSize], visit, false);
}
#endif

__device__ u64 first_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ u64 all_threads() { return u64(gridDim.x) * blockDim.x; }

// Gives the next depth to the vertices that are new behind the frontier, and lists them in `next`.
extern "C" __global__ void expand(Edges edges, const u64* first, const u32* frontier, u32 count, u32 depth, u32* depths,
                                  u32* next, u32* next_count) {
    for (u64 place = first_thread() / warpSize; place < count; place += all_threads() / warpSize) {
        const u32 vertex = frontier[place];
        for_each_edge(edges, first[vertex], first[vertex + 1], [&](u32 target) {
            if (depths[target] == unreached && atomicCAS(&depths[target], unreached, depth + 1) == unreached) {
                next[atomicAdd(next_count, 1u)] = target;
            }
        });
    }
}

// A vertex's parent is never above it, so any that is read, however stale, leads to the root.
__device__ u32 root_of(volatile u32* parents, u32 vertex) {
    for (u32 parent; (parent = parents[vertex]) != vertex; vertex = parent) {
        if (const u32 grandparent = parents[parent]; grandparent != parent) parents[vertex] = grandparent;
    }
    return vertex;
}

// Joins the trees of each edge's ends. At first each vertex is its own parent.
extern "C" __global__ void join(Edges edges, const u64* first, u32 vertices, u32* parents) {
    for (u64 vertex = first_thread() / warpSize; vertex < vertices; vertex += all_threads() / warpSize) {
        for_each_edge(edges, first[vertex], first[vertex + 1], [&](u32 target) {
            for (u32 one = u32(vertex), other = target; (one = root_of(parents, one)) != (other = root_of(parents, other));) {
                const u32 high = one > other ? one : other, low = one > other ? other : one;
                if (atomicCAS(&parents[high], high, low) == high) break;
            }
        });
    }
}

// Labels each vertex with the lowest one of its component.
extern "C" __global__ void label(u32 vertices, u32* parents, u32* labels) {
    for (u64 vertex = first_thread(); vertex < vertices; vertex += all_threads()) labels[vertex] = root_of(parents, u32(vertex));
}
