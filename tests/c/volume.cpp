// volume CASE DATA: gpusluice.h's Volume on the `cpu` device, where a host thread stands for a kernel.
#include <gpusluice.h>

#include <cerrno>
#include <gpusluice/volume.cuh>
#include <vector>

#include "expect.h"

using gpusluice::Status;

static const char* path;
static char* truth;
static size_t size;

static gpusluice_volume* opened(const char* file, const char* mode, const char* route) {
    const char* options[] = {"device=cpu", "cache=64KiB", "line=4k", "queue-depth=8", route, nullptr};
    gpusluice_volume* volume;
    EXPECT(gpusluice_volume_open(&file, 1, mode, options, &volume) == GPUSLUICE_OK);
    return volume;
}

static void a_volume_gives_the_files_bytes_on_each_route() {
    for (const char* route : {"route=mapped", "route=buffered"}) {
        gpusluice_volume* volume = opened(path, "r", route);
        std::vector<char> arrived(300'001);
        EXPECT(gpusluice_volume_size(volume) == size);
        EXPECT(gpusluice::handle_of(volume).read(size - arrived.size(), arrived.data(), arrived.size()) == Status::Ok);
        EXPECT(memcmp(arrived.data(), truth + size - arrived.size(), arrived.size()) == 0);
        gpusluice_receipt* receipt;
        uint64_t bytes;
        EXPECT(gpusluice_volume_receipt(volume, &receipt) == GPUSLUICE_OK);
        EXPECT(gpusluice_receipt_bytes_by(receipt, route + strlen("route="), &bytes) == GPUSLUICE_OK);
        EXPECT(bytes == arrived.size() && gpusluice_volume_close(volume) == GPUSLUICE_OK);
    }
}

static void a_flushed_write_is_in_the_file() {
    FILE* file = fopen("out.bin", "wb");
    EXPECT(fwrite(truth, 1, 20'000, file) == 20'000 && fclose(file) == 0);
    gpusluice_volume* volume = opened("out.bin", "r+", "route=auto");
    EXPECT(gpusluice::handle_of(volume).write(4090, "sluice gate", 11) == Status::Ok);
    EXPECT(gpusluice_volume_flush(volume) == GPUSLUICE_OK);
    memcpy(truth + 4090, "sluice gate", 11);
    EXPECT(memcmp(contents("out.bin", &size), truth, 20'000) == 0 && size == 20'000);
    EXPECT(gpusluice_volume_close(volume) == GPUSLUICE_OK);
}

static void a_kernels_failure_reaches_the_host_until_invalidate() {
    gpusluice_volume* volume = opened(path, "r", "route=buffered");
    const gpusluice::Volume handle = gpusluice::handle_of(volume);
    char byte;
    EXPECT(handle.read(size, &byte, 1) == Status::OutOfRange);
    EXPECT(gpusluice_volume_check(volume) != GPUSLUICE_OK && strstr(gpusluice_last_error(), path));
    EXPECT(gpusluice_volume_invalidate(volume) == GPUSLUICE_OK && gpusluice_volume_check(volume) == GPUSLUICE_OK);
    gpusluice_volume_abort(volume);
    EXPECT(gpusluice_volume_close(volume) != GPUSLUICE_OK && gpusluice_last_errno() == ECANCELED);
    EXPECT(handle.read(0, &byte, 1) == Status::Closed);
}

static void a_volume_that_cannot_be_is_refused() {
    const char *odd_line[] = {"device=cpu", "line=1000", nullptr}, *no_path = nullptr;
    gpusluice_volume* volume;
    EXPECT(gpusluice_volume_open(&path, 1, "r", odd_line, &volume) == GPUSLUICE_INVALID && !volume);
    EXPECT(strstr(gpusluice_last_error(), "power of two"));
    EXPECT(gpusluice_volume_open(&path, 0, "r", nullptr, &volume) == GPUSLUICE_INVALID);
    EXPECT(gpusluice_volume_open(&no_path, 1, "r", nullptr, &volume) == GPUSLUICE_INVALID);
    EXPECT(gpusluice_volume_check(nullptr) == GPUSLUICE_INVALID);
}

int main(int count, char** words) {
    EXPECT(count == 3);
    truth = contents(path = words[2], &size);
    CASE(a_volume_gives_the_files_bytes_on_each_route);
    CASE(a_flushed_write_is_in_the_file);
    CASE(a_kernels_failure_reaches_the_host_until_invalidate);
    CASE(a_volume_that_cannot_be_is_refused);
    return 2;
}
