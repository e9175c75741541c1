// Holds idle RC QPs, connected in pairs between urnic0 and urnic1. Each has carried one message, so
// that state which is made on first use counts too.
//
// It prints "open" once the devices are, and makes the QPs when it has read a line. Then it prints
// "ready", and holds them until its input ends.

#include "queue_pairs.h"

int main(int argc, char** argv) {
  using namespace bench;
  const auto count = static_cast<int>(positive_argument(argc, argv, "QPS"));
  const End left("urnic0");
  const End right("urnic1");
  say_and_wait("open", '\n');
  for (int made = 0; made < count; made += 2) make_used_pair(left, right);
  say_and_wait("ready", EOF);
}
