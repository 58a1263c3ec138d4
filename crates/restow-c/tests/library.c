/* The C library on a driver, real or stand-in. Given a path, it also writes a journal there.
 *
 * The stand-in runs work as late as it can, and faults on memory that has been unmapped. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "restow.h"

#define CHECK(holds) check(holds, __LINE__, #holds)
#define OK(call) CHECK((call) == RESTOW_OK)

enum { KIB = 1024, MIB = 1024 * KIB, THREADS = 4, SLOTS = 24 };

/* The driver's functions. Each returns 0 on success. */
static struct {
  int (*retain)(void **context, int device);
  int (*push)(void *context);
  int (*create_stream)(void **stream, unsigned flags);
  int (*destroy_stream)(void *stream);
  int (*synchronize)(void *stream);
  int (*begin_capture)(void *stream, unsigned mode);
  int (*end_capture)(void *stream, void **graph);
  int (*fill)(void *target, unsigned char byte, size_t size, void *stream);
  int (*copy)(void *target, const void *source, size_t size, void *stream);
  int (*allocate_pinned)(void **pointer, size_t size, unsigned flags);
  /* Only the stand-in has this. */
  void (*fail)(const char *function, unsigned after, unsigned error);
} driver;
static void *context;

static void check(int holds, int line, const char *text) {
  if (!holds) {
    (void)fprintf(stderr, "line %d: %s\nlast error: %s\n", line, text, restow_last_error());
    abort();
  }
}

static void open_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(library != NULL);
  *(void **)&driver.retain = dlsym(library, "cuDevicePrimaryCtxRetain");
  *(void **)&driver.push = dlsym(library, "cuCtxPushCurrent_v2");
  *(void **)&driver.create_stream = dlsym(library, "cuStreamCreate");
  *(void **)&driver.destroy_stream = dlsym(library, "cuStreamDestroy_v2");
  *(void **)&driver.synchronize = dlsym(library, "cuStreamSynchronize");
  *(void **)&driver.begin_capture = dlsym(library, "cuStreamBeginCapture_v2");
  *(void **)&driver.end_capture = dlsym(library, "cuStreamEndCapture");
  *(void **)&driver.fill = dlsym(library, "cuMemsetD8Async");
  *(void **)&driver.copy = dlsym(library, "cuMemcpyAsync");
  *(void **)&driver.allocate_pinned = dlsym(library, "cuMemHostAlloc");
  *(void **)&driver.fail = dlsym(library, "stand_in_fail");
  OK(restow_set_budget(0, RESTOW_NO_LIMIT));
  CHECK(driver.retain(&context, 0) == 0 && driver.push(context) == 0);
}

static size_t mib(size_t count) { return count * MIB; }

static void *new_stream(void) {
  void *stream = NULL;
  CHECK(driver.create_stream(&stream, 1) == 0);
  return stream;
}

static unsigned char *pinned(size_t size) {
  void *bytes = NULL;
  CHECK(driver.allocate_pinned(&bytes, size, 0) == 0);
  return bytes;
}

static struct restow_statistics statistics(void) {
  struct restow_statistics read;
  OK(restow_read_statistics(0, &read));
  return read;
}

static unsigned char *filled(void *stream, size_t size, unsigned char byte) {
  void *pointer = NULL;
  OK(restow_allocate(0, stream, size, &pointer));
  CHECK((uintptr_t)pointer % 512 == 0 && driver.fill(pointer, byte, size, stream) == 0);
  return pointer;
}

