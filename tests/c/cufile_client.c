/* A program written for libcufile, against NVIDIA's header: cufile_client CASE FILE [gpu]. It writes into the working folder. */
#define _GNU_SOURCE
#include <cufile.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

#define OK(call) EXPECT((call).err == CU_FILE_SUCCESS)
#define FAILS(call, code) EXPECT((call).err == code)
/* The driver is loaded by name, since a machine need not have a libcuda to link against. */
#define NAME(function) #function
#define CUDA(function, ...) EXPECT(((__typeof__(&function))dlsym(cuda, NAME(function)))(__VA_ARGS__) == CUDA_SUCCESS)

enum { MIB = 1 << 20, POISON = 0xA5 };

static const char* path;
static char* truth;
static size_t len;
/* Null where the buffers are host memory. */
static void* cuda;

static char* allocate(size_t bytes) {
    if (!cuda) return memset(malloc(bytes), POISON, bytes);
    CUdeviceptr memory;
    CUDA(cuMemAlloc, &memory, bytes);
    CUDA(cuMemsetD8, memory, POISON, bytes);
    /* cuFile's blocking calls do not wait for it. */
    CUDA(cuStreamSynchronize, NULL);
    return (char*)memory;
}

static int holds(const char* memory, const char* expected, size_t bytes) {
    char* copy = malloc(bytes + 1);
    if (cuda) CUDA(cuMemcpyDtoH, copy, (CUdeviceptr)memory, bytes);
    const int is_same = memcmp(cuda ? copy : memory, expected, bytes) == 0;
    free(copy);
    return is_same;
}

static int is_untouched(const char* memory) { return holds(memory, "\xA5", 1); }

static CUfileError_t try_registering(CUfileHandle_t* handle, int fd) {
    CUfileDescr_t descriptor = {.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD};
    /* Programs leave the rest of the union as they find it. */
    memset(&descriptor.handle, 0xFF, sizeof descriptor.handle);
    descriptor.handle.fd = fd;
    return cuFileHandleRegister(handle, &descriptor);
}

static CUfileHandle_t registered(const char* name, int flags) {
    CUfileHandle_t handle;
    const int fd = open(name, flags | O_DIRECT, 0644);
    OK(try_registering(&handle, fd >= 0 ? fd : open(name, flags, 0644)));
    return handle;
}

static void the_driver_counts_its_users(void) {
    CUfileDrvProps_t properties;
    int version;
    OK(cuFileGetVersion(&version));
    EXPECT(version == (sizeof(CUfileStatsLevel1_t) == 512 ? 1180 : 1200));
    FAILS(cuFileGetVersion(NULL), CU_FILE_INVALID_VALUE);
    FAILS(cuFileDriverClose(), CU_FILE_DRIVER_NOT_INITIALIZED);
    OK(cuFileDriverOpen());
    OK(cuFileDriverOpen());
    EXPECT(cuFileUseCount() == 2);
    OK(cuFileDriverSetMaxCacheSize(4096));
    OK(cuFileDriverSetPollMode(true, 8));
    FAILS(cuFileDriverSetMaxDirectIOSize(3), CU_FILE_DRIVER_UNSUPPORTED_LIMIT);
    OK(cuFileDriverGetProperties(&properties));
    EXPECT(properties.max_device_cache_size == 4096 && properties.nvfs.poll_thresh_size == 8);
    EXPECT(properties.nvfs.dcontrolflags == (1 << CU_FILE_USE_POLL_MODE | 1 << CU_FILE_ALLOW_COMPAT_MODE));
    EXPECT(properties.max_batch_io_size == 128 && properties.fflags & 1 << CU_FILE_STREAMS_SUPPORTED);
    EXPECT(properties.nvfs.major_version == 0 && properties.nvfs.dstatusflags == 0);
    CUfileHandle_t file = registered(path, O_RDONLY);
    OK(cuFileDriverClose());
    EXPECT(cuFileRead(file, allocate(1), 1, 0, 0) == 1);
    OK(cuFileDriverClose());
    EXPECT(cuFileUseCount() == 0 && cuFileRead(file, allocate(1), 1, 0, 0) == -CU_FILE_HANDLE_NOT_REGISTERED);
}

