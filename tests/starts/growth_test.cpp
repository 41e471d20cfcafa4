// Medusa's work grows no faster than the program's. These tests count driver calls and bytes, and the growth
// benchmarks measure time.

#include <csignal>
#include <filesystem>
#include <random>

#include "tests/starts/scenario.hpp"
#include "tests/support/sanitizers.hpp"

namespace medusa::testing {
namespace {

constexpr std::size_t pitch = 32;

unsigned long long copies_and_waits() {
  return call_count("cuMemcpyAsync") + call_count("cuMemcpy2DAsync") + call_count("cuStreamSynchronize");
}

void copy_column(program& engine, CUdeviceptr to, CUdeviceptr from, std::size_t rows, std::size_t width = 4) {
  const CUDA_MEMCPY2D column{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                             .srcDevice = from,
                             .srcPitch = pitch,
                             .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                             .dstDevice = to,
                             .dstPitch = pitch,
                             .WidthInBytes = width,
                             .Height = rows};
  MUST(cuStreamSynchronize(engine.stream));
  MUST(cuMemcpy2DUnaligned(&column));
  MUST(cuCtxSynchronize());
}

// Every word differs from the others, and from those of a table with another `first`.
CUdeviceptr make_table(program& engine, std::size_t rows, unsigned first) {
  std::vector<unsigned> numbers(rows * pitch / sizeof(unsigned));
  for (unsigned& number : numbers) number = 0x80000000 + first++;
  const CUdeviceptr table = engine.buffer(0, rows * pitch);
  MUST(cuCtxSynchronize());
  MUST(cuMemcpyHtoD(table, numbers.data(), rows * pitch));
  MUST(cuCtxSynchronize());
  return table;
}

void print_hash(program& engine, CUdeviceptr table, std::size_t rows) {
  std::string bytes(rows * pitch, '\0');
  MUST(cuCtxSynchronize());
  MUST(cuMemcpyDtoH(bytes.data(), table, bytes.size()));
  engine.print(std::to_string(std::hash<std::string>()(bytes)));
}

TEST(growth, rows_are_saved_and_restored_in_a_few_driver_calls) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    constexpr std::size_t rows = 5'000;
    engine.start();
    const CUdeviceptr table = make_table(engine, rows, 0);
    const CUdeviceptr source = make_table(engine, rows, engine.is("other source") ? 2'000'000 : 1'000'000);
    const unsigned long long before = copies_and_waits();
    engine.stage("rows", [&] {
      MUST(cuMemsetD2D32Async(table, pitch, 7, 1, rows, engine.stream));
      MUST(cuMemsetD2D16Async(table + 6, pitch, 9, 3, rows, engine.stream));
      copy_column(engine, table + 16, source, rows);
      copy_column(engine, table + 24, table + 16, rows);
      const CUdeviceptr own = engine.buffer(0, rows * pitch);
      MUST(cuMemsetD8Async(own, 0, rows * pitch, engine.stream));
      copy_column(engine, own, source + 8, rows, 8);
      engine.put_address("own", own);
    });
    MUST_HOLD(copies_and_waits() - before < 100);
    print_hash(engine, table, rows);
    print_hash(engine, engine.address("own"), rows);
  });
  starts.options = {"--no-check"};
  starts.expect_captured();
  starts.options = {};
  starts.expect_stages("restored");
  starts.expect_stages("restored", "other source");
}

// Rows of these copies and fills overlap in every way, so only their order gives the right result.
TEST(growth, overlapping_rows_restore_as_they_were_written) {
  scenario starts([](program& engine) {
    constexpr std::size_t rows = 40;
    std::mt19937 random(std::stoi(engine.variant()));
    engine.start();
    const CUdeviceptr table = make_table(engine, rows, 0);
    engine.stage("rows", [&] {
      for (int step = 0; step < 12; ++step) {
        const std::size_t height = 1 + random() % (rows / 2);
        const std::size_t column = random() % 8;
        const std::size_t other_column = (column + 1 + random() % 7) % 8;
        const CUdeviceptr to = table + random() % (rows / 2) * pitch + 4 * column;
        const CUdeviceptr from = table + random() % (rows / 2) * pitch + 4 * other_column;
        if (step < 9) {
          copy_column(engine, to, from, height);
        } else {
          MUST(cuMemsetD2D32Async(to, pitch, 0x80000000 | random(), 1, height, engine.stream));
        }
      }
    });
    print_hash(engine, table, rows);
  });
  for (const char* seed : {"1", "2", "3", "4"}) starts.expect_restored(seed);
}

TEST(growth, rows_with_unmapped_memory_between_them_restore) {
  scenario starts([](program& engine) {
    engine.start();
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr segment = 0;
    MUST(cuMemAddressReserve(&segment, 5 * two_mebibytes, 0, 0, 0));
    const std::vector<CUdeviceptr> rows{segment, segment + 2 * two_mebibytes, segment + 4 * two_mebibytes};
    for (const CUdeviceptr row : rows) {
      CUmemGenericAllocationHandle handle = 0;
      MUST(cuMemCreate(&handle, two_mebibytes, &properties, 0));
      MUST(cuMemMap(row, two_mebibytes, 0, handle, 0));
      MUST(cuMemSetAccess(row, two_mebibytes, &access, 1));
      MUST(cuMemsetD8Async(row, 0, two_mebibytes, engine.stream));
    }
    engine.stage("rows", [&] {
      for (const CUdeviceptr row : rows) engine.fill(row, (row - segment) >> 20);
    });
    for (const CUdeviceptr row : rows) engine.show(row);
  });
  starts.expect_restored();
}

