#include "rig.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>

struct driver driver;

void check(int holds, const char *file, int line, const char *text) {
  if (!holds) {
    (void)fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, text, restow_last_error());
    abort();
  }
}

void load_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(library != NULL);
  *(void **)&driver.retain = dlsym(library, "cuDevicePrimaryCtxRetain");
  *(void **)&driver.push = dlsym(library, "cuCtxPushCurrent_v2");
  *(void **)&driver.pop = dlsym(library, "cuCtxPopCurrent_v2");
  *(void **)&driver.is_started = dlsym(library, "cuDevicePrimaryCtxGetState");
  *(void **)&driver.create_stream = dlsym(library, "cuStreamCreate");
  *(void **)&driver.create_green_stream = dlsym(library, "cuGreenCtxStreamCreate");
  *(void **)&driver.destroy_stream = dlsym(library, "cuStreamDestroy_v2");
  *(void **)&driver.synchronize = dlsym(library, "cuStreamSynchronize");
  *(void **)&driver.wait_for_value = dlsym(library, "cuStreamWaitValue32_v2");
  *(void **)&driver.begin_capture = dlsym(library, "cuStreamBeginCapture_v2");
  *(void **)&driver.end_capture = dlsym(library, "cuStreamEndCapture");
  *(void **)&driver.instantiate = dlsym(library, "cuGraphInstantiateWithFlags");
  *(void **)&driver.launch_graph = dlsym(library, "cuGraphLaunch");
  *(void **)&driver.destroy_graph = dlsym(library, "cuGraphDestroy");
  *(void **)&driver.destroy_executable = dlsym(library, "cuGraphExecDestroy");
  *(void **)&driver.fill = dlsym(library, "cuMemsetD8Async");
  *(void **)&driver.copy = dlsym(library, "cuMemcpyAsync");
  *(void **)&driver.upload = dlsym(library, "cuMemcpyHtoDAsync_v2");
  *(void **)&driver.allocate_plain = dlsym(library, "cuMemAlloc_v2");
  *(void **)&driver.free_plain = dlsym(library, "cuMemFree_v2");
  *(void **)&driver.allocate_pinned = dlsym(library, "cuMemHostAlloc");
  *(void **)&driver.export_for_ipc = dlsym(library, "cuIpcGetMemHandle");
  *(void **)&driver.fail = dlsym(library, "stand_in_fail");
  *(void **)&driver.share_plan = dlsym(library, "stand_in_share_plan");
  *(void **)&driver.lack = dlsym(library, "stand_in_lack");
  *(void **)&driver.count_objects = dlsym(library, "stand_in_objects");
}

void use_device(int device) {
  void *context = NULL;
  /* This starts the driver. */
  OK(restow_allocate(0, NULL, 0, &context));
  CHECK(driver.retain(&context, device) == 0 && driver.push(context) == 0);
}

size_t mib(size_t count) { return count * MIB; }

void *new_stream(void) {
  void *stream = NULL;
  CHECK(driver.create_stream(&stream, 1) == 0);
  return stream;
}

unsigned char *pinned(size_t size) {
  void *bytes = NULL;
  CHECK(driver.allocate_pinned(&bytes, size, 0) == 0);
  return bytes;
}

struct restow_statistics statistics(void) {
  struct restow_statistics read;
  OK(restow_read_statistics(0, &read));
  return read;
}

unsigned char *filled(void *stream, size_t size, unsigned char byte) {
  void *pointer = NULL;
  OK(restow_allocate(0, stream, size, &pointer));
  CHECK((uintptr_t)pointer % 512 == 0 && driver.fill(pointer, byte, size, stream) == 0);
  return pointer;
}

int is_all(const unsigned char *bytes, size_t size, unsigned char byte) {
  return bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0;
}

int holds(void *stream, const void *pointer, size_t size, unsigned char byte) {
  unsigned char *bytes = pinned(size);
  CHECK(driver.copy(bytes, pointer, size, stream) == 0 && driver.synchronize(stream) == 0);
  return is_all(bytes, size, byte);
}

void sleep_ms(long milliseconds) {
  (void)thrd_sleep(&(struct timespec){.tv_nsec = milliseconds * 1000 * 1000}, NULL);
}

void set_variable(const char *name, const char *value) {
  /* NOLINTNEXTLINE(concurrency-mt-unsafe): there is no other thread yet. */
  CHECK(setenv(name, value, 1) == 0);
}

gate close_gate(void *stream) {
  gate word = (gate)pinned(sizeof *word);
  *word = 0;
  CHECK(driver.wait_for_value(stream, word, 1, 0) == 0);
  return word;
}

void open_gate(gate gate) { *gate = 1; }

static void *open_after_a_while(void *gate) {
  sleep_ms(200);
  open_gate(gate);
  return NULL;
}

void open_gate_soon(gate gate) {
  pthread_t thread = 0;
  CHECK(pthread_create(&thread, NULL, open_after_a_while, (void *)gate) == 0);
}

struct restow_paging paging(void) {
  struct restow_paging read;
  OK(restow_read_paging(0, &read));
  return read;
}

void on_another_thread(void *(*run)(void *), void *argument) {
  pthread_t thread = 0;
  CHECK(pthread_create(&thread, NULL, run, argument) == 0 && pthread_join(thread, NULL) == 0);
}

void on_four_threads(void *(*run)(void *seed)) {
  enum { THREADS = 4 };
  pthread_t threads[THREADS];
  unsigned seeds[THREADS];
  for (unsigned index = 0; index < THREADS; index++) {
    seeds[index] = index;
    CHECK(pthread_create(&threads[index], NULL, run, &seeds[index]) == 0);
  }
  for (unsigned index = 0; index < THREADS; index++) {
    CHECK(pthread_join(threads[index], NULL) == 0);
  }
}

void *end_capture(void *stream) {
  void *graph = NULL;
  void *executable = NULL;
  CHECK(driver.end_capture(stream, &graph) == 0 && driver.instantiate(&executable, graph, 0) == 0);
  CHECK(driver.destroy_graph(graph) == 0);
  return executable;
}
