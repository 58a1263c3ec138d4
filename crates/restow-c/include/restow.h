/* CUDA memory at addresses that never change, with little more held than is live.
 *
 * There is one manager a device, in its primary context, made on first use. Any thread may call any
 * function. A `device` is the CUDA ordinal. A `stream` is a `cudaStream_t` or `CUstream` of that
 * device, or NULL for its default stream; the per-thread default stream is refused. */
#ifndef RESTOW_H
#define RESTOW_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Any status but RESTOW_OK comes with a message: see restow_last_error. */
enum restow_status {
  RESTOW_OK = 0,
  RESTOW_OUT_OF_MEMORY = 1, /* Nothing is lost, and a later request may succeed. */
  RESTOW_BAD_POINTER = 2,   /* It is not the start of a live allocation of restow's. */
  RESTOW_INVALID = 3,       /* Another argument is wrong. */
  RESTOW_UNSUPPORTED = 4,   /* There is no driver, or it lacks virtual memory. */
  RESTOW_DRIVER_FAILED = 5,
  RESTOW_WRITE_FAILED = 6, /* The journal could not be written. */
  RESTOW_INTERNAL = 7      /* A fault of restow's own. The device's later calls give it too. */
};

#define RESTOW_NO_LIMIT UINT64_MAX

struct restow_counter {
  uint64_t now;
  uint64_t peak;  /* Since restow_reset_peaks. */
  uint64_t total; /* The sum of all that was ever added. */
};

struct restow_statistics {
  struct restow_counter allocations;
  struct restow_counter requested_bytes;
  struct restow_counter allocated_bytes; /* Each request, rounded up to 512. */
  struct restow_counter reserved_bytes;  /* Device memory held from the driver. */
  struct restow_counter overflow_bytes;  /* The part of allocated_bytes that lies on the host. */
  uint64_t driver_allocations;
  uint64_t driver_mappings;
  uint64_t retries; /* Requests that fell back on waiting for the device. */
};

/* Allocates for work on `stream`, at a multiple of 512. Size 0 gives NULL. It waits for the device
 * only where it would otherwise fail. */
enum restow_status restow_allocate(int device, void *stream, size_t size, void **pointer);

/* Frees an allocation, or ignores NULL. Never waits. Its own stream may be given the memory at once,
 * and others once the work launched on it so far has finished. Keep what a CUDA graph uses for as
 * long as the graph is launched. */
enum restow_status restow_free(void *pointer);

/* Notes that another stream, of any device, uses an allocation. Once that is freed, nobody is given
 * its memory before the work then on that stream has finished. */
enum restow_status restow_note_use(void *pointer, int device, void *stream);

/* Call it before destroying a stream that restow has been given. It is RESTOW_INVALID while the
 * stream has or uses a live allocation, or is capturing. Without it, later calls on any stream may hand
 * the destroyed one to the driver, and fail for good. */
enum restow_status restow_forget_stream(int device, void *stream);

/* The device and the rounded size of an allocation. */
enum restow_status restow_find(void *pointer, int *device, size_t *size);

/* Waits for the work on freed memory, and returns to the driver all that holds no allocation. */
enum restow_status restow_trim(int device);

/* Caps reserved_bytes. If more is held, what is idle goes back now. Live allocations stay even if
 * they are over the cap, and nothing grows until they fit. What they leave is reused, and goes back at
 * restow_trim.
 *
 * Holes within a piece of 2 to 16 MiB cannot be joined, so no margin is promised. Recorded PyTorch
 * workloads need 5% over their live bytes. Many scattered survivors of a few MiB can need far more. */
enum restow_status restow_set_budget(int device, uint64_t bytes);

/* Lets requests that the device or the budget has no room for take up to this much host memory,
 * which kernels reach far more slowly. The first to do so prints a warning. The default is 0. */
enum restow_status restow_set_overflow(int device, uint64_t bytes);

/* Lets kernels of `peer` use the allocations of `device`, present and future. */
enum restow_status restow_allow_peer(int device, int peer);

/* All zeros for a device that has not been used, on which it makes no context. */
enum restow_status restow_read_statistics(int device, struct restow_statistics *statistics);

enum restow_status restow_reset_peaks(int device);

/* Finishes the device's journal, if it has one, and begins another unless `path` is NULL. `restow map`
 * reads them. Overflow is left out. */
enum restow_status restow_record(int device, const char *path);

/* The message of this thread's last failure, good until its next. */
const char *restow_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
