// Usage: scripted_findings SCRIPT [MODULE]
//
// Speaks abi/findings.h to `urnic run --check` in the shim's place, to send what the shim sends
// rarely or never. MODULE is the path that it gives for itself.
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sys/socket.h>

#include <cstdio>
#include <cstdlib>

#include "abi/findings.h"
#include "abi/socket.h"

namespace scripted {

using namespace urnic::abi;  // NOLINT(google-build-using-namespace)

/// This program is not position-independent, so its addresses are those of its file.
[[gnu::noinline]] uint64_t return_address() {
  __asm__ volatile("");
  return reinterpret_cast<uint64_t>(__builtin_return_address(0));
}

template <size_t Size>
void set_text(std::array<char, Size>& field, std::string_view text) {
  field = {};
  text.copy(field.data(), Size);
}

class Script {
 public:
  explicit Script(std::string_view name) : name_(name) {}

  /// False if the listener refuses.
  bool greet();
  void describe_program(std::string_view path) const;
  void play() const;

 private:
  [[gnu::noinline]] static Finding make_finding(uint32_t index);
  template <typename Message>
  void send(const Message& message, size_t size = sizeof(Message),
            std::span<const int> fds = {}) const {
    send_all(socket_, {reinterpret_cast<const uint8_t*>(&message), size}, fds);
  }
  void play_peer_access() const;
  void play_leaks() const;
  [[nodiscard]] FindingCount& count(uint32_t index) const {
    return static_cast<FindingCount*>(tally_)[index];
  }

  std::string_view name_;
  Fd socket_{::socket(AF_UNIX, SOCK_SEQPACKET, 0)};
  void* tally_ = nullptr;
};

bool Script::greet() {
  const char* path = std::getenv(kCheckVariable);
  const sockaddr_un address = socket_address(path != nullptr ? path : "");
  checked(::connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
          "connect");
  const Fd file(::memfd_create("tally", MFD_ALLOW_SEALING));
  checked(::ftruncate(file.get(), name_ == "small-tally" ? 1 : kTallyBytes), "ftruncate");
  if (name_ != "unsealed-tally") checked(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), "seal");
  tally_ = ::mmap(nullptr, kTallyBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  CheckHello hello{.pid = 42};
  if (name_ == "other-version") ++hello.fingerprint[0];
  send(hello, sizeof(hello), std::array{file.get()});
  std::array<char, 512> answer{};
  checked(::recv(socket_.get(), answer.data(), answer.size() - 1, 0), "recv");
  if (answer[0] != 0) std::printf("refused: %s\n", answer.data());
  return answer[0] == 0;
}

void Script::describe_program(std::string_view path) const {
  CheckModule module{};
  set_text(module.path, path);
  send(module);
}

Finding Script::make_finding(uint32_t index) {
  Finding finding{.kind = FindingKind::kKeyUsedAfterFree,
                  .index = index,
                  .stack_count = 1,
                  .identifying_stacks = 1};
  set_text(finding.text, "something happened");
  set_text(finding.stacks[0].title, "it was scripted");
  finding.stacks[0].frame_count = 1;
  finding.stacks[0].frames[0] = {0, return_address()};
  return finding;
}

/// Of three findings, one is replaced, one replaces it and happens, and one never happens.
void Script::play_peer_access() const {
  for (uint32_t index = 0; index < 3; ++index) {
    Finding finding = make_finding(index);
    finding.when = Finding::When::kOnPeerAccess;
    finding.stacks[0].frames[0].address -= index;
    set_text(finding.text, "finding " + std::to_string(index));
    if (index == 1) finding.replaces = 0;
    send(finding);
  }
  for (uint32_t index = 0; index < 2; ++index) {
    FindingCount& access = count(index);
    access.address = 0x1000;
    access.length = 64;
    access.qp_number = 0x12;
    access.access = IBV_ACCESS_REMOTE_READ;
    access.count.store(3, std::memory_order_release);
  }
  while (std::getchar() != EOF) {
  }
}

/// Place number N has N objects left.
void Script::play_leaks() const {
  for (uint32_t index = 0; index < 8; ++index) {
    Finding finding = make_finding(index);
    finding.kind = FindingKind::kObjectNotDestroyed;
    finding.when = Finding::When::kAtEnd;
    finding.stacks[0].frames[0] = {CodeAddress::kNoModule, index};
    set_text(finding.text, "QP");
    send(finding);
    count(index).count = index;
  }
}

void Script::play() const {
  if (name_ == "peer-access") {
    play_peer_access();
  } else if (name_ == "leaks") {
    play_leaks();
  } else if (name_ == "too-many") {
    send(TooManyFindings{});
  } else {
    Finding finding = make_finding(name_ == "wrong-index" ? kMaxFindings : 0);
    if (name_ == "wrong-kind") finding.kind = static_cast<FindingKind>(kFindingNames.size());
    if (name_ == "wrong-stacks") finding.stack_count = finding.stacks.size() + 1;
    if (name_ == "wrong-frames") finding.stacks[0].frame_count = FindingStack::kMaxFrames + 1;
    if (name_ == "wrong-module") finding.stacks[0].frames[0].module = 1;
    if (name_ == "odd-text") {
      set_text(finding.text, "{} %s \x1b[2J\n\xff caf\xc3\xa9" + std::string(400, '.'));
      finding.device.fill('d');
    }
    send(finding, sizeof(finding) - (name_ == "wrong-size" ? 1 : 0));
  }
}

}  // namespace scripted

int main(int argc, char** argv) try {
  if (argc < 2) return 2;
  scripted::Script script(argv[1]);
  if (!script.greet()) return 0;
  script.describe_program(argc > 2 ? argv[2] : argv[0]);
  script.play();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
