// Every other hook finds the function that it replaces with dlsym. The hooks of dlsym and dlvsym
// cannot, so they read the symbol tables of the loaded objects.

#include "provider/linking/dynamic_linker.h"

#include <link.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include <array>
#include <cstdint>
#include <span>

namespace urnic::provider {
namespace {

/// The start of a DT_GNU_HASH table. A Bloom filter, the buckets and the chains follow it.
struct GnuHashHeader {
  uint32_t bucket_count;
  uint32_t first_symbol;
  uint32_t filter_words;
  uint32_t filter_shift;
};

URNIC_BEFORE_SANITIZERS const void* dynamic_table(const link_map& object, int64_t tag) {
  for (const auto* entry = object.l_ld; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != tag) continue;
    // The dynamic linker cannot relocate a section that is read-only, as the vDSO's is.
    const uintptr_t address = entry->d_un.d_ptr;
    return reinterpret_cast<void*>(address < object.l_addr ? address + object.l_addr : address);
  }
  return nullptr;
}

URNIC_BEFORE_SANITIZERS void* function_in(const link_map& object, const char* name) {
  const auto* header = static_cast<const GnuHashHeader*>(dynamic_table(object, DT_GNU_HASH));
  const auto* symbols = static_cast<const ElfW(Sym)*>(dynamic_table(object, DT_SYMTAB));
  const auto* names = static_cast<const char*>(dynamic_table(object, DT_STRTAB));
  if (header == nullptr || header->bucket_count == 0) return nullptr;
  const auto* filter = reinterpret_cast<const uintptr_t*>(header + 1);
  const auto* buckets = reinterpret_cast<const uint32_t*>(filter + header->filter_words);
  const uint32_t* chains = buckets + header->bucket_count;

  uint32_t hash = 5381;
  for (const char* letter = name; *letter != '\0'; ++letter) hash = hash * 33 + *letter;
  for (uint32_t index = buckets[hash % header->bucket_count]; index != 0; ++index) {
    const ElfW(Sym)& symbol = symbols[index];
    const char* rest = after_prefix(names + symbol.st_name, name);
    if (rest != nullptr && *rest == '\0' && symbol.st_shndx != SHN_UNDEF) {
      return reinterpret_cast<void*>(object.l_addr + symbol.st_value);
    }
    const bool ends_chain = (chains[index - header->first_symbol] & 1) != 0;
    if (ends_chain) break;
  }
  return nullptr;
}

/// Null if the program runs on some other C library.
const link_map* libc_object() {
  static const link_map* found = nullptr;
  for (const link_map* object = _r_debug.r_map; object != nullptr && found == nullptr;
       object = object->l_next) {
    if (function_in(*object, "gnu_get_libc_version") != nullptr) found = object;
  }
  return found;
}

Range code_of_object_at(uintptr_t base) {
  struct Search {
    uintptr_t base;
    Range code;
  } search{base};
  ::dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* argument) {
        auto& [wanted, code] = *static_cast<Search*>(argument);
        if (object->dlpi_addr != wanted) return 0;
        for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
          if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0)
            code = {wanted + segment.p_vaddr, wanted + segment.p_vaddr + segment.p_filesz};
        }
        return 1;
      },
      &search);
  return search.code;
}

#ifdef __aarch64__
/// The ELF note of an object's properties, up to its first property. They are sorted by type.
struct PropertyNote {
  ElfW(Nhdr) header;
  std::array<char, 4> owner;
  uint32_t type;
  uint32_t size;
  uint32_t features;
};

bool has_landing_pads(uintptr_t address) {
  const auto examine = [](dl_phdr_info* object, size_t, void* argument) {
    const uintptr_t offset = *static_cast<uintptr_t*>(argument) - object->dlpi_addr;
    bool holds_address = false;
    bool is_marked = false;
    for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (segment.p_type == PT_LOAD) holds_address |= offset - segment.p_vaddr < segment.p_memsz;
      if (segment.p_type != PT_GNU_PROPERTY || segment.p_memsz < sizeof(PropertyNote)) continue;
      const auto* note = reinterpret_cast<const PropertyNote*>(object->dlpi_addr + segment.p_vaddr);
      is_marked = note->type == GNU_PROPERTY_AARCH64_FEATURE_1_AND &&
                  (note->features & GNU_PROPERTY_AARCH64_FEATURE_1_BTI) != 0;
    }
    return holds_address && is_marked ? 1 : 0;
  };
  return ::dl_iterate_phdr(examine, &address) != 0;
}
#endif

}  // namespace

URNIC_BEFORE_SANITIZERS void* next_definition(void** cache, const char* name) {
  void* found = __atomic_load_n(cache, __ATOMIC_RELAXED);
  if (found != nullptr) return found;
  bool is_past_caller = false;
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    if (object->l_ld == _DYNAMIC) {
      is_past_caller = true;
    } else if (void* function = function_in(*object, name)) {
      found = function;
      if (is_past_caller) break;
    }
  }
  __atomic_store_n(cache, found, __ATOMIC_RELAXED);
  return found;
}

void* libc_symbol(const char* name) {
  return libc_object() != nullptr ? function_in(*libc_object(), name) : nullptr;
}

void* linker_symbol(const char* name) {
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    if (object->l_addr == _r_debug.r_ldbase) return function_in(*object, name);
  }
  return nullptr;
}

Range libc_code() {
  return libc_object() != nullptr ? code_of_object_at(libc_object()->l_addr) : Range{};
}

Range linker_code() { return code_of_object_at(_r_debug.r_ldbase); }

int protection_of_code([[maybe_unused]] uintptr_t address) {
#ifdef __aarch64__
  if ((::getauxval(AT_HWCAP2) & HWCAP2_BTI) != 0 && has_landing_pads(address))
    return PROT_READ | PROT_EXEC | PROT_BTI;
#endif
  return PROT_READ | PROT_EXEC;
}

URNIC_BEFORE_SANITIZERS const char* after_prefix(const char* text, const char* prefix) {
  for (; *prefix != '\0'; ++text, ++prefix) {
    if (*text != *prefix) return nullptr;
  }
  return text;
}

URNIC_BEFORE_SANITIZERS Dlsym next_dlsym() {
  static void* cache = nullptr;
  return reinterpret_cast<Dlsym>(next_definition(&cache, "dlsym"));
}

URNIC_BEFORE_SANITIZERS Dlvsym next_dlvsym() {
  static void* cache = nullptr;
  return reinterpret_cast<Dlvsym>(next_definition(&cache, "dlvsym"));
}

}  // namespace urnic::provider
