// A test double of libcufile over host memory, with the real one's faults on request.
//
//   cc -shared -fPIC -DVERSION=1150 double.c -o libcufile.so.0    statistics from 1150; their later layout from 1190
//
//   DOUBLE_ROUTES   a letter for each operation, repeated: n nvfs, p p2pdma, x posix, - not counted; by default x
//   DOUBLE_JOURNAL  a file that gets a line for each notable call
//   DOUBLE_FAULT    open-hangs, open-aborts, open-fails, open-closes-input, file=CODE, transfer=RESULT,ERRNO, short,
//                   split (4 operations a call), no-pinning, no-batch, batch-sticks, slow-monitor
//
// Like the real one, it logs into the working folder, and a staged batch of over 64 entries never ends. It also crashes
// at exit if its statistics are still on, when they are stopped while its monitor publishes them, and when they are
// switched on under CUFILE_SKIP_TOPOLOGY_DETECTION.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <time.h>
#include <unistd.h>

typedef struct { int code, cuda; } Status;
typedef struct { int kind; union { int fd; void *other; } handle; const void *operations; } Descriptor;
typedef struct { int mode; void *base; off_t file_offset, buffer_offset; size_t size; void *file; int opcode; void *cookie; } Entry;
typedef struct { void *cookie; int status; size_t result; } Event;
typedef struct { unsigned size, ready; Event events[256]; } Batch;
typedef struct { uint64_t ok, err; } Pair;
typedef struct { uint64_t bytes, rates[3], total, p2p, nvfs, posix; } Side;

static struct {
    Pair plain[6];
    uint64_t figures[10];
    Pair batch[5], enqueued, posix_enqueued, processed, posix_processed, nvfs, p2p, aio, iouring, mixed, submitted;
    uint64_t batch_figures[12];
#if VERSION >= 1190
    uint64_t vectored[14];
#endif
    uint64_t histograms[64];
    uint32_t gpus;
    struct { char uuid[16]; Side reads; uint64_t more_reads[5]; Side writes; uint64_t more[8]; } gpu[16];
} stats = {.gpus = 2, .gpu = {{.uuid = "another GPU"}}};
_Static_assert(sizeof stats == (VERSION >= 1190 ? 5112 : 5000), "the size of level 3");

static const Status OK;
static _Atomic int users, level, counting, publishing;
static unsigned long turn;
static char *registered;
static size_t registered_bytes;
static FILE *log_file;

#define ADD(counter, amount) __atomic_fetch_add(&(counter), amount, __ATOMIC_SEQ_CST)

static const char *setting(const char *name, const char *otherwise) { return getenv(name) ?: otherwise; }
static const char *fault(void) { return setting("DOUBLE_FAULT", ""); }
static int has(const char *name) { return !strcmp(fault(), name); }

static void note(const char *line) {
    FILE *journal = fopen(setting("DOUBLE_JOURNAL", "/dev/null"), "a");
    fprintf(journal, "%s\n", line);
    fclose(journal);
}

static Status complain(int code, const char *message) {
    fprintf(log_file, " 01-01-2026 00:00:00:1 [pid=1 tid=1] ERROR  cufio:1 %s\n", message);
    fflush(log_file);
    return (Status){code, 0};
}

static char next_route(void) {
    const char *routes = setting("DOUBLE_ROUTES", "x");
    return routes[ADD(turn, 1) % strlen(routes)];
}

__attribute__((constructor)) static void loaded(void) { note("load"); }
__attribute__((destructor)) static void unloaded(void) { if (level > 0) raise(SIGSEGV); }

Status cuFileGetVersion(int *version) { *version = VERSION; return OK; }
long cuFileUseCount(void) { return users; }
Status cuFileDriverClose_v2(void) { --users; return OK; }

Status cuFileDriverOpen(void) {
    log_file = log_file ?: fopen(setting("CUFILE_LOGFILE_PATH", "cufile.log"), "a");
    while (has("open-hangs")) pause();
    if (has("open-aborts")) abort();
    if (has("open-closes-input") || has("open-fails")) close(0);
    if (has("open-fails")) return dprintf(1, "initialization failed\n"), complain(5033, "no CUDA here");
    ++users;
    return OK;
}

Status cuFileDriverGetProperties(unsigned *properties) {
    memset(properties, 0, 56);
    properties[12] = 128;
    return OK;
}

Status cuFileHandleRegister(void **file, Descriptor *descriptor) {
    int code;
    if (sscanf(fault(), "file=%d", &code) == 1) return complain(code, "no such volume");
    if (descriptor->kind != 1) return (Status){5022, 0};
    users = users ?: 1;
    *file = (void *)(intptr_t)descriptor->handle.fd;
    return OK;
}

void cuFileHandleDeregister(void *file) { note("deregister file"); }

Status cuFileBufRegister(const void *base, size_t bytes, int flags) {
    if (has("no-pinning") || registered) return (Status){5036, 0};
    registered = (char *)base, registered_bytes = bytes;
    note("register buffer");
    return OK;
}

Status cuFileBufDeregister(const void *base) {
    if (base != registered) return (Status){5024, 0};
    registered = 0;
    note("deregister buffer");
    return OK;
}

