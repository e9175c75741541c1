#include "provider/linking/machine_code.h"

#include <cstring>
#include <string_view>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace urnic::provider {
namespace {

using namespace std::string_view_literals;

uint32_t word_at(uintptr_t address) {
  uint32_t word = 0;
  std::memcpy(&word, reinterpret_cast<const void*>(address), sizeof(word));
  return word;
}

bool is_among(uintptr_t address, std::span<const uintptr_t> targets) {
  return std::ranges::find(targets, address) != targets.end();
}

#ifdef __x86_64__

/// mov $11, %eax; syscall; cmp $-4095, %rax
constexpr std::string_view kMunmapStub = "\xb8\x0b\0\0\0\x0f\x05\x48\x3d\x01\xf0\xff\xff"sv;
constexpr size_t kBreakpointBytes = 1;
/// endbr64
constexpr std::array<uint32_t, 1> kLandingPads{0xfa1e0ff3};

constexpr size_t kCallBytes = 5;
constexpr size_t kLongestInstruction = 15;

// What follows each opcode, as in the opcode maps of Intel's manual.
//   .  nothing          m  ModRM             p  it is a prefix         x  it is invalid
//   1  one byte         b  ModRM, one byte   t  ModRM, and an immediate if it is TEST
//   2  two bytes        z  2 or 4 bytes      Z  ModRM, and 2 or 4 bytes
//   3  three bytes      v  2, 4 or 8 bytes   a  an address
//   4  four bytes       e  an escape to another map
// clang-format off
constexpr const char* kOneByteMap =
    "mmmm1zxxmmmm1zxe" "mmmm1zxxmmmm1zxx" "mmmm1zpxmmmm1zpx" "mmmm1zpxmmmm1zpx"
    "pppppppppppppppp" "................" "xxemppppzZ1b...." "1111111111111111"
    "bZxbmmmmmmmmmmmm" "..........x....." "aaaa....1z......" "11111111vvvvvvvv"
    "bb2.eebZ3.2..1x." "mmmmxxx.mmmmmmmm" "1111111144x1...." "p.pp..tt......mm";
constexpr const char* kTwoByteMap =
    "mmmmx.....x.xm.b" "mmmmmmmmmmmmmmmm" "mmmmxxxxmmmmmmmm" "......x.exexxxxx"
    "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "bbbbmmm.mmxxmmmm"
    "4444444444444444" "mmmmmmmmmmmmmmmm" "...mbmxx...mbmmm" "mmmmmmmmmmbmmmmm"
    "mmbmbbbm........" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm";
// clang-format on

/// Steps over the rest of an opcode that starts with `escape`, and returns the opcode's letter.
char escaped_form(uint8_t escape, const uint8_t*& next) {
  int map = 1;
  if (escape == 0x0f) {
    if (*next == 0x38 || *next == 0x3a) map = *next++ == 0x38 ? 2 : 3;
  } else if (escape == 0xc5) {  // the short VEX prefix
    next += 1;
  } else {  // the long VEX prefix, or EVEX
    map = *next & 7;
    next += escape == 0xc4 ? 2 : 3;
  }
  const uint8_t opcode = *next++;
  if (map == 1) return kTwoByteMap[opcode];
  return map == 3 ? 'b' : 'm';
}

/// The length of a ModRM byte with its SIB byte and displacement.
size_t operand_length(const uint8_t* modrm) {
  const int mode = *modrm >> 6;
  if (mode == 3) return 1;
  const bool has_sib = (*modrm & 7) == 4;
  const bool lacks_base = mode == 0 && (modrm[has_sib ? 1 : 0] & 7) == 5;
  const size_t displacement = mode == 2 || lacks_base ? 4 : mode;
  return (has_sib ? 2 : 1) + displacement;
}

/// Returns 1 for bytes that are no instruction, as after a jump that overwrote half of an
/// instruction. It reads fewer bytes than twice the longest instruction.
size_t instruction_length(const uint8_t* start) {
  const uint8_t* next = start;
  bool is_16_bit = false;
  bool is_64_bit = false;
  bool has_short_address = false;
  for (; kOneByteMap[*next] == 'p'; ++next) {
    if (next == start + kLongestInstruction) return 1;
    is_16_bit |= *next == 0x66;
    has_short_address |= *next == 0x67;
    is_64_bit = (*next & 0xf8) == 0x48;
  }
  const size_t immediate = is_16_bit && !is_64_bit ? 2 : 4;
  const uint8_t opcode = *next++;
  const char form = kOneByteMap[opcode] == 'e' ? escaped_form(opcode, next) : kOneByteMap[opcode];
  const size_t head = next - start;
  switch (form) {
    case '.': return head;
    case '1':
    case '2':
    case '3':
    case '4': return head + (form - '0');
    case 'z': return head + immediate;
    case 'v': return head + (is_64_bit ? 8 : immediate);
    case 'a': return head + (has_short_address ? 4 : 8);
    case 'm': return head + operand_length(next);
    case 'b': return head + operand_length(next) + 1;
    case 'Z': return head + operand_length(next) + immediate;
    case 't': {
      const bool is_test = (*next & 0x30) == 0;
      return head + operand_length(next) + (!is_test ? 0 : opcode == 0xf6 ? 1 : immediate);
    }
    default: return 1;
  }
}

/// Tells a call from bytes within other instructions that look like one. Of any 15 bytes some way
/// before `address`, one starts an instruction, and decodings that start at the others soon fall
/// into step with it. This needs no function's start, which UCX or a debugger may have overwritten.
bool starts_instruction(uintptr_t address, Range code) {
  constexpr size_t kLeadBytes = 96;
  if (address - code.start < kLeadBytes || code.end - address < 2 * kLongestInstruction)
    return true;
  const auto* lead = reinterpret_cast<const uint8_t*>(address - kLeadBytes);
  std::array<bool, kLeadBytes + 2 * kLongestInstruction> is_reached{};
  std::fill_n(is_reached.begin(), kLongestInstruction, true);
  for (size_t offset = 0; offset < kLeadBytes; ++offset) {
    if (is_reached[offset]) is_reached[offset + instruction_length(lead + offset)] = true;
  }
  return is_reached[kLeadBytes];
}

constexpr size_t kBlockBytes = sizeof(__m128i);

/// A bit for each byte of a block that is E8 or E9, with a displacement after it whose upper half
/// is within `spread` of `lowest`, as far as its third byte tells. Every process runs this over the
/// whole C library, so it must be fast.
[[gnu::always_inline]] inline uint32_t possible_calls(uintptr_t block, __m128i lowest,
                                                      __m128i spread) {
  const __m128i opcodes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block));
  const __m128i thirds = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block + 3));
  const __m128i is_call = _mm_cmpeq_epi8(opcodes | _mm_set1_epi64x(0x0101010101010101),
                                         _mm_set1_epi64x(static_cast<int64_t>(0xe9e9e9e9e9e9e9e9)));
  const __m128i excess = _mm_subs_epu8(_mm_sub_epi8(thirds, lowest), spread);
  return _mm_movemask_epi8(is_call & _mm_cmpeq_epi8(excess, _mm_setzero_si128()));
}

