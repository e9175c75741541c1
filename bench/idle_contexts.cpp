// Holds idle contexts, half on urnic0 and half on urnic1. Each has a CQ and a connected RC QP that
// has carried a message, since a context without a QP gives the lcores nothing to watch.
//
// It prints "ready" once they all exist, and holds them until its input ends.

#include "queue_pairs.h"

int main(int argc, char** argv) {
  using namespace bench;
  const auto count = static_cast<int>(positive_argument(argc, argv, "CONTEXTS"));
  raise_descriptor_limit();
  for (int made = 0; made < count; made += 2) make_used_pair(End("urnic0"), End("urnic1"));
  say_and_wait("ready", EOF);
}
