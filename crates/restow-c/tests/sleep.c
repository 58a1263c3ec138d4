/* Sleep and wake, with overflow and without. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rig.h"

static unsigned char *tagged(const char *tag, size_t size, unsigned char byte) {
  restow_set_tag(tag);
  unsigned char *block = filled(NULL, size, byte);
  CHECK(strcmp(restow_get_tag(), tag) == 0);
  restow_set_tag(NULL);
  return block;
}

static void check_and_free(unsigned char *block, size_t size, unsigned char byte) {
  CHECK(holds(NULL, block, size, byte));
  OK(restow_free(block));
}

static uint64_t reserved(void) { return statistics().reserved_bytes.now; }

static void all_memory_goes_back_and_a_graph_is_good_after_waking(void) {
  unsigned char *large = filled(NULL, mib(9), 1);
  unsigned char *small = filled(NULL, KIB, 2);
  unsigned char *copy = pinned(mib(2));
  void *stream = new_stream();
  CHECK(driver.synchronize(NULL) == 0 && driver.begin_capture(stream, 0) == 0);
  CHECK(driver.copy(copy, large, mib(2), stream) == 0);
  CHECK(restow_sleep(0, NULL, false) == RESTOW_INVALID);
  void *executable = end_capture(stream);
  OK(restow_sleep(RESTOW_ALL_DEVICES, NULL, false));
  CHECK(reserved() == 0 && paging().host_bytes >= mib(9));
  OK(restow_wake(RESTOW_ALL_DEVICES, NULL));
  CHECK(driver.launch_graph(executable, stream) == 0 && driver.synchronize(stream) == 0);
  CHECK(is_all(copy, mib(2), 1) && paging().host_bytes == 0);
  check_and_free(large, mib(9), 1);
  check_and_free(small, KIB, 2);
}

static void sleep_waits_for_the_work_before_it(void) {
  unsigned char *block = filled(NULL, mib(2), 1);
  void *stream = new_stream();
  CHECK(driver.synchronize(NULL) == 0);
  open_gate_soon(close_gate(stream));
  CHECK(driver.fill(block, 2, mib(2), stream) == 0);
  OK(restow_sleep(0, NULL, false));
  OK(restow_wake(0, NULL));
  check_and_free(block, mib(2), 2);
}

static void only_what_has_changed_is_copied_again_and_copies_can_go_back(void) {
  unsigned char *same = filled(NULL, mib(8), 1);
  unsigned char *changing = filled(NULL, mib(2), 0);
  for (unsigned char round = 1; round <= 3; round++) {
    CHECK(driver.fill(changing, round, mib(2), NULL) == 0);
    OK(restow_sleep(0, NULL, false));
    CHECK(paging().spilled_bytes <= mib(10 + 2 * round));
    OK(restow_wake(0, NULL));
  }
  OK(restow_release_host_copies(0));
  CHECK(paging().pinned_bytes == 0);
  OK(restow_sleep(0, NULL, false));
  OK(restow_wake(0, NULL));
  check_and_free(same, mib(8), 1);
  check_and_free(changing, mib(2), 3);
}

static void tags_sleep_and_wake_apart_and_what_is_kept_stays(void) {
  unsigned char *weights = tagged("weights", mib(12), 1);
  unsigned char *cache = tagged("cache", mib(16), 2);
  unsigned char *kept = tagged("cache", mib(2), 3);
  OK(restow_keep(kept));
  CHECK(restow_sleep(0, "cahce", true) == RESTOW_INVALID);
  OK(restow_sleep(0, "cache", true));
  CHECK(reserved() == mib(14) && paging().spilled_bytes == 0 && holds(NULL, weights, mib(12), 1));
  OK(restow_sleep(0, "weights", false));
  OK(restow_wake(0, "cache"));
  CHECK(reserved() == mib(18) && driver.fill(cache, 4, mib(16), NULL) == 0);
  OK(restow_wake(0, "weights"));
  check_and_free(weights, mib(12), 1);
  check_and_free(cache, mib(16), 4);
  check_and_free(kept, mib(2), 3);
}

static void what_has_no_tag_wakes_with_any_tag(void) {
  unsigned char *weights = tagged("weights", mib(12), 1);
  unsigned char *cache = tagged("cache", mib(16), 2);
  unsigned char *workspace = filled(NULL, mib(4), 3);
  OK(restow_sleep(0, NULL, false));
  OK(restow_wake(0, "weights"));
  CHECK(reserved() == mib(16));
  check_and_free(weights, mib(12), 1);
  check_and_free(workspace, mib(4), 3);
  OK(restow_free(cache));
}

static void others_get_the_budget_meanwhile_and_a_wake_with_no_room_loses_nothing(void) {
  void *refused = NULL;
  OK(restow_set_budget(0, mib(20)));
  unsigned char *weights = tagged("weights", mib(16), 1);
  OK(restow_sleep(0, "weights", false));
  unsigned char *other = filled(NULL, mib(12), 2);
  CHECK(restow_allocate(0, NULL, mib(12), &refused) == RESTOW_OUT_OF_MEMORY);
  CHECK(restow_wake(0, NULL) == RESTOW_OUT_OF_MEMORY);
  check_and_free(other, mib(12), 2);
  OK(restow_wake(0, NULL));
  CHECK(statistics().reserved_bytes.peak <= mib(20));
  check_and_free(weights, mib(16), 1);
}

/* The bytes come back packed, and the budget has no room for those beside the last piece. */
static void what_filled_the_budget_can_wake(void) {
  OK(restow_set_budget(0, mib(16)));
  unsigned char *weights = filled(NULL, mib(16), 1);
  OK(restow_sleep(0, NULL, false));
  OK(restow_wake(0, NULL));
  CHECK(reserved() == mib(16) && statistics().reserved_bytes.peak == mib(16));
  check_and_free(weights, mib(16), 1);
}

