/* More live bytes than the budget, with overflow allowed. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rig.h"

enum { COUNT = 12 };

static void fill_twice_the_budget(unsigned char **blocks, size_t size) {
  OK(restow_set_budget(0, size * COUNT / 2));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  for (int index = 0; index < COUNT; index++) {
    blocks[index] = filled(NULL, size, (unsigned char)index);
  }
}

static void check_and_free(unsigned char **blocks, size_t size) {
  for (int index = 0; index < COUNT; index++) {
    CHECK(holds(NULL, blocks[index], size, (unsigned char)index));
    OK(restow_free(blocks[index]));
  }
}

static void twice_the_budget_keeps_its_bytes(void) {
  unsigned char *blocks[COUNT];
  fill_twice_the_budget(blocks, mib(3));
  CHECK(statistics().overflow_bytes.now >= mib(16) && paging().host_bytes >= mib(16));
  check_and_free(blocks, mib(3));
  CHECK(statistics().reserved_bytes.peak <= mib(18) && statistics().overflow_bytes.now == 0);
}

/* As an optimizer's moments are. Side by side, the two lists would share every piece. */
static void walking_one_of_two_lists_made_in_pairs_leaves_the_other_away(void) {
  enum { PAIRS = 60 };
  unsigned char *lists[2][PAIRS];
  OK(restow_set_budget(0, mib(256)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  for (int index = 0; index < 2 * PAIRS; index++) {
    lists[index % 2][index / 2] = filled(NULL, mib(2 + index / 2 % 2), (unsigned char)index);
  }
  uint64_t fetched = 0;
  for (int walk = 0; walk < 6; walk++) {
    fetched = paging().fetched_bytes;
    for (int pair = 0; pair < PAIRS; pair++) {
      CHECK(holds(NULL, lists[1][pair], KIB, (unsigned char)(2 * pair + 1)));
    }
  }
  CHECK(paging().host_bytes > 0 && paging().fetched_bytes == fetched);
  for (int index = 0; index < 2 * PAIRS; index++) {
    CHECK(holds(NULL, lists[index % 2][index / 2], mib(2), (unsigned char)index));
    OK(restow_free(lists[index % 2][index / 2]));
  }
}

static void what_fits_causes_no_traffic(void) {
  OK(restow_set_budget(0, mib(16)));
  OK(restow_set_overflow(0, mib(16)));
  for (size_t size = 1; size <= 16; size++) {
    OK(restow_free(filled(NULL, mib(size), 1)));
  }
  CHECK(paging().spilled_bytes == 0 && paging().pinned_bytes == 0);
}

static void the_journal_has_each_launch_while_all_fits(void) {
  char path[] = "/tmp/restow-journal-XXXXXX";
  char line[64];
  char records[64] = "";
  CHECK(close(mkstemp(path)) == 0);
  unsigned char *earlier = filled(NULL, mib(3), 1);
  OK(restow_record(0, path));
  CHECK(driver.fill(earlier, 1, KIB, NULL) == 0);
  OK(restow_set_overflow(0, mib(16)));
  unsigned char *later = filled(NULL, mib(2), 2);
  CHECK(driver.copy(later + KIB, earlier + mib(1), KIB, NULL) == 0);
  OK(restow_free(earlier));
  CHECK(driver.fill(later, 3, KIB, NULL) == 0);
  OK(restow_free(later));
  OK(restow_record(0, NULL));
  FILE *journal = fopen(path, "r");
  for (size_t count = 0; journal != NULL && fgets(line, sizeof line, journal) != NULL;) {
    /* An operation is noted by the count of its operands. */
    const char *space = line[0] == 'o' ? strchr(line + 2, ' ') : NULL;
    if (space != NULL || line[0] == 'a') {
      records[count++] = (char)(space == NULL ? 'a' : space[1] == '>' ? '1' : '2');
    }
  }
  CHECK(journal != NULL && fclose(journal) == 0 && remove(path) == 0);
  CHECK(strcmp(records, "aa121") == 0 && paging().spilled_bytes == 0);
}

static void a_new_allocation_does_not_fetch_a_piece_for_its_hole(void) {
  OK(restow_set_overflow(0, mib(256)));
  /* This leaves most of a piece free. */
  unsigned char *survivor = filled(NULL, mib(4), 2);
  OK(restow_sleep(0, NULL, false));
  OK(restow_free(filled(NULL, mib(8), 3)));
  CHECK(paging().spilled_bytes >= mib(16) && paging().fetched_bytes == 0);
  CHECK(holds(NULL, survivor, mib(4), 2));
  OK(restow_free(survivor));
}

static void a_temporarys_pointer_is_good_until_the_next_request(void) {
  unsigned char *blocks[COUNT];
  fill_twice_the_budget(blocks, mib(2));
  unsigned char *temporary = filled(NULL, mib(2), 99);
  OK(restow_free(temporary));
  /* These launches need the room that it has left. */
  for (int index = 0; index < COUNT; index++) {
    CHECK(driver.fill(blocks[index], (unsigned char)index, KIB, NULL) == 0);
  }
  CHECK(holds(NULL, temporary, mib(2), 99));
  check_and_free(blocks, mib(2));
}

static void what_has_not_changed_is_not_copied_out_again(void) {
  unsigned char *blocks[COUNT];
  fill_twice_the_budget(blocks, mib(2));
  for (int read = 0; read < 4 * COUNT; read++) {
    CHECK(holds(NULL, blocks[read % COUNT], KIB, (unsigned char)(read % COUNT)));
  }
  CHECK(paging().spilled_bytes <= COUNT * mib(2) && paging().fetched_bytes >= COUNT * mib(4));
  check_and_free(blocks, mib(2));
}

static void what_is_kept_shared_or_exported_never_leaves(void) {
  enum { WAYS = 3 };
  unsigned char *blocks[COUNT];
  unsigned char *kept[WAYS];
  const char *ticket = NULL;
  size_t offset = 0;
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  OK(restow_set_budget(0, mib(COUNT)));
  for (int way = 0; way < WAYS; way++) {
    kept[way] = filled(NULL, mib(2), 99);
  }
  OK(restow_keep(kept[0] + KIB));
  OK(restow_share(kept[1], &ticket, &offset));
  /* The stand-in refuses the call, after the watcher has seen it. */
  (void)driver.export_for_ipc(NULL, kept[2]);
  fill_twice_the_budget(blocks, mib(2));
  OK(restow_sleep(0, NULL, false));
  for (int way = 0; way < WAYS; way++) {
    /* The stand-in's memory is the host's, so this is an access that restow cannot see. */
    CHECK(is_all(kept[way], mib(2), 99));
    OK(restow_free(kept[way]));
  }
  check_and_free(blocks, mib(2));
}

static void an_operations_operands_are_there_for_each_of_its_launches(void) {
  unsigned char *blocks[COUNT];
  fill_twice_the_budget(blocks, mib(2));
  restow_begin_operation((const void *const *)&blocks[1], 1);
  unsigned char *temporary = filled(NULL, mib(2), 99);
  for (int index = 2; index < COUNT; index++) {
    CHECK(holds(NULL, blocks[index], KIB, (unsigned char)index));
  }
  OK(restow_set_budget(0, 0));
  CHECK(holds(NULL, blocks[0], KIB, 0) && is_all(blocks[1], mib(2), 1) && is_all(temporary, mib(2), 99));
  restow_end_operation();
  OK(restow_free(temporary));
  check_and_free(blocks, mib(2));
}

static void a_lowered_budget_pages_out_and_a_full_overflow_loses_nothing(void) {
  unsigned char *blocks[COUNT];
  void *refused = NULL;
  for (int index = 0; index < COUNT; index++) {
    blocks[index] = filled(NULL, mib(2), (unsigned char)index);
  }
  OK(restow_set_overflow(0, mib(16)));
  OK(restow_set_budget(0, mib(8)));
  CHECK(statistics().reserved_bytes.now <= mib(8));
  CHECK(restow_allocate(0, NULL, mib(2), &refused) == RESTOW_OUT_OF_MEMORY);
  check_and_free(blocks, mib(2));
}

static void a_launch_that_cannot_fit_is_served_from_the_host(void) {
  OK(restow_set_budget(0, mib(12)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  unsigned char *source = filled(NULL, mib(8), 1);
  unsigned char *target = filled(NULL, mib(8), 2);
  CHECK(driver.copy(target, source, mib(8), NULL) == 0);
  OK(restow_free(source));
  CHECK(holds(NULL, target, mib(8), 1) && statistics().overflow_bytes.now == 0);
  CHECK(statistics().reserved_bytes.peak <= mib(12));
  OK(restow_free(target));
}

static void a_graph_gets_what_it_names(void) {
  unsigned char *blocks[COUNT];
  unsigned char *copy = pinned(mib(2));
  void *stream = new_stream();
  fill_twice_the_budget(blocks, mib(2));
  CHECK(driver.synchronize(NULL) == 0 && driver.begin_capture(stream, 0) == 0);
  CHECK(driver.copy(copy, blocks[1], mib(2), stream) == 0);
  void *executable = end_capture(stream);
  OK(restow_set_budget(0, mib(2)));
  CHECK(holds(NULL, blocks[2], mib(2), 2));
  CHECK(driver.launch_graph(executable, stream) == 0 && driver.synchronize(stream) == 0);
  CHECK(is_all(copy, mib(2), 1));
  check_and_free(blocks, mib(2));
}

static void a_graph_gets_what_was_freed_while_it_was_away(void) {
  unsigned char *blocks[COUNT];
  unsigned char *copy = pinned(mib(2));
  void *stream = new_stream();
  fill_twice_the_budget(blocks, mib(2));
  CHECK(driver.synchronize(NULL) == 0 && driver.begin_capture(stream, 0) == 0);
  unsigned char *temporary = filled(stream, mib(2), 99);
  CHECK(driver.copy(copy, temporary, mib(2), stream) == 0);
  void *executable = end_capture(stream);
  OK(restow_set_budget(0, mib(2)));
  CHECK(holds(NULL, blocks[2], mib(2), 2));
  OK(restow_free(temporary));
  CHECK(driver.launch_graph(executable, stream) == 0 && driver.synchronize(stream) == 0);
  CHECK(is_all(copy, mib(2), 99));
  check_and_free(blocks, mib(2));
  CHECK(driver.destroy_executable(executable) == 0);
  /* The driver tells of the graph's end from a thread of its own. */
  while (statistics().reserved_bytes.now > 0) {
    OK(restow_trim(0));
  }
}

static void a_graph_gets_what_was_dropped_after_its_capture(void) {
  unsigned char *blocks[COUNT];
  unsigned char *copy = pinned(mib(2));
  void *stream = new_stream();
  unsigned char *dropped = filled(stream, mib(2), 99);
  fill_twice_the_budget(blocks, mib(2));
  CHECK(driver.synchronize(NULL) == 0 && driver.synchronize(stream) == 0);
  CHECK(driver.begin_capture(stream, 0) == 0 && driver.copy(copy, dropped, mib(2), stream) == 0);
  void *executable = end_capture(stream);
  OK(restow_free(dropped));
  OK(restow_free(filled(NULL, mib(12), 1)));
  CHECK(paging().host_bytes > 0);
  CHECK(driver.launch_graph(executable, stream) == 0 && driver.synchronize(stream) == 0);
  CHECK(is_all(copy, mib(2), 99));
  check_and_free(blocks, mib(2));
}

/* The graph is captured before paging begins, and only its operation names the hidden operand. */
static void a_captured_operations_hidden_operand_stays(void) {
  unsigned char *blocks[COUNT];
  void *stream = new_stream();
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  OK(restow_set_budget(0, mib(COUNT)));
  unsigned char *operands[] = {filled(NULL, mib(2), 98), filled(NULL, mib(2), 99)};
  CHECK(driver.synchronize(NULL) == 0 && driver.begin_capture(stream, 0) == 0);
  restow_begin_operation((const void *const *)operands, 2);
  CHECK(driver.fill(operands[0] + KIB, 98, KIB, stream) == 0);
  restow_end_operation();
  CHECK(driver.destroy_executable(end_capture(stream)) == 0);
  fill_twice_the_budget(blocks, mib(2));
  OK(restow_set_budget(0, 0));
  CHECK(statistics().reserved_bytes.now == mib(2) && is_all(operands[1], mib(2), 99));
  OK(restow_set_budget(0, mib(8)));
  /* It sleeps, and then any launch wakes it. */
  OK(restow_sleep(0, NULL, false));
  CHECK(statistics().reserved_bytes.now == 0 && holds(NULL, blocks[0], KIB, 0));
  CHECK(is_all(operands[1], mib(2), 99));
  check_and_free(blocks, mib(2));
  OK(restow_free(operands[0]));
  OK(restow_free(operands[1]));
}

/* The driver gives the handle of a destroyed stream to the next, while the old stream's work runs on. */
static void nothing_leaves_under_a_destroyed_streams_work(void) {
  unsigned char *blocks[COUNT];
  unsigned char *copy = pinned(mib(2));
  void *stream = new_stream();
  fill_twice_the_budget(blocks, mib(2));
  CHECK(driver.synchronize(NULL) == 0);
  open_gate_soon(close_gate(stream));
  CHECK(driver.copy(copy, blocks[COUNT - 1], mib(2), stream) == 0);
  CHECK(driver.destroy_stream(stream) == 0 && holds(new_stream(), blocks[COUNT - 1], KIB, COUNT - 1));
  OK(restow_set_budget(0, 0));
  CHECK(is_all(copy, mib(2), COUNT - 1));
  OK(restow_set_budget(0, mib(8)));
  check_and_free(blocks, mib(2));
}

/* The launches return while the gate is closed. A later use on the owner's default stream must not be taken to
 * cover the one on the peer's. */
static void nothing_leaves_under_a_peers_work(void) {
  unsigned char *blocks[COUNT];
  unsigned char *copy = pinned(mib(2));
  void *context = NULL;
  OK(restow_allow_peer(0, 2));
  fill_twice_the_budget(blocks, mib(2));
  for (int round = 0; round < 2; round++) {
    CHECK(driver.synchronize(NULL) == 0);
    use_device(2);
    void *stream = round == 0 ? NULL : new_stream();
    gate held = close_gate(stream);
    CHECK(driver.copy(copy, blocks[round], mib(2), stream) == 0 && driver.pop(&context) == 0);
    CHECK(holds(NULL, blocks[round], KIB, (unsigned char)round));
    open_gate_soon(held);
    OK(restow_set_budget(0, 0));
    CHECK(driver.push(context) == 0 && driver.synchronize(stream) == 0 && driver.pop(&context) == 0);
    CHECK(is_all(copy, mib(2), (unsigned char)round));
    OK(restow_set_budget(0, mib(8)));
  }
  check_and_free(blocks, mib(2));
}

/* The gate stands for a kernel that reaches the block unseen, and the test's own read for its access. */
static void a_kept_allocation_that_is_freed_stays_until_earlier_work_has_finished(void) {
  unsigned char *blocks[COUNT];
  unsigned char *kept = filled(NULL, mib(2), 99);
  OK(restow_keep(kept));
  fill_twice_the_budget(blocks, mib(2));
  gate held = close_gate(new_stream());
  OK(restow_free(kept));
  check_and_free(blocks, mib(2));
  CHECK(is_all(kept, mib(2), 99));
  open_gate(held);
}

static void short_lived_streams_leave_no_events_behind(void) {
  enum { STREAMS = 200 };
  unsigned char *blocks[COUNT];
  unsigned char *neighbour = filled(NULL, KIB, 1);
  fill_twice_the_budget(blocks, mib(2));
  check_and_free(blocks, mib(2));
  const size_t before = driver.count_objects();
  for (int round = 0; round < STREAMS; round++) {
    void *block = NULL;
    void *stream = new_stream();
    OK(restow_allocate(0, NULL, KIB, &block));
    CHECK(driver.fill(block, 2, KIB, stream) == 0);
    CHECK(driver.synchronize(stream) == 0 && driver.destroy_stream(stream) == 0);
    OK(restow_free(block));
  }
  CHECK(driver.count_objects() < before + STREAMS / 2);
  OK(restow_free(neighbour));
}

/* Each block leaves part of a piece unused, so the pieces come to more than the budget and the cap. */
static void live_bytes_never_pass_the_budget_and_the_cap(void) {
  enum { MOST = 64 };
  void *blocks[MOST] = {0};
  OK(restow_set_budget(0, mib(8)));
  OK(restow_set_overflow(0, mib(8)));
  for (int index = 0; index < MOST; index++) {
    if (restow_allocate(0, NULL, mib(5) / 4, &blocks[index]) == RESTOW_OUT_OF_MEMORY) {
      OK(restow_set_budget(0, mib(8)));
    }
  }
  CHECK(statistics().allocated_bytes.now > mib(14) && statistics().allocated_bytes.now <= mib(16));
  for (int index = 0; index < MOST; index++) {
    OK(restow_free(blocks[index]));
  }
}

/* The blocks share pieces, and one launch needs them all while the device has no room. */
static void what_was_served_from_the_host_returns_with_its_neighbours(void) {
  unsigned char *blocks[COUNT];
  fill_twice_the_budget(blocks, mib(3));
  for (int keeps = 0; keeps < 2; keeps++) {
    OK(restow_set_budget(0, 0));
    restow_begin_operation((const void *const *)blocks, COUNT);
    CHECK(holds(NULL, blocks[0], KIB, 0));
    restow_end_operation();
    OK(restow_set_budget(0, mib(64)));
    for (int index = 0; index < COUNT; index++) {
      CHECK(!keeps || restow_keep(blocks[index]) == RESTOW_OK);
      CHECK(holds(NULL, blocks[index], KIB, (unsigned char)index));
    }
    CHECK(paging().host_bytes == 0);
  }
  check_and_free(blocks, mib(3));
}

static void a_loan_is_paged_and_is_no_allocation(void) {
  unsigned char *blocks[COUNT];
  void *loan = NULL;
  OK(restow_lend(0, mib(4), &loan));
  CHECK(driver.fill(loan, 99, mib(4), NULL) == 0 && restow_free(loan) == RESTOW_BAD_POINTER);
  CHECK(statistics().allocations.now == 0 && statistics().reserved_bytes.now == mib(4));
  fill_twice_the_budget(blocks, mib(2));
  OK(restow_set_budget(0, 0));
  CHECK(statistics().reserved_bytes.now == 0);
  OK(restow_set_budget(0, mib(8)));
  CHECK(holds(NULL, loan, mib(4), 99) && restow_take_back(blocks[0]) == RESTOW_BAD_POINTER);
  check_and_free(blocks, mib(2));
  OK(restow_take_back(loan));
}

/* The watcher cannot read a graph that was instantiated before overflow was allowed. */
static void nothing_leaves_while_unknown_work_runs(void) {
  unsigned char *source = filled(NULL, mib(2), 1);
  unsigned char *other = filled(NULL, mib(2), 2);
  unsigned char *copy = pinned(mib(2));
  void *stream = new_stream();
  CHECK(driver.synchronize(NULL) == 0 && driver.begin_capture(stream, 0) == 0);
  CHECK(driver.copy(copy, source, mib(2), stream) == 0);
  void *executable = end_capture(stream);
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  OK(restow_set_budget(0, mib(2)));
  OK(restow_set_budget(0, mib(4)));
  open_gate_soon(close_gate(stream));
  CHECK(driver.launch_graph(executable, stream) == 0);
  OK(restow_set_budget(0, 0));
  CHECK(driver.synchronize(stream) == 0 && is_all(copy, mib(2), 1));
  OK(restow_free(source));
  OK(restow_free(other));
}

/* The threads wait here until their blocks together are over the budget. */
static pthread_barrier_t all_filled;

static void *count_up(void *unused) {
  unsigned char *blocks[4];
  use_device(0);
  void *stream = new_stream();
  for (int step = 0; step < 24; step++) {
    if (step == 4) {
      (void)pthread_barrier_wait(&all_filled);
    }
    if (step >= 4) {
      CHECK(holds(stream, blocks[step % 4] + mib(2), KIB, (unsigned char)(step - 4)));
      OK(restow_free(blocks[step % 4]));
    }
    if (step < 20) {
      blocks[step % 4] = filled(stream, mib(2) + mib(1) * (1 + step % 3) / 2, (unsigned char)step);
    }
  }
  return unused;
}

static void threads_and_streams_keep_their_bytes(void) {
  pthread_t threads[3];
  CHECK(pthread_barrier_init(&all_filled, NULL, 3) == 0);
  OK(restow_set_budget(0, mib(20)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  for (int index = 0; index < 3; index++) {
    CHECK(pthread_create(&threads[index], NULL, count_up, NULL) == 0);
  }
  for (int index = 0; index < 3; index++) {
    CHECK(pthread_join(threads[index], NULL) == 0);
  }
  CHECK(paging().fetched_bytes > 0);
}

static void another_librarys_failed_request_gets_room(void) {
  void *blocks[15];
  void *theirs = NULL;
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  for (int index = 0; index < 15; index++) {
    OK(restow_allocate(0, NULL, mib(index == 0 ? 256 : 126), &blocks[index]));
  }
  CHECK(driver.allocate_plain(&theirs, mib(40)) == 0 && paging().host_bytes > 0);
  for (int index = 0; index < 15; index++) {
    OK(restow_free(blocks[index]));
  }
}

static void a_launch_finds_room_once_another_library_has_let_go(void) {
  unsigned char *blocks[COUNT];
  void *theirs = NULL;
  /* With what restow leaves to others, this is all but 16 MiB of the stand-in's device. */
  CHECK(driver.allocate_plain(&theirs, mib(2048 - 128 - 16)) == 0);
  fill_twice_the_budget(blocks, mib(2));
  OK(restow_set_budget(0, RESTOW_NO_LIMIT));
  CHECK(statistics().reserved_bytes.now <= mib(16) && driver.free_plain(theirs) == 0);
  while (paging().host_bytes > 0) {
    for (int index = 0; index < COUNT; index++) {
      CHECK(driver.fill(blocks[index], (unsigned char)index, KIB, NULL) == 0);
    }
  }
  check_and_free(blocks, mib(2));
}

const struct test paging_tests[] = {
    TEST(twice_the_budget_keeps_its_bytes),
    TEST(walking_one_of_two_lists_made_in_pairs_leaves_the_other_away),
    TEST(what_fits_causes_no_traffic),
    TEST(the_journal_has_each_launch_while_all_fits),
    TEST(a_new_allocation_does_not_fetch_a_piece_for_its_hole),
    TEST(a_temporarys_pointer_is_good_until_the_next_request),
    TEST(what_has_not_changed_is_not_copied_out_again),
    TEST(a_lowered_budget_pages_out_and_a_full_overflow_loses_nothing),
    TEST(a_launch_that_cannot_fit_is_served_from_the_host),
    TEST(a_graph_gets_what_it_names),
    TEST(a_graph_gets_what_was_freed_while_it_was_away),
    TEST(a_graph_gets_what_was_dropped_after_its_capture),
    TEST(nothing_leaves_while_unknown_work_runs),
    TEST(nothing_leaves_under_a_destroyed_streams_work),
    ON_STAND_IN(nothing_leaves_under_a_destroyed_streams_work, "fresh handles"),
    TEST(a_loan_is_paged_and_is_no_allocation),
    ON_STAND_IN(a_launch_finds_room_once_another_library_has_let_go, ""),
    TEST(live_bytes_never_pass_the_budget_and_the_cap),
    TEST(what_was_served_from_the_host_returns_with_its_neighbours),
    ON_STAND_IN(nothing_leaves_under_a_peers_work, ""),
    ON_STAND_IN(a_kept_allocation_that_is_freed_stays_until_earlier_work_has_finished, ""),
    ON_STAND_IN(short_lived_streams_leave_no_events_behind, ""),
    ON_STAND_IN(a_captured_operations_hidden_operand_stays, ""),
    TEST(threads_and_streams_keep_their_bytes),
    ON_STAND_IN(what_is_kept_shared_or_exported_never_leaves, ""),
    ON_STAND_IN(an_operations_operands_are_there_for_each_of_its_launches, ""),
    ON_STAND_IN(another_librarys_failed_request_gets_room, ""),
    ON_STAND_IN(nothing_leaves_while_unknown_work_runs, "context events"),
    ON_STAND_IN(twice_the_budget_keeps_its_bytes, "host pieces"),
    {0},
};