static void parameters_are_set_before_opening_and_read_back(void) {
    size_t size, most, sizes[2] = {4, 64}, counts[2] = {9, 3}, back[4];
    bool is_on;
    char text[8];
    OK(cuFileSetParameterSizeT(CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE, 256));
    FAILS(cuFileSetParameterSizeT(CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE, 257), CU_FILE_INVALID_VALUE);
    FAILS(cuFileGetParameterSizeT(99, &size), CU_FILE_INVALID_VALUE);
    OK(cuFileSetParameterBool(CUFILE_PARAM_USE_PCIP2PDMA, true));
    OK(cuFileSetParameterString(CUFILE_PARAM_LOGGING_LEVEL, "TRACE"));
    OK(cuFileSetParameterPosixPoolSlabArray(sizes, counts, 2));
    /* A program that forbids staging wants a direct route or nothing. */
    OK(cuFileSetParameterBool(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, false));
    FAILS(cuFileDriverOpen(), CU_FILE_DRIVER_NOT_INITIALIZED);
    OK(cuFileSetParameterBool(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, true));
    OK(cuFileDriverOpen());
    FAILS(cuFileSetParameterBool(CUFILE_PARAM_PREFER_IO_URING, true), CU_FILE_DRIVER_ALREADY_OPEN);
    OK(cuFileGetParameterSizeT(CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE, &size));
    EXPECT(size == 256);
    OK(cuFileGetParameterMinMaxValue(CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB, &size, &most));
    EXPECT(size == 64 && most == 16384);
    OK(cuFileGetParameterBool(CUFILE_PARAM_USE_PCIP2PDMA, &is_on));
    EXPECT(!is_on);
    FAILS(cuFileGetParameterString(CUFILE_PARAM_LOGGING_LEVEL, text, 5), CU_FILE_INVALID_VALUE);
    OK(cuFileGetParameterString(CUFILE_PARAM_LOGGING_LEVEL, text, 6));
    OK(cuFileGetParameterPosixPoolSlabArray(back, back + 2, 2));
    EXPECT(strcmp(text, "TRACE") == 0 && back[1] == 64 && back[2] == 9);
}

static void reads_take_any_alignment_and_end_short(void) {
    CUfileHandle_t file = registered(path, O_RDONLY);
    const size_t sizes[] = {1, 511, 4096, 65537, 16 * MIB + 1}, offsets[] = {0, 3, 4096};
    for (int i = 0; i < 15; i++) {
        const size_t size = sizes[i / 3], offset = offsets[i % 3], shift = 1 + i % 4;
        char* to = allocate(size + 8);
        EXPECT(cuFileRead(file, to, size, offset, shift) == (ssize_t)size && holds(to + shift, truth + offset, size));
        EXPECT(is_untouched(to + shift - 1) && is_untouched(to + shift + size));
    }
    char* to = allocate(4096);
    EXPECT(cuFileRead(file, to, 0, 0, 0) == 0 && cuFileRead(file, to, 4096, len, 0) == 0);
    EXPECT(cuFileRead(file, to, 4096, len + MIB, 0) == 0 && is_untouched(to));
    EXPECT(cuFileRead(file, to, 4096, len - 10, 0) == 10 && holds(to, truth + len - 10, 10) && is_untouched(to + 10));
}

static void writes_land_where_they_are_told(void) {
    char *from = allocate(len), *back = allocate(len);
    EXPECT(cuFileRead(registered(path, O_RDONLY), from, len, 0, 0) == (ssize_t)len);
    CUfileHandle_t file = registered("out.bin", O_RDWR | O_CREAT);
    EXPECT(cuFileWrite(file, from, len - 5, 5, 5) == (ssize_t)len - 5);
    EXPECT(cuFileRead(file, back, len, 0, 0) == (ssize_t)len && holds(back, "\0\0\0\0", 5));
    EXPECT(cuFileWrite(registered("out.bin", O_WRONLY | O_SYNC), from, 5, 0, 0) == 5);
    EXPECT(cuFileRead(file, back, len, 0, 0) == (ssize_t)len && holds(back, truth, len));
    size_t written;
    EXPECT(memcmp(contents("out.bin", &written), truth, len) == 0 && written == len);
}

