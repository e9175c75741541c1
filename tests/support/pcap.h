// Reads the captures in tests/data/captures.
#pragma once

#include <pcap/pcap.h>

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace urnic::test {

/// The frames of one capture. `name` has no folder or extension.
inline std::vector<std::vector<uint8_t>> read_capture(const std::string& name) {
  const std::string path = URNIC_TEST_DATA "/captures/" + name + ".pcap";
  std::array<char, PCAP_ERRBUF_SIZE> error{};
  const std::unique_ptr<pcap_t, void (*)(pcap_t*)> file(
      pcap_open_offline(path.c_str(), error.data()), pcap_close);
  if (!file) throw std::runtime_error(error.data());

  std::vector<std::vector<uint8_t>> frames;
  pcap_pkthdr* header = nullptr;
  const uint8_t* data = nullptr;
  int status = 0;
  while ((status = pcap_next_ex(file.get(), &header, &data)) == 1) {
    frames.emplace_back(data, data + header->caplen);
  }
  if (status != PCAP_ERROR_BREAK) throw std::runtime_error(path + ": " + pcap_geterr(file.get()));
  return frames;
}

}  // namespace urnic::test
