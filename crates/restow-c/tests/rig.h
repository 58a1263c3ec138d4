/* What the tests of the C library share. They run on a driver, real or stand-in.
 *
 * The stand-in runs work as late as it can, and faults on memory that has been unmapped. */
#ifndef RIG_H
#define RIG_H

#include <stddef.h>

#include "restow.h"

#define CHECK(holds) check(holds, __FILE__, __LINE__, #holds)
#define OK(call) CHECK((call) == RESTOW_OK)

enum { KIB = 1024, MIB = 1024 * KIB };

/* A list of tests ends with one that has no function. */
struct test {
  const char *name;
  void (*run)(void);
  /* NULL for any driver. Otherwise it needs the stand-in, and this is what that lacks, or "". */
  const char *stand_in_lacking;
};
#define TEST(function) {#function, function, NULL}
#define ON_STAND_IN(function, lacking) {#function, function, lacking}

extern const struct test basic_tests[], stream_tests[], capture_tests[], process_tests[], paging_tests[],
    sleep_tests[], trust_tests[], table_tests[], random_tests[], last_free_tests[];

/* The other process of the tests of sharing. Returns its exit status. */
int receive(const char *ticket, size_t offset, size_t size);

/* The driver's functions. Each returns 0 on success. */
extern struct driver {
  int (*retain)(void **context, int device);
  int (*push)(void *context);
  int (*pop)(void **context);
  int (*is_started)(int device, unsigned *flags, int *is_active);
  int (*create_stream)(void **stream, unsigned flags);
  int (*create_green_stream)(void **stream, void *green_context, unsigned flags, int priority);
  int (*destroy_stream)(void *stream);
  int (*synchronize)(void *stream);
  int (*wait_for_value)(void *stream, volatile unsigned *word, unsigned value, unsigned flags);
  int (*begin_capture)(void *stream, unsigned mode);
  int (*end_capture)(void *stream, void **graph);
  int (*instantiate)(void **executable, void *graph, unsigned long long flags);
  int (*launch_graph)(void *executable, void *stream);
  int (*destroy_graph)(void *graph);
  int (*destroy_executable)(void *executable);
  int (*fill)(void *target, unsigned char byte, size_t size, void *stream);
  int (*copy)(void *target, const void *source, size_t size, void *stream);
  int (*upload)(void *target, const void *source, size_t size, void *stream);
  int (*allocate_plain)(void **pointer, size_t size);
  int (*free_plain)(void *pointer);
  int (*allocate_pinned)(void **pointer, size_t size, unsigned flags);
  int (*export_for_ipc)(void *handle, void *pointer);
  /* Only the stand-in has these. */
  void (*fail)(const char *function, unsigned after, unsigned error);
  bool (*share_plan)(void);
  void (*lack)(const char *what);
  size_t (*count_objects)(void);
} driver;

void check(int holds, const char *file, int line, const char *text);

/* Loads the driver's library, and starts nothing. */
void load_driver(void);
/* Makes a device's context current on this thread. */
void use_device(int device);

size_t mib(size_t count);
void *new_stream(void);
unsigned char *pinned(size_t size);
struct restow_statistics statistics(void);
struct restow_paging paging(void);
/* Returns the captured graph, ready to launch. */
void *end_capture(void *stream);
void sleep_ms(long milliseconds);
/* Returns once that thread has ended. */
void on_another_thread(void *(*run)(void *), void *argument);
/* The same, side by side. Each gets a pointer to an unsigned seed of its own, from 0 to 3. */
void on_four_threads(void *(*run)(void *seed));
/* Sets an environment variable. Only at the start of a test, while it has one thread. */
void set_variable(const char *name, const char *value);

/* An allocation of device 0, with work on `stream` that fills it. */
unsigned char *filled(void *stream, size_t size, unsigned char byte);
int is_all(const unsigned char *bytes, size_t size, unsigned char byte);
/* Reads device memory through `stream`, and waits for that stream. */
int holds(void *stream, const void *pointer, size_t size, unsigned char byte);

/* A gate stands for a long kernel: it holds a stream's later work until the test opens it. A call that
 * waits for that work hangs, and the test's alarm ends it. */
typedef volatile unsigned *gate;
gate close_gate(void *stream);
void open_gate(gate gate);
/* Opens the gate a little later, from another thread. */
void open_gate_soon(gate gate);

#endif
