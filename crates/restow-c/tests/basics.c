/* Arguments, budgets, overflow, lists and the journal. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rig.h"

static void bad_arguments_are_errors(void) {
  unsigned char *live = filled(NULL, 1000, 1);
  void *pointer = live;
  int device = -1;
  size_t size = 0;
  OK(restow_find(live, &device, &size));
  CHECK(device == 0 && size == 1024 && statistics().requested_bytes.now == 1000);
  CHECK(restow_free(live + 512) == RESTOW_BAD_POINTER);
  CHECK(strstr(restow_last_error(), "restow: ") != NULL);
  CHECK(restow_note_use(live, 63, NULL) == RESTOW_INVALID);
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
  CHECK(restow_list(0, NULL, NULL) == RESTOW_INVALID);
  CHECK(restow_allow_peer(0, 63) == RESTOW_INVALID);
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
    driver.fail(functions[index], 0, UNKNOWN_ERROR);
    CHECK(restow_allocate(0, NULL, mib(8), &pointer) == RESTOW_DRIVER_FAILED);
    OK(restow_free(filled(NULL, mib(8), 2)));
    OK(restow_trim(0));
  }
  CHECK(holds(NULL, kept, mib(2), 1));
  OK(restow_free(kept));
}

static void a_journal_is_kept(void) {
  char path[64];
  char start[32] = "";
  (void)snprintf(path, sizeof path, "/tmp/restow-%d.journal", getpid());
  OK(restow_record(0, path));
  holes_are_stitched_within_the_budget();
  OK(restow_record(0, NULL));
  FILE *journal = fopen(path, "r");
  if (journal != NULL) {
    (void)fgets(start, sizeof start, journal);
    (void)fclose(journal);
  }
  CHECK(strstr(start, "# restow journal") == start && remove(path) == 0);
}

struct sums {
  uint64_t bytes[RESTOW_LOST + 1];
  uint64_t segment_end;
  const void *wanted;
  int has_found;
};

static void add_up(void *context, const struct restow_range *range) {
  struct sums *sums = context;
  sums->bytes[range->kind] += range->size;
  if (range->kind == RESTOW_SEGMENT) {
    CHECK(range->address > sums->segment_end);
    sums->segment_end = range->address + range->size;
  } else if (range->kind == RESTOW_ALLOCATION) {
    CHECK(range->address + range->size <= sums->segment_end);
    sums->has_found += range->address == (uintptr_t)sums->wanted;
  }
}

/* `changes` adds up all changes so far. */
static void check_the_lists(struct sums *changes, const void *live) {
  struct sums now = {.wanted = live};
  OK(restow_list(0, add_up, &now));
  OK(restow_list_changes(0, add_up, changes));
  CHECK(now.has_found && now.bytes[RESTOW_ALLOCATION] == statistics().allocated_bytes.now);
  CHECK(now.bytes[RESTOW_SEGMENT] == statistics().reserved_bytes.now);
  CHECK(now.bytes[RESTOW_SEGMENT] == changes->bytes[RESTOW_GAINED] - changes->bytes[RESTOW_LOST]);
}

static void lists_show_each_byte_once_and_each_allocation_at_its_address(void) {
  struct sums changes = {0};
  unsigned char *blocks[8];
  OK(restow_set_budget(0, mib(48)));
  for (int index = 0; index < 8; index++) {
    blocks[index] = filled(NULL, mib(6), 1);
    check_the_lists(&changes, blocks[index]);
  }
  for (int index = 0; index < 8; index += 2) {
    OK(restow_free(blocks[index]));
  }
  unsigned char *stitched = filled(NULL, mib(11) + 512, 2);
  check_the_lists(&changes, stitched);
  CHECK(changes.bytes[RESTOW_LOST] >= mib(11));
  OK(restow_free(stitched));
  check_the_lists(&changes, blocks[1]);
  OK(restow_trim(0));
  check_the_lists(&changes, blocks[1]);
  for (int index = 1; index < 8; index += 2) {
    OK(restow_free(blocks[index]));
  }
}

static void a_large_request_is_served(void) {
  unsigned char *large = filled(NULL, mib(64), 1);
  CHECK(holds(NULL, large, mib(64), 1));
  OK(restow_free(large));
}

static void allowing_a_peer_starts_no_context_there(void) {
  unsigned flags = 0;
  int is_active = 1;
  OK(restow_allow_peer(0, 2));
  a_large_request_is_served();
  CHECK(driver.is_started(2, &flags, &is_active) == 0 && !is_active);
}

const struct test basic_tests[] = {
    TEST(bad_arguments_are_errors),
    TEST(holes_are_stitched_within_the_budget),
    TEST(small_frees_hold_little_back_and_nothing_under_a_budget),
    TEST(a_spike_overflows_to_the_host_and_passes),
    TEST(a_journal_is_kept),
    TEST(lists_show_each_byte_once_and_each_allocation_at_its_address),
    ON_STAND_IN(each_device_has_its_own_manager, ""),
    ON_STAND_IN(a_failing_driver_loses_nothing, ""),
    ON_STAND_IN(allowing_a_peer_starts_no_context_there, ""),
    ON_STAND_IN(a_spike_overflows_to_the_host_and_passes, "host pieces"),
    ON_STAND_IN(a_large_request_is_served, "RDMA"),
    ON_STAND_IN(a_large_request_is_served, "free figure"),
    ON_STAND_IN(holes_are_stitched_within_the_budget, "context events"),
    {0},
};
