// Breadth-first search over a graph that stays on disk: each GPU thread fetches the edges of its own vertex.
//
//   include=$(python -c 'import gpusluice; print(gpusluice.include_dir())')
//   lib=$(python -c 'import gpusluice; print(gpusluice.library_dir())')
//   nvcc -std=c++17 -O2 -arch=native -I$include examples/bfs.cu -L$lib -lgpusluice -Xlinker -rpath=$lib -o bfs
//   ./bfs graph.bin 1000000 cache=8MiB route=odirect
//
// It writes a random graph of that many vertices to a new file, searches it, and checks every depth against the CPU's.
#include <gpusluice.h>

#include <cstdio>
#include <cstdlib>
#include <gpusluice/volume.cuh>
#include <random>
#include <vector>

using gpusluice::u32;
using gpusluice::u64;

constexpr u32 unreached = ~0u;

// The file holds `first`, then `targets`. The edges of vertex v are targets[first[v]] up to targets[first[v + 1]].
struct Graph {
    std::vector<u64> first{0};
    std::vector<u32> targets;
};

__global__ void expand(gpusluice::Volume volume, u32 vertices, u32 level, u32* depths, u32* found) {
    const u32 vertex = blockIdx.x * blockDim.x + threadIdx.x;
    if (vertex >= vertices || depths[vertex] != level) return;
    const gpusluice::Array<u64> first(volume, 0, vertices + 1);
    const gpusluice::Array<u32> targets(volume, (vertices + 1) * sizeof(u64));

    // A read that fails gives 0 here, and an error from the host's check.
    for (u64 edge = first[vertex], end = first[vertex + 1]; edge < end; ++edge) {
        if (atomicCAS(&depths[targets[edge]], unreached, level + 1) == unreached) atomicAdd(found, 1);
    }
}

static void require(bool holds, const char* failure) {
    if (holds) return;
    std::fprintf(stderr, "bfs: %s\n", failure);
    std::exit(1);
}
static void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }
static void check(gpusluice_status status) { require(status == GPUSLUICE_OK, gpusluice_last_error()); }

static Graph write_random_graph(const char* path, u32 vertices) {
    Graph graph;
    std::mt19937 random(1);
    for (u32 vertex = 0; vertex < vertices; ++vertex) {
        for (u32 degree = 1 + random() % 15; degree > 0; --degree) graph.targets.push_back(random() % vertices);
        graph.first.push_back(graph.targets.size());
    }
    const size_t head = graph.first.size() * sizeof(u64);
    gpusluice_file* file;
    check(gpusluice_file_open(path, "x", nullptr, &file));
    check(gpusluice_file_write(file, graph.first.data(), head, 0, nullptr));
    check(gpusluice_file_write(file, graph.targets.data(), graph.targets.size() * sizeof(u32), head, nullptr));
    check(gpusluice_file_close(file));
    return graph;
}

static std::vector<u32> search_on_cpu(const Graph& graph) {
    std::vector<u32> depths(graph.first.size() - 1, unreached), queue{0};
    depths[0] = 0;
    for (size_t next = 0; next < queue.size(); ++next) {
        for (u64 edge = graph.first[queue[next]]; edge < graph.first[queue[next] + 1]; ++edge) {
            const u32 target = graph.targets[edge];
            if (depths[target] == unreached) depths[target] = depths[queue[next]] + 1, queue.push_back(target);
        }
    }
    return depths;
}

static std::vector<u32> search_on_gpu(gpusluice_volume* volume, u32 vertices) {
    u32* depths;  // one for each vertex, and then the count of those that a level has found
    check(cudaMalloc(&depths, (vertices + 1) * sizeof(u32)));
    check(cudaMemset(depths, 0xff, vertices * sizeof(u32)));
    check(cudaMemset(depths, 0, sizeof(u32)));
    for (u32 level = 0, found = 1; found > 0; ++level) {
        check(cudaMemset(depths + vertices, 0, sizeof found));
        expand<<<(vertices + 255) / 256, 256>>>(gpusluice::handle_of(volume), vertices, level, depths, depths + vertices);
        check(cudaGetLastError());
        check(gpusluice_volume_check(volume));
        check(cudaMemcpy(&found, depths + vertices, sizeof found, cudaMemcpyDeviceToHost));
    }
    std::vector<u32> answer(vertices);
    check(cudaMemcpy(answer.data(), depths, vertices * sizeof(u32), cudaMemcpyDeviceToHost));
    check(cudaFree(depths));
    return answer;
}

int main(int count, char** words) {
    const long long vertices = count > 2 ? std::atoll(words[2]) : 0;
    require(vertices > 0 && vertices < 1ll << 31, "usage: bfs NEW_FILE VERTICES [VOLUME_OPTION=VALUE...]");
    check(cudaSetDevice(0));
    const Graph graph = write_random_graph(words[1], vertices);

    gpusluice_volume* volume;
    check(gpusluice_volume_open(&words[1], 1, "r", &words[3], &volume));
    require(search_on_gpu(volume, vertices) == search_on_cpu(graph), "the GPU's depths differ from the CPU's");

    gpusluice_receipt* receipt;
    check(gpusluice_volume_receipt(volume, &receipt));
    std::printf("%lld depths match the CPU's\n%s\n", vertices, gpusluice_receipt_text(receipt));
    gpusluice_receipt_free(receipt);
    check(gpusluice_volume_close(volume));
}
