/* libgpusluice: storage to and from GPU memory for C and C++ hosts, with a receipt of the route.
 *
 * Objects are opaque, options are text, and no function or number here ever changes, so a program keeps working with
 * every later release. Any thread may use any object; only closing or freeing it must not overlap its other calls.
 * Results through pointers are set to NULL or 0 on failure, except for the receipt of an excluded call. */
#ifndef GPUSLUICE_H
#define GPUSLUICE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

/* Later releases may add values: treat any that you do not know as a failure. */
typedef int gpusluice_status;
enum {
    GPUSLUICE_OK = 0,
    GPUSLUICE_INVALID = 1,           /* the arguments cannot be right */
    GPUSLUICE_IO = 2,                /* the system refused; see gpusluice_last_errno */
    GPUSLUICE_PAST_END = 3,          /* the range is not all inside the file */
    GPUSLUICE_ROUTE_UNAVAILABLE = 4, /* the route that was named cannot carry the call */
    GPUSLUICE_CHANGED = 5,           /* the file changed while it was relied on */
    GPUSLUICE_TIMED_OUT = 6,         /* nothing moved for the length of the deadline */
    GPUSLUICE_DEVICE_FAILED = 7,     /* the GPU or its driver failed, or there is none */
    GPUSLUICE_EXCLUDED = 8,          /* the policy excluded the run; the call still gives its receipt */
    GPUSLUICE_FAILED = 9             /* any other failure */
};

/* What this thread's last failed call said. The text lasts until its next failure. */
const char* gpusluice_last_error(void);
/* The system's errno for that failure, or 0. */
int gpusluice_last_errno(void);

/* Such as "0.1.0". */
const char* gpusluice_version(void);

/* ---- Receipts ---- */

/* Wherever a call gives a receipt, pass NULL to do without. One that you take, you free. */
typedef struct gpusluice_receipt gpusluice_receipt;

uint64_t gpusluice_receipt_bytes(const gpusluice_receipt* receipt);
double gpusluice_receipt_seconds(const gpusluice_receipt* receipt);
/* The bytes that took `route`, such as "mapped" or "nvfs". */
gpusluice_status gpusluice_receipt_bytes_by(const gpusluice_receipt* receipt, const char* route, uint64_t* bytes);
/* These texts last until the receipt is freed. */
const char* gpusluice_receipt_outcome(const gpusluice_receipt* receipt); /* "accept", "flag" or "exclude" */
const char* gpusluice_receipt_json(const gpusluice_receipt* receipt);    /* all of it, on one line */
const char* gpusluice_receipt_text(const gpusluice_receipt* receipt);    /* a short table */
void gpusluice_receipt_free(gpusluice_receipt* receipt);

/* ---- File: transfers that the host asks for ---- */

typedef struct gpusluice_file gpusluice_file;
typedef struct gpusluice_job gpusluice_job;

/* In bytes, at any alignment. */
typedef struct gpusluice_range {
    uint64_t file_offset;
    uint64_t buffer_offset;
    uint64_t len;
} gpusluice_range;

/* `mode` is "r", "r+", "w" or "x". `options` is NULL, or "name=value" texts that end with a NULL:
 * route, policy, pinned, staging, threads, deadline. */
gpusluice_status gpusluice_file_open(const char* path, const char* mode, const char* const* options,
                                     gpusluice_file** file);
gpusluice_status gpusluice_file_size(const gpusluice_file* file, uint64_t* size);

/* A buffer is device or host memory. For device memory these first wait for the default stream. */

/* Fills the buffer, or fails with GPUSLUICE_PAST_END and leaves it alone. */
gpusluice_status gpusluice_file_read(gpusluice_file* file, void* buffer, size_t len, uint64_t offset,
                                     gpusluice_receipt** receipt);
/* Stops at the end of the file; `count` says how many bytes came. */
gpusluice_status gpusluice_file_read_up_to(gpusluice_file* file, void* buffer, size_t len, uint64_t offset,
                                           uint64_t* count, gpusluice_receipt** receipt);
gpusluice_status gpusluice_file_write(gpusluice_file* file, const void* buffer, size_t len, uint64_t offset,
                                      gpusluice_receipt** receipt);
/* No two ranges may write the same byte. */
gpusluice_status gpusluice_file_read_ranges(gpusluice_file* file, void* buffer, size_t len,
                                            const gpusluice_range* ranges, size_t count, gpusluice_receipt** receipt);
gpusluice_status gpusluice_file_write_ranges(gpusluice_file* file, const void* buffer, size_t len,
                                             const gpusluice_range* ranges, size_t count, gpusluice_receipt** receipt);

/* The same in the order of `stream`, a cudaStream_t or CUstream (NULL is the default stream). They wait only for
 * background jobs on the same bytes, and copy `ranges`; the buffer must last until the job has ended. A job that fails
 * still lets its stream go on. `job` may be NULL: then sync or close reports the failure. */
gpusluice_status gpusluice_file_read_async(gpusluice_file* file, void* buffer, size_t len, uint64_t offset,
                                           void* stream, gpusluice_job** job);
gpusluice_status gpusluice_file_write_async(gpusluice_file* file, const void* buffer, size_t len, uint64_t offset,
                                            void* stream, gpusluice_job** job);
