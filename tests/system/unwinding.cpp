// Unwinds a stack through the shim's frames, and returns 0 if the destructors on both sides ran.
//
// Usage: unwinding throw|cancel|refusal

#include <ftw.h>
#include <infiniband/verbs.h>
#include <pthread.h>

#include <filesystem>
#include <stdexcept>
#include <string_view>

namespace {

/// The shim walks this folder itself, and keeps a descriptor to return to the working directory.
void walk_devices(int (*visit)(const char*, const struct stat*, int, FTW*)) {
  ::nftw("/sys/class/infiniband/urnic0/ports", visit, 4, FTW_CHDIR);
}

auto open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

bool throws_from_a_callback() {
  walk_devices([](const char*, const struct stat*, int, FTW*) { return 1; });
  const auto before = open_descriptors();
  try {
    walk_devices([](const char*, const struct stat*, int, FTW*) -> int {
      throw std::runtime_error("from the callback");
    });
  } catch (const std::runtime_error& error) {
    return error.what() == std::string_view("from the callback") && open_descriptors() == before;
  }
  return false;
}

ibv_context* open_device() { return ibv_open_device(ibv_get_device_list(nullptr)[0]); }

bool cancels_a_waiting_thread() {
  static bool was_unwound = false;
  struct Witness {
    ~Witness() { was_unwound = true; }
  };
  const auto wait_for_event = [](void* context) -> void* {
    const Witness witness;
    // It takes effect at the first cancellation point, which is inside the verb.
    ::pthread_cancel(::pthread_self());
    ibv_async_event event{};
    ibv_get_async_event(static_cast<ibv_context*>(context), &event);
    return nullptr;
  };
  pthread_t thread{};
  void* result = nullptr;
  ::pthread_create(&thread, nullptr, wait_for_event, open_device());
  ::pthread_join(thread, &result);
  return result == PTHREAD_CANCELED && was_unwound;
}

/// The shim throws and catches an exception of its own for this.
bool survives_a_refusal() {
  return ibv_create_cq(open_device(), -1, nullptr, nullptr, 0) == nullptr && errno == EINVAL;
}

}  // namespace

int main(int count, char** words) {
  const std::string_view check = count == 2 ? words[1] : "";
  if (check == "throw") return throws_from_a_callback() ? 0 : 1;
  if (check == "cancel") return cancels_a_waiting_thread() ? 0 : 1;
  if (check == "refusal") return survives_a_refusal() ? 0 : 1;
  return 2;
}
