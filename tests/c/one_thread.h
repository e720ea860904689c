// Lets a host compiler build a kernel, which then runs as a grid of one thread.
#define __global__
#define __device__
#define __shared__ static

constexpr struct { unsigned x; } threadIdx{0}, blockIdx{0}, blockDim{1}, gridDim{1};
constexpr unsigned warpSize = 1;

inline unsigned atomicCAS(unsigned* word, unsigned expected, unsigned desired) {
    return __sync_val_compare_and_swap(word, expected, desired);
}
inline unsigned atomicAdd(unsigned* word, unsigned amount) { return __sync_fetch_and_add(word, amount); }
inline void __syncwarp() {}
