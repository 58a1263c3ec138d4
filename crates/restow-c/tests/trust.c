/* Paging loses no byte to an access that it did not foresee, or to a driver that fails. */
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>

#include "rig.h"

enum { COUNT = 4, UNKNOWN_ERROR = 999, MOST_TRIES = 3, ENOUGH = 8 };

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

const struct test trust_tests[] = {
    ON_STAND_IN(a_hidden_access_gets_the_right_bytes_or_faults, ""),
    ON_STAND_IN(no_failed_call_loses_a_byte, ""),
    {0},
};
