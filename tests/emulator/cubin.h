// Reads what a kernel needs of a card from the cubin that the real NVRTC made of it.
#pragma once
#include <elf.h>

#include <cstring>
#include <optional>
#include <string>
#include <string_view>

struct KernelResources { unsigned static_shared_bytes = 0, registers = 0, most_threads = 1024, argument_bytes = 0; };

class Cubin {
  std::string image;

  const Elf64_Ehdr& header() const { return *(const Elf64_Ehdr*)image.data(); }
  const Elf64_Shdr& section_at(int index) const { return ((const Elf64_Shdr*)(image.data() + header().e_shoff))[index]; }
  const char* text_in(int section, size_t offset) const { return image.data() + section_at(section).sh_offset + offset; }

  const Elf64_Shdr* section(const std::string& name) const {
    for (int index = 0; index < header().e_shnum; index++)
      if (name == text_in(header().e_shstrndx, section_at(index).sh_name)) return &section_at(index);
    return nullptr;
  }

  std::string_view symbol_name(unsigned index) const {
    const Elf64_Shdr* symbols = section(".symtab");
    return text_in(symbols->sh_link, ((const Elf64_Sym*)(image.data() + symbols->sh_offset))[index].st_name);
  }

  // An attribute is a format, a name and 16 bits, which hold its value or else the length of the words that follow.
  template <class Visit>
  void each_attribute(const Elf64_Shdr& info, Visit visit) const {
    constexpr int WITH_WORDS = 4;
    struct Attribute { unsigned char format, name; unsigned short value; unsigned words[]; };
    for (size_t at = 0; at < info.sh_size;) {
      const Attribute& attribute = *(const Attribute*)(image.data() + info.sh_offset + at);
      visit(attribute.name, attribute.value, attribute.words);
      at += sizeof attribute + (attribute.format == WITH_WORDS ? attribute.value : 0);
    }
  }

 public:
  static bool is_one(const char* bytes) { return !strncmp(bytes, ELFMAG, SELFMAG); }

  // The table of sections follows all of the sections.
  explicit Cubin(const char* bytes) {
    const Elf64_Ehdr& first = *(const Elf64_Ehdr*)bytes;
    image.assign(bytes, first.e_shoff + first.e_shnum * first.e_shentsize);
  }

  std::optional<KernelResources> kernel(const std::string& name, int architecture) const {
    enum { MAX_THREADS = 0x05, ARGUMENT_BYTES = 0x19, REGISTERS = 0x2f };
    const Elf64_Shdr *info = section(".nv.info." + name), *shared = section(".nv.shared." + name);
    if (!info) return {};
    KernelResources found;
    // From sm_90 on, the section also holds the kilobyte that the system keeps for itself, which no limit counts.
    if (shared) found.static_shared_bytes = shared->sh_size - (architecture >= 90 && shared->sh_size >= 1024 ? 1024 : 0);
    each_attribute(*info, [&](int attribute, unsigned value, const unsigned* words) {
      if (attribute == MAX_THREADS) found.most_threads = words[0] * words[1] * words[2];
      if (attribute == ARGUMENT_BYTES) found.argument_bytes = value;
    });
    each_attribute(*section(".nv.info"), [&](int attribute, unsigned, const unsigned* words) {
      if (attribute == REGISTERS && symbol_name(words[0]) == name) found.registers = words[1];
    });
    return found;
  }
};