static void wrong_calls_get_cufiles_errors(void) {
    CUfileHandle_t file, other;
    const int fd = open(path, O_RDONLY);
    char* to = allocate(8192);
    OK(try_registering(&file, fd));
    FAILS(try_registering(&other, fd), CU_FILE_HANDLE_ALREADY_REGISTERED);
    FAILS(try_registering(&other, -1), CU_FILE_INVALID_VALUE);
    FAILS(try_registering(NULL, fd), CU_FILE_INVALID_VALUE);
    FAILS(cuFileHandleRegister(&other, NULL), CU_FILE_INVALID_VALUE);
    FAILS(try_registering(&other, open(".", O_RDONLY)), CU_FILE_INVALID_FILE_TYPE);
    FAILS(try_registering(&other, open("log", O_WRONLY | O_CREAT | O_APPEND, 0644)), CU_FILE_INVALID_FILE_OPEN_FLAG);
    EXPECT(cuFileWrite(file, to, 1, 0, 0) == -CU_FILE_INVALID_FILE_OPEN_FLAG);
    EXPECT(cuFileRead(registered("log", O_WRONLY), to, 1, 0, 0) == -CU_FILE_INVALID_FILE_OPEN_FLAG);
    EXPECT(cuFileRead(file, NULL, 1, 0, 0) == -CU_FILE_INVALID_VALUE && cuFileRead(NULL, to, 1, 0, 0) == -CU_FILE_INVALID_VALUE);
    EXPECT(cuFileRead(file, to, 1, -1, 0) == -CU_FILE_INVALID_VALUE && cuFileRead(file, to, 1, 0, -1) == -CU_FILE_INVALID_VALUE);
    EXPECT(cuFileRead(file, to, -1, 0, 0) == -CU_FILE_INVALID_VALUE);
    EXPECT(!cuda || cuFileRead(file, to, 8 * MIB, 0, 0) == -CU_FILE_CUDA_POINTER_RANGE_ERROR);
    FAILS(cuFileBufDeregister(to), CU_FILE_MEMORY_NOT_REGISTERED);
    OK(cuFileBufRegister(to, 4096, 0));
    FAILS(cuFileBufRegister(to, 4096, 0), CU_FILE_MEMORY_ALREADY_REGISTERED);
    EXPECT(cuFileRead(file, to, 4096, 0, 1) == -CU_FILE_INVALID_MAPPING_RANGE && is_untouched(to + 1));
    OK(cuFileBufDeregister(to));
    EXPECT(cuFileRead(file, to, 4096, 0, 1) == 4096);
    cuFileHandleDeregister(file);
    cuFileHandleDeregister(file);
    EXPECT(cuFileRead(file, to, 1, 0, 0) == -CU_FILE_HANDLE_NOT_REGISTERED && fcntl(fd, F_GETFD) >= 0);
}

static void a_deregistered_handle_reads_nothing(void) {
    CUfileHandle_t file = registered(path, O_RDONLY);
    char* to = allocate(1);
    cuFileHandleDeregister(file);
    EXPECT(cuFileRead(file, to, 1, 0, 0) == -CU_FILE_HANDLE_NOT_REGISTERED && is_untouched(to));
}

static void vectors_follow_one_another_in_the_file(void) {
    /* Releases before 1.19 do not declare them. */
    typedef ssize_t Vectored(CUfileHandle_t, const struct iovec*, size_t, off_t, unsigned);
    Vectored *readv = dlsym(RTLD_DEFAULT, "cuFileReadv"), *writev = dlsym(RTLD_DEFAULT, "cuFileWritev");
    char host[100], *to = allocate(MIB + 50);
    const struct iovec parts[] = {{to + 50, MIB}, {NULL, 0}, {host, 100}, {to, 50}};
    CUfileHandle_t file = registered(path, O_RDONLY);
    EXPECT(readv(file, parts, 4, 7, 0) == MIB + 150 && holds(to + 50, truth + 7, MIB) && holds(to, truth + MIB + 107, 50));
    EXPECT(writev(registered("out.bin", O_WRONLY | O_CREAT), parts, 4, 0, 0) == MIB + 150);
    size_t written;
    EXPECT(memcmp(contents("out.bin", &written), truth + 7, MIB + 150) == 0 && written == MIB + 150);
    EXPECT(readv(file, parts, 4, len - MIB - 30, 0) == MIB + 30 && memcmp(host, truth + len - 30, 30) == 0);
    EXPECT(readv(file, NULL, 1, 0, 0) == -CU_FILE_INVALID_VALUE && readv(file, parts, 4, 0, 1) == -CU_FILE_INVALID_VALUE);
}