// Before each stage the program sets a config key and names a buffer. The variant is the number of stages,
// and may go on to say what is different before the last one.
void stages_that_each_declare_more(program& engine) {
  const int count = std::stoi(engine.variant());
  const auto differs_by = [&](const char* change) { return engine.variant().ends_with(change); };
  engine.start();
  const CUdeviceptr arena = engine.buffer(1, count * 1024);
  const CUdeviceptr freed = engine.buffer(2);
  MUST(medusa_name_buffer("freed", freed, buffer_bytes));
  for (int i = 0; i < count; ++i) {
    const std::string key = std::to_string(std::hash<std::string>()(std::to_string(i)));
    const bool is_last = i == count - 1;
    if (i == 0) MUST(medusa_name_buffer("first", arena, 16));
    if (i == 0) MUST(medusa_set_config("first", "small"));
    if (i == count - 2) MUST(cuMemFree(freed));
    if (!is_last || !differs_by("no name")) MUST(medusa_name_buffer(key.c_str(), arena + i * 1024, 512));
    if (!is_last || !differs_by("no config")) MUST(medusa_set_config(key.c_str(), "set"));
    if (is_last && differs_by("moved name")) MUST(medusa_name_buffer("first", arena + 16, 16));
    if (is_last && differs_by("freed name")) MUST(medusa_name_buffer("freed", arena, 16));
    if (is_last && differs_by("new name")) MUST(medusa_name_buffer("new", arena, 16));
    if (is_last && differs_by("other config")) MUST(medusa_set_config("first", "large"));
    if (is_last && differs_by("new config")) MUST(medusa_set_config("new", ""));
    if (is_last) MUST(medusa_set_config("api_key", differs_by("other secret") ? "swordfish" : "sesame"));
    engine.stage("piece", [&] {
      MUST(medusa_mark_scratch(arena + i * 1024 + 512, 1 + key.back() * i % 500));
      engine.put_address(key, arena);
    });
  }
  engine.show(arena);
}

TEST(growth, the_archive_grows_in_proportion_to_stages_that_each_declare_more) {
  scenario starts(stages_that_each_declare_more);
  starts.options = {"--no-check"};
  starts.expect_captured("60");
  const std::uintmax_t small = std::filesystem::file_size(starts.archive);
  starts.expect_captured("600");
  EXPECT_LE(std::filesystem::file_size(starts.archive), 12 * small);
}

TEST(growth, a_change_to_a_long_list_of_names_or_config_is_a_miss) {
  scenario starts(stages_that_each_declare_more);
  std::string earlier;
  for (int i = 0; i < 39; ++i) earlier += "restored,";
  starts.expect_captured("40");
  for (const char* variant : {"40", "40 new name", "40 freed name"})
    starts.expect_stages(earlier + "restored", variant);
  starts.expect_miss(earlier + "name_changed", "has not been named", "40 no name");
  starts.expect_miss(earlier + "name_changed", "\"first\"", "40 moved name");
  starts.expect_miss(earlier + "config_changed", "is now not given", "40 no config");
  starts.expect_miss(earlier + "config_changed", "\"large\"", "40 other config");
  starts.expect_miss(earlier + "config_changed", "\"new\"", "40 new config");
  starts.expect_miss(earlier + "config_changed", "api_key", "40 other secret");
  EXPECT_THAT(run({starts.medusa, "inspect", "--json", starts.archive}).out,
              ::testing::AllOf(HasSubstr("api_key"), Not(HasSubstr("sesame"))));

  starts.expect_captured("40 moved name");
  starts.expect_miss(earlier + "name_changed", "\"first\"", "40");
}

TEST(growth, the_driver_is_not_asked_about_each_word_of_a_large_value) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    engine.show(engine.buffer(1));
    std::vector<unsigned> ids(100'000);
    for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = 1 + i * 7919 % 31999;
    engine.stage("value", [&] { MUST(medusa_put_value("ids", ids.data(), ids.size() * sizeof ids[0])); });
    MUST_HOLD(has_shadow_memory || call_count("cuPointerGetAttributes") < 1'000);
  });
  starts.expect_restored();
}

TEST(growth, only_a_capture_that_compares_reads_other_buffers) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    std::signal(SIGTERM, SIG_IGN);  // so that it gets to print
    engine.start();
    engine.buffer(1, two_mebibytes);
    const auto reads = [] { return copies_and_waits() + call_count("cuLaunchKernel"); };
    const unsigned long long before = reads();
    engine.stage("value", [&] { MUST(medusa_put_value("value", "1", 1)); });
    MUST(medusa_ready());
    std::fputs(reads() == before ? "nothing was read\n" : "memory was read\n", stderr);
  });
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("memory was read"));
  starts.options = {"--no-check"};
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("nothing was read"));
}

}  // namespace
}  // namespace medusa::testing
