// A plain TCP program. The client sends a pattern, and the server answers with how many of its
// bytes were right. Usage: tcp_stream server|client ADDRESS PORT BYTES

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kPieceBytes = 50021 };

static long checked(long result, const char* what) {
  if (result >= 0) return result;
  perror(what);
  exit(1);
}

static char byte_at(long offset) { return (char)(offset % 251); }

static void serve(int listener, const struct sockaddr_in* address, long size) {
  checked(bind(listener, (const struct sockaddr*)address, sizeof(*address)), "bind");
  checked(listen(listener, 1), "listen");
  puts("listening");
  fflush(stdout);
  const int peer = (int)checked(accept(listener, NULL, NULL), "accept");
  char piece[kPieceBytes];
  long right = 0;
  for (long offset = 0, got = 1; offset < size && got > 0; offset += got) {
    got = checked(read(peer, piece, sizeof(piece)), "read");
    for (long i = 0; i < got; ++i) right += piece[i] == byte_at(offset + i);
  }
  checked(write(peer, &right, sizeof(right)), "write");
  close(peer);
}

static void ask(int peer, const struct sockaddr_in* address, long size) {
  checked(connect(peer, (const struct sockaddr*)address, sizeof(*address)), "connect");
  char piece[kPieceBytes];
  for (long offset = 0; offset < size;) {
    const long length = size - offset < kPieceBytes ? size - offset : kPieceBytes;
    for (long i = 0; i < length; ++i) piece[i] = byte_at(offset + i);
    offset += checked(write(peer, piece, length), "write");
  }
  long right = 0;
  checked(recv(peer, &right, sizeof(right), MSG_WAITALL), "recv");
  printf("%ld bytes were right\n", right);
}

int main(int argc, char** argv) {
  struct sockaddr_in address = {.sin_family = AF_INET};
  if (argc != 5 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1) return 2;
  address.sin_port = htons(strtol(argv[3], NULL, 10));
  const int own = (int)checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  (strcmp(argv[1], "server") == 0 ? serve : ask)(own, &address, strtol(argv[4], NULL, 10));
  return close(own);
}
