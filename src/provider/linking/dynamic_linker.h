// What the shim learns from the loaded objects without dlsym: the C library's own symbols, dlsym
// and dlvsym among them, and where its code is.
#pragma once

#include "provider/bare/range.h"

/// For code that runs before a sanitizer has started: their runtimes call dlsym to set themselves
/// up. Such code also calls nothing in the C library, whose functions they intercept.
#define URNIC_BEFORE_SANITIZERS __attribute__((no_sanitize("address", "thread", "undefined")))

namespace urnic::provider {

using Dlsym = void* (*)(void* handle, const char* name);
using Dlvsym = void* (*)(void* handle, const char* name, const char* version);

/// The first definition of a function after this library's, which is then kept in `cache`. If this
/// library was loaded after the C library, it is the last one before. It calls no other library.
void* next_definition(void** cache, const char* name);

Dlsym next_dlsym();
Dlvsym next_dlvsym();

/// The C library's own definition of a name, whoever else defines it. Null if it has none.
void* libc_symbol(const char* name);
/// The same for the dynamic linker.
void* linker_symbol(const char* name);

/// The executable segments of the C library and of the dynamic linker. Empty if not found. Like
/// libc_symbol(), these are for constructors, since another thread may unload an object.
Range libc_code();
Range linker_code();

/// The protection with which code at that address is loaded. On AArch64 it includes PROT_BTI, which
/// mprotect() would otherwise take away, if the object has landing pads.
int protection_of_code(uintptr_t address);

/// What follows `prefix` in `text`, or null if the text starts otherwise. It is safe before
/// sanitizers have started.
const char* after_prefix(const char* text, const char* prefix);

}  // namespace urnic::provider
