// A library with a buffer in it, for a test to register before it unloads the library.

extern "C" {
alignas(4096) char library_buffer[65536];
}