static CUfileIOParams_t entry(CUfileHandle_t file, int opcode, char* base, size_t size, off_t at, off_t shift, size_t cookie) {
    return (CUfileIOParams_t){CUFILE_BATCH, {{base, at, shift, size}}, file, opcode, (void*)cookie};
}

/* Collects `count` events, a few at a time, each into the place of its cookie. */
static void collect(CUfileBatchHandle_t batch, unsigned count, CUfileIOEvents_t* by_cookie) {
    memset(by_cookie, 0, count * sizeof *by_cookie);
    for (unsigned left = count, given; left; left -= given) {
        CUfileIOEvents_t events[50];
        given = 50;
        OK(cuFileBatchIOGetStatus(batch, 1, &given, events, NULL));
        EXPECT(given >= 1 && given <= left);
        for (CUfileIOEvents_t* event = events; event < events + given; event++) {
            EXPECT(by_cookie[(size_t)event->cookie].status == 0);
            by_cookie[(size_t)event->cookie] = *event;
        }
    }
}

static void batches_give_each_entry_its_own_count(void) {
    CUfileBatchHandle_t batch;
    CUfileIOParams_t entries[256];
    CUfileIOEvents_t events[256];
    CUfileHandle_t file = registered(path, O_RDONLY);
    char* to = allocate(256 * 65536);
    OK(cuFileBatchIOSetUp(&batch, 256));
    /* Small ones end in the call and large ones after it. Late rounds no longer ask the page cache. */
    for (int round = 0; round < 12; round++) {
        const size_t size = round % 6 == 5 ? 65536 : 512;
        for (int i = 0; i < 256; i++) entries[i] = entry(file, CUFILE_READ, to, size, rand() % (len - size), i * size, i);
        entries[9].u.batch.file_offset = len - 10;
        OK(cuFileBatchIOSubmit(batch, 256, entries, 0));
        collect(batch, 256, events);
        for (int i = 0; i < 256; i++) {
            EXPECT(events[i].status == CUFILE_COMPLETE && events[i].ret == (i == 9 ? 10 : size));
            EXPECT(holds(to + i * size, truth + entries[i].u.batch.file_offset, events[i].ret));
        }
    }
    /* Several files in one submission, with their entries interleaved. */
    CUfileHandle_t files[] = {registered("even.bin", O_RDWR | O_CREAT), registered("odd.bin", O_RDWR | O_CREAT)};
    for (int opcode = CUFILE_WRITE; opcode >= CUFILE_READ; opcode--) {
        for (int i = 0; i < 8; i++) entries[i] = entry(files[i % 2], opcode, opcode == CUFILE_READ ? to : truth, 1000 + i, i / 2 * 4096, i * 4096, i);
        OK(cuFileBatchIOSubmit(batch, 8, entries, 0));
        collect(batch, 8, events);
        for (int i = 0; i < 8; i++) EXPECT(events[i].status == CUFILE_COMPLETE && events[i].ret == 1000u + i);
    }
    for (int i = 0; i < 8; i++) EXPECT(holds(to + i * 4096, truth + i * 4096, 1000 + i));
    entries[0] = entry(file, CUFILE_WRITE, to, 9, 0, 0, 0);
    entries[1] = entry(registered("out.bin", O_WRONLY | O_CREAT), CUFILE_WRITE, truth, 9, 0, 0, 1);
    entries[2] = entry(file, CUFILE_READ, to, 9, 0, 0, 2);
    entries[3] = entry(file, CUFILE_READ, to, 9, 0, 0, 3);
    OK(cuFileBatchIOSubmit(batch, 4, entries, 0));
    collect(batch, 4, events);
    size_t written;
    EXPECT(events[0].status == CUFILE_FAILED && (ssize_t)events[0].ret == -CU_FILE_INVALID_FILE_OPEN_FLAG);
    EXPECT(events[1].ret == 9 && memcmp(contents("out.bin", &written), truth, 9) == 0);
    EXPECT(events[2].ret == 9 && events[3].ret == 9 && holds(to, truth, 9));
    cuFileBatchIODestroy(batch);
}