/* The sizes of the blocks add up to less than their pieces do. */
static void with_overflow_no_more_wakes_than_the_device_holds(void) {
  unsigned char *blocks[8];
  /* Packed bytes that find no room on the device are fetched twice. */
  set_variable("RESTOW_PACKING", "0");
  OK(restow_set_budget(0, mib(64)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  for (unsigned char index = 0; index < 8; index++) {
    blocks[index] = filled(NULL, mib(13) / 4, index);
  }
  OK(restow_set_budget(0, mib(13)));
  OK(restow_sleep(0, NULL, false));
  const uint64_t fetched_before = paging().fetched_bytes;
  OK(restow_wake(0, NULL));
  CHECK(reserved() >= mib(8) && paging().fetched_bytes - fetched_before <= reserved());
  for (unsigned char index = 0; index < 8; index++) {
    check_and_free(blocks[index], mib(13) / 4, index);
  }
}

static int standard_error[2];

static void pass_if_the_fault_was_explained(void) {
  char said[KIB] = "";
  CHECK(write(standard_error[1], "\n", 1) == 1 && read(standard_error[0], said, sizeof said - 1) > 0);
  _exit(strstr(said, "sleep may be the cause") == NULL);
}

/* The program meets the fault in a call of the driver, and ends without another call of restow's. */
static void a_fault_on_what_sleeps_is_explained_when_the_program_ends(void) {
  CHECK(pipe(standard_error) == 0 && dup2(standard_error[1], STDERR_FILENO) >= 0);
  /* Exit handlers run in reverse order, so this one comes after restow's. */
  CHECK(atexit(pass_if_the_fault_was_explained) == 0);
  gate word = (gate)filled(NULL, KIB, 1);
  OK(restow_sleep(0, NULL, false));
  CHECK(driver.wait_for_value(NULL, word, 1, 0) == 0 && driver.synchronize(NULL) != 0);
  /* NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread exits. */
  exit(1);
}

/* The two share a piece, so the sleeper's bytes stay on the device for as long as the other's are needed. */
static void a_freed_neighbour_of_a_sleeper_is_not_unmapped_under_its_work(void) {
  unsigned char *sleeper = tagged("sleeper", KIB, 1);
  unsigned char *neighbour = filled(NULL, KIB, 2);
  unsigned char *copy = pinned(KIB);
  OK(restow_sleep(0, "sleeper", false));
  gate held = close_gate(NULL);
  CHECK(driver.copy(copy, neighbour, KIB, NULL) == 0);
  OK(restow_free(neighbour));
  OK(restow_free(filled(NULL, mib(2), 3)));
  sleep_ms(50);
  open_gate(held);
  CHECK(driver.synchronize(NULL) == 0 && is_all(copy, KIB, 2));
  OK(restow_sleep(0, "sleeper", false));
  CHECK(reserved() == 0);
  OK(restow_wake(0, "sleeper"));
  check_and_free(sleeper, KIB, 1);
}

static void with_overflow_a_launch_wakes_what_it_names(void) {
  OK(restow_set_budget(0, mib(64)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  unsigned char *named = filled(NULL, mib(12), 1);
  unsigned char *other = filled(NULL, mib(16), 2);
  OK(restow_sleep(0, NULL, false));
  CHECK(reserved() == 0 && holds(NULL, named, mib(12), 1) && paging().host_bytes == mib(16));
  check_and_free(named, mib(12), 1);
  check_and_free(other, mib(16), 2);
}

static void a_sleep_that_the_host_has_no_room_for_leaves_all_awake(void) {
  unsigned char *blocks[8];
  /* Packed, these bytes would fit. */
  set_variable("RESTOW_PACKING", "0");
  OK(restow_set_overflow(0, mib(4)));
  OK(restow_set_budget(0, mib(64)));
  for (unsigned char index = 0; index < 8; index++) {
    blocks[index] = filled(NULL, mib(2), index);
  }
  CHECK(statistics().reserved_bytes.now == mib(16));
  CHECK(restow_sleep(0, NULL, false) == RESTOW_OUT_OF_MEMORY && paging().host_bytes == 0);
  for (unsigned char index = 0; index < 8; index++) {
    check_and_free(blocks[index], mib(2), index);
  }
}

static void overflow_can_be_allowed_after_a_sleep(void) {
  unsigned char *first = filled(NULL, mib(8), 1);
  OK(restow_sleep(0, NULL, false));
  OK(restow_wake(0, NULL));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  OK(restow_set_budget(0, mib(12)));
  unsigned char *second = filled(NULL, mib(8), 2);
  check_and_free(first, mib(8), 1);
  check_and_free(second, mib(8), 2);
}

const struct test sleep_tests[] = {
    TEST(all_memory_goes_back_and_a_graph_is_good_after_waking),
    TEST(sleep_waits_for_the_work_before_it),
    TEST(only_what_has_changed_is_copied_again_and_copies_can_go_back),
    TEST(tags_sleep_and_wake_apart_and_what_is_kept_stays),
    TEST(what_has_no_tag_wakes_with_any_tag),
    TEST(others_get_the_budget_meanwhile_and_a_wake_with_no_room_loses_nothing),
    TEST(a_freed_neighbour_of_a_sleeper_is_not_unmapped_under_its_work),
    TEST(with_overflow_a_launch_wakes_what_it_names),
    TEST(a_sleep_that_the_host_has_no_room_for_leaves_all_awake),
    TEST(overflow_can_be_allowed_after_a_sleep),
    TEST(what_filled_the_budget_can_wake),
    TEST(with_overflow_no_more_wakes_than_the_device_holds),
    ON_STAND_IN(a_fault_on_what_sleeps_is_explained_when_the_program_ends, ""),
    {0},
};
