#include "steering/key.h"

#include <bit>
#include <utility>

// The templates unroll the field table into one straight-line function for each word.

namespace urnic::steering {
namespace {

template <size_t Row>
[[gnu::always_inline]] inline Value read(const wire::Packet& packet, const wire::Headers& headers) {
  constexpr FieldInfo kInfo = kFieldRows[Row];
  constexpr uint8_t kParent = detail::kParentRows[Row];
  constexpr auto kRead = kInfo.read;
  if constexpr (kInfo.format != Format::kFlag && kParent != detail::kNoParent) {
    if (read<kParent>(packet, headers) != kInfo.parent_value) return 0;
  }
  return kRead(packet, headers);
}

template <unsigned Word, size_t Row>
[[gnu::always_inline]] inline uint64_t bits_in_word(const wire::Packet& packet,
                                                    const wire::Headers& headers) {
  constexpr FieldInfo kInfo = kFieldRows[Row];
  if constexpr (kInfo.word == Word) {
    return static_cast<uint64_t>(read<Row>(packet, headers)) << kInfo.shift;
  } else if constexpr (kInfo.bits > 64 && kInfo.word + 1 == Word) {
    return static_cast<uint64_t>(read<Row>(packet, headers) >> 64);
  } else {
    return 0;
  }
}

template <unsigned Word>
uint64_t read_word(const wire::Packet& packet) {
  constexpr bool kInner = Word >= kLayerWords && Word < kTunnelWord;
  constexpr unsigned kRowWord = kInner ? Word - kLayerWords : Word;
  const wire::Headers& headers = kInner ? packet.inner : packet.outer;
  return [&]<size_t... Rows>(std::index_sequence<Rows...>) {
    return (bits_in_word<kRowWord, Rows>(packet, headers) | ...);
  }(std::make_index_sequence<kFieldRows.size()>());
}

constexpr auto kWordReaders = []<size_t... Words>(std::index_sequence<Words...>) {
  return std::array{&read_word<Words>...};
}(std::make_index_sequence<kKeyWords>());

}  // namespace

void Key::extract(const wire::Packet& packet, WordSet wanted) {
  for (; wanted != 0; wanted &= wanted - 1) {
    const unsigned word = std::countr_zero(wanted);
    words[word] = kWordReaders[word](packet);
  }
}

Value Key::get(Field field) const {
  const unsigned word = field.word();
  if (field.info().bits > 64) return Value{words[word + 1]} << 64 | words[word];
  return words[word] >> field.info().shift & field.full_mask();
}

void Key::merge(Field field, Value bits) {
  const unsigned word = field.word();
  words[word] |= static_cast<uint64_t>(bits) << field.info().shift;
  if (field.info().bits > 64) words[word + 1] |= static_cast<uint64_t>(bits >> 64);
}

}  // namespace urnic::steering
