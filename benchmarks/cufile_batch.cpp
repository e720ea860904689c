// cufile_batch PATH BYTES: reads ranges of BYTES into GPU memory through cuFile's batch calls.
// Each line of standard input names a file of 64-bit offsets. The answer is "seconds S", once the bytes are verified.

#include <cufile.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// cuFile's default limit on a batch.
constexpr size_t BATCH = 128;
// A batch can block for ever.
constexpr unsigned DEADLINE_SECONDS = 30;

static void require(long status, const char* what) {
    if (status == 0) return;
    std::fprintf(stderr, "cufile_batch: %s failed (%ld)\n", what, status);
    _exit(1);
}

// The driver is loaded by name, since a machine need not have a libcuda to link against.
template <class... Arguments>
static void driver(const char* name, Arguments... arguments) {
    static void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
    void* function = library ? dlsym(library, name) : nullptr;
    require(function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1, name);
}

static std::vector<int64_t> offsets_in(const char* path) {
    struct stat status;
    const int file = open(path, O_RDONLY);
    require(fstat(file, &status), path);
    std::vector<int64_t> offsets(status.st_size / 8);
    require(read(file, offsets.data(), status.st_size) != status.st_size, path);
    close(file);
    return offsets;
}

static void read_all(CUfileBatchHandle_t batch, CUfileHandle_t handle, void* to, const std::vector<int64_t>& offsets,
                     size_t bytes) {
    CUfileIOParams_t requests[BATCH] = {};
    CUfileIOEvents_t events[BATCH];
    for (size_t first = 0; first < offsets.size(); first += BATCH) {
        unsigned left = std::min(BATCH, offsets.size() - first);
        for (unsigned i = 0; i < left; i++) {
            requests[i].mode = CUFILE_BATCH;
            requests[i].opcode = CUFILE_READ;
            requests[i].fh = handle;
            requests[i].u.batch = {to, offsets[first + i], off_t((first + i) * bytes), bytes};
        }
        require(cuFileBatchIOSubmit(batch, left, requests, 0).err, "cuFileBatchIOSubmit");
        while (left) {
            unsigned ended = left;
            require(cuFileBatchIOGetStatus(batch, left, &ended, events, nullptr).err, "cuFileBatchIOGetStatus");
            left -= ended;
        }
    }
}

int main(int count, char** words) {
    if (count != 3) return std::fputs("usage: cufile_batch PATH BYTES\n", stderr), 2;
    const size_t bytes = std::atoll(words[2]);
    alarm(DEADLINE_SECONDS);
    void* context;
    driver("cuInit", 0);
    driver("cuDevicePrimaryCtxRetain", &context, 0);
    driver("cuCtxSetCurrent", context);
    // A failed open can close descriptor 0.
    FILE* input = fdopen(dup(0), "r");
    require(cuFileDriverOpen().err, "cuFileDriverOpen");

    CUfileDescr_t description{};
    description.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD;
    description.handle.fd = open(words[1], O_RDONLY);
    const int plain = open(words[1], O_RDONLY);
    require(plain < 0, words[1]);
    CUfileHandle_t handle;
    CUfileBatchHandle_t batch;
    require(cuFileHandleRegister(&handle, &description).err, "cuFileHandleRegister");
    require(cuFileBatchIOSetUp(&batch, BATCH).err, "cuFileBatchIOSetUp");

    void* to = nullptr;
    size_t size = 0;
    for (char line[4096]; alarm(0), std::fgets(line, sizeof line, input);) {
        alarm(DEADLINE_SECONDS);
        line[std::strcspn(line, "\n")] = 0;
        const std::vector<int64_t> offsets = offsets_in(line);
        if (!to) {
            size = offsets.size() * bytes;
            driver("cuMemAlloc_v2", &to, size);
            // Registering only helps, and may be refused where there is no direct route.
            cuFileBufRegister(to, size, 0);
        }
        require(size != offsets.size() * bytes, "keeping to one number of ranges");
        driver("cuMemsetD8_v2", to, 0xA5, size);
        driver("cuCtxSynchronize");

        const auto start = std::chrono::steady_clock::now();
        read_all(batch, handle, to, offsets, bytes);
        driver("cuCtxSynchronize");
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;

        std::vector<char> arrived(size), expected(size);
        driver("cuMemcpyDtoH_v2", arrived.data(), to, size);
        for (size_t i = 0; i < offsets.size(); i++)
            require(pread(plain, &expected[i * bytes], bytes, offsets[i]) != ssize_t(bytes), "pread");
        require(std::memcmp(arrived.data(), expected.data(), size), "comparing the bytes");
        std::printf("\nseconds %.9f\n", took.count());
        std::fflush(stdout);
    }
    // libcufile's teardown can crash after main.
    _exit(0);
}
