// A libcuda with just enough in it for KvikIO to start without a GPU. It is too old for gpusluice, which then sees none.
// With PRETEND_DEVICE_MEMORY set it calls all memory a device's, so that KvikIO hands numpy's arrays to cuFile.

#include <stdint.h>
#include <stdlib.h>

extern "C" {

enum { MEMORY_TYPE = 2, HOST = 1, DEVICE = 2, NOT_SUPPORTED = 801 };

static void answer(int attribute, void* value) {
    if (attribute == MEMORY_TYPE) *(int*)value = getenv("PRETEND_DEVICE_MEMORY") ? DEVICE : HOST;
}

int cuPointerGetAttribute(void* value, int attribute, uintptr_t) { return answer(attribute, value), 0; }

int cuPointerGetAttributes(unsigned count, int* attributes, void** values, uintptr_t) {
    while (count--) answer(attributes[count], values[count]);
    return 0;
}

int cuMemGetAddressRange_v2(uintptr_t* base, size_t* size, uintptr_t at) {
    return *base = at, *size = 1ul << 40, getenv("PRETEND_DEVICE_MEMORY") ? 0 : NOT_SUPPORTED;
}

int cuDriverGetVersion(int* version) { return *version = 11000, 0; }
int cuGetErrorName(int, const char** name) { return *name = "pretended", 0; }
int cuGetErrorString(int, const char** text) { return *text = "pretended", 0; }

#define SUCCEEDS(name) int name() { return 0; }
#define FAILS(name) int name() { return NOT_SUPPORTED; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuStreamSynchronize)
FAILS(cuMemHostAlloc) FAILS(cuMemFreeHost) FAILS(cuMemHostRegister_v2) FAILS(cuMemHostUnregister) FAILS(cuMemcpyAsync)
FAILS(cuMemcpyHtoDAsync_v2) FAILS(cuMemcpyDtoHAsync_v2) FAILS(cuMemcpyBatchAsync_v2) FAILS(cuCtxCreate_v4) FAILS(cuCtxDestroy_v2)
FAILS(cuCtxGetDevice) FAILS(cuDeviceGetCount) FAILS(cuDeviceGetAttribute) FAILS(cuStreamCreate) FAILS(cuStreamDestroy_v2)
FAILS(cuEventCreate) FAILS(cuEventDestroy_v2) FAILS(cuEventRecord) FAILS(cuEventQuery) FAILS(cuEventSynchronize)
FAILS(cuLaunchHostFunc)
}
