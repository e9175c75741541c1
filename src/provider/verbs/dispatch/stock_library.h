// The program's own copy of libibverbs. The shim links to none, since that copy would load first
// and displace a newer one. It finds the copy when the program lists devices, wherever it came from
// and whatever its file is called, and a process may have several.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <map>
#include <string>

namespace urnic::provider {

/// A copy stays loaded once it has been found.
class StockLibrary {
 public:
  /// The copy in which dlsym finds symbols for `handle`, or null.
  static StockLibrary* reached_by(void* handle) noexcept;
  /// The copy that the code at `address` was linked to, or else any that is loaded, or else the
  /// system's. Where there is none at all, the result has no functions.
  static StockLibrary& of_caller(const void* address) noexcept;
  /// The copy that listed a device which is not urnic's.
  static StockLibrary& of(const ibv_device* device) noexcept;

  /// Records that this copy has listed the device.
  void adopt(const ibv_device* device);

  /// The function in the version that the shim replaces, or null if this copy is too old for it.
  void* find(const char* name) noexcept;

  /// The library's private part of a context whose driver supports nothing. A verb that the shim
  /// lacks goes to the library, which calls the driver through this and so gives EOPNOTSUPP.
  [[nodiscard]] verbs_ex_private* empty_driver() const { return empty_driver_; }

  /// Copies are numbered from 0 as they are found.
  [[nodiscard]] size_t number() const { return number_; }

 private:
  static StockLibrary* reached_by_file(const char* file, int flags) noexcept;

  void* handle_ = nullptr;
  size_t number_ = 0;
  verbs_ex_private* empty_driver_ = nullptr;
  std::map<std::string, void*, std::less<>> functions_;
};

/// That copy's function of that name.
#define URNIC_STOCK(library, function) \
  reinterpret_cast<decltype(&(function))>((library).find(#function))

}  // namespace urnic::provider