static void a_batch_refuses_too_much_and_can_be_cancelled(void) {
    CUfileBatchHandle_t batch;
    CUfileIOEvents_t events[3];
    CUfileIOParams_t entries[3];
    CUfileHandle_t file = registered(path, O_RDONLY);
    for (int i = 0; i < 3; i++) entries[i] = entry(file, CUFILE_READ, allocate(len), len, 0, 0, i);
    FAILS(cuFileBatchIOSetUp(&batch, 0), CU_FILE_INVALID_VALUE);
    OK(cuFileBatchIOSetUp(&batch, 2));
    FAILS(cuFileBatchIOSubmit(batch, 3, entries, 0), CU_FILE_INVALID_VALUE);
    FAILS(cuFileBatchIOSubmit(batch, 1, NULL, 0), CU_FILE_INVALID_VALUE);
    unsigned given = 3;
    OK(cuFileBatchIOGetStatus(batch, 1, &given, events, NULL));
    EXPECT(given == 0);
    OK(cuFileBatchIOSubmit(batch, 1, entries, 0));
    OK(cuFileBatchIOSubmit(batch, 1, entries + 1, 0));
    FAILS(cuFileBatchIOSubmit(batch, 1, entries + 2, 0), CU_FILE_BATCH_FULL);
    OK(cuFileBatchIOCancel(batch));
    collect(batch, 2, events);
    for (int i = 0; i < 2; i++) {
        char* to = entries[i].u.batch.devPtr_base;
        EXPECT(events[i].status == CUFILE_CANCELED ? is_untouched(to) : holds(to, truth, len));
    }
    cuFileBatchIODestroy(batch);
    FAILS(cuFileBatchIOSubmit(batch, 1, entries, 0), CU_FILE_INVALID_VALUE);
}

typedef struct {
    size_t size;
    off_t at, shift;
    ssize_t result;
} Arguments;

#define QUEUE(call, file, memory, a, stream) call(file, memory, &(a).size, &(a).at, &(a).shift, &(a).result, stream)

static void calls_on_the_null_stream_block(void) {
    CUfileHandle_t file = registered(path, O_RDONLY), out = registered("out.bin", O_WRONLY | O_CREAT);
    char* to = allocate(MIB + 2);
    Arguments read = {MIB, len - 1000, 2, 0}, write = {1000, 0, 2, 0}, wrong = {1, -1, 0, 0};
    OK(QUEUE(cuFileReadAsync, file, to, read, NULL));
    EXPECT(read.result == 1000 && holds(to + 2, truth + len - 1000, 1000) && is_untouched(to + 1002));
    OK(QUEUE(cuFileWriteAsync, out, to, write, NULL));
    size_t written;
    EXPECT(write.result == 1000 && memcmp(contents("out.bin", &written), truth + len - 1000, 1000) == 0);
    FAILS(QUEUE(cuFileWriteAsync, file, to, write, NULL), CU_FILE_INVALID_FILE_OPEN_FLAG);
    FAILS(QUEUE(cuFileReadAsync, out, to, read, NULL), CU_FILE_INVALID_FILE_OPEN_FLAG);
    OK(QUEUE(cuFileReadAsync, file, to, wrong, NULL));
    EXPECT(write.result == -CU_FILE_INVALID_FILE_OPEN_FLAG && wrong.result == -CU_FILE_INVALID_VALUE);
    FAILS(cuFileReadAsync(file, to, NULL, &read.at, &read.shift, &read.result, NULL), CU_FILE_INVALID_VALUE);
}

static atomic_int may_go_on;

