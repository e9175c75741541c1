#include "provider/verbs/dispatch/stock_library.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <span>

#include "provider/daemon/guards.h"
#include "provider/linking/dynamic_linker.h"

namespace urnic::provider {
namespace {

/// What drivers call to make a context. Every libibverbs has it, and nothing else does.
constexpr const char* kContextAllocator = "_verbs_init_and_alloc_context";
using ContextAllocator = void* (*)(ibv_device* device, int cmd_fd, size_t size,
                                   verbs_context* offset, uint32_t driver_id);

/// The mutex is never held across a call to the dynamic linker, whose own lock is held while a
/// library's constructor calls verbs.
struct StockLibraries {
  std::mutex mutex;
  std::map<void*, StockLibrary> by_allocator;
  std::map<const ibv_device*, StockLibrary*> by_device;
  StockLibrary none;
};

StockLibraries& stock_libraries() {
  static NeverDestroyed<StockLibraries> libraries;
  return libraries.value;
}

/// The name under which dlopen knows the object at `address`. The program's own is empty.
const char* object_name_at(const void* address) {
  Dl_info unused{};
  link_map* object = nullptr;
  ::dladdr1(address, &unused, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  return object != nullptr ? object->l_name : "";
}

/// One at a time, because dlopen must not be called from within dl_iterate_phdr.
struct LoadedObject {
  /// False if fewer objects are loaded.
  bool find(size_t position) {
    to_skip = position;
    return ::dl_iterate_phdr(visit, this) != 0;
  }

  static int visit(dl_phdr_info* info, size_t /*size*/, void* self) {
    auto& object = *static_cast<LoadedObject*>(self);
    if (object.to_skip-- != 0) return 0;
    std::snprintf(object.name.data(), object.name.size(), "%s", info->dlpi_name);
    return 1;
  }

  size_t to_skip = 0;
  std::array<char, PATH_MAX> name{};
};

/// Has the library make a context as a driver would, with no file behind it, and keeps the
/// private part.
verbs_ex_private* make_empty_driver(ContextAllocator allocate) {
  constexpr size_t kContextWords = 1024;
  // The library counts references in its own fields, which follow the public ones.
  static struct {
    ibv_device device;
    std::array<uint64_t, 64> private_fields;
  } stand_in{};

  auto* memory = static_cast<void**>(
      allocate(&stand_in.device, -1, kContextWords * sizeof(void*), nullptr, 0));
  if (memory == nullptr) return nullptr;
  // Each release puts more fields before the ibv_context, which starts with its device.
  const std::span words(memory, kContextWords);
  const auto context = std::ranges::find(words, &stand_in.device);
  if (context == words.end()) return nullptr;
  verbs_ex_private* driver = verbs_get_ctx(reinterpret_cast<ibv_context*>(&*context))->priv;
  std::free(memory);
  return driver;
}

}  // namespace

StockLibrary* StockLibrary::reached_by(void* handle) noexcept {
  void* allocator = next_dlsym()(handle, kContextAllocator);
  if (allocator == nullptr) return nullptr;
  StockLibraries& all = stock_libraries();
  std::unique_lock lock(all.mutex);
  if (const auto known = all.by_allocator.find(allocator); known != all.by_allocator.end()) {
    return &known->second;
  }
  lock.unlock();

  StockLibrary library;
  library.handle_ = ::dlopen(object_name_at(allocator), RTLD_LAZY | RTLD_NOLOAD);
  // A copy that dlmopen has put in another namespace is not the one of that name here.
  if (library.handle_ == nullptr || next_dlsym()(library.handle_, kContextAllocator) != allocator) {
    return nullptr;
  }
  library.empty_driver_ = make_empty_driver(reinterpret_cast<ContextAllocator>(allocator));

  lock.lock();
  library.number_ = all.by_allocator.size();
  verbs_ex_private* const driver = library.empty_driver_;
  try {
    const auto [entry, is_new] = all.by_allocator.try_emplace(allocator, std::move(library));
    // Another thread may have added the library meanwhile.
    if (!is_new) std::free(driver);
    return &entry->second;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

StockLibrary* StockLibrary::reached_by_file(const char* file, int flags) noexcept {
  void* handle = ::dlopen(file, RTLD_LAZY | flags);
  if (handle == nullptr) return nullptr;
  StockLibrary* library = reached_by(handle);
  ::dlclose(handle);
  return library;
}

StockLibrary& StockLibrary::of_caller(const void* address) noexcept {
  const KeptErrno kept;
  StockLibrary* library = reached_by_file(object_name_at(address), RTLD_NOLOAD);
  // The caller may be a foreign function interface, or have made a tail call.
  LoadedObject object;
  for (size_t position = 0; library == nullptr && object.find(position); ++position) {
    library = reached_by_file(object.name.data(), RTLD_NOLOAD);
  }
  // The linker drops libibverbs from a program that is linked to the shim and needs nothing else.
  if (library == nullptr) library = reached_by_file("libibverbs.so.1", RTLD_LOCAL);
  ::dlerror();
  return library != nullptr ? *library : stock_libraries().none;
}

StockLibrary& StockLibrary::of(const ibv_device* device) noexcept {
  StockLibraries& all = stock_libraries();
  std::unique_lock lock(all.mutex);
  if (const auto known = all.by_device.find(device); known != all.by_device.end()) {
    return *known->second;
  }
  lock.unlock();
  // A driver can make devices of its own, as mlx5 does for VFIO.
  return of_caller(nullptr);
}

void StockLibrary::adopt(const ibv_device* device) {
  StockLibraries& all = stock_libraries();
  const std::scoped_lock lock(all.mutex);
  all.by_device[device] = this;
}

void* StockLibrary::find(const char* name) noexcept {
  if (handle_ == nullptr) return nullptr;
  std::unique_lock lock(stock_libraries().mutex);
  if (const auto known = functions_.find(name); known != functions_.end()) return known->second;
  lock.unlock();

  // Only the oldest functions have two versions.
  void* function = next_dlvsym()(handle_, name, "IBVERBS_1.1");
  if (function == nullptr) function = next_dlsym()(handle_, name);
  ::dlerror();
  lock.lock();
  try {
    functions_.emplace(name, function);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is only a cache.
  }
  return function;
}

}  // namespace urnic::provider
