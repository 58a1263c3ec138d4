/* Forks, and memory that is shared with another process. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

enum { SENT = 5, ANSWERED = 6 };

static void wait_for_success(pid_t child) {
  int status = 0;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static atomic_int is_done;

static void *allocate_again_and_again(void *unused) {
  while (!is_done) {
    void *pointer = NULL;
    OK(restow_allocate(0, NULL, mib(8), &pointer));
    OK(restow_free(pointer));
    OK(restow_trim(0));
  }
  return unused;
}

static void a_fork_beside_an_allocating_thread_does_not_hang(void) {
  unsigned char *inherited = filled(NULL, KIB, 1);
  pthread_t thread = 0;
  CHECK(pthread_create(&thread, NULL, allocate_again_and_again, NULL) == 0);
  for (int round = 0; round < 24; round++) {
    const pid_t child = fork();
    if (child == 0) {
      void *pointer = NULL;
      alarm(10);
      OK(restow_free(inherited));
      OK(restow_trim(0));
      CHECK(restow_allocate(0, NULL, KIB, &pointer) == RESTOW_UNSUPPORTED);
      _exit(strstr(restow_last_error(), "fork") == NULL);
    }
    wait_for_success(child);
  }
  is_done = 1;
  CHECK(pthread_join(thread, NULL) == 0);
  OK(restow_free(inherited));
}

int receive(const char *ticket, size_t offset, size_t size) {
  unsigned char *base = NULL;
  use_device(0);
  OK(restow_open_shared(0, ticket, (void **)&base));
  CHECK(holds(NULL, base + offset, size, SENT));
  /* Closing must wait for this work. */
  CHECK(driver.fill(base + offset, ANSWERED, size, NULL) == 0);
  OK(restow_close_shared(base));
  return restow_close_shared(base) != RESTOW_BAD_POINTER;
}

/* Starts this program again as the receiver. */
static void send(void *pointer, size_t size) {
  const char *ticket = NULL;
  size_t offset = 0;
  char numbers[2][32];
  CHECK(driver.fill(pointer, SENT, size, NULL) == 0 && driver.synchronize(NULL) == 0);
  OK(restow_share(pointer, &ticket, &offset));
  (void)snprintf(numbers[0], sizeof numbers[0], "%zu", offset);
  (void)snprintf(numbers[1], sizeof numbers[1], "%zu", size);
  const pid_t child = fork();
  if (child == 0) {
    _exit(execl("/proc/self/exe", "receiver", ticket, numbers[0], numbers[1], NULL));
  }
  wait_for_success(child);
  CHECK(holds(NULL, pointer, size, ANSWERED));
}

static void small_large_and_stitched_allocations_are_shared(void) {
  unsigned char *small[] = {filled(NULL, KIB, 1), filled(NULL, KIB, 1)};
  unsigned char *blocks[8];
  OK(restow_set_budget(0, mib(50)));
  for (int index = 0; index < 8; index++) {
    blocks[index] = filled(NULL, mib(6), 1);
  }
  for (int index = 0; index < 8; index += 2) {
    OK(restow_free(blocks[index]));
  }
  unsigned char *stitched = filled(NULL, mib(11), 1);
  send(small[1], KIB);
  send(blocks[1], mib(6));
  send(stitched, mib(11));
  CHECK(holds(NULL, small[0], KIB, 1) && holds(NULL, blocks[3], mib(6), 1));
  for (int index = 1; index < 8; index += 2) {
    OK(restow_free(blocks[index]));
  }
  OK(restow_free(stitched));
  OK(restow_free(small[0]));
  OK(restow_free(small[1]));
}

static void a_bad_or_stale_ticket_is_an_error(void) {
  const char *bad[] = {NULL, "", "restow ", "restow x", "restow x 4-2", "restow nobody 0-2097152"};
  const char *ticket = NULL;
  size_t offset = 0;
  void *base = filled(NULL, mib(2), 1);
  OK(restow_share(base, &ticket, &offset));
  OK(restow_free(base));
  OK(restow_trim(0));
  CHECK(restow_open_shared(0, ticket, &base) == RESTOW_INVALID && base == NULL);
  CHECK(restow_share(&offset, &ticket, &offset) == RESTOW_BAD_POINTER);
  for (size_t index = 0; index < sizeof bad / sizeof *bad; index++) {
    CHECK(restow_open_shared(0, bad[index], &base) == RESTOW_INVALID);
  }
}

const struct test process_tests[] = {
    TEST(a_fork_beside_an_allocating_thread_does_not_hang),
    TEST(small_large_and_stitched_allocations_are_shared),
    TEST(a_bad_or_stale_ticket_is_an_error),
    {0},
};
