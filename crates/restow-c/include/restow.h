/* CUDA memory at addresses that never change, with little more held than is live.
 *
 * There is one manager a device, in its primary context, made on first use. Any thread may call any
 * function, and no call holds a lock while it waits for the device. A `device` is the CUDA ordinal. A
 * `stream` is a `cudaStream_t` or `CUstream` of that device, or NULL for its default stream. restow
 * keeps a stream's handle only as a key, so the stream may be destroyed at any time after the call.
 *
 * The child of a fork cannot use CUDA. There, frees do nothing and requests are refused. */
#ifndef RESTOW_H
#define RESTOW_H

#include <stdbool.h>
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

/* Starts to follow the process's stream captures, so that restow never ruins one. It does not start
 * CUDA. The first use of a device does the same, so call this only if that first use may come while a
 * capture is under way. */
void restow_initialize(void);

/* Allocates for work on `stream`, at a multiple of 512. Size 0 gives NULL. It waits for the device
 * only where it would otherwise fail, or for up to 3 seconds to keep a weight from stranding memory.
 * What is allocated while `stream` captures a graph goes to no other stream until the graph is
 * destroyed, even if it is freed. */
enum restow_status restow_allocate(int device, void *stream, size_t size, void **pointer);

/* Frees an allocation, or ignores NULL. Never waits. Its own stream may be given the memory at once.
 * Other streams get it, and the driver gets it back, only after the work that any stream has now.
 * While there is room, they also leave it alone until this thread's next request and its work up to then. */
enum restow_status restow_free(void *pointer);

/* Notes that another stream, of any device, uses an allocation. Once that is freed, not even its own
 * stream is given the memory before the work that any stream has then. */
enum restow_status restow_note_use(void *pointer, int device, void *stream);

/* The same, for a stream that will still exist when the allocation is freed. The allocation's own
 * stream then has to wait for the work of this stream alone. */
enum restow_status restow_note_lasting_use(void *pointer, int device, void *stream);

/* Says that a stream will allocate no more. It is RESTOW_INVALID while the stream has or uses a live
 * allocation. Destroying a stream has the same effect on x86-64 Linux. */
enum restow_status restow_forget_stream(int device, void *stream);

/* The device and the rounded size of an allocation. */
enum restow_status restow_find(void *pointer, int *device, size_t *size);

/* Returns to the driver all that holds no allocation. It waits only if work may still use such memory. */
enum restow_status restow_trim(int device);

/* Caps reserved_bytes. If more is held, what is idle goes back now. Live allocations stay even if
 * they are over the cap, and nothing grows until they fit. What they leave is reused, and goes back at
 * restow_trim. */
enum restow_status restow_set_budget(int device, uint64_t bytes);

/* Lets up to this many live bytes lie in host memory, when the device or the budget has no room for them.
 * RESTOW_NO_LIMIT is what the machine can spare, and the default is 0. Set it before the program
 * instantiates any graph.
 *
 * restow then watches the driver's launches and copies. Once the device is full it prints one line and
 * pages: allocations leave, and come back at the same address before work that names them is launched.
 * A launch may wait for that. Work that reaches an allocation in a way that restow cannot see gets the
 * right bytes or faults. */
enum restow_status restow_set_overflow(int device, uint64_t bytes);

/* Keeps the allocation that `pointer` lies in on the device until it is freed, and the work launched before
 * that has finished. It is for memory that is reached in a way that restow cannot see, such as by a network
 * card or through a table that a kernel wrote. It does not sleep either. Shared allocations are always
 * kept, and those of up to 1 MiB leave only to sleep. */
enum restow_status restow_keep(void *pointer);

/* A framework may say which allocations an operation uses. Every launch of this thread until the
 * matching end then names them too, and all that the thread allocates meanwhile. Operations nest. */
void restow_begin_operation(const void *const *operands, size_t count);
void restow_end_operation(void);

/* Has `tell` called once, when overflow is allowed and a graph is captured, or 7/8 of a device or its
 * budget is in use. Operations need not be reported before then. `tell` must not call restow. */
void restow_on_pressure(void (*tell)(void));

#define RESTOW_ALL_DEVICES (-1)

/* Gives a tag to all that this thread allocates from now on. NULL is no tag. */
void restow_set_tag(const char *tag);

/* This thread's tag, or NULL. The text is good for ever. */
const char *restow_get_tag(void);

