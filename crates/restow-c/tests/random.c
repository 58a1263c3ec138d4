/* Random programs of several threads, which check every byte while restow pages them or puts them to sleep.
 *
 * Each thread has its own blocks, and a shadow of each in ordinary memory. The threads share the budget
 * and the pieces. Set RESTOW_TEST_SEED and RESTOW_TEST_STEPS to run other programs than the usual ones. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rig.h"

enum { THREADS = 3, BLOCKS = 5, USUAL_STEPS = 120, LARGEST = 7 * MIB, THREAD_LOCAL = 1 };
enum { DRIVER_OUT_OF_MEMORY = 2, UNKNOWN_ERROR = 999 };

/* Under CAPPED and FAILING, a request or a launch may be refused. Under SLEEP_ALONE, overflow is not allowed. */
static enum { PAGING, CAPPED, FAILING, SLEEP_ALONE } mode;
static atomic_int checks;

struct block {
  unsigned char *device;
  unsigned char *shadow;
  size_t size;
  bool is_kept;
};

struct program {
  unsigned seed;
  const char *tag;
  void *stream;
  unsigned char *readback;
  struct block blocks[BLOCKS];
  /* A graph that copies the start of block 0 to block 1, or NULL. */
  void *graph;
};

static unsigned setting(const char *name, unsigned usual) {
  /* NOLINTNEXTLINE(concurrency-mt-unsafe): no thread sets a variable. */
  const char *text = getenv(name);
  return text == NULL ? usual : (unsigned)strtoul(text, NULL, 10);
}

static size_t below(struct program *program, size_t end) { return (size_t)rand_r(&program->seed) % end; }

static size_t least(size_t first, size_t second) { return first < second ? first : second; }

static bool was_launched(int status) {
  CHECK(status == 0 || (mode == CAPPED && status == DRIVER_OUT_OF_MEMORY) ||
        (mode == FAILING && (status == UNKNOWN_ERROR || status == DRIVER_OUT_OF_MEMORY)));
  return status == 0;
}

static bool succeeded(enum restow_status status) {
  CHECK(status == RESTOW_OK || (mode == CAPPED && status == RESTOW_OUT_OF_MEMORY) ||
        (mode == FAILING && (status == RESTOW_DRIVER_FAILED || status == RESTOW_OUT_OF_MEMORY)));
  return status == RESTOW_OK;
}

static void fill(struct program *program, struct block *block, size_t start, size_t size) {
  const unsigned char byte = (unsigned char)below(program, 256);
  while (!was_launched(driver.fill(block->device + start, byte, size, program->stream))) {
  }
  memset(block->shadow + start, byte, size);
}

/* Some uploads do not pack at all, and the others pack as 16-bit floats do. */
static void upload(struct program *program, struct block *block) {
  const uint64_t mask = below(program, 2) == 0 ? UINT64_MAX : 0x80ff80ff80ff80ffU;
  uint64_t state = below(program, RAND_MAX) + 1;
  for (size_t at = 0; at + sizeof state <= block->size; at += sizeof state) {
    state = (state ^ state >> 29U) * 0x9e3779b97f4a7c15U;
    const uint64_t word = state & mask;
    memcpy(block->shadow + at, &word, sizeof word);
  }
  while (!was_launched(driver.upload(block->device, block->shadow, block->size, program->stream))) {
  }
}

static void copy(struct program *program, struct block *target, const struct block *source) {
  const size_t size = 1 + below(program, least(target->size, source->size));
  const size_t start = below(program, target->size - size + 1);
  if (was_launched(driver.copy(target->device + start, source->device, size, program->stream))) {
    memcpy(target->shadow + start, source->shadow, size);
  }
}

static void check_bytes(struct program *program, const struct block *block) {
  while (!was_launched(driver.copy(program->readback, block->device, block->size, program->stream))) {
  }
  CHECK(driver.synchronize(program->stream) == 0);
  CHECK(memcmp(program->readback, block->shadow, block->size) == 0);
  checks++;
}

