/* Tables of pointers that the host uploads. Work that names a table finds its entries on the device.
 *
 * Here every launch evicts all that it does not name. The stand-in's memory is the host's, so a read by the
 * test stands for a kernel that follows an entry. */
#include <string.h>

#include "rig.h"

static unsigned char *first, *second, *table;

static void allocate_blocks(void) {
  set_variable("RESTOW_EVICT_ALL", "1");
  OK(restow_set_overflow(0, RESTOW_NO_LIMIT));
  first = filled(NULL, KIB, 1);
  second = filled(NULL, KIB, 2);
  table = filled(NULL, KIB, 0);
}

static void check_both_entries_and_free(void) {
  CHECK(is_all(first, KIB, 1) && is_all(second, KIB, 2));
  OK(restow_free(first));
  OK(restow_free(second));
  OK(restow_free(table));
}

static void an_upload_replaces_only_the_entries_that_it_overwrites(void) {
  allocate_blocks();
  unsigned char *replaced = filled(NULL, KIB, 3);
  const void *const entries[] = {NULL, second, replaced};
  CHECK(driver.upload(table, (const void *)entries, sizeof entries, NULL) == 0);
  for (size_t entry = 0; entry < 3; entry += 2) {
    CHECK(driver.upload(table + entry * sizeof first, (const void *)&first, sizeof first, NULL) == 0);
  }
  CHECK(driver.fill(table + KIB - 1, 0, 1, NULL) == 0 && paging().host_bytes == mib(2));
  check_both_entries_and_free();
  OK(restow_free(replaced));
}

static void a_table_that_is_copied_on_the_device_keeps_its_entries(void) {
  allocate_blocks();
  const void *const entries[] = {first, second};
  unsigned char *original = filled(NULL, KIB, 0);
  CHECK(driver.upload(original, (const void *)entries, sizeof entries, NULL) == 0);
  CHECK(driver.copy(table + sizeof entries, original, sizeof entries, NULL) == 0);
  OK(restow_free(original));
  CHECK(driver.fill(table, 0, 1, NULL) == 0);
  check_both_entries_and_free();
}

static void a_graph_gets_the_entries_of_each_table_that_it_uploads_to_one_place(void) {
  allocate_blocks();
  void *stream = new_stream();
  CHECK(driver.synchronize(NULL) == 0 && driver.begin_capture(stream, 0) == 0);
  CHECK(driver.upload(table, (const void *)&first, sizeof first, stream) == 0);
  CHECK(driver.upload(table, (const void *)&second, sizeof second, stream) == 0);
  void *executable = end_capture(stream);
  OK(restow_free(filled(NULL, KIB, 3)));
  CHECK(driver.launch_graph(executable, stream) == 0 && driver.synchronize(stream) == 0);
  check_both_entries_and_free();
}

static void an_entry_may_point_to_another_table(void) {
  allocate_blocks();
  CHECK(driver.upload(first + KIB / 2, (const void *)&second, sizeof second, NULL) == 0);
  CHECK(driver.upload(table, (const void *)&first, sizeof first, NULL) == 0);
  CHECK(driver.synchronize(NULL) == 0);
  memset(first, 1, KIB);
  check_both_entries_and_free();
}

static void a_freed_table_names_nothing(void) {
  allocate_blocks();
  unsigned char *freed = filled(NULL, KIB, 0);
  CHECK(driver.upload(freed, (const void *)&first, sizeof first, NULL) == 0);
  OK(restow_free(freed));
  CHECK(filled(NULL, KIB, 0) == freed && paging().host_bytes == mib(6));
  OK(restow_free(freed));
  CHECK(driver.copy(first, second, 0, NULL) == 0);
  check_both_entries_and_free();
}

/* No launch need name such a table. */
static void the_entries_of_a_table_outside_restows_memory_stay(void) {
  void *outside = NULL;
  allocate_blocks();
  const void *const entries[] = {first, second};
  CHECK(driver.allocate_plain(&outside, KIB) == 0);
  CHECK(driver.upload(outside, (const void *)entries, sizeof entries, NULL) == 0);
  CHECK(driver.fill(table, 0, 1, NULL) == 0);
  check_both_entries_and_free();
}

const struct test table_tests[] = {
    ON_STAND_IN(an_entry_may_point_to_another_table, ""),
    ON_STAND_IN(a_freed_table_names_nothing, ""),
    ON_STAND_IN(the_entries_of_a_table_outside_restows_memory_stay, ""),
    ON_STAND_IN(an_upload_replaces_only_the_entries_that_it_overwrites, ""),
    ON_STAND_IN(a_table_that_is_copied_on_the_device_keeps_its_entries, ""),
    ON_STAND_IN(a_graph_gets_the_entries_of_each_table_that_it_uploads_to_one_place, ""),
    {0},
};