gpusluice_status gpusluice_file_read_ranges_async(gpusluice_file* file, void* buffer, size_t len,
                                                  const gpusluice_range* ranges, size_t count, void* stream,
                                                  gpusluice_job** job);
gpusluice_status gpusluice_file_write_ranges_async(gpusluice_file* file, const void* buffer, size_t len,
                                                   const gpusluice_range* ranges, size_t count, void* stream,
                                                   gpusluice_job** job);

/* Waits for the file's jobs, and makes every write so far durable. */
gpusluice_status gpusluice_file_sync(gpusluice_file* file);
/* Unpins the file's pages, which waits for running kernels. */
gpusluice_status gpusluice_file_release(gpusluice_file* file);
/* Waits for its jobs, reports the first failure that nobody has seen, and frees the file either way. NULL is allowed. */
gpusluice_status gpusluice_file_close(gpusluice_file* file);

/* 1 once it has ended, well or not. */
int gpusluice_job_done(const gpusluice_job* job);
/* Waits for its end. It may be asked again. */
gpusluice_status gpusluice_job_wait(const gpusluice_job* job, gpusluice_receipt** receipt);
/* The job itself goes on. */
void gpusluice_job_free(gpusluice_job* job);

/* ---- Many files in one call, with every drive busy at once ---- */

/* One of `path` and `file` is NULL. A write replaces all of a file that is given by its path, so `offset` is then 0. */
typedef struct gpusluice_entry {
    const char* path;
    gpusluice_file* file;
    void* buffer;
    size_t len;
    uint64_t offset;
} gpusluice_entry;

/* `options` are those of gpusluice_file_open, and apply to the paths. The error of a bad entry names its file. */
gpusluice_status gpusluice_read_many(const gpusluice_entry* entries, size_t count, const char* const* options,
                                     gpusluice_receipt** receipt);
gpusluice_status gpusluice_write_many(const gpusluice_entry* entries, size_t count, const char* const* options,
                                      gpusluice_receipt** receipt);

/* The same in the background. They return at once, having copied `entries`. The job starts after the work that is on
 * `stream` now, and holds no stream: wait for it before using the buffers. `job` may be NULL. */
gpusluice_status gpusluice_read_many_background(const gpusluice_entry* entries, size_t count,
                                                const char* const* options, void* stream, gpusluice_job** job);
gpusluice_status gpusluice_write_many_background(const gpusluice_entry* entries, size_t count,
                                                 const char* const* options, void* stream, gpusluice_job** job);

/* What the header of a .npy file says. */
typedef struct gpusluice_array {
    const char* dtype; /* numpy's name, such as "float32" */
    const uint64_t* shape;
    size_t dimensions;
    int fortran_order;
    size_t len; /* in bytes */
} gpusluice_array;

/* Gives `array->len` bytes of device or host memory for file number `index`, or NULL to fail the load. `array` lasts
 * until it returns. The memory stays the caller's, also after a failure. */
typedef void* (*gpusluice_allocator)(size_t index, const gpusluice_array* array, void* context);

/* Checks every header, calls `allocate` for each file in turn, and then reads all the arrays. */
gpusluice_status gpusluice_load_npy(const char* const* paths, size_t count, const char* const* options,
                                    gpusluice_allocator allocate, void* context, gpusluice_receipt** receipt);

/* ---- Volume: storage that kernels reach through <gpusluice/volume.cuh> ---- */

typedef struct gpusluice_volume gpusluice_volume;

/* One file, or several striped. `mode` is "r" or "r+". The options are device, route, policy, cache, line, pinned,
 * stripe, block, queues, queue_depth, threads, deadline. */
gpusluice_status gpusluice_volume_open(const char* const* paths, size_t count, const char* mode,
                                       const char* const* options, gpusluice_volume** volume);
/* What a kernel takes as its gpusluice::Volume. After close it answers Status::Closed. */
uint64_t gpusluice_volume_handle(const gpusluice_volume* volume);
uint64_t gpusluice_volume_size(const gpusluice_volume* volume);

/* These wait for the whole device first. */

/* The first failure of any kernel, or a change to the files from outside. It stays until invalidate. */
gpusluice_status gpusluice_volume_check(gpusluice_volume* volume);
/* Makes every write durable. */
gpusluice_status gpusluice_volume_flush(gpusluice_volume* volume);
/* Flushes, and starts afresh from the files as they are now. The handle stays the same. */
gpusluice_status gpusluice_volume_invalidate(gpusluice_volume* volume);
/* Everything since it was opened. */
gpusluice_status gpusluice_volume_receipt(gpusluice_volume* volume, gpusluice_receipt** receipt);
/* Flushes, reports the first failure, and frees the volume either way. NULL is allowed. */
gpusluice_status gpusluice_volume_close(gpusluice_volume* volume);

/* Makes waiting kernels give up with Status::Aborted. It returns at once. */
void gpusluice_volume_abort(gpusluice_volume* volume);

#ifdef __cplusplus
}

namespace gpusluice {

struct Volume;

// The handle as a kernel's argument: `walk<<<blocks, threads>>>(gpusluice::handle_of(volume))`.
// A template, so that only its callers need <gpusluice/volume.cuh>.
template <class Handle = Volume>
Handle handle_of(const gpusluice_volume* volume) {
    return Handle{reinterpret_cast<decltype(Handle::state)>(gpusluice_volume_handle(volume))};
}

}  // namespace gpusluice
#endif

#endif