static void hold_the_stream(void* unused) {
    for (int waits = 0; !may_go_on && !unused && waits < 5000; waits++) usleep(1000);
}

/* Without a GPU nothing can hold the stream, so the arguments are right from the start. */
static void stream_calls_read_their_arguments_at_their_turn(void) {
    /* The stream below is then made up, and a real driver would follow it as a pointer. */
    if (!cuda) setenv("CUDA_VISIBLE_DEVICES", "", 1);
    CUfileHandle_t file = registered(path, O_RDONLY), out = registered("out.bin", O_RDWR | O_CREAT);
    char *to = allocate(8 * MIB), *back = allocate(8 * MIB);
    const Arguments wanted[3] = {{5 * MIB + 1, 77, 3, 0}, {5 * MIB + 1, 0, 3, 0}, {8 * MIB, 0, 0, 0}};
    Arguments calls[3] = {{8 * MIB, 0, 0, 0}, {8 * MIB, 0, 0, 0}, {8 * MIB, 0, 0, 0}};
    CUstream stream = (CUstream)16;
    if (cuda) CUDA(cuCtxSynchronize);
    if (cuda) CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    if (cuda) CUDA(cuLaunchHostFunc, stream, hold_the_stream, NULL);
    if (!cuda) memcpy(calls, wanted, sizeof calls);
    FAILS(cuFileStreamRegister(stream, 16), CU_FILE_INVALID_VALUE);
    OK(cuFileStreamRegister(stream, 0));
    OK(QUEUE(cuFileReadAsync, file, to, calls[0], stream));
    OK(QUEUE(cuFileWriteAsync, out, to, calls[1], stream));
    OK(QUEUE(cuFileReadAsync, out, back, calls[2], stream));
    if (cuda) EXPECT(calls[0].result == 0), memcpy(calls, wanted, sizeof calls);
    may_go_on = 1;
    if (cuda) CUDA(cuStreamSynchronize, stream);
    if (!cuda) OK(cuFileStreamDeregister(stream));
    for (int i = 0; i < 3; i++) EXPECT(calls[i].result == 5 * MIB + 1);
    EXPECT(holds(back, truth + 77, 5 * MIB + 1) && is_untouched(back + 5 * MIB + 1) && is_untouched(to + 2));

    /* What the flags fix is read at the call. */
    may_go_on = 0;
    if (cuda) CUDA(cuLaunchHostFunc, stream, hold_the_stream, NULL);
    OK(cuFileStreamRegister(stream, CU_FILE_STREAM_FIXED_FILE_OFFSET));
    calls[0] = (Arguments){100, 9, 0, 0};
    OK(QUEUE(cuFileReadAsync, file, to, calls[0], stream));
    calls[0].at = 0;
    may_go_on = 1;
    OK(cuFileStreamDeregister(stream));
    EXPECT(calls[0].result == 100 && holds(to, truth + 9, 100));
}

/* The write is queued once the read has failed, but the program has not looked. */
static void a_stream_write_does_not_store_what_a_failed_read_left(void) {
    if (!cuda) setenv("CUDA_VISIBLE_DEVICES", "", 1);
    CUfileHandle_t file = registered(path, O_RDONLY), out = registered("out.bin", O_WRONLY | O_CREAT);
    char* to = allocate(8192);
    CUstream stream = (CUstream)16;
    if (cuda) CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    Arguments calls[] = {{8192, -1, 0, 0}, {4096, 0, 0, 0}, {4096, 0, 4096, 0}, {8192, -1, 0, 0}, {8192, 0, 0, 0}};
    for (int i = 0; i < 5; i++) {
        OK(cuFileStreamRegister(stream, 0));
        /* A program that has seen the failure reads again, and may then write. */
        if (i == 4) EXPECT(lseek(open("out.bin", O_RDONLY), 0, SEEK_END) == 0 && cuFileRead(file, to, 8192, 0, 0) == 8192);
        OK(i % 3 ? QUEUE(cuFileWriteAsync, out, to, calls[i], stream) : QUEUE(cuFileReadAsync, file, to, calls[i], stream));
        OK(cuFileStreamDeregister(stream));
    }
    EXPECT(calls[0].result == -CU_FILE_INVALID_VALUE && calls[1].result == -ECANCELED && calls[2].result == -ECANCELED);
    size_t written;
    EXPECT(calls[4].result == 8192 && memcmp(contents("out.bin", &written), truth, 8192) == 0);
}

