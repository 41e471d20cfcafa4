// Which images the emulator loads and links, and how it refuses the others.

#include <gmock/gmock.h>
#include <lz4.h>

#include <cstring>

#include "tests/contract/fixture.hpp"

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

// One PTX entry for compute_80, compressed as nvcc 12 does it.
std::string lz4_fatbin(const std::string& text) {
  constexpr std::size_t entry = 16;
  constexpr std::size_t payload = entry + 64;
  std::string image(payload + LZ4_compressBound(static_cast<int>(text.size())), '\0');
  const int packed = LZ4_compress_default(text.data(), image.data() + payload, static_cast<int>(text.size()),
                                          static_cast<int>(image.size() - payload));
  put<std::uint64_t>(image, 0, 0x0010'0001'ba55ed50);
  put<std::uint64_t>(image, 8, image.size() - entry);
  put<std::uint64_t>(image, entry, 0x00000040'0101'0001);
  put<std::uint64_t>(image, entry + 8, image.size() - payload);
  put<std::int32_t>(image, entry + 16, packed);
  put<std::uint32_t>(image, entry + 28, 80);
  put<std::uint64_t>(image, entry + 40, 0x2011);
  put<std::uint64_t>(image, entry + 56, text.size());
  return image;
}

class Images : public driver_test {
 protected:
  CUresult load(const std::string& image) {
    write_file(folder_ / "image", image);
    CUmodule loaded = nullptr;
    const CUresult status = cuModuleLoad(&loaded, (folder_ / "image").c_str());
    if (status != CUDA_SUCCESS) return status;
    at_end([=] { cuModuleUnload(loaded); });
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
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(load("\177ELF" + std::string(60, '\0')), CUDA_ERROR_NO_BINARY_FOR_GPU);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("code=compute_80"));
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
