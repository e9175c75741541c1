// The rights to make and set up a network namespace, and the users that exist beside it.
//
// Root with those rights needs no user namespace. Anyone else gets one and is root there. Its other
// users are the machine's own for root, and otherwise the ids that /etc/subuid and /etc/subgid lend
// to the user.
#pragma once

#include <string_view>

#include "cli/launch/process/process.h"

namespace urnic::cli {

/// Moves this process, which must have one thread, into a new network namespace as root. If no
/// other user exists there, it puts the reason in the environment, for the shim to give to a
/// program that tries to change user. Errors name the `option` that needs the namespace.
void enter_network_namespace_as_root(std::string_view option, const SignalQueue& signals);

/// Whether this process, and so a command that it starts, may become another user.
bool can_change_user();

}  // namespace urnic::cli
