/* Runs each test of the C library in a process of its own, or those whose name has the argument in it. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

enum { SECONDS_FOR_A_TEST = 30 };

static int passes(const struct test *test) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(SECONDS_FOR_A_TEST);
    if (test->stand_in_lacking != NULL && *test->stand_in_lacking != 0) {
      driver.lack(test->stand_in_lacking);
    }
    use_device(0);
    test->run();
    OK(restow_trim(0));
    CHECK(statistics().allocations.now == 0 && statistics().reserved_bytes.now == 0);
    _exit(0);
  }
  int status = 0;
  const int has_ended = waitpid(child, &status, 0) == child;
  if (WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT) {
    (void)fprintf(stderr, "%s\n", WTERMSIG(status) == SIGALRM ? "it ran out of time" : "it crashed");
  }
  return has_ended && status == 0;
}

int main(int count, char **arguments) {
  const struct test *const lists[] = {basic_tests, stream_tests, capture_tests, process_tests,
                                      paging_tests, sleep_tests, trust_tests, table_tests,
                                      random_tests, last_free_tests};
  int passed = 0;
  int failed = 0;
  load_driver();
  if (count == 4) {
    return receive(arguments[1], strtoul(arguments[2], NULL, 10), strtoul(arguments[3], NULL, 10));
  }
  for (size_t list = 0; list < sizeof lists / sizeof *lists; list++) {
    for (const struct test *test = lists[list]; test->run != NULL; test++) {
      if ((test->stand_in_lacking != NULL && driver.fail == NULL) ||
          (count > 1 && strstr(test->name, arguments[1]) == NULL)) {
        continue;
      }
      if (passes(test)) {
        passed++;
      } else {
        failed++;
        (void)fprintf(stderr, "FAILED: %s\n", test->name);
      }
    }
  }
  printf("%d tests of the C library passed, and %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