static void allocate(struct program *program, struct block *block) {
  const size_t size = 1 + below(program, below(program, 4) == 0 ? MIB : LARGEST);
  void *pointer = NULL;
  if (succeeded(restow_allocate(0, program->stream, size, &pointer))) {
    *block = (struct block){pointer, malloc(size), size, false};
    CHECK(block->shadow != NULL);
    fill(program, block, 0, size);
  }
}

static void release(struct program *program, struct block *block) {
  if (program->graph != NULL && block < &program->blocks[2]) {
    CHECK(driver.destroy_executable(program->graph) == 0);
    program->graph = NULL;
  }
  /* The block may have been allocated for an earlier stream of this thread. */
  CHECK(block->device == NULL || restow_note_use(block->device, 0, program->stream) == RESTOW_OK);
  OK(restow_free(block->device));
  free(block->shadow);
  *block = (struct block){0};
}

static void capture_or_launch_graph(struct program *program) {
  const struct block *blocks = program->blocks;
  const size_t size = least(blocks[0].size, blocks[1].size);
  if (program->graph != NULL) {
    if (was_launched(driver.launch_graph(program->graph, program->stream))) {
      memcpy(blocks[1].shadow, blocks[0].shadow, size);
    }
  } else if (size > 0 && (mode == PAGING || mode == SLEEP_ALONE)) {
    CHECK(driver.begin_capture(program->stream, THREAD_LOCAL) == 0);
    CHECK(driver.copy(blocks[1].device, blocks[0].device, size, program->stream) == 0);
    program->graph = end_capture(program->stream);
  }
}

/* A call is refused while another thread captures. */
#define BETWEEN_CAPTURES(status, call) \
  while (((status) = (call)) == RESTOW_INVALID) {}

static void sleep_and_wake(struct program *program) {
  const bool discards = below(program, 4) == 0;
  const bool takes_all = mode != SLEEP_ALONE && !discards && below(program, 4) == 0;
  enum restow_status status = RESTOW_OK;
  BETWEEN_CAPTURES(status, restow_sleep(0, takes_all ? NULL : program->tag, discards));
  (void)succeeded(status);
  if (mode == SLEEP_ALONE || below(program, 2) == 0) {
    BETWEEN_CAPTURES(status, restow_wake(0, program->tag));
    (void)succeeded(status);
  }
  for (struct block *block = program->blocks; discards && block < &program->blocks[BLOCKS]; block++) {
    if (block->device != NULL && !block->is_kept) {
      fill(program, block, 0, block->size);
    }
  }
}

/* The stand-in's memory is the host's, so this is an access that restow cannot see. */
static void keep_and_use_unseen(struct program *program, struct block *block) {
  block->is_kept = true;
  if (succeeded(restow_keep(block->device))) {
    CHECK(driver.synchronize(program->stream) == 0);
    CHECK(memcmp(block->device, block->shadow, block->size) == 0);
    block->device[0] = ++block->shadow[0];
  }
}

static void take_a_rare_step(struct program *program, struct block *block) {
  switch (below(program, 7)) {
    case 0:
      CHECK(driver.synchronize(program->stream) == 0 && driver.destroy_stream(program->stream) == 0);
      program->stream = new_stream();
      break;
    case 1:
      (void)succeeded(restow_trim(0));
      break;
    case 2:
      CHECK(restow_release_host_copies(0) != RESTOW_INTERNAL);
      break;
    case 3:
      keep_and_use_unseen(program, block);
      break;
    case 4:
      (void)succeeded(restow_set_budget(0, mode == SLEEP_ALONE ? mib(512) : mib(8 + below(program, 40))));
      break;
    default:
      sleep_and_wake(program);
  }
}

static void take_a_step(struct program *program) {
  struct block *block = &program->blocks[below(program, BLOCKS)];
  const struct block *other = &program->blocks[below(program, BLOCKS)];
  const size_t choice = below(program, 20);
  if (block->device == NULL) {
    allocate(program, block);
  } else if (choice < 3) {
    const size_t start = below(program, block->size);
    fill(program, block, start, choice == 0 ? 1 : 1 + below(program, block->size - start));
  } else if (choice < 4) {
    upload(program, block);
  } else if (choice < 8 && other != block && other->device != NULL) {
    copy(program, block, other);
  } else if (choice < 12) {
    check_bytes(program, block);
  } else if (choice < 14) {
    capture_or_launch_graph(program);
  } else if (choice < 17) {
    release(program, block);
  } else {
    take_a_rare_step(program, block);
  }
}

