/* When freed memory may pass to another stream or to the driver, and which calls may wait. */
#include <pthread.h>
#include <stdint.h>

#include "rig.h"

/* An allocation that a stream behind a closed gate has yet to read. */
struct late_read {
  void *reader;
  gate gate;
  unsigned char *source, *copy;
  size_t size;
};

static struct late_read read_late(void *owner, void *reader, size_t size) {
  struct late_read late = {reader, NULL, filled(owner, size, 1), pinned(size), size};
  CHECK(driver.synchronize(owner) == 0);
  late.gate = close_gate(reader);
  CHECK(driver.copy(late.copy, late.source, size, reader) == 0);
  return late;
}

static void check_the_read(struct late_read late) {
  open_gate(late.gate);
  CHECK(driver.synchronize(late.reader) == 0 && is_all(late.copy, late.size, 1));
}

/* Fills whatever memory the stream is given for that size, many times over. */
static void scribble(void *stream, size_t size) {
  unsigned char *blocks[12];
  for (int index = 0; index < 12; index++) {
    blocks[index] = filled(stream, size, 2);
    CHECK(driver.synchronize(stream) == 0);
  }
  for (int index = 0; index < 12; index++) {
    OK(restow_free(blocks[index]));
  }
}

static void a_third_stream_gets_nothing_that_an_unknown_one_still_reads(void) {
  const size_t sizes[] = {KIB, mib(1), mib(3), mib(40)};
  void *streams[] = {new_stream(), new_stream(), new_stream()};
  for (int index = 0; index < 4; index++) {
    const struct late_read late = read_late(streams[0], streams[1], sizes[index]);
    OK(restow_free(late.source));
    /* This pushes a small block out of the spares. */
    for (size_t size = 2; size < 12; size++) {
      OK(restow_free(filled(streams[0], mib(1) - size * KIB, 1)));
    }
    scribble(streams[2], sizes[index]);
    check_the_read(late);
    OK(restow_trim(0));
  }
}

static void a_full_budget_waits_for_an_unknown_stream(void) {
  void *writer = new_stream();
  OK(restow_set_budget(0, mib(8)));
  const struct late_read late = read_late(new_stream(), new_stream(), mib(8));
  OK(restow_free(late.source));
  open_gate_soon(late.gate);
  OK(restow_free(filled(writer, mib(8), 2)));
  CHECK(driver.synchronize(writer) == 0);
  check_the_read(late);
}

static void streams_take_turns_with_the_same_memory(void) {
  for (int turn = 0; turn < 20; turn++) {
    void *stream = new_stream();
    unsigned char *block = filled(stream, mib(8), 1);
    CHECK(driver.synchronize(stream) == 0);
    OK(restow_free(block));
  }
  CHECK(statistics().reserved_bytes.peak == mib(8));
}

static void a_noted_use_keeps_memory_from_its_own_stream_too(void) {
  void *owner = new_stream();
  void *reader = new_stream();
  for (int round = 0; round < 4; round++) {
    const size_t size = round < 2 ? mib(8) : KIB;
    const struct late_read late = read_late(owner, reader, size);
    OK((round % 2 ? restow_note_use : restow_note_lasting_use)(late.source, 0, reader));
    OK(restow_free(late.source));
    scribble(owner, size);
    check_the_read(late);
    OK(restow_trim(0));
  }
}

static void a_lasting_use_is_not_held_up_by_other_streams(void) {
  void *owner = new_stream();
  void *reader = new_stream();
  gate endless_kernel = close_gate(new_stream());
  for (int step = 0; step < 20; step++) {
    unsigned char *block = filled(owner, mib(8), 1);
    OK(restow_note_lasting_use(block, 0, reader));
    OK(restow_free(block));
    CHECK(driver.synchronize(reader) == 0);
  }
  CHECK(statistics().reserved_bytes.peak == mib(8));
  open_gate(endless_kernel);
}

static void a_green_stream_is_waited_for(void) {
  void *owner = new_stream();
  void *green = NULL;
  CHECK(driver.create_green_stream(&green, NULL, 1, 0) == 0);
  const struct late_read late = read_late(owner, green, mib(8));
  OK(restow_note_lasting_use(late.source, 0, green));
  OK(restow_free(late.source));
  scribble(owner, mib(8));
  check_the_read(late);
}