/* Only a GPU has a default stream to hold. */
static void blocking_calls_do_not_wait_for_the_default_stream(void) {
    CUfileHandle_t file = registered(path, O_RDONLY), out = registered("out.bin", O_WRONLY | O_CREAT);
    char* to = allocate(MIB);
    /* The first calls set staging up. */
    EXPECT(cuFileRead(file, to, MIB, 0, 0) == MIB && cuFileWrite(out, to, MIB, 0, 0) == MIB);
    if (cuda) CUDA(cuLaunchHostFunc, NULL, hold_the_stream, NULL);
    EXPECT(cuFileRead(file, to, MIB, 5, 0) == MIB && cuFileWrite(out, to, MIB, 0, 0) == MIB);
    if (cuda) EXPECT(((__typeof__(&cuStreamQuery))dlsym(cuda, "cuStreamQuery"))(NULL) == CUDA_ERROR_NOT_READY);
    may_go_on = 1;
    size_t written;
    EXPECT(holds(to, truth + 5, MIB) && memcmp(contents("out.bin", &written), truth + 5, MIB) == 0);
}

static void statistics_count_every_transfer_as_posix(void) {
    struct {
        CUfileStatsLevel3_t level3;
        char after[256];
    } room;
    CUfileStatsLevel1_t* basic = &room.level3.detailed.basic;
    CUfileBatchHandle_t batch;
    memset(&room, POISON, sizeof room);
    OK(cuFileSetStatsLevel(3));
    FAILS(cuFileGetStatsL3(&room.level3), CU_FILE_DRIVER_NOT_INITIALIZED);
    OK(cuFileDriverOpen());
    OK(cuFileStatsStart());
    CUfileHandle_t file = registered(path, O_RDONLY);
    char* to = allocate(MIB);
    OK(cuFileBufRegister(to, MIB, 0));
    for (int i = 0; i < 3; i++) EXPECT(cuFileRead(file, to, MIB, 0, 0) == MIB);
    EXPECT(cuFileWrite(registered("out.bin", O_WRONLY | O_CREAT), to, 10, 0, 0) == 10 && cuFileWrite(file, to, 1, 0, 0) < 0);
    CUfileIOParams_t entries[] = {entry(file, CUFILE_READ, to, 7, 0, 0, 0), entry(file, CUFILE_READ, to, 7, 0, 7, 1)};
    OK(cuFileBatchIOSetUp(&batch, 2));
    OK(cuFileBatchIOSubmit(batch, 2, entries, 0));
    collect(batch, 2, (CUfileIOEvents_t[2]){0});
    OK(cuFileStatsStop());
    EXPECT(cuFileRead(file, to, MIB, 0, 0) == MIB);
    OK(cuFileGetStatsL3(&room.level3));
    EXPECT(room.after[0] == (char)POISON && room.level3.per_gpu_stats[15].reg_bytes == 0);
    EXPECT(basic->read_ops.ok == 3 && basic->read_bytes == 3 * MIB && basic->read_bw_bytes_per_sec > 0);
    EXPECT(basic->write_ops.ok == 1 && basic->write_ops.err == 1 && basic->write_bytes == 10);
    EXPECT(basic->hdl_register_ops.ok == 2 && basic->buf_register_ops.ok == 1 && basic->batch_setup_ops.ok == 1);
    EXPECT(basic->batch_posix_processed_ops.ok == 2 && basic->batch_total_submit_ops.ok == 1);
    EXPECT(basic->batch_read_bytes == 14 && basic->last_batch_read_bytes == 14);
    EXPECT(basic->batch_nvfs_submit_ops.ok == 0 && basic->batch_p2p_submit_ops.ok == 0);
    EXPECT(room.level3.detailed.read_size_kb_hist[9] == 3 && room.level3.detailed.write_size_kb_hist[0] == 1);
    EXPECT(room.level3.num_gpus == (cuda != NULL));
    if (cuda) {
        const CUfilePerGpuStats_t* gpu = room.level3.per_gpu_stats;
        CUuuid uuid;
        CUDA(cuDeviceGetUuid, &uuid, 0);
        EXPECT(memcmp(gpu->uuid, uuid.bytes, 16) == 0 && gpu->read_bytes == 3 * MIB && gpu->reg_bytes == MIB);
        EXPECT(gpu->n_total_reads == 3 && gpu->n_posix_reads == 3 && gpu->n_posix_writes == 1 && gpu->n_writes_err == 1);
        EXPECT(gpu->n_nvfs_reads + gpu->n_p2p_reads + gpu->n_nvfs_writes + gpu->n_p2p_writes == 0);
    }
    OK(cuFileStatsReset());
    OK(cuFileGetStatsL1(basic));
    EXPECT(basic->read_ops.ok == 0);
    OK(cuFileSetStatsLevel(1));
    FAILS(cuFileGetStatsL2(&room.level3.detailed), CU_FILE_INVALID_VALUE);
}