static void plan_a_failure(struct program *program) {
  static const char *const functions[] = {
      "cuMemCreate",   "cuMemAddressReserve", "cuMemMap",     "cuMemSetAccess", "cuMemUnmap",
      "cuMemcpyAsync", "cuLaunchKernel",      "cuEventQuery", "cuEventRecord",  "cuEventCreate"};
  const char *function = functions[below(program, sizeof functions / sizeof *functions)];
  driver.fail(function, (unsigned)below(program, 4), UNKNOWN_ERROR);
  (void)driver.share_plan();
}

static void *run_program(void *argument) {
  struct program *program = argument;
  use_device(0);
  restow_set_tag(program->tag);
  program->stream = new_stream();
  for (unsigned step = setting("RESTOW_TEST_STEPS", USUAL_STEPS); step > 0; step--) {
    if (mode == FAILING && step % 2 == 0) {
      plan_a_failure(program);
    }
    take_a_step(program);
  }
  for (struct block *block = program->blocks; block < &program->blocks[BLOCKS]; block++) {
    if (block->device != NULL) {
      check_bytes(program, block);
      release(program, block);
    }
  }
  return NULL;
}

static void run_programs(void) {
  static const char *const tags[THREADS] = {"first", "second", "third"};
  struct program programs[THREADS];
  pthread_t threads[THREADS];
  /* A hang is told from a long program on a busy machine by allowing half a second a step. */
  alarm(setting("RESTOW_TEST_STEPS", USUAL_STEPS) / 2 + 1);
  for (unsigned index = 0; index < THREADS; index++) {
    const unsigned seed = setting("RESTOW_TEST_SEED", 0) * THREADS + index;
    programs[index] = (struct program){.seed = seed, .tag = tags[index], .readback = pinned(LARGEST)};
  }
  for (int index = 0; index < THREADS; index++) {
    CHECK(pthread_create(&threads[index], NULL, run_program, &programs[index]) == 0);
  }
  for (int index = 0; index < THREADS; index++) {
    CHECK(pthread_join(threads[index], NULL) == 0);
  }
  /* This takes back any failure that has not struck. */
  (void)driver.share_plan();
  CHECK(checks > BLOCKS && paging().fetched_bytes > 0);
  CHECK(paging().host_bytes == 0);
}

static void random_programs_keep_their_bytes_under_paging(void) {
  OK(restow_set_budget(0, mib(24)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  run_programs();
}

static void random_programs_keep_their_bytes_under_a_tight_cap(void) {
  mode = CAPPED;
  OK(restow_set_budget(0, mib(24)));
  OK(restow_set_overflow(0, mib(12)));
  run_programs();
}

/* The first budget sets the size of the pieces, and only large pieces gain by packing. */
static void use_large_pieces(void) {
  OK(restow_set_budget(0, mib(512)));
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  OK(restow_free(filled(NULL, 1, 0)));
  OK(restow_set_budget(0, mib(40)));
}

static void random_programs_keep_their_bytes_in_large_pieces(void) {
  use_large_pieces();
  run_programs();
}

static void random_programs_keep_their_bytes_while_calls_fail(void) {
  mode = FAILING;
  use_large_pieces();
  run_programs();
}

static void random_programs_keep_their_bytes_through_sleep(void) {
  mode = SLEEP_ALONE;
  run_programs();
}

const struct test random_tests[] = {
    ON_STAND_IN(random_programs_keep_their_bytes_under_paging, "fresh handles"),
    ON_STAND_IN(random_programs_keep_their_bytes_under_a_tight_cap, ""),
    ON_STAND_IN(random_programs_keep_their_bytes_through_sleep, ""),
    ON_STAND_IN(random_programs_keep_their_bytes_in_large_pieces, "context events"),
    ON_STAND_IN(random_programs_keep_their_bytes_while_calls_fail, ""),
    {0},
};
