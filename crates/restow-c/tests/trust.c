/* Paging loses no byte to an access that it did not foresee, or to a driver that fails. */
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "rig.h"

enum { COUNT = 4, OUT_OF_MEMORY = 2, UNKNOWN_ERROR = 999, MOST_TRIES = 3, ENOUGH = 8 };

static unsigned char *blocks[COUNT];

static void fill_twice_the_budget(void) {
  OK(restow_set_budget(0, mib(COUNT)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  for (int index = 0; index < COUNT; index++) {
    blocks[index] = filled(NULL, mib(2), (unsigned char)index);
  }
}

static void free_all(void) {
  for (int index = 0; index < COUNT; index++) {
    OK(restow_free(blocks[index]));
  }
}

static atomic_bool is_over;
static atomic_int hits, faults;
static _Thread_local sigjmp_buf at_a_fault;

static void jump_back(int signal) {
  /* NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): the fault is this thread's own. */
  siglongjmp(at_a_fault, signal);
}

/* The stand-in's memory is the host's, so this thread stands for a kernel with a hidden pointer. It counts
 * up in the last word of a block, at any moment of the block's trips. */
static void *count_unseen(void *block) {
  volatile unsigned *word = (unsigned *)((unsigned char *)block + mib(2)) - 1;
  volatile unsigned right = 0;
  volatile bool was_there = true;
  if (sigsetjmp(at_a_fault, 1) != 0) {
    faults += was_there;
    was_there = false;
    (void)sched_yield();
  }
  while (!is_over) {
    CHECK(*word == right);
    *word = right + 1;
    right++;
    hits += !was_there;
    was_there = true;
  }
  return NULL;
}

static void a_hidden_access_gets_the_right_bytes_or_faults(void) {
  pthread_t thread = 0;
  fill_twice_the_budget();
  CHECK(driver.synchronize(NULL) == 0 && signal(SIGSEGV, jump_back) != SIG_ERR);
  CHECK(pthread_create(&thread, NULL, count_unseen, blocks[0]) == 0);
  while (hits < ENOUGH || faults < ENOUGH) {
    CHECK(holds(NULL, blocks[0], KIB, 0));
    OK(restow_sleep(0, NULL, false));
  }
  is_over = true;
  CHECK(pthread_join(thread, NULL) == 0);
  free_all();
}

/* Repeats a call that may be struck. */
#define AT_LAST(call)                             \
  for (int tries = 1; (call) != 0; tries++) {     \
    CHECK(tries < MOST_TRIES);                    \
  }

/* Each block is written, leaves, and comes back. False if the planned failure did not strike. */
static bool page_each_block(unsigned char *copy, unsigned char byte) {
  for (int index = 0; index < COUNT; index++) {
    AT_LAST(driver.fill(blocks[index], byte, KIB, NULL));
  }
  for (int index = 0; index < COUNT; index++) {
    AT_LAST(driver.copy(copy, blocks[index], 2 * (size_t)KIB, NULL));
    AT_LAST(driver.synchronize(NULL));
    CHECK(is_all(copy, KIB, byte) && is_all(copy + KIB, KIB, (unsigned char)index));
  }
  AT_LAST(restow_sleep(0, NULL, false));
  return driver.share_plan();
}

static void no_failed_call_loses_a_byte(void) {
  const char *const functions[] = {"cuMemCreate",    "cuMemAddressReserve", "cuMemMap",
                                   "cuMemSetAccess", "cuMemUnmap",          "cuMemcpyAsync",
                                   "cuLaunchKernel", "cuEventQuery",        "cuEventRecord"};
  enum { MOST_CALLS = 12 };
  unsigned char *copy = pinned(2 * (size_t)KIB);
  unsigned char byte = 0;
  fill_twice_the_budget();
  /* Every round then starts with no memory on the device, and makes each of the calls. */
  OK(restow_sleep(0, NULL, false));
  for (size_t row = 0; row < sizeof functions / sizeof *functions; row++) {
    unsigned call = 0;
    do {
      driver.fail(functions[row], call, UNKNOWN_ERROR);
      (void)driver.share_plan();
    } while (page_each_block(copy, ++byte) && ++call < MOST_CALLS);
    CHECK(call > 0);
  }
  free_all();
}

static void a_host_with_no_more_memory_refuses_a_request_and_loses_nothing(void) {
  unsigned char *copy = pinned(mib(2));
  void *refused = NULL;
  OK(restow_set_budget(0, COUNT * mib(2)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  for (int index = 0; index < COUNT; index++) {
    blocks[index] = filled(NULL, mib(2), (unsigned char)index);
  }
  driver.lack("host memory");
  CHECK(restow_allocate(0, NULL, mib(2), &refused) == RESTOW_OUT_OF_MEMORY);
  CHECK(restow_sleep(0, NULL, false) == RESTOW_OUT_OF_MEMORY);
  for (int index = 0; index < COUNT; index++) {
    CHECK(driver.copy(copy, blocks[index], mib(2), NULL) == 0 && driver.synchronize(NULL) == 0);
    CHECK(is_all(copy, mib(2), (unsigned char)index));
  }
  free_all();
}

static void a_host_that_has_refused_memory_once_is_asked_again(void) {
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  unsigned char *block = filled(NULL, mib(2), 1);
  driver.fail("cuMemHostAlloc", 0, OUT_OF_MEMORY);
  (void)driver.share_plan();
  OK(restow_set_budget(0, 0));
  CHECK(driver.share_plan() && statistics().reserved_bytes.now == 0);
  OK(restow_free(block));
}

/* It waits for longer than the pager does between two looks at the device's free memory. */
static void *pass_if_the_driver_is_left_alone(void *unused) {
  (void)unused;
  driver.fail(NULL, 0, UNKNOWN_ERROR);
  (void)driver.share_plan();
  sleep_ms(500);
  _exit(driver.share_plan());
}

/* The stand-in keeps no plan for a thread that is ending, so another thread makes the check. */
static void check_at_exit(void) { on_another_thread(pass_if_the_driver_is_left_alone, NULL); }

/* The driver shuts down in an exit handler, and does not wait for the threads that still call it. */
static void the_pager_leaves_the_driver_alone_when_the_program_ends(void) {
  /* Exit handlers run in reverse order, so this one comes after restow's. */
  CHECK(atexit(check_at_exit) == 0);
  fill_twice_the_budget();
  OK(restow_set_budget(0, RESTOW_NO_LIMIT));
  /* NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread exits. */
  exit(1);
}

/* It goes on until more host memory has had to be pinned. */
static void *pass_if_paging_goes_on(void *unused) {
  (void)unused;
  use_device(0);
  const unsigned char *first = filled(NULL, mib(2), 1);
  const uint64_t pinned_before = paging().pinned_bytes;
  while (paging().pinned_bytes <= pinned_before) {
    filled(NULL, mib(2), 2);
  }
  _exit(!holds(NULL, first, mib(2), 1));
}

static void page_at_exit(void) { on_another_thread(pass_if_paging_goes_on, NULL); }

static void an_exit_handler_can_page_without_the_pagers_threads(void) {
  CHECK(atexit(page_at_exit) == 0);
  fill_twice_the_budget();
  /* NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread exits. */
  exit(1);
}

const struct test trust_tests[] = {
    ON_STAND_IN(an_exit_handler_can_page_without_the_pagers_threads, ""),
    ON_STAND_IN(a_host_with_no_more_memory_refuses_a_request_and_loses_nothing, ""),
    ON_STAND_IN(a_host_that_has_refused_memory_once_is_asked_again, "host pieces"),
    ON_STAND_IN(the_pager_leaves_the_driver_alone_when_the_program_ends, ""),
    ON_STAND_IN(a_hidden_access_gets_the_right_bytes_or_faults, ""),
    ON_STAND_IN(no_failed_call_loses_a_byte, ""),
    {0},
};