static void a_peers_work_is_waited_for(void) {
  void *context = NULL;
  OK(restow_allow_peer(0, 2));
  unsigned char *source = filled(NULL, mib(40), 1);
  CHECK(driver.synchronize(NULL) == 0);
  use_device(2);
  struct late_read late = {new_stream(), NULL, source, pinned(mib(40)), mib(40)};
  late.gate = close_gate(late.reader);
  CHECK(driver.copy(late.copy, source, late.size, late.reader) == 0 && driver.pop(&context) == 0);
  OK(restow_free(source));
  open_gate_soon(late.gate);
  OK(restow_trim(0));
  CHECK(driver.push(context) == 0);
  check_the_read(late);
}

static void nothing_is_unmapped_under_an_unknown_streams_work(void) {
  void *reader = new_stream();
  for (int round = 0; round < 2; round++) {
    const struct late_read late = read_late(NULL, reader, mib(8));
    OK(restow_free(late.source));
    open_gate_soon(late.gate);
    OK(round == 0 ? restow_trim(0) : restow_set_budget(0, mib(2)));
    CHECK(statistics().reserved_bytes.now == 0);
    check_the_read(late);
  }
}

/* Requests of ever new sizes make views, and push the older ones out. */
static void no_view_is_evicted_under_an_unknown_streams_work(void) {
  enum { BLOCKS = 24 };
  unsigned char *blocks[BLOCKS];
  OK(restow_set_budget(0, mib(2) * BLOCKS));
  for (int index = 0; index < BLOCKS; index++) {
    blocks[index] = filled(NULL, mib(2), 1);
  }
  for (int index = 0; index < BLOCKS; index += 2) {
    OK(restow_free(blocks[index]));
  }
  const struct late_read late = read_late(NULL, new_stream(), mib(4));
  OK(restow_free(late.source));
  unsigned random = 1;
  for (int step = 0; step < 1500; step++) {
    void *requests[3];
    for (int index = 0; index < 3; index++) {
      random = random * 1664525 + 1013904223;
      OK(restow_allocate(0, NULL, mib(2) * (1 + (random >> 20U) % 4), &requests[index]));
    }
    const int kept = 1 + 2 * (int)((random >> 8U) % (BLOCKS / 2));
    OK(restow_free(blocks[kept]));
    OK(restow_free(requests[0]));
    OK(restow_allocate(0, NULL, mib(2), (void **)&blocks[kept]));
    OK(restow_free(requests[1]));
    OK(restow_free(requests[2]));
  }
  check_the_read(late);
  for (int index = 1; index < BLOCKS; index += 2) {
    OK(restow_free(blocks[index]));
  }
}

static void a_streams_handle_is_only_a_key(void) {
  void *owner = new_stream();
  void *user = new_stream();
  unsigned char *blocks[] = {filled(owner, mib(40), 1), filled(owner, KIB, 1)};
  OK(restow_note_use(blocks[0], 0, user));
  OK(restow_free(filled(owner, mib(4), 1)));
  CHECK(driver.destroy_stream(owner) == 0 && driver.destroy_stream(user) == 0);
  OK(restow_free(blocks[0]));
  OK(restow_free(blocks[1]));
  scribble(NULL, mib(4));
}

/* The real driver gives the next stream the same handle. Here the test uses the old one again. */
static void a_destroyed_streams_memory_does_not_go_to_its_handles_next_owner(void) {
  void *old = new_stream();
  const struct late_read late = read_late(old, old, mib(8));
  void *next = NULL;
  OK(restow_free(late.source));
  CHECK(driver.destroy_stream(old) == 0);
  OK(restow_allocate(0, old, mib(8), &next));
  CHECK(next != late.source);
  open_gate(late.gate);
  OK(restow_free(next));
}

static void *use_the_per_thread_stream(void *pointer) {
  OK(restow_allocate(0, (void *)2, mib(8), (void **)pointer));
  OK(restow_free(*(void **)pointer));
  return NULL;
}

