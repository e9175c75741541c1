// A multiboot program for an x86 PC that keeps rewriting its memory, and checks each word before it
// does. On QEMU's debug console it prints a dot for each sweep, or an X for a wrong word.

enum {
  kDebugPort = 0xe9,
  kFirstAddress = 2 << 20,
  kEndAddress = 34 << 20,
  kStrideBytes = 512,
  // It shares no factor with the number of words, so a sweep visits each word once, and every part
  // of memory is being written all the time.
  kStepInWords = 2053,
};

__asm__(
    ".text\n"
    ".align 4\n"
    ".long 0x1badb002, 0, -0x1badb002\n"  // the multiboot header: magic, flags and checksum
    ".globl _start\n"
    "_start: mov $0x200000, %esp\n"
    "call sweep_forever\n");

static void print(char letter) { __asm__ volatile("outb %0, %1" : : "a"(letter), "N"(kDebugPort)); }

static unsigned value_of(unsigned index, unsigned sweep) { return index * 0x9e3779b1U + sweep; }

void sweep_forever(void) {
  const unsigned words = (kEndAddress - kFirstAddress) / kStrideBytes;
  for (unsigned sweep = 0;; ++sweep) {
    for (unsigned count = 0; count < words; ++count) {
      const unsigned index = count * kStepInWords % words;
      volatile unsigned* const word = (unsigned*)(kFirstAddress + index * kStrideBytes);
      if (sweep != 0 && *word != value_of(index, sweep - 1)) {
        print('X');
        __asm__ volatile("cli; hlt");
      }
      *word = value_of(index, sweep);
    }
    print('.');
  }
}