static CUfileHandle_t shared_file;
static char* shared_memory;
static atomic_size_t next_offset;

static void* read_some(void* unused) {
    for (size_t at; (at = atomic_fetch_add(&next_offset, MIB / 4)) < len;)
        EXPECT(cuFileRead(shared_file, shared_memory + at, len - at < MIB / 4 ? len - at : MIB / 4, at, 0) > 0);
    return unused;
}

static void threads_share_a_handle(void) {
    pthread_t threads[8];
    shared_file = registered(path, O_RDONLY), shared_memory = allocate(len);
    for (int i = 0; i < 8; i++) EXPECT(pthread_create(threads + i, NULL, read_some, NULL) == 0);
    for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
    EXPECT(holds(shared_memory, truth, len));
}

static atomic_int has_forked;

static void* read_until_forked(void* file) {
    char page[4096];
    while (!has_forked) EXPECT(cuFileRead(file, page, sizeof page, 0, 0) == sizeof page);
    return NULL;
}

/* A child cannot use CUDA, so this has only the host's memory. */
static void a_child_that_is_forked_amid_calls_can_make_its_own(void) {
    pthread_t threads[3];
    CUfileHandle_t file = registered(path, O_RDONLY);
    for (int i = 0; i < 3; i++) EXPECT(pthread_create(threads + i, NULL, read_until_forked, file) == 0);
    for (int i = 0, status; i < (cuda ? 0 : 500); i++) {
        char page[4096];
        if (fork() == 0) alarm(20), _exit(cuFileRead(registered(path, O_RDONLY), page, sizeof page, 0, 0) != sizeof page);
        EXPECT(wait(&status) > 0 && status == 0);
    }
    has_forked = 1;
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
}

int main(int count, char** words) {
    path = words[2], truth = contents(path, &len);
    if (count > 3) {
        CUcontext context;
        EXPECT((cuda = dlopen("libcuda.so.1", RTLD_NOW)));
        CUDA(cuInit, 0);
        CUDA(cuDevicePrimaryCtxRetain, &context, 0);
        CUDA(cuCtxSetCurrent, context);
    }
    CASE(the_driver_counts_its_users);
    CASE(parameters_are_set_before_opening_and_read_back);
    CASE(reads_take_any_alignment_and_end_short);
    CASE(writes_land_where_they_are_told);
    CASE(wrong_calls_get_cufiles_errors);
    CASE(a_deregistered_handle_reads_nothing);
    CASE(vectors_follow_one_another_in_the_file);
    CASE(batches_give_each_entry_its_own_count);
    CASE(a_batch_refuses_too_much_and_can_be_cancelled);
    CASE(calls_on_the_null_stream_block);
    CASE(stream_calls_read_their_arguments_at_their_turn);
    CASE(a_stream_write_does_not_store_what_a_failed_read_left);
    CASE(blocking_calls_do_not_wait_for_the_default_stream);
    CASE(statistics_count_every_transfer_as_posix);
    CASE(threads_share_a_handle);
    CASE(a_child_that_is_forked_amid_calls_can_make_its_own);
    return 2;
}