static void each_threads_default_stream_is_a_stream_of_its_own(void) {
  void *pointers[2];
  pthread_t thread = 0;
  gate gate = close_gate(new_stream());
  use_the_per_thread_stream((void *)&pointers[0]);
  CHECK(pthread_create(&thread, NULL, use_the_per_thread_stream, (void *)&pointers[1]) == 0);
  CHECK(pthread_join(thread, NULL) == 0 && pointers[0] != pointers[1]);
  open_gate(gate);
}

static void trimming_with_nothing_to_return_does_not_wait(void) {
  unsigned char *kept[] = {filled(NULL, mib(8), 1), filled(NULL, KIB, 1)};
  gate long_kernel = close_gate(new_stream());
  OK(restow_trim(0));
  /* This leaves a hole in a piece that is still in use. */
  OK(restow_free(filled(NULL, KIB, 1)));
  OK(restow_trim(0));
  open_gate(long_kernel);
  OK(restow_free(kept[0]));
  OK(restow_free(kept[1]));
}

static void memory_that_was_idle_at_its_free_is_not_held_by_later_work(void) {
  void *first = new_stream();
  void *second = new_stream();
  OK(restow_set_budget(0, mib(75)));
  unsigned char *block = filled(first, mib(64), 1);
  CHECK(driver.synchronize(first) == 0);
  OK(restow_free(block));
  gate long_kernel = close_gate(first);
  OK(restow_free(filled(first, mib(1) + KIB, 1)));
  OK(restow_free(filled(second, mib(64), 2)));
  open_gate(long_kernel);
}

/* The first stream is alone and far from the budget, and frees little of what it has. */
static void a_lone_streams_idle_memory_is_not_held_by_its_later_work(void) {
  void *first = new_stream();
  OK(restow_set_budget(0, mib(200)));
  unsigned char *kept = filled(first, mib(64), 1);
  unsigned char *blocks[] = {filled(first, mib(8), 1), filled(first, mib(8), 1)};
  CHECK(driver.synchronize(first) == 0);
  OK(restow_free(blocks[0]));
  OK(restow_free(blocks[1]));
  gate long_kernel = close_gate(first);
  OK(restow_free(filled(new_stream(), mib(136), 2)));
  open_gate(long_kernel);
  OK(restow_free(kept));
}

/* No budget tells restow that the room is short: another library has most of the stand-in's 2 GiB. */
static void a_large_free_is_fenced_however_much_room_there_is(void) {
  void *first = new_stream();
  void *blocks[3];
  void *taken = NULL;
  CHECK(driver.allocate_plain(&taken, mib(1100)) == 0);
  OK(restow_allocate(0, first, mib(600), &blocks[0]));
  OK(restow_allocate(0, first, mib(256), &blocks[1]));
  OK(restow_free(blocks[1]));
  gate long_kernel = close_gate(first);
  OK(restow_allocate(0, new_stream(), mib(256), &blocks[2]));
  CHECK(statistics().reserved_bytes.peak == mib(856));
  open_gate(long_kernel);
  OK(restow_free(blocks[0]));
  OK(restow_free(blocks[2]));
}

enum { WEIGHTS = 24 };

/* Frees a model behind a closed gate, and places weights of two sizes in the memory that it leaves. Then
 * every other weight goes. Returns what is still reserved, in MiB. */
static size_t swap_models(int opens_the_gate) {
  void *stream = new_stream();
  void *weights[WEIGHTS];
  OK(restow_set_budget(0, mib(14) * WEIGHTS));
  for (int index = 0; index < WEIGHTS; index++) {
    OK(restow_allocate(0, stream, mib(14), &weights[index]));
  }
  gate long_kernel = close_gate(stream);
  for (int index = 0; index < WEIGHTS; index++) {
    OK(restow_free(weights[index]));
  }
  if (opens_the_gate) {
    open_gate_soon(long_kernel);
  }
  for (int index = 0; index < WEIGHTS; index++) {
    OK(restow_allocate(0, stream, mib(index % 2 ? 12 : 10), &weights[index]));
  }
  open_gate(long_kernel);
  for (int index = 1; index < WEIGHTS; index += 2) {
    OK(restow_free(weights[index]));
  }
  OK(restow_trim(0));
  const size_t reserved = statistics().reserved_bytes.now;
  for (int index = 0; index < WEIGHTS; index += 2) {
    OK(restow_free(weights[index]));
  }
  return reserved / MIB;
}