/* Waits for the work launched so far, and gives the memory of the allocations with a tag back to the
 * driver, or of all allocations if `tag` is NULL. Their bytes go to the host, unless it `discards` them.
 * Their addresses, and graphs that use those, are good again after restow_wake. With overflow allowed, a
 * launch wakes what it names. Otherwise work that uses an allocation while it sleeps may fault.
 *
 * If the host has no room, it is RESTOW_OUT_OF_MEMORY and the allocations are awake. A tag that was
 * never set is RESTOW_INVALID, as is a call during a capture. */
enum restow_status restow_sleep(int device, const char *tag, bool discards);

/* Returns when the allocations are back on the device, or with overflow allowed, as many as fit. Those
 * that have no tag come back with any tag. After RESTOW_OUT_OF_MEMORY some are still asleep, and it can be
 * called again. */
enum restow_status restow_wake(int device, const char *tag);

/* The host keeps its copies of what has come back, so that bytes that have not changed need not be copied
 * again. This gives that host memory back. */
enum restow_status restow_release_host_copies(int device);

/* Lends memory to a framework's own pool, as cudaMalloc would: any stream may use it at once. It is paged,
 * and sleeps, as a whole. It counts in reserved_bytes alone, and is not listed. */
enum restow_status restow_lend(int device, size_t size, void **pointer);

/* A pool calls this before it hands out the part of a loan at `pointer`. It wakes a loan that sleeps. */
enum restow_status restow_use_loan(void *pointer);

/* Ends a loan. Never waits: the memory is used again only after the work that any stream has now. */
enum restow_status restow_take_back(void *pointer);

struct restow_paging {
  uint64_t host_bytes;    /* What is paged out or asleep now. It counts in overflow_bytes. */
  uint64_t pinned_bytes;  /* The host memory that is held for that. */
  uint64_t spilled_bytes; /* All that has been copied to the host, and all that has been copied back. */
  uint64_t fetched_bytes;
  uint64_t crossed_bytes; /* What those two came to on the link, where some of it was packed. */
  uint64_t packed_bytes;  /* The device memory that holds packed allocations now. */
};

/* All zeros until paging or sleep begins. If the device has faulted since, it prints why paging may be the cause. */
enum restow_status restow_read_paging(int device, struct restow_paging *paging);

/* Lets kernels of `peer` use the allocations of `device`, present and future. It starts no context on
 * `peer`. */
enum restow_status restow_allow_peer(int device, int peer);

/* Every ticket starts with this. */
#define RESTOW_TICKET_START "restow "

/* Gives a ticket, with which another process of the same user can map the allocation or loan that
 * `pointer` lies in, and the pointer's offset in what is mapped. The text is good until this thread's next
 * call. Keep the allocation until the receiver has closed it. Linux only, as are the next two. */
enum restow_status restow_share(void *pointer, const char **ticket, size_t *offset);

/* Maps the memory of a ticket for `device`, while the sender is running. It takes about a millisecond
 * for each piece. Allocations with equal tickets may use one mapping. */
enum restow_status restow_open_shared(int device, const char *ticket, void **base);

/* Waits for the work launched so far, and unmaps what restow_open_shared gave. */
enum restow_status restow_close_shared(void *base);

/* Segments are ranges of addresses that show each byte that restow holds exactly once. A stitched
 * allocation is a segment at its own address, and its bytes are left out where they came from. */
enum restow_range_kind { RESTOW_SEGMENT, RESTOW_ALLOCATION, RESTOW_GAINED, RESTOW_LOST };

struct restow_range {
  enum restow_range_kind kind;
  uint64_t address;
  uint64_t size;
  uint64_t requested; /* Of an allocation only, as is the stream. */
  void *stream;
};

/* Visits each segment and then that segment's live allocations, by rising address. */
enum restow_status restow_list(int device, void (*visit)(void *context, const struct restow_range *),
                               void *context);

/* Visits what the segments have lost since the last call, and then what they have gained. */
enum restow_status restow_list_changes(int device,
                                       void (*visit)(void *context, const struct restow_range *),
                                       void *context);

/* All zeros for a device that has not been used, on which it makes no context. */
enum restow_status restow_read_statistics(int device, struct restow_statistics *statistics);

enum restow_status restow_reset_peaks(int device);

/* Finishes the device's journal, if it has one, and begins another unless `path` is NULL. `restow map`
 * reads them. While overflow is allowed a journal has each launch, but not what is paged, so that
 * `restow fit --spill` can predict the traffic under any budget. */
enum restow_status restow_record(int device, const char *path);

/* The message of this thread's last failure, good until its next. */
const char *restow_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
