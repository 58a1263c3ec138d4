/* Captures that the program begins without telling restow. */
#include <pthread.h>
#include <stdatomic.h>

#include "rig.h"

enum { GLOBAL = 0, THREAD_LOCAL = 1, RELAXED = 2 };

static void a_capture_on_an_unknown_stream_is_left_unharmed(void) {
  void *other = new_stream();
  OK(restow_set_budget(0, mib(48)));
  for (unsigned mode = GLOBAL; mode <= RELAXED; mode++) {
    void *capturing = new_stream();
    void *graph = NULL;
    void *pointer = filled(other, mib(40), 1);
    OK(restow_note_lasting_use(pointer, 0, capturing));
    CHECK(driver.begin_capture(capturing, mode) == 0);
    OK(restow_free(pointer));
    OK(restow_allocate(0, NULL, mib(40), &pointer));
    OK(restow_free(pointer));
    OK(restow_trim(0));
    CHECK(statistics().reserved_bytes.now == 0);
    CHECK(driver.end_capture(capturing, &graph) == 0);
  }
}

static atomic_int is_done;

static void *capture_again_and_again(void *unused) {
  use_device(0);
  void *stream = new_stream();
  while (!is_done) {
    void *graph = NULL;
    CHECK(driver.begin_capture(stream, THREAD_LOCAL) == 0);
    CHECK(driver.end_capture(stream, &graph) == 0 && driver.destroy_graph(graph) == 0);
  }
  return unused;
}

static void another_threads_captures_are_left_unharmed(void) {
  pthread_t thread = 0;
  CHECK(pthread_create(&thread, NULL, capture_again_and_again, NULL) == 0);
  for (int step = 0; step < 20000; step++) {
    void *pointer = NULL;
    OK(restow_allocate(0, NULL, mib(40), &pointer));
    OK(restow_free(pointer));
  }
  is_done = 1;
  CHECK(pthread_join(thread, NULL) == 0);
}

static void memory_freed_before_a_capture_goes_to_other_streams(void) {
  void *stream = new_stream();
  void *pointer = NULL;
  void *graph = NULL;
  OK(restow_set_budget(0, mib(75)));
  OK(restow_free(filled(stream, mib(64), 1)));
  CHECK(driver.begin_capture(stream, GLOBAL) == 0);
  OK(restow_allocate(0, NULL, mib(64), &pointer));
  CHECK(driver.end_capture(stream, &graph) == 0);
  OK(restow_free(pointer));
}

static void a_graph_keeps_what_was_freed_in_its_capture_until_it_is_destroyed(void) {
  const size_t sizes[] = {KIB, mib(8)};
  void *stream = new_stream();
  for (int round = 0; round < 2; round++) {
    const size_t size = sizes[round];
    unsigned char *input = filled(stream, size, 1);
    void *graph = NULL;
    void *executable = NULL;
    CHECK(driver.begin_capture(stream, RELAXED) == 0);
    unsigned char *temporary = filled(stream, size, 2);
    OK(restow_free(temporary));
    unsigned char *output = filled(stream, size, 2);
    CHECK(output == temporary && driver.copy(output, input, size, stream) == 0);
    OK(restow_free(filled(stream, size, 2)));
    OK(restow_free(input));
    CHECK(driver.end_capture(stream, &graph) == 0 && driver.instantiate(&executable, graph, 0) == 0);
    CHECK(driver.destroy_graph(graph) == 0);

    OK(restow_trim(0));
    unsigned char *later[] = {filled(stream, size, 3), filled(NULL, size, 3), filled(NULL, size, 3)};
    CHECK(driver.synchronize(NULL) == 0 && driver.launch_graph(executable, stream) == 0);
    CHECK(holds(stream, output, size, 1));
    for (int index = 0; index < 3; index++) {
      CHECK(holds(stream, later[index], size, 3));
      OK(restow_free(later[index]));
    }
    OK(restow_free(output));
    CHECK(driver.destroy_executable(executable) == 0);
    /* The driver tells of the graph's end from a thread of its own. */
    while (statistics().reserved_bytes.now > 0) {
      OK(restow_trim(0));
    }
  }
}

const struct test capture_tests[] = {
    TEST(a_capture_on_an_unknown_stream_is_left_unharmed),
    TEST(another_threads_captures_are_left_unharmed),
    TEST(memory_freed_before_a_capture_goes_to_other_streams),
    TEST(a_graph_keeps_what_was_freed_in_its_capture_until_it_is_destroyed),
    {0},
};
