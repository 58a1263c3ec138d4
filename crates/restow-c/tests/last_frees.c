/* Work that is launched on a pointer just after its free, as extensions of PyTorch do with temporaries. */
#include <stdlib.h>
#include <unistd.h>

#include "rig.h"

enum { SIZES = 4 };

/* One for each way in which a free is fenced: a spare, by another's request, and at once for two reasons. */
static size_t size_of(int index) {
  const size_t sizes[SIZES] = {mib(1), mib(8), mib(40), mib(256)};
  return sizes[index];
}

/* Returns the pointer of a temporary that is full of ones, on an idle device. */
static unsigned char *freed_temporary(void *stream, size_t size) {
  unsigned char *temporary = filled(stream, size, 1);
  CHECK(driver.synchronize(stream) == 0);
  OK(restow_free(temporary));
  return temporary;
}

static void *scribble(void *size) {
  use_device(0);
  void *stream = new_stream();
  for (int round = 0; round < 3; round++) {
    unsigned char *block = filled(stream, *(size_t *)size, 2);
    CHECK(driver.synchronize(stream) == 0);
    OK(restow_free(block));
  }
  return NULL;
}

static void other_threads_leave_a_temporary_alone(void) {
  void *stream = new_stream();
  for (int index = 0; index < SIZES; index++) {
    size_t size = size_of(index);
    const unsigned char *temporary = freed_temporary(stream, size);
    on_another_thread(scribble, &size);
    CHECK(holds(stream, temporary, size, 1));
    OK(restow_trim(0));
  }
}

static void other_threads_leave_a_temporary_alone_under_paging(void) {
  set_variable("RESTOW_EVICT_ALL", "1");
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  void *stream = new_stream();
  size_t size = mib(8);
  const unsigned char *temporary = freed_temporary(stream, size);
  on_another_thread(scribble, &size);
  CHECK(paging().spilled_bytes >= size && paging().host_bytes == 0);
  CHECK(holds(stream, temporary, size, 1));
}

static void other_streams_wait_for_the_work_on_a_temporary(void) {
  void *stream = new_stream();
  unsigned char *copy = pinned(KIB);
  for (int index = 0; index < 2 * SIZES; index++) {
    size_t size = size_of(index / 2);
    const unsigned char *temporary = freed_temporary(stream, size);
    gate long_kernel = close_gate(stream);
    CHECK(driver.copy(copy, temporary, KIB, stream) == 0);
    if (index % 2 == 1) {
      OK(restow_free(filled(stream, KIB, 1)));
    }
    scribble(&size);
    open_gate(long_kernel);
    CHECK(driver.synchronize(stream) == 0 && is_all(copy, KIB, 1));
    OK(restow_trim(0));
  }
}

/* The other thread frees a block of this thread's stream, and then moves on to a stream of its own. */
static void *free_and_scribble(void *block) {
  size_t size = mib(40);
  OK(restow_free(block));
  return scribble(&size);
}

static void another_threads_free_does_not_end_a_temporary(void) {
  void *stream = new_stream();
  unsigned char *other = filled(stream, mib(4), 1);
  const unsigned char *temporary = freed_temporary(stream, mib(40));
  on_another_thread(free_and_scribble, other);
  CHECK(holds(stream, temporary, mib(40), 1));
}

static void threads_that_have_ended_keep_nothing(void) {
  size_t size = mib(40);
  for (int turn = 0; turn < 5; turn++) {
    on_another_thread(scribble, &size);
  }
  CHECK(statistics().reserved_bytes.peak == size);
}

static void an_idle_threads_memory_is_taken_when_room_is_short(void) {
  void *stream = new_stream();
  size_t size = mib(64);
  OK(restow_set_budget(0, mib(75)));
  freed_temporary(stream, size);
  gate long_kernel = close_gate(stream);
  on_another_thread(scribble, &size);
  open_gate(long_kernel);
}

