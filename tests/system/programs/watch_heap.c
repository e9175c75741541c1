// Takes the checker's place as the watcher of liburnic-heap.so, which must be preloaded.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

// The C library's headers tell the compiler that free() never calls back into this file.
static volatile uintptr_t registered;
static volatile size_t registered_size;
static volatile int frees;

static bool may_be_registered(void* block, size_t size) {
  errno = EPROTO;
  REQUIRE(size == malloc_usable_size(block));
  return (uintptr_t)block == registered;
}

static void free_registered(void* block, size_t size, void (*free_now)(void*)) {
  REQUIRE((uintptr_t)block == registered && size == registered_size);
  registered = 0;
  ++frees;
  free_now(block);
  errno = EPROTO;
}

static char* watched(char* block) {
  registered = (uintptr_t)block;
  registered_size = malloc_usable_size(block);
  return block;
}

int main(void) {
  static const struct {
    bool (*may_be_registered)(void*, size_t);
    void (*free)(void*, size_t, void (*)(void*));
  } watcher = {may_be_registered, free_registered};
  const void** slot = dlsym(RTLD_DEFAULT, "urnic_heap_watcher");
  REQUIRE(slot != NULL && *slot == NULL);
  *slot = &watcher;

  char* block = watched(strdup("registered"));
  errno = 0;
  free(NULL);
  free(realloc(realloc(NULL, 10), 100));
  REQUIRE(frees == 0);
  // It moves a block that would fit where it is.
  const uintptr_t before = registered;
  block = realloc(block, 11);
  REQUIRE(frees == 1 && (uintptr_t)block != before && strcmp(block, "registered") == 0);
  block = reallocarray(watched(block), 100, 100);
  REQUIRE(frees == 2 && strcmp(block, "registered") == 0 && errno != EPROTO);

  volatile size_t too_many = SIZE_MAX / 2;
  REQUIRE(reallocarray(watched(block), too_many, 4) == NULL && errno == ENOMEM && frees == 2);
  errno = 0;
  free((void*)registered);
  REQUIRE(frees == 3 && errno == 0);
  REQUIRE(realloc(watched(malloc(10)), 0) == NULL && frees == 4);
  return 0;
}
