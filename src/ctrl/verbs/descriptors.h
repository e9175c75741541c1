// The descriptors that came with a command, and those to go with its reply.
#pragma once

#include <vector>

#include "abi/fd.h"

namespace urnic::ctrl {

struct Descriptors {
  std::vector<abi::Fd> received;
  std::vector<abi::Fd> to_send;
  bool some_were_lost = false;  ///< the daemon had no room for all that the program passed

  /// An empty one if the program passed fewer. Throws EMFILE if the daemon had no room for it.
  abi::Fd take(size_t index) {
    if (index >= received.size()) check_none_lost();
    return take_if_received(index);
  }
  /// For a descriptor that the command can do without.
  abi::Fd take_if_received(size_t index) {
    return index < received.size() ? std::move(received[index]) : abi::Fd();
  }
  void check_none_lost() const {
    if (some_were_lost) throw abi::system_error("cannot receive the program's descriptor", EMFILE);
  }
};

}  // namespace urnic::ctrl
