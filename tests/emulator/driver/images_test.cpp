// Which images the emulator loads and links, and how it refuses the others.

#include <gmock/gmock.h>
#include <lz4.h>

#include <cstring>

#include "tests/contract/fixture.hpp"

extern "C" const unsigned char bare_cubin[], lineinfo_cubin[];
extern "C" const std::size_t bare_cubin_size, lineinfo_cubin_size;

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;

const std::string header = ".version 8.0\n.target sm_80\n.address_size 64\n";

// A kernel named `store`, which writes what `body` leaves in %r1.
std::string storing(const std::string& body) {
  return R"(.visible .entry store(.param .u64 word, .param .u32 value) {
  .reg .b32 %r<2>; .reg .b64 %rd<2>;
  ld.param.u64 %rd1, [word];
  )" + body +
         "\n  st.global.u32 [%rd1], %r1;\n  ret;\n}\n";
}

template <class T>
void put(std::string& bytes, std::size_t offset, T value) {
  std::memcpy(bytes.data() + offset, &value, sizeof value);
}

std::string bare() { return {reinterpret_cast<const char*>(bare_cubin), bare_cubin_size}; }
std::string with_lines() { return {reinterpret_cast<const char*>(lineinfo_cubin), lineinfo_cubin_size}; }

// One entry, of PTX for compute_80 or a cubin for sm_90, compressed as nvcc 12 does it.
std::string lz4_fatbin(const std::string& text) {
  const bool is_cubin = text.starts_with("\177ELF");
  constexpr std::size_t entry = 16;
  constexpr std::size_t payload = entry + 64;
  std::string image(payload + LZ4_compressBound(static_cast<int>(text.size())), '\0');
  const int packed = LZ4_compress_default(text.data(), image.data() + payload, static_cast<int>(text.size()),
                                          static_cast<int>(image.size() - payload));
  put<std::uint64_t>(image, 0, 0x0010'0001'ba55ed50);
  put<std::uint64_t>(image, 8, image.size() - entry);
  put<std::uint64_t>(image, entry, 0x00000040'0101'0001 + (is_cubin ? 1 : 0));
  put<std::uint64_t>(image, entry + 8, image.size() - payload);
  put<std::int32_t>(image, entry + 16, packed);
  put<std::uint32_t>(image, entry + 28, is_cubin ? 90 : 80);
  put<std::uint64_t>(image, entry + 40, 0x2011);
  put<std::uint64_t>(image, entry + 56, text.size());
  return image;
}

class Images : public driver_test {
 protected:
  CUresult load(const std::string& image) {
    write_file(folder_ / "image", image);
    const CUresult status = cuModuleLoad(&loaded, (folder_ / "image").c_str());
    if (status != CUDA_SUCCESS) return status;
    at_end([doomed = loaded] { cuModuleUnload(doomed); });
    return cuModuleGetFunction(&store, loaded, "store");
  }

  CUresult link(std::vector<std::string> inputs) {
    CUlinkState linker = nullptr;
    OK(cuLinkCreate(0, nullptr, nullptr, &linker));
    at_end([=] { cuLinkDestroy(linker); });
    for (std::string& text : inputs) {
      const CUresult status =
          cuLinkAddData(linker, CU_JIT_INPUT_PTX, text.data(), text.size(), "", 0, nullptr, nullptr);
      if (status != CUDA_SUCCESS) return status;
    }
    void* image = nullptr;
    std::size_t size = 0;
    OK(cuLinkComplete(linker, &image, &size));
    return load(std::string(static_cast<const char*>(image), size));
  }

  unsigned stored() {
    OK(launch(store, word, 0));
    return read(word);
  }

  // Only for a test that has its own process.
  void substitute(const std::string& name, const std::string& text) {
    write_file(folder_ / name, text);
    setenv("MEDUSA_EMULATOR_PTX_DIRECTORY", (folder_ / "").c_str(), 1);
  }

  CUmodule loaded = nullptr;

 private:
  temporary_folder folder_;
};

TEST_F(Images, Lz4EntriesLoad) {
  OK(load(lz4_fatbin(header + storing("mov.u32 %r1, 12;"))));
  EXPECT_EQ(stored(), 12U);
}

TEST_F(Images, LinkingResolvesFunctionsAndVariables) {
  const std::string caller =
      header + ".extern .func (.param .b32 result) fetch();\n" +
      storing("{ .param .b32 got; call.uni (got), fetch, (); ld.param.b32 %r1, [got]; }");
  const std::string callee = header + R"(.extern .global .align 4 .u32 number;
.visible .func (.param .b32 result) fetch() {
  .reg .b32 %r<2>;
  ld.global.u32 %r1, [number];
  st.param.b32 [result], %r1;
  ret;
}
)";
  OK(link({caller, callee, header + ".visible .global .align 4 .u32 number = 41;\n"}));
  EXPECT_EQ(stored(), 41U);
}

TEST_F(Images, AnOlderDriverLoadsAnImageButCannotRelinkIt) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DRIVER_VERSION", "12080"});
  const std::string text(reinterpret_cast<const char*>(contract_ptx));
  OK(load(text));
  EXPECT_EQ(link({text}), CUDA_ERROR_NO_BINARY_FOR_GPU);
  OK(link({header + storing("mov.u32 %r1, 1;")}));
}

