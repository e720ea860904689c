// The example of docs/kernels.md, whose registers are counted.
#include <gpusluice/volume.cuh>

struct Node {
    unsigned long long next;
    float payload[14];
};

extern "C" __global__ void walk(gpusluice::Volume volume, unsigned long long start, Node* last) {
    Node node;
    if (volume.read(start, &node, sizeof node) != gpusluice::Status::Ok) return;
    volume.prefetch(node.next, sizeof node);
    *last = node;
}