/* The first four weights of a size are not known to be weights, and may each strand a piece. */
static void weights_wait_for_pieces_of_their_own(void) {
  CHECK(swap_models(1) <= 10 * WEIGHTS / 2 + 4 * 8);
}

static void weights_do_not_wait_for_ever(void) { CHECK(swap_models(0) >= 10 * WEIGHTS / 2); }

static void *allocate_8_mib(void *pointer) {
  OK(restow_allocate(0, NULL, mib(8), (void **)pointer));
  return NULL;
}

static void *trim(void *unused) {
  OK(restow_trim(0));
  return unused;
}

static void a_waiting_thread_holds_up_no_other(void) {
  void *stream = new_stream();
  OK(restow_set_budget(0, mib(14)));
  for (int round = 0; round < 2; round++) {
    unsigned char *others[] = {filled(stream, KIB, 1), filled(stream, mib(4), 1)};
    const struct late_read late = read_late(stream, stream, mib(8));
    void *waited_for = NULL;
    pthread_t thread = 0;
    OK(restow_free(late.source));
    CHECK(pthread_create(&thread, NULL, round == 0 ? allocate_8_mib : trim, (void *)&waited_for) == 0);
    sleep_ms(100);
    OK(restow_free(filled(stream, KIB, 1)));
    OK(restow_free(others[0]));
    OK(restow_free(others[1]));
    CHECK(statistics().allocations.now == 0);
    check_the_read(late);
    CHECK(pthread_join(thread, NULL) == 0);
    OK(restow_free(waited_for));
    OK(restow_trim(0));
  }
}

/* Reads the last bytes of each allocation before it is freed, and waits only at the end. */
static void *churn(void *seed) {
  enum { ROUNDS = 400, SLOTS = 24, SAMPLE = 64 };
  unsigned random = *(unsigned *)seed;
  use_device(0);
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

static void threads_keep_their_bytes(void) { on_four_threads(churn); }

const struct test stream_tests[] = {
    TEST(a_third_stream_gets_nothing_that_an_unknown_one_still_reads),
    TEST(a_full_budget_waits_for_an_unknown_stream),
    TEST(streams_take_turns_with_the_same_memory),
    TEST(a_noted_use_keeps_memory_from_its_own_stream_too),
    TEST(a_lasting_use_is_not_held_up_by_other_streams),
    TEST(nothing_is_unmapped_under_an_unknown_streams_work),
    TEST(no_view_is_evicted_under_an_unknown_streams_work),
    TEST(a_streams_handle_is_only_a_key),
    TEST(a_destroyed_streams_memory_does_not_go_to_its_handles_next_owner),
    TEST(each_threads_default_stream_is_a_stream_of_its_own),
    TEST(trimming_with_nothing_to_return_does_not_wait),
    TEST(memory_that_was_idle_at_its_free_is_not_held_by_later_work),
    TEST(a_lone_streams_idle_memory_is_not_held_by_its_later_work),
    TEST(weights_wait_for_pieces_of_their_own),
    TEST(weights_do_not_wait_for_ever),
    TEST(a_waiting_thread_holds_up_no_other),
    TEST(threads_keep_their_bytes),
    ON_STAND_IN(a_large_free_is_fenced_however_much_room_there_is, ""),
    ON_STAND_IN(a_green_stream_is_waited_for, ""),
    ON_STAND_IN(a_peers_work_is_waited_for, ""),
    ON_STAND_IN(a_third_stream_gets_nothing_that_an_unknown_one_still_reads, "context events"),
    ON_STAND_IN(a_full_budget_waits_for_an_unknown_stream, "context events"),
    ON_STAND_IN(nothing_is_unmapped_under_an_unknown_streams_work, "context events"),
    ON_STAND_IN(a_lasting_use_is_not_held_up_by_other_streams, "context events"),
    {0},
};
