// A scenario is a function that uses RDMA in one way. Each argument of the program names one, and
// goes on with words that choose a variant, as in "send_buffer_changed ud extended wrong".
//
// With the word "wrong" a scenario makes its mistake, and without it it is the correct twin. A
// comment such as "@post" names a line that the tests look for in a report's stacks.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/// Whether the running scenario was given that word.
bool has(const char* word);

/// Ends the program with status 1 unless the condition holds.
#define REQUIRE(condition) require_at(condition, #condition, __FILE__, __LINE__)
void require_at(bool holds, const char* condition, const char* file, int line);

/// Prints what a wrong program's report must name. A value that the report lacks is 0.
void expect_report(uint32_t qp_number, uint64_t wr_id, const void* address, size_t length);

/// Forks, and gives each process one end of a socket. Returns whether this one is the child.
bool fork_peer(int* socket);
void tell(int socket, const void* bytes, size_t length);
void hear(int socket, void* bytes, size_t length);
/// Returns once both processes have called it.
void meet(int socket);
/// Waits for the child, which must succeed.
void await_child(void);
