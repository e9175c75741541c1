// Debian's libpcap can capture D-Bus messages, for which it needs libdbus and libsystemd. With
// these two functions defined, the linker leaves that part out, and libpcap knows no such device.

#include <pcap/pcap.h>

extern "C" pcap_t* dbus_create(const char* /*device*/, char* /*error*/, int* is_ours) {
  *is_ours = 0;
  return nullptr;
}

extern "C" int dbus_findalldevs(void* /*devices*/, char* /*error*/) { return 0; }
