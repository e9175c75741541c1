// The C library's own dlsym and dlvsym, for which the shim stands in.
#pragma once

/// For code that runs before a sanitizer has started: their runtimes call dlsym to set themselves
/// up. Such code also calls nothing in the C library, whose functions they intercept.
#define URNIC_BEFORE_SANITIZERS __attribute__((no_sanitize("address", "thread", "undefined")))

namespace urnic::provider {

using Dlsym = void* (*)(void* handle, const char* name);
using Dlvsym = void* (*)(void* handle, const char* name, const char* version);

Dlsym next_dlsym();
Dlvsym next_dlvsym();

/// What follows `prefix` in `text`, or null if the text starts otherwise. It is safe before
/// sanitizers have started.
const char* after_prefix(const char* text, const char* prefix);

}  // namespace urnic::provider