#else

/// mov x8, #215; svc #0; cmn x0, #4095
constexpr std::string_view kMunmapStub = "\xe8\x1a\x80\xd2\x01\0\0\xd4\x1f\xfc\x3f\xb1"sv;
/// None, since the first instruction is all that tells this stub from the others.
constexpr size_t kBreakpointBytes = 0;
/// bti c, and the nop that stands for it
constexpr std::array<uint32_t, 2> kLandingPads{0xd503245f, 0xd503201f};

/// B and BL differ in the top bit, and hold a count of instructions in the low 26.
constexpr uint32_t kBranchMask = 0x7c000000;
constexpr uint32_t kBranch = 0x14000000;
constexpr uint32_t kCountMask = 0x03ffffff;

#endif

}  // namespace

#ifdef __x86_64__

std::optional<uint32_t> CallSite::field_for(uintptr_t address) const {
  const auto distance = static_cast<int64_t>(address - (field + sizeof(uint32_t)));
  if (distance != static_cast<int32_t>(distance)) return std::nullopt;
  return static_cast<uint32_t>(distance);
}

size_t find_calls(Range code, std::span<const uintptr_t> targets, std::span<CallSite> sites) {
  if (targets.empty()) return 0;
  const auto [first_target, last_target] = std::ranges::minmax(targets);
  size_t count = 0;
  const auto examine = [&, first = first_target, last = last_target](uintptr_t address) {
    const uintptr_t target = address + kCallBytes + static_cast<int32_t>(word_at(address + 1));
    if (target < first || target > last || !is_among(target, targets)) return;
    if (!starts_instruction(address, code)) return;
    if (count < sites.size()) sites[count] = {address + 1, target};
    ++count;
  };

  constexpr size_t kStretchBytes = 4096;
  constexpr size_t kStepBytes = 4 * kBlockBytes;
  uintptr_t next = code.start;
  while (next + kStepBytes + kCallBytes <= code.end) {
    const uintptr_t end = std::min(next + kStretchBytes, code.end - kStepBytes - kCallBytes + 1);
    const int64_t least = static_cast<int64_t>(first_target - end - kStepBytes - kCallBytes) >> 16;
    const int64_t most = static_cast<int64_t>(last_target - next) >> 16;
    const __m128i lowest = _mm_set1_epi8(static_cast<char>(least));
    const __m128i spread = _mm_set1_epi8(static_cast<char>(std::min<int64_t>(most - least, 0xff)));
    for (; next < end; next += kStepBytes) {
      uint64_t found = 0;
#pragma GCC unroll 4
      for (size_t offset = 0; offset < kStepBytes; offset += kBlockBytes)
        found |= uint64_t{possible_calls(next + offset, lowest, spread)} << offset;
      for (; found != 0; found &= found - 1) examine(next + __builtin_ctzll(found));
    }
  }
  for (; next + kCallBytes <= code.end; ++next) {
    if ((word_at(next) & 0xfe) == 0xe8) examine(next);
  }
  return count;
}