// Through a descriptor of its own, since the caller's may be a direct one.
static ssize_t move(void *file, int writes, char *base, size_t size, off_t at, off_t offset) {
    long result;
    int error;
    if (sscanf(fault(), "transfer=%ld,%d", &result, &error) == 2) return errno = error, result;
    if (base == registered ? offset + size > registered_bytes : offset != 0) return -5017;
    if (has("short") && size > 1000) size /= 2;
    char path[40];
    sprintf(path, "/proc/self/fd/%d", (int)(intptr_t)file);
    FILE *own = fopen(path, writes ? "r+" : "r");
    result = writes ? pwrite(fileno(own), base + offset, size, at) : pread(fileno(own), base + offset, size, at);
    fclose(own);
    return result;
}

static ssize_t counted(Side *side, ssize_t bytes) {
    for (int i = 0; bytes > 0 && counting && level == 3 && i < (has("split") ? 4 : 1); ++i) {
        const char route = next_route();
        if (route == '-') continue;
        ADD(side->bytes, i ? 0 : bytes), ADD(side->total, 1);
        ADD(*(route == 'n' ? &side->nvfs : route == 'p' ? &side->p2p : &side->posix), 1);
    }
    // Another GPU is busy meanwhile.
    ADD(stats.gpu[0].reads.total, 1), ADD(stats.gpu[0].reads.nvfs, 1), ADD(stats.gpu[0].reads.bytes, 1 << 30);
    return bytes;
}

ssize_t cuFileRead(void *file, void *base, size_t size, off_t at, off_t offset) {
    return counted(&stats.gpu[1].reads, move(file, 0, base, size, at, offset));
}

ssize_t cuFileWrite(void *file, void *base, size_t size, off_t at, off_t offset) {
    return counted(&stats.gpu[1].writes, move(file, 1, base, size, at, offset));
}

Status cuFileBatchIOSetUp(Batch **batch, unsigned size) {
    if (has("no-batch") || size > 128) return (Status){5030, 0};
    *batch = calloc(1, sizeof(Batch));
    (*batch)->size = size;
    return OK;
}

Status cuFileBatchIOSubmit(Batch *batch, unsigned count, Entry *entries, unsigned flags) {
    const char route = next_route();
    if (batch->ready + count > batch->size) return (Status){5037, 0};
    note("batch");
    if (has("batch-sticks") || (route == 'x' && count > 64)) return OK;
    for (Entry *e = entries; e < entries + count; ++e) {
        const ssize_t result = move(e->file, e->opcode, e->base, e->size, e->file_offset, e->buffer_offset);
        batch->events[batch->ready++] = (Event){e->cookie, result < 0 ? 0x40 : 0x10, result};
    }
    if (counting && route == 'x') ADD(stats.posix_enqueued.ok, count), ADD(stats.posix_processed.ok, count);
    if (counting && (route == 'n' || route == 'p')) ADD((route == 'n' ? &stats.nvfs : &stats.p2p)->ok, 1);
    return OK;
}

// Gives at most 20 events, the last first.
Status cuFileBatchIOGetStatus(Batch *batch, unsigned least, unsigned *count, Event *events, void *timeout) {
    unsigned given = 0;
    while (given < *count && given < 20 && batch->ready) events[given++] = batch->events[--batch->ready];
    *count = given;
    return OK;
}

Status cuFileBatchIOCancel(Batch *batch) { return OK; }
void cuFileBatchIODestroy(Batch *batch) { free(batch); }

// There are no streams without CUDA, so these work at once.
Status cuFileReadAsync(void *file, void *base, size_t *size, off_t *at, off_t *offset, ssize_t *result, void *stream) {
    *result = cuFileRead(file, base, *size, *at, *offset);
    return OK;
}

Status cuFileWriteAsync(void *file, void *base, size_t *size, off_t *at, off_t *offset, ssize_t *result, void *stream) {
    *result = cuFileWrite(file, base, *size, *at, *offset);
    return OK;
}

Status cuFileStreamRegister(void *stream, unsigned flags) { return OK; }
Status cuFileStreamDeregister(void *stream) { return OK; }

#if VERSION >= 1150
// Finds the statistics on just before they go off, and then works for 10 ms.
static void *monitor(void *unused) {
    struct timespec spent = {0};
    while (spent.tv_nsec < 10000000) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
    publishing = 0;
    return unused;
}

Status cuFileGetParameterBool(int which, _Bool *value) {
    *value = 0;
    return OK;
}

Status cuFileSetStatsLevel(int wanted) {
    pthread_t thread;
    if (wanted > 0 && getenv("CUFILE_SKIP_TOPOLOGY_DETECTION")) raise(SIGSEGV);
    if (wanted == 0 && has("slow-monitor")) publishing = 1, pthread_create(&thread, 0, monitor, 0);
    level = wanted;
    return OK;
}

Status cuFileStatsStart(void) { counting = users > 0; return counting ? OK : (Status){5001, 0}; }

Status cuFileStatsStop(void) {
    if (has("slow-monitor") && (level > 0 || publishing)) raise(SIGSEGV);
    counting = 0;
    return OK;
}

Status cuFileGetStatsL3(uint64_t *to) {
    if (!users) return (Status){5001, 0};
    note("statistics");
    memcpy(to, &stats, sizeof stats);
    return OK;
}
#endif
