// Reads Ethernet frames from a pcap or pcapng file.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

struct pcap;

namespace urnic::cli {

class CaptureFile {
 public:
  struct Frame {
    std::span<const uint8_t> captured;  ///< valid until the next call
    size_t length;                      ///< on the wire, which is more if the capture cut it short
  };

  /// "-" is standard input. Throws abi::Error unless it is a capture of Ethernet.
  explicit CaptureFile(std::string path);

  /// Nothing at the end of the file, or where it is damaged.
  std::optional<Frame> next();
  /// Throws abi::Error if `next` stopped at damage.
  void check_intact() const;

 private:
  std::string path_;
  std::unique_ptr<pcap, void (*)(pcap*)> capture_;
  bool damaged_ = false;
};

}  // namespace urnic::cli
