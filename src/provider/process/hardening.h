// A service gives up rights as it starts: it changes user, root directory or namespaces, or stops
// being dumpable. The shim opens what RDMA will need just before, and undoes none of it.
//
// Nothing here allocates, throws, takes a lock or changes errno.
#pragma once

namespace urnic::provider {

/// To be called before the program makes that system call. It ignores those that take nothing away.
void prepare_for_call(long number, long first = -1, long second = -1, long third = -1);

/// To be called in a new process that has an address space of its own. fork() does so itself.
void start_afresh_after_fork();

}  // namespace urnic::provider