TEST_F(Images, APreservedLibraryIsReadAtFirstUse) {
  std::string image(reinterpret_cast<const char*>(contract_fatbin), contract_fatbin_size);
  CUlibraryOption option = CU_LIBRARY_BINARY_IS_PRESERVED;
  void* value = reinterpret_cast<void*>(1);
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  OK(cuLibraryLoadData(&library, image.data(), nullptr, nullptr, 0, &option, &value, 1));
  std::fill(image.begin(), image.end(), '\0');
  EXPECT_EQ(cuLibraryGetKernel(&kernel, library, "store"), CUDA_ERROR_INVALID_IMAGE);
  OK(cuLibraryUnload(library));
}

TEST_F(Images, MachineCodeIsRefusedWithTheRemedy) {
  for (const std::string& image : {bare(), lz4_fatbin(bare())}) {
    ::testing::internal::CaptureStderr();
    EXPECT_EQ(load(image), CUDA_ERROR_NO_BINARY_FOR_GPU);
    EXPECT_THAT(::testing::internal::GetCapturedStderr(),
                ::testing::ContainsRegex("code=compute_80.*2 kernels for sm_90, such as .*(store|hidden)"));
  }
}

TEST_F(Images, ACubinRunsFromThePtxInItsLineInformation) {
  for (const std::string& image : {with_lines(), lz4_fatbin(with_lines())}) {
    OK(load(image));
    EXPECT_EQ(stored(), 125U);
  }
  OK(cuModuleLoadData(&loaded, lineinfo_cubin));
  OK(cuModuleUnload(loaded));
}

TEST_F(Images, ACubinWhosePtxLacksAKernelIsRefused) {
  std::string image = with_lines();
  image.replace(image.find(".entry store"), 12, ".entry other");
  EXPECT_EQ(load(image), CUDA_ERROR_NO_BINARY_FOR_GPU);
}

TEST_F(Images, ACubinForAnotherMajorVersionIsRefused) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_COMPUTE_CAPABILITY", "12.0"});
  EXPECT_EQ(load(with_lines()), CUDA_ERROR_NO_BINARY_FOR_GPU);
}

TEST_F(Images, ATruncatedCubinIsRefused) {
  const std::string image = with_lines();
  for (std::size_t size = 4; size < image.size() / 2; size += 97)
    EXPECT_EQ(load(image.substr(0, size)), CUDA_ERROR_INVALID_IMAGE) << size;
}

TEST_F(Images, AFolderOfPtxStandsInForMachineCode) {
  IN_OWN_PROCESS();
  const auto file = [](const std::string& kernel, const std::string& number) {
    std::string text = storing("ld.global.u32 %r1, [number];");
    return header + ".global .u32 number = " + number + ";\n" + text.replace(text.find("store"), 5, kernel);
  };
  substitute("a.ptx", file("store", "5"));
  substitute("b.ptx", file("_ZN17_GLOBAL__N__other6hiddenEPjj", "6"));
  substitute("unrelated.ptx", header + ".entry unrelated() { 12; }");
  OK(load(lz4_fatbin(bare())));
  EXPECT_EQ(stored(), 5U);

  const std::string image = bare();
  const std::string hidden = image.c_str() + image.find("_ZN");
  OK(cuModuleGetFunction(&store, loaded, hidden.c_str()));
  EXPECT_EQ(stored(), 6U);

  setenv("MEDUSA_EMULATOR_PTX_DIRECTORY", "/no/such/folder", 1);
  EXPECT_EQ(load(bare()), CUDA_ERROR_FILE_NOT_FOUND);
}

TEST_F(Images, AKernelThatTheFolderLacksFaultsAndIsNamed) {
  if (!is_child()) {
    const outcome result = run_child();
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.err, HasSubstr("kernel store has only machine code"));
    return;
  }
  substitute("empty.ptx", header);
  OK(load(bare()));
  OK(launch(store, word, 0));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_INSTRUCTION);
}

TEST_F(Images, CodeForANewerDeviceIsRefused) {
  EXPECT_EQ(load(".version 8.7\n.target sm_100\n.address_size 64\n"), CUDA_ERROR_INVALID_PTX);
}

TEST_F(Images, ATruncatedFatbinIsRefused) {
  const std::string image = lz4_fatbin(header + storing("mov.u32 %r1, 12;"));
  for (std::size_t size = 0; size < image.size(); ++size)
    EXPECT_EQ(load(image.substr(0, size)), CUDA_ERROR_INVALID_IMAGE) << size;
}

TEST_F(Images, AnUnknownInstructionFaultsAndIsNamed) {
  if (!is_child()) {
    const outcome result = run_child();
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.err, HasSubstr("wgmma"));
    return;
  }
  OK(load(header + storing("wgmma.fence.sync.aligned; mov.u32 %r1, 1;")));
  OK(launch(store, word, 0));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_INSTRUCTION);
}

}  // namespace
}  // namespace medusa::testing
