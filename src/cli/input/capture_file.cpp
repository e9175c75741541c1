#include "cli/input/capture_file.h"

#include <fmt/format.h>
#include <pcap/pcap.h>

#include <array>

#include "abi/error.h"

namespace urnic::cli {

CaptureFile::CaptureFile(std::string path) : path_(std::move(path)), capture_(nullptr, pcap_close) {
  FILE* file = path_ == "-" ? stdin : std::fopen(path_.c_str(), "rbe");
  if (file == nullptr) throw abi::system_error("cannot read the capture " + path_);
  std::array<char, PCAP_ERRBUF_SIZE> problem{};
  capture_.reset(pcap_fopen_offline(file, problem.data()));
  if (!capture_) {
    std::fclose(file);
    throw abi::Error(EINVAL, fmt::format("cannot read the capture {}: {}; expected an "
                                         "uncompressed pcap or pcapng file",
                                         path_, problem.data()));
  }
  if (const int link = pcap_datalink(capture_.get()); link != DLT_EN10MB) {
    throw abi::Error(EINVAL, fmt::format("the capture {} has link type '{}', not Ethernet; capture "
                                         "on one Ethernet interface, not on 'any' or a tunnel",
                                         path_, pcap_datalink_val_to_description_or_dlt(link)));
  }
}

std::optional<CaptureFile::Frame> CaptureFile::next() {
  if (damaged_) return std::nullopt;
  pcap_pkthdr* header = nullptr;
  const uint8_t* bytes = nullptr;
  const int status = pcap_next_ex(capture_.get(), &header, &bytes);
  damaged_ = status == PCAP_ERROR;
  if (status != 1) return std::nullopt;
  return Frame{{bytes, header->caplen}, header->len};
}

void CaptureFile::check_intact() const {
  if (!damaged_) return;
  throw abi::Error(EINVAL, fmt::format("cannot read the rest of the capture {}: {}", path_,
                                       pcap_geterr(capture_.get())));
}

}  // namespace urnic::cli
