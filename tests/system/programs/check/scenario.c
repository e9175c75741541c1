#include "scenario.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kMaxWords = 16, kLongestRunSeconds = 100 };

static const char* words[kMaxWords];
static int word_count;

bool has(const char* word) {
  for (int i = 1; i < word_count; ++i) {
    if (strcmp(words[i], word) == 0) return true;
  }
  return false;
}

void require_at(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s failed at %s:%d: %s\n", words[0], file, line, condition);
  exit(1);
}

void expect_report(uint32_t qp_number, uint64_t wr_id, const void* address, size_t length) {
  if (!has("wrong")) return;
  printf("%" PRIu32 " %" PRIu64 " %" PRIuPTR " %zu\n", qp_number, wr_id, (uintptr_t)address,
         length);
}

bool fork_peer(int* socket) {
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
  const pid_t child = fork();
  REQUIRE(child >= 0);
  const bool is_child = child == 0;
  if (is_child) alarm(kLongestRunSeconds);
  *socket = ends[is_child];
  close(ends[!is_child]);
  return is_child;
}

void tell(int socket, const void* bytes, size_t length) {
  REQUIRE(write(socket, bytes, length) == (ssize_t)length);
}

void hear(int socket, void* bytes, size_t length) {
  REQUIRE(read(socket, bytes, length) == (ssize_t)length);
}

void meet(int socket) {
  char token = 0;
  tell(socket, &token, 1);
  hear(socket, &token, 1);
}

void await_child(void) {
  int status = -1;
  REQUIRE(wait(&status) > 0 && status == 0);
}

int main(int argc, char** argv) {
  alarm(kLongestRunSeconds);
  setvbuf(stdout, NULL, _IOLBF, 0);
  for (int i = 1; i < argc; ++i) {
    word_count = 0;
    while (argv[i] != NULL && word_count < kMaxWords) words[word_count++] = strsep(&argv[i], " ");
    void (*scenario)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, words[0]);
    REQUIRE(scenario != NULL);
    scenario();
  }
  return 0;
}