static int is_all(const unsigned char *bytes, size_t size, unsigned char byte) {
  return bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static int holds(void *stream, const void *pointer, size_t size, unsigned char byte) {
  unsigned char *bytes = pinned(size);
  CHECK(driver.copy(bytes, pointer, size, stream) == 0 && driver.synchronize(stream) == 0);
  return is_all(bytes, size, byte);
}

static void end_with_nothing_held(void) {
  OK(restow_set_budget(0, RESTOW_NO_LIMIT));
  OK(restow_trim(0));
  CHECK(statistics().allocations.now == 0 && statistics().reserved_bytes.now == 0);
  OK(restow_reset_peaks(0));
}

static void bad_arguments_are_errors(void) {
  unsigned char *live = filled(NULL, 1000, 1);
  void *pointer = live;
  int device = -1;
  size_t size = 0;
  OK(restow_find(live, &device, &size));
  CHECK(device == 0 && size == 1024 && statistics().requested_bytes.now == 1000);
  CHECK(restow_free(live + 512) == RESTOW_BAD_POINTER);
  CHECK(strstr(restow_last_error(), "restow: ") != NULL);
  CHECK(restow_forget_stream(0, NULL) == RESTOW_INVALID);
  OK(restow_free(live));
  CHECK(restow_free(live) == RESTOW_BAD_POINTER);
  CHECK(restow_note_use(live, 0, NULL) == RESTOW_BAD_POINTER);
  OK(restow_allocate(0, NULL, 0, &pointer));
  CHECK(pointer == NULL);
  OK(restow_free(NULL));
  CHECK(restow_allocate(0, NULL, 1, NULL) == RESTOW_INVALID);
  CHECK(restow_allocate(-1, NULL, 1, &pointer) == RESTOW_INVALID);
  CHECK(restow_allocate(63, NULL, 1, &pointer) == RESTOW_INVALID);
  CHECK(restow_allocate(0, NULL, SIZE_MAX, &pointer) == RESTOW_OUT_OF_MEMORY);
  CHECK(restow_record(0, "/no/such/folder/journal") == RESTOW_WRITE_FAILED);
}

static void holes_are_stitched_within_the_budget(void) {
  unsigned char *blocks[8];
  void *refused = NULL;
  OK(restow_set_budget(0, mib(32)));
  for (int index = 0; index < 8; index++) {
    blocks[index] = filled(NULL, mib(4), (unsigned char)index);
  }
  for (int index = 0; index < 8; index += 2) {
    OK(restow_free(blocks[index]));
  }
  unsigned char *stitched = filled(NULL, mib(16), 9);
  CHECK(restow_allocate(0, NULL, 1, &refused) == RESTOW_OUT_OF_MEMORY);
  CHECK(strstr(restow_last_error(), "of a budget of 32") != NULL);
  for (int index = 1; index < 8; index += 2) {
    CHECK(holds(NULL, blocks[index], mib(4), (unsigned char)index));
    OK(restow_free(blocks[index]));
  }
  OK(restow_trim(0));
  CHECK(statistics().reserved_bytes.now == mib(16) && statistics().reserved_bytes.peak == mib(32));
  CHECK(holds(NULL, stitched, mib(16), 9));
  /* Trimming must wait for this work before it unmaps. */
  CHECK(driver.fill(stitched, 0, mib(16), NULL) == 0);
  OK(restow_free(stitched));
}

static void memory_is_not_reused_under_another_streams_work(void) {
  for (int round = 0; round < 4; round++) {
    const int is_noted = round % 2;
    const size_t size = round < 2 ? mib(8) : mib(1);
    void *reader = new_stream();
    void *writer = new_stream();
    void *owner = is_noted ? writer : reader;
    unsigned char *read = pinned(size);
    OK(restow_set_budget(0, size < mib(2) ? mib(2) : size));
    unsigned char *first = filled(owner, size, 1);
    CHECK(driver.synchronize(owner) == 0 && driver.copy(read, first, size, reader) == 0);
    OK(restow_note_use(first, 0, reader));
    OK(restow_free(first));
    unsigned char *second = filled(writer, size, 2);
    CHECK(driver.synchronize(writer) == 0 && driver.synchronize(reader) == 0);
    CHECK(is_all(read, size, 1));
    OK(restow_free(second));
    OK(restow_forget_stream(0, reader));
    OK(restow_forget_stream(0, writer));
    CHECK(driver.destroy_stream(reader) == 0 && driver.destroy_stream(writer) == 0);
  }
}

static void small_frees_hold_little_back_and_nothing_under_a_budget(void) {
  for (size_t less = 0; less < 64; less++) {
    OK(restow_free(filled(NULL, mib(1) - less * KIB, 1)));
  }
  CHECK(statistics().reserved_bytes.peak <= mib(4));
  OK(restow_trim(0));
  OK(restow_set_budget(0, mib(2)));
  OK(restow_free(filled(NULL, KIB, 1)));
  OK(restow_free(filled(NULL, mib(2), 2)));
}

static void a_capture_is_left_unharmed(void) {
  void *stream = new_stream();
  void *graph = NULL;
  OK(restow_free(filled(stream, mib(4), 1)));
  CHECK(driver.begin_capture(stream, 0) == 0);
  void *pointer = NULL;
  OK(restow_allocate(0, NULL, mib(16), &pointer));
  OK(restow_free(pointer));
  OK(restow_trim(0));
  CHECK(statistics().reserved_bytes.now == mib(4));
  CHECK(driver.end_capture(stream, &graph) == 0);
}

static void a_spike_overflows_to_the_host_and_passes(void) {
  void *refused = NULL;
  OK(restow_set_budget(0, mib(8)));
  OK(restow_set_overflow(0, mib(16)));
  unsigned char *first = filled(NULL, mib(8), 1);
  unsigned char *spike = filled(NULL, mib(12), 2);
  CHECK(statistics().overflow_bytes.now == mib(12) && holds(NULL, spike, mib(12), 2));
  CHECK(restow_allocate(0, NULL, mib(8), &refused) == RESTOW_OUT_OF_MEMORY);
  CHECK(strstr(restow_last_error(), "overflow") != NULL);
  OK(restow_free(first));
  OK(restow_free(spike));
  unsigned char *after = filled(NULL, mib(8), 3);
  CHECK(statistics().overflow_bytes.now == 0);
  OK(restow_free(after));
  OK(restow_set_overflow(0, 0));
}

/* Reads the last bytes of each allocation before it is freed, and waits only at the end. */
static void *churn(void *seed) {
  enum { ROUNDS = 400, SAMPLE = 64 };
  unsigned random = *(unsigned *)seed;
  CHECK(driver.push(context) == 0);
  void *stream = new_stream();
  unsigned char *samples = pinned((size_t)ROUNDS * SAMPLE);
  struct {
    unsigned char *pointer;
    size_t size, round;
  } slots[SLOTS] = {0};
  for (size_t round = 0; round < ROUNDS + SLOTS; round++) {
    random = random * 1664525 + 1013904223;
    size_t slot = round < ROUNDS ? (random >> 8U) % SLOTS : round - ROUNDS;
    if (slots[slot].pointer != NULL) {
      unsigned char *end = slots[slot].pointer + slots[slot].size - SAMPLE;
      CHECK(driver.copy(samples + slots[slot].round * SAMPLE, end, SAMPLE, stream) == 0);
      OK(restow_free(slots[slot].pointer));
    }
    if (round < ROUNDS) {
      slots[slot].size = KIB + ((random >> 9U) >> (random >> 28U) % 8);
      slots[slot].round = round;
      slots[slot].pointer = filled(stream, slots[slot].size, (unsigned char)round);
    }
  }
  CHECK(driver.synchronize(stream) == 0);
  for (size_t round = 0; round < ROUNDS; round++) {
    CHECK(is_all(samples + round * SAMPLE, SAMPLE, (unsigned char)round));
  }
  return NULL;
}

static void threads_keep_their_bytes(void) {
  pthread_t threads[THREADS];
  unsigned seeds[THREADS];
  for (unsigned index = 0; index < THREADS; index++) {
    seeds[index] = index;
    CHECK(pthread_create(&threads[index], NULL, churn, &seeds[index]) == 0);
  }
  for (unsigned index = 0; index < THREADS; index++) {
    CHECK(pthread_join(threads[index], NULL) == 0);
  }
}

/* The stand-in's device 1 has no virtual memory, and its device 2 has. */
static void each_device_has_its_own_manager(void) {
  void *far = NULL;
  int device = 0;
  size_t size = 0;
  CHECK(restow_allocate(1, NULL, 1, &far) == RESTOW_UNSUPPORTED);
  CHECK(strstr(restow_last_error(), "virtual memory") != NULL);
  OK(restow_allocate(2, NULL, mib(1), &far));
  unsigned char *near = filled(NULL, mib(2), 1);
  OK(restow_allow_peer(0, 2));
  OK(restow_note_use(near, 2, NULL));
  OK(restow_find(far, &device, &size));
  CHECK(device == 2 && statistics().allocated_bytes.now == mib(2));
  OK(restow_free(near));
  OK(restow_free(far));
}

static void a_failing_driver_loses_nothing(void) {
  enum { UNKNOWN_ERROR = 999 };
  const char *functions[] = {"cuMemCreate", "cuMemMap", "cuMemSetAccess"};
  unsigned char *kept = filled(NULL, mib(2), 1);
  for (size_t index = 0; index < 3; index++) {
    void *pointer = NULL;
    driver.fail(functions[index], 1, UNKNOWN_ERROR);
    CHECK(restow_allocate(0, NULL, mib(8), &pointer) == RESTOW_DRIVER_FAILED);
    OK(restow_free(filled(NULL, mib(8), 2)));
    OK(restow_trim(0));
  }
  CHECK(holds(NULL, kept, mib(2), 1));
  OK(restow_free(kept));
}

int main(int count, char **arguments) {
  void (*const tests[])(void) = {
      bad_arguments_are_errors,
      holes_are_stitched_within_the_budget,
      memory_is_not_reused_under_another_streams_work,
      small_frees_hold_little_back_and_nothing_under_a_budget,
      a_capture_is_left_unharmed,
      a_spike_overflows_to_the_host_and_passes,
      threads_keep_their_bytes,
      /* These two need the stand-in. */
      each_device_has_its_own_manager,
      a_failing_driver_loses_nothing,
  };
  open_driver();
  size_t runnable = sizeof tests / sizeof *tests - (driver.fail == NULL ? 2 : 0);
  for (size_t index = 0; index < runnable; index++) {
    tests[index]();
    end_with_nothing_held();
  }
  if (count > 1) {
    OK(restow_record(0, arguments[1]));
    holes_are_stitched_within_the_budget();
    OK(restow_record(0, NULL));
  }
  printf("%zu tests of the C library passed\n", runnable);
  return 0;
}
