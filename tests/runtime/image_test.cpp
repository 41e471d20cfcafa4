#include "runtime/code/image.hpp"

#include <elf.h>
#include <gmock/gmock.h>

#include <cstring>
#include <filesystem>
#include <functional>

#include "support/error.hpp"
#include "support/file.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name to declare
#define DECLARE_IMAGE(name)              \
  extern "C" const unsigned char name[]; \
  extern "C" const unsigned long long name##_size
// NOLINTEND(bugprone-macro-parentheses)
#define IMAGE(name) std::string(reinterpret_cast<const char*>(name), name##_size)

DECLARE_IMAGE(variables_ptx);
DECLARE_IMAGE(variables_cubin);
DECLARE_IMAGE(variables_relocatable);
DECLARE_IMAGE(variables_blackwell);
DECLARE_IMAGE(variables_plain);
DECLARE_IMAGE(variables_zstd);
DECLARE_IMAGE(variables_lz4);

namespace medusa {
namespace {

using ::testing::HasSubstr;
using names = std::vector<std::string>;

// Offsets in a fatbin, of fields of its first entry.
constexpr std::size_t entry_kind = 16;
constexpr std::size_t entry_header_bytes = 16 + 4;
constexpr std::size_t entry_payload_bytes = 16 + 8;
constexpr std::size_t entry_compressed_bytes = 16 + 16;
constexpr std::size_t entry_flags = 16 + 40;
constexpr std::size_t entry_uncompressed_bytes = 16 + 56;

struct wrapper {
  std::uint32_t magic = 0x466243B1;
  std::uint32_t version = 1;
  const void* fatbin = nullptr;
  const void* more = nullptr;
};

std::vector<std::string> binary_images() {
  return {IMAGE(variables_cubin), IMAGE(variables_relocatable), IMAGE(variables_blackwell),
          IMAGE(variables_plain), IMAGE(variables_zstd),        IMAGE(variables_lz4)};
}

template <typename Field>
Field field(std::string_view bytes, std::size_t offset) {
  Field value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  return value;
}

template <typename Field>
std::string with(std::string bytes, std::size_t offset, Field value) {
  std::memcpy(&bytes[offset], &value, sizeof value);
  return bytes;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const error& problem) {
    return problem.what();
  }
  return "no error";
}

std::string refusal_of(std::string_view image) {
  return error_of([&] { (void)global_names(image); });
}

std::string refusal_to_own(std::uint32_t version, const std::vector<std::string>& parts) {
  return error_of([&] { const owned_image image(version, parts); });
}

TEST(image, ends_where_its_file_ends_whatever_follows) {
  for (const std::string& image : binary_images()) {
    const std::string neighbours = image + image;
    EXPECT_EQ(measure_image(neighbours).size(), image.size());
    const image_view view = view_image(neighbours.data());
    EXPECT_EQ(view.wrapper_version, 0);
    EXPECT_TRUE(view.parts == std::vector<std::string_view>{image});
  }
}

TEST(image, ptx_ends_before_its_zero) {
  const std::string ptx = IMAGE(variables_ptx);
  EXPECT_EQ(measure_image(ptx), ptx);
  EXPECT_EQ(measure_image(ptx + '\0' + "more"), ptx);
  EXPECT_EQ(view_image(ptx.c_str()).parts.at(0), ptx);
}

TEST(image, every_form_has_the_variables_of_its_source) {
  ASSERT_NE(field<std::uint64_t>(IMAGE(variables_zstd), entry_flags) & 0x8000, 0);
  ASSERT_NE(field<std::uint64_t>(IMAGE(variables_lz4), entry_flags) & 0x2000, 0);
  const names expected{"constant", "initialised", "managed", "pointer", "zeroed"};
  EXPECT_EQ(global_names(IMAGE(variables_ptx)), expected);
  for (const std::string& image : binary_images()) EXPECT_EQ(global_names(image), expected);
}

TEST(image, reads_declarations_as_people_write_them) {
  EXPECT_EQ(global_names("/* .global .u32 in_comment; */ // {\r\n"
                         "# 1 \"marker\"\n"
                         ".version 8.0 .target sm_80\n"
                         ".file 1 \"/odd/{ \\\" .global .u32 in_string;\"\n"
                         ".global.u32 a,b[2]={1,2},c=4<<1;\n"
                         ".visible .global .attribute(.managed) .align 8\n .u64 $d = generic(a);\n"
                         ".const .v2 .f32 e[2][2] /* , f */;\n"
                         "// only a carriage return ends this\r.global .u64 g = a;\n"
                         ".extern .global .u32 elsewhere;\n"
                         ".shared .u32 tile;\n"
                         ".entry k(.param .u64 .ptr .global .align 4 p) { // }\n"
                         "  { ld.global.u32 r, [a]; } ld.const.u32 r, [e]; }\n"
                         ".weak .global .u8 last;"),
            (names{"$d", "a", "b", "c", "e", "g", "last"}));
}

TEST(image, refuses_ptx_whose_variables_cannot_all_be_listed) {
  EXPECT_THAT(refusal_of(".version 8.0 .global .u32 a"), HasSubstr("a declaration does not end"));
  EXPECT_THAT(refusal_of(".version 8.0 .global <"), HasSubstr("a declaration does not end"));
  EXPECT_THAT(refusal_of(".version 8.0 .entry k() {"), HasSubstr("a bracket is not closed"));
  EXPECT_THAT(refusal_of(".version 8.0 /*"), HasSubstr("a comment does not end"));
  EXPECT_THAT(refusal_of(".version 8.0 .file 1 \"a"), HasSubstr("a string does not end"));
  EXPECT_THAT(refusal_of(".version 8.0 .global .u32 a<3>;"), HasSubstr("numbered variables, a<...>"));
}

TEST(image, refuses_what_is_not_gpu_code) {
  EXPECT_THAT(refusal_of(""), HasSubstr("not a fatbin, a cubin, or PTX"));
  EXPECT_THAT(refusal_of("int main() {}"), HasSubstr("not a fatbin, a cubin, or PTX"));
  EXPECT_THAT(refusal_of(read_whole_file("/bin/sh")), HasSubstr("not that of 64-bit CUDA code"));
  EXPECT_THAT(refusal_of("\xb1\x43\x62\x46 and pointers"), HasSubstr("fatbin wrapper"));
  EXPECT_THAT(error_of([] { (void)view_image(nullptr); }), HasSubstr("null pointer"));
}

TEST(image, refuses_every_truncation) {
  for (const std::string& image : binary_images()) {
    for (std::size_t size = 4; size < image.size(); size += size < 200 ? 1 : 61) {
      ASSERT_THAT(refusal_of(image.substr(0, size)), HasSubstr("cut short")) << size;
    }
    EXPECT_THAT(refusal_of(image.substr(0, image.size() - 1)), HasSubstr("cut short"));
  }
}

TEST(image, refuses_damaged_fatbin_entries) {
  for (const std::string& image : {IMAGE(variables_zstd), IMAGE(variables_lz4)}) {
    EXPECT_THAT(refusal_of(with(image, entry_header_bytes, 0U)), HasSubstr("a header of 0 bytes"));
    EXPECT_THAT(refusal_of(with(image, entry_payload_bytes, ~0ULL)), HasSubstr("no room for an entry"));
    EXPECT_THAT(refusal_of(with(image, entry_compressed_bytes, ~0U)), HasSubstr("its compressed code"));
    EXPECT_THAT(refusal_of(with(image, entry_uncompressed_bytes, 1ULL << 40)), HasSubstr("limit is 1 GiB"));
    EXPECT_THAT(refusal_of(with(image, entry_uncompressed_bytes, 10ULL)), HasSubstr("entry is damaged"));
  }
}

TEST(image, refuses_a_fatbin_with_no_entry_that_it_can_read) {
  const std::string image = IMAGE(variables_plain);
  const std::uint64_t first_entry =
      field<std::uint32_t>(image, entry_header_bytes) + field<std::uint64_t>(image, entry_payload_bytes);
  const std::string unknown_first = with(image, entry_kind, std::uint16_t{8});
  EXPECT_EQ(global_names(unknown_first), global_names(image));
  EXPECT_THAT(refusal_of(with(unknown_first, 8, first_entry)), HasSubstr("neither PTX nor a cubin"));
}

TEST(image, reads_a_cubin_that_keeps_its_section_count_in_the_first_section) {
  const std::string image = IMAGE(variables_cubin);
  const auto header = field<Elf64_Ehdr>(image, 0);
  const std::string moved =
      with(with(image, offsetof(Elf64_Ehdr, e_shnum), std::uint16_t{0}),
           header.e_shoff + offsetof(Elf64_Shdr, sh_size), std::uint64_t{header.e_shnum});
  EXPECT_EQ(measure_image(moved).size(), image.size());
  EXPECT_EQ(global_names(moved), global_names(image));
}

TEST(image, follows_wrappers_and_copies_them) {
  const std::string linked = IMAGE(variables_plain);
  const std::string first = IMAGE(variables_zstd);
  const std::string second = IMAGE(variables_lz4);
  const void* const list[] = {first.data(), second.data(), nullptr};
  const std::vector<std::pair<wrapper, std::vector<std::string_view>>> cases{
      {{.version = 1, .fatbin = linked.data(), .more = "a file name"}, {linked}},
      {{.version = 2, .fatbin = linked.data(), .more = nullptr}, {linked}},
      {{.version = 2, .fatbin = linked.data(), .more = list}, {linked, first, second}}};
  for (const auto& [given, parts] : cases) {
    const owned_image copy(given.version, {parts.begin(), parts.end()});
    for (const image_view& view : {view_image(&given), view_image(copy.for_driver()), copy.view()}) {
      EXPECT_EQ(view.wrapper_version, given.version);
      EXPECT_TRUE(view.parts == parts);
    }
  }
}

TEST(image, refuses_wrappers_that_it_does_not_know) {
  const std::string fatbin = IMAGE(variables_plain);
  const wrapper newer{.version = 3, .fatbin = fatbin.data()};
  const wrapper hollow;
  EXPECT_THAT(error_of([&] { (void)view_image(&newer); }), HasSubstr("version 3"));
  EXPECT_THAT(error_of([&] { (void)view_image(&hollow); }), HasSubstr("not a fatbin"));
}

TEST(image, owns_only_whole_images) {
  const std::string fatbin = IMAGE(variables_plain);
  EXPECT_THAT(refusal_to_own(0, {}), HasSubstr("no parts"));
  EXPECT_THAT(refusal_to_own(3, {fatbin}), HasSubstr("version 3"));
  EXPECT_THAT(refusal_to_own(1, {fatbin, fatbin}), HasSubstr("2 parts"));
  EXPECT_THAT(refusal_to_own(1, {IMAGE(variables_ptx)}), HasSubstr("only fatbins"));
  EXPECT_THAT(refusal_to_own(0, {fatbin + "xy"}), HasSubstr("followed by 2 bytes"));
  EXPECT_THAT(refusal_to_own(2, {fatbin, fatbin.substr(0, 100)}), HasSubstr("cut short"));
  EXPECT_STREQ(static_cast<const char*>(owned_image(0, {".version 8.0"}).for_driver()), ".version 8.0");
}

std::string section_of(const std::string& path, std::string_view name) {
  const file library = file::open_regular(path);
  const auto header = field<Elf64_Ehdr>(library.read_at(0, sizeof(Elf64_Ehdr)), 0);
  const std::string table = library.read_at(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  const auto strings = field<Elf64_Shdr>(table, header.e_shstrndx * sizeof(Elf64_Shdr));
  const std::string section_names = library.read_at(strings.sh_offset, strings.sh_size);
  for (std::size_t offset = 0; offset < table.size(); offset += sizeof(Elf64_Shdr)) {
    const auto section = field<Elf64_Shdr>(table, offset);
    if (name == &section_names[section.sh_name]) return library.read_at(section.sh_offset, section.sh_size);
  }
  fail("{} has no section {}", path, name);
}

TEST(image, reads_the_fatbins_of_cublaslt) {
  const std::string path = MEDUSA_CUDA_ROOT "/lib64/libcublasLt.so.13";
  if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is not installed";
  const std::string section = section_of(path, ".nv_fatbin");
  std::size_t fatbins = 0;
  std::size_t variables = 0;
  // Only zeros lie between them, so a wrong size makes the next one fail.
  for (std::size_t offset = 0; offset != std::string::npos; ++fatbins) {
    const std::string_view fatbin = measure_image(std::string_view(section).substr(offset));
    ASSERT_EQ(view_image(&section[offset]).parts.at(0).size(), fatbin.size());
    variables += global_names(fatbin).size();
    offset = section.find_first_not_of('\0', offset + fatbin.size());
  }
  std::printf("%zu fatbins, %zu variables\n", fatbins, variables);
  EXPECT_GT(fatbins, 1000);
  EXPECT_GT(variables, 0);
}

}  // namespace
}  // namespace medusa
