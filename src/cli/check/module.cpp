#include "cli/check/module.h"

#include <sys/stat.h>

#include "cli/check/debug_info.h"

namespace urnic::cli {

FileVersion FileVersion::of(const abi::Fd& file) {
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) return {};
  return {status.st_dev, status.st_ino, status.st_size, status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec};
}

Module::Module(uint32_t id, std::string path, abi::Fd file, FileVersion version)
    : id_(id), path_(std::move(path)), file_(std::move(file)), version_(version) {}

Module::~Module() = default;

const std::vector<Frame>& Module::frames_at(uint64_t address) {
  std::vector<Frame>& frames = frames_[address];
  if (!frames.empty()) return frames;
  if (file_) {
    if (!debug_info_) debug_info_ = std::make_unique<DebugInfo>(file_, version_.size, path_);
    // The return address may belong to the next line, or even to the next function.
    if (FileVersion::of(file_) == version_) frames = debug_info_->functions_at(address - 1);
  }
  // A file that has been overwritten in place would give another program's lines.
  if (frames.empty() || FileVersion::of(file_) != version_) frames = {Frame{}};
  for (Frame& frame : frames) {
    frame.module = path_;
    frame.offset = address;
  }
  return frames;
}

std::shared_ptr<Module> ModuleTable::add(const std::string& path, abi::Fd file) {
  const FileVersion version = FileVersion::of(file);
  const auto next_id = static_cast<uint32_t>(entries_.size() + 1);
  Entry& entry = entries_.try_emplace({path, version}, Entry{next_id}).first->second;
  std::shared_ptr<Module> module = entry.module.lock();
  if (!module) {
    module = std::make_shared<Module>(entry.id, path, std::move(file), version);
    entry.module = module;
  }
  return module;
}

}  // namespace urnic::cli