/* The request fits the budget by its size, but not in whole pieces. */
static void a_request_that_barely_fails_does_not_wait_for_later_work(void) {
  void *stream = new_stream();
  OK(restow_set_budget(0, mib(127) + KIB));
  freed_temporary(stream, mib(64));
  gate long_kernel = close_gate(stream);
  alarm(2);
  OK(restow_free(filled(new_stream(), mib(63), 2)));
  open_gate(long_kernel);
}

static void *fill_the_budget_and_the_cap(void *unused) {
  enum { BLOCKS = 10 };
  unsigned char *blocks[BLOCKS];
  use_device(0);
  void *stream = new_stream();
  for (int index = 0; index < BLOCKS; index++) {
    blocks[index] = filled(stream, mib(2), (unsigned char)index);
  }
  for (int index = 0; index < BLOCKS; index++) {
    CHECK(holds(stream, blocks[index], mib(2), (unsigned char)index));
  }
  for (int index = 0; index < BLOCKS; index++) {
    OK(restow_free(blocks[index]));
  }
  return unused;
}

/* The sizes leave the other thread from too little room to just enough. */
static void an_idle_threads_frees_make_way_on_a_full_host(void) {
  void *stream = new_stream();
  OK(restow_set_budget(0, mib(12)));
  OK(restow_set_overflow(0, mib(16)));
  for (size_t size = 10; size >= 2; size -= 2) {
    freed_temporary(stream, mib(size));
    on_another_thread(fill_the_budget_and_the_cap, NULL);
    OK(restow_trim(0));
  }
}

/* Reads each temporary after its free, and waits only at the end. */
static void *read_temporaries(void *seed) {
  enum { ROUNDS = 60, SAMPLE = 64 };
  use_device(0);
  void *stream = new_stream();
  unsigned char *samples = pinned((size_t)ROUNDS * SAMPLE);
  const unsigned char first_byte = (unsigned char)(*(unsigned *)seed * ROUNDS);
  for (size_t round = 0; round < ROUNDS; round++) {
    const size_t size = KIB + (size_t)rand_r(seed) % mib(6);
    unsigned char *temporary = filled(stream, size, (unsigned char)(first_byte + round));
    CHECK(round % 2 == 0 || driver.synchronize(stream) == 0);
    OK(restow_free(temporary));
    sleep_ms(1);
    CHECK(driver.copy(samples + round * SAMPLE, temporary + size - SAMPLE, SAMPLE, stream) == 0);
  }
  CHECK(driver.synchronize(stream) == 0);
  for (size_t round = 0; round < ROUNDS; round++) {
    CHECK(is_all(samples + round * SAMPLE, SAMPLE, (unsigned char)(first_byte + round)));
  }
  return NULL;
}

static void threads_read_their_temporaries(void) { on_four_threads(read_temporaries); }

static void threads_read_their_temporaries_under_paging(void) {
  OK(restow_set_budget(0, mib(10)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  unsigned char *blocks[] = {filled(NULL, mib(6), 1), filled(NULL, mib(6), 2)};
  const uint64_t fetched_before = paging().fetched_bytes;
  threads_read_their_temporaries();
  CHECK(paging().fetched_bytes > fetched_before);
  OK(restow_free(blocks[0]));
  OK(restow_free(blocks[1]));
}

const struct test last_free_tests[] = {
    TEST(threads_read_their_temporaries),
    TEST(threads_read_their_temporaries_under_paging),
    TEST(other_threads_leave_a_temporary_alone),
    TEST(other_threads_leave_a_temporary_alone_under_paging),
    TEST(other_streams_wait_for_the_work_on_a_temporary),
    TEST(another_threads_free_does_not_end_a_temporary),
    TEST(threads_that_have_ended_keep_nothing),
    TEST(an_idle_threads_memory_is_taken_when_room_is_short),
    TEST(a_request_that_barely_fails_does_not_wait_for_later_work),
    TEST(an_idle_threads_frees_make_way_on_a_full_host),
    {0},
};
