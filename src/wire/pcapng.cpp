#include "wire/pcapng.h"

namespace urnic::wire::pcapng {
namespace {

enum BlockType : uint32_t { kInterface = 1, kStatistics = 5, kPacket = 6, kSection = 0x0a0d0d0a };
enum OptionCode : uint16_t {
  kEnd = 0,
  kComment = 1,
  kInterfaceName = 2,
  kPacketFlags = 2,
  kApplication = 4,
  kDroppedBySystem = 7,
  kTimeResolution = 9,
};

template <typename Value>
std::string_view raw(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

class Block {
 public:
  Block(std::string& file, BlockType type) : file_(file), start_(file.size()) {
    file_ += raw(BlockHeader{type, 0});
  }

  void add(std::string_view bytes) { file_.append(bytes).append(-bytes.size() % 4, '\0'); }
  void add_words(std::initializer_list<uint64_t> words) {
    for (const uint64_t word : words) file_ += raw(static_cast<uint32_t>(word));
  }
  void add_option(OptionCode code, std::string_view value) {
    file_ += raw(std::array<uint16_t, 2>{code, static_cast<uint16_t>(value.size())});
    add(value);
  }
  void finish() {
    add_option(kEnd, {});
    const auto bytes = static_cast<uint32_t>(file_.size() - start_ + sizeof(uint32_t));
    file_ += raw(bytes);
    std::memcpy(&file_[start_ + offsetof(BlockHeader, bytes)], &bytes, sizeof(bytes));
  }

 private:
  std::string& file_;
  size_t start_;
};

template <typename Value>
Value value_in(Bytes block, size_t offset) {
  Value value{};
  if (offset + sizeof(value) <= block.size()) std::memcpy(&value, &block[offset], sizeof(value));
  return value;
}

}  // namespace

void add_section(std::string& file, std::string_view application) {
  constexpr uint32_t kByteOrderMagic = 0x1a2b3c4d;
  constexpr int64_t kUnknownLength = -1;
  Block block(file, kSection);
  block.add(raw(kByteOrderMagic));
  block.add(raw(std::array<uint16_t, 2>{1, 0}));
  block.add(raw(kUnknownLength));
  block.add_option(kApplication, application);
  block.finish();
}

void add_interface(std::string& file, std::string_view name, uint32_t snap_length) {
  constexpr uint16_t kEthernet = 1;
  constexpr uint8_t kDecimalPlaces = 9;
  Block block(file, kInterface);
  block.add(raw(kEthernet));
  block.add(raw(snap_length));
  block.add_option(kInterfaceName, name);
  block.add_option(kTimeResolution, raw(kDecimalPlaces));
  block.finish();
}

void add_frame(std::string& file, const Frame& frame) {
  constexpr uint32_t kInbound = 1;
  constexpr uint32_t kOutbound = 2;
  Block block(file, kPacket);
  block.add_words({frame.interface, frame.nanoseconds >> 32, frame.nanoseconds,
                   frame.captured.size(), frame.length});
  block.add({reinterpret_cast<const char*>(frame.captured.data()), frame.captured.size()});
  block.add_option(kPacketFlags, raw(frame.is_sent ? kOutbound : kInbound));
  if (!frame.comment.empty()) block.add_option(kComment, frame.comment);
  block.finish();
}

void add_missed(std::string& file, uint32_t interface, uint64_t nanoseconds, uint64_t missed) {
  Block block(file, kStatistics);
  block.add_words({interface, nanoseconds >> 32, nanoseconds});
  block.add_option(kDroppedBySystem, raw(missed));
  block.finish();
}

bool is_frame(Bytes block) { return value_in<uint32_t>(block, 0) == kPacket; }

uint64_t missed_in(Bytes block) {
  constexpr size_t kFirstOptionValue = sizeof(BlockHeader) + 4 * sizeof(uint32_t);
  return value_in<uint32_t>(block, 0) == kStatistics ? value_in<uint64_t>(block, kFirstOptionValue)
                                                     : 0;
}

}  // namespace urnic::wire::pcapng