bool is_diverted(uintptr_t function) {
  const auto* code = reinterpret_cast<const uint8_t*>(EntryJump(function).address);
  const bool jumps = code[0] == 0xe9 || (code[0] == 0xff && code[1] == 0x25);
  const bool loads_address = (code[0] & 0xfe) == 0x48 && (code[1] & 0xf8) == 0xb8;
  constexpr uint8_t kBreakpoint = 0xcc;
  return jumps || loads_address || std::count(code, code + kCallBytes, kBreakpoint) != 0;
}

EntryJump::EntryJump(uintptr_t function)
    : address(function + (word_at(function) == kLandingPads[0] ? sizeof(uint32_t) : 0)),
      size(kCallBytes),
      jump{address + 1, function} {}

uint64_t EntryJump::code_with(uint32_t field) { return uint64_t{field} << 8 | 0xe9; }

FarJump far_jump_to(uintptr_t address) {
  // jmp *2(%rip); ud2
  return {0x0b0f'00000002'25ff, address};
}

#else

std::optional<uint32_t> CallSite::field_for(uintptr_t address) const {
  constexpr int64_t kReach = int64_t{1} << 27;
  const auto distance = static_cast<int64_t>(address - field);
  if (distance < -kReach || distance >= kReach) return std::nullopt;
  return (word_at(field) & ~kCountMask) | (static_cast<uint32_t>(distance >> 2) & kCountMask);
}

size_t find_calls(Range code, std::span<const uintptr_t> targets, std::span<CallSite> sites) {
  size_t count = 0;
  for (uintptr_t next = code.start; next + sizeof(uint32_t) <= code.end; next += sizeof(uint32_t)) {
    const uint32_t instruction = word_at(next);
    if ((instruction & kBranchMask) != kBranch) continue;
    const uintptr_t target = next + (static_cast<int32_t>(instruction << 6) >> 4);
    if (!is_among(target, targets)) continue;
    if (count < sites.size()) sites[count] = {next, target};
    ++count;
  }
  return count;
}

bool is_diverted(uintptr_t function) {
  // A jump to a register may follow a landing pad and four instructions that load the address.
  for (size_t index = 0; index < 6; ++index) {
    const uint32_t instruction = word_at(function + index * sizeof(uint32_t));
    const bool jumps = (instruction & ~kCountMask) == kBranch;
    const bool is_breakpoint = (instruction & 0xffe0001f) == 0xd4200000;
    const bool jumps_to_register = (instruction & 0xfffffc1f) == 0xd61f0000;
    if (jumps_to_register || (index < 2 && (jumps || is_breakpoint))) return true;
  }
  return false;
}

EntryJump::EntryJump(uintptr_t function)
    : address(function), size(2 * sizeof(uint32_t)), jump{function + sizeof(uint32_t), function} {}

uint64_t EntryJump::code_with(uint32_t field) {
  return uint64_t{kBranch | (field & kCountMask)} << 32 | kLandingPads[0];
}

FarJump far_jump_to(uintptr_t address) {
  // ldr x16, .+8; br x16
  return {0xd61f0200'58000050, address};
}

#endif

std::optional<std::array<uintptr_t, 2>> find_munmap_stub(Range code) {
  // A debugger may have put a breakpoint on the first instruction.
  const std::string_view rest = kMunmapStub.substr(kBreakpointBytes);
  const void* found =
      ::memmem(reinterpret_cast<void*>(code.start), code.length(), rest.data(), rest.size());
  const uintptr_t stub = reinterpret_cast<uintptr_t>(found) - kBreakpointBytes;
  if (found == nullptr || stub < code.start + sizeof(uint32_t)) return std::nullopt;
  const uintptr_t pad = stub - sizeof(uint32_t);
  const bool has_pad = std::ranges::find(kLandingPads, word_at(pad)) != kLandingPads.end();
  return std::array{has_pad ? pad : stub, stub};
}

}  // namespace urnic::provider
