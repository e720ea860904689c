// What a search's kernel is given and gives back. The layouts here are those of src/search/job.rs.
#pragma once

#include <gpusluice/volume.cuh>

namespace gpusluice {
namespace search {

enum class Element : u32 { Float32, Int8, Uint8 };

enum class Rule : u32 {
    L2,
    Product,
    Lifted,  // an inner product over vectors that were scaled, and given one more dimension, to unit length
    Cosine,
};

enum class Fault : u32 { None, Read, Degree, Neighbour, Query };

constexpr u32 centres = 256, widest_beam = 128;
// Candidates are scored and merged this many at a time.
constexpr u32 round_size = 128;
// With the driver's 1 KiB, five blocks fit in the shared memory of an H100's multiprocessor.
constexpr u32 pool_bytes = 43 << 10;
// Marks an offset into the block's scratch in global memory. Other offsets are into its pool in shared memory.
constexpr u32 spilled = 1u << 31;

struct Index {
    const u8* codes;      // a byte for each chunk of each point
    const float* pivots;  // a row of centres for each dimension
    const u32* bounds;    // each chunk's first dimension, and then the end
    const float* norms;   // for Cosine: a row of the centres' squared lengths for each chunk
    const u32* entries;
    u32 entry_count, points, dims, width, chunks, degree;
    Element element;
    Rule rule;
    // Nodes lie in groups that share a sector. The first group follows the header's sector.
    u32 node_bytes, group, group_bytes, sector_bytes;
    u32 hidden;   // a point of the builder's own, which is never an answer
    float scale;  // undoes Lifted's scaling
};
static_assert(sizeof(Index) == 96, "src/search/job.rs");

struct Report {
    Fault fault;
    u32 node, value;
    u32 reads, hops, microseconds;
};
static_assert(sizeof(Report) == 24, "src/search/job.rs");

struct Job {
    Volume volume;
    Index index;
    const u8* queries;
    i64* ids;
    float* distances;
    Report* reports;
    u32* next_query;
    u8* scratch;
    u64 scratch_stride;
    u32 count, k, complexity, beam;
    u32 prefetched;  // how many of the best unread candidates are asked for at each hop
    u32 uncached;    // whether a mapping is read past the cache
    u32 node_stride;
    u32 query_at, candidates_at, results_at, nodes_at, table_at, pool_used;
};
static_assert(sizeof(Job) == 216, "src/search/job.rs");

// In host memory, where the host does the reading.
struct Hop {
    u32 picked;
    u32 nodes[widest_beam];
};

struct Step {
    Job job;
    Hop* hop;
    const u8* staged;  // the picked nodes, at the job's stride
    u8* saved;         // the pool, between launches
    u64 resumes;       // zero for a query's first launch
};

}  // namespace search
}  // namespace gpusluice
