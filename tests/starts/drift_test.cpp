// What may differ between capture and restore, what is a miss, and what capture warns of.

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;

void take_the_range() {
  const char* base = std::getenv("MEDUSA_RANGE_BASE");
  void* wanted = as_pointer(base != nullptr ? std::stoull(base, nullptr, 0) : 0x2F0000000000);
  MUST_HOLD(mmap(wanted, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) ==
            wanted);
}

// Sizes a cache by the free memory, as engines do, and then captures a graph.
void engine_with_two_stages(program& engine) {
  if (engine.is("range taken")) take_the_range();
  engine.start();
  if (!engine.is("no config"))
    MUST(medusa_set_config("model", engine.is("other config") ? "large" : "small"));
  if (engine.is("more config")) MUST(medusa_set_config("extra", "1"));

  if (!engine.is("missing")) engine.buffer(0, 3000);
  if (engine.is("extra")) engine.buffer(0, 5 * two_mebibytes);
  if (engine.is("extra small")) engine.buffer(0, 200);
  if (engine.is("temporary")) MUST(cuMemFree(engine.buffer(0, 4096)));
  const CUdeviceptr lingering = engine.is("lingering temporary") ? engine.buffer(0, 4096) : 0;
  if (engine.is("extra twin")) engine.buffer(0, 4096);
  std::array<CUdeviceptr, 2> twins{engine.buffer(0, 4096)};
  if (lingering != 0) MUST(cuMemFree(lingering));
  twins[1] = engine.buffer(0, 4096);
  if (engine.is("swapped")) std::swap(twins[0], twins[1]);
  const CUdeviceptr weights = engine.buffer(0, engine.is("resized") ? 2 * two_mebibytes : two_mebibytes);
  if (!engine.is("unnamed")) MUST(medusa_name_buffer("input", twins[0], 4096));
  MUST(medusa_name_buffer("output", twins[1], 4096));
  engine.fill(twins[0], engine.is("other contents") ? 999 : 10);

  std::thread loader([&] {
    program own("");
    own.start(nullptr);
    for (int i = 0; i < 20; ++i) MUST(cuMemFree(own.buffer(0, 70'000 + i)));
    own.fill(weights, 300);
  });
  if (!engine.is("loader thread")) loader.join();

  if (engine.is("extra stage")) engine.stage("new", [] {});
  engine.stage("profile", [&] {
    std::size_t free = 0;
    std::size_t total = 0;
    MUST(cuMemGetInfo(&free, &total));
    engine.put_address("cache bytes", free > (300U << 20) ? 200 << 20 : 4 << 20);
  });
  CUdeviceptr cache = 0;
  MUST(cuMemAlloc(&cache, engine.address("cache bytes")));
  MUST(medusa_mark_scratch(cache, engine.address("cache bytes")));
  if (loader.joinable()) loader.join();
  engine.stage("graphs", [&] {
    engine.put("graph", [&] {
      engine.launch("store", cache, 4);
      for (const CUdeviceptr in : {twins[0], weights, cache}) engine.mix(twins[1], in);
    });
  });
  if (engine.is("last stage")) engine.stage("new", [] {});
  MUST(medusa_ready());
  if (engine.is("stage after ready")) engine.stage("late", [] {});
  engine.run("graph");
  engine.show(twins[1]);
}

constexpr const char* both = "restored,restored";

TEST(drift, harmless_differences_still_restore) {
  scenario starts(engine_with_two_stages);
  EXPECT_THAT(starts.expect_captured().err, Not(HasSubstr("warning")));
  for (const char* variant :
       {"", "missing", "extra", "extra small", "temporary", "other contents", "loader thread"})
    starts.expect_stages(both, variant);
  starts.expect_stages("restored,restored,always_runs", "stage after ready");
  starts.engine.emplace_back("--any-argument");
  starts.expect_stages(both);
}

TEST(drift, a_moved_installation_with_a_read_only_archive_and_no_home_restores) {
  scenario starts(engine_with_two_stages);
  starts.expect_captured();
  const fs::path moved = starts.folder.path() / "new place: 2";
  for (const char* file : {"bin/medusa", "lib/libmedusa.so"}) {
    fs::create_directories((moved / file).parent_path());
    fs::copy_file(built(file), moved / file);
  }
  fs::copy_file(starts.engine[0], moved / "engine");
  fs::create_directory(moved / "archives");
  fs::rename(starts.archive, moved / "archives/renamed.medusa");
  fs::permissions(moved / "archives", fs::perms::owner_read | fs::perms::owner_exec);
  starts.medusa = moved / "bin/medusa";
  starts.engine[0] = moved / "engine";
  starts.archive = moved / "archives/renamed.medusa";
  starts.changes["HOME"] = std::nullopt;
  const auto written = fs::last_write_time(moved / "archives");
  starts.expect_stages(both);
  EXPECT_EQ(fs::last_write_time(moved / "archives"), written);
  fs::permissions(moved / "archives", fs::perms::owner_all);
}

TEST(drift, changed_buffers_are_misses) {
  scenario starts(engine_with_two_stages);
  starts.expect_captured();
  starts.expect_miss("restored,buffer_changed", "2097152 bytes", "resized");
  starts.expect_miss("name_changed,earlier_miss", "buffer \"input\" was 4096 bytes at", "swapped");
  starts.expect_miss("name_changed,earlier_miss", "\"input\" has not been named", "unnamed");
  starts.expect_miss("name_changed,earlier_miss", "\"input\"", "extra twin");
  starts.expect_miss("range_taken,earlier_miss", "MEDUSA_RANGE_BASE", "range taken");
}

TEST(drift, unnamed_buffers_of_one_size_cannot_shift) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr extra = engine.is("") ? 0 : engine.buffer(900);
    const CUdeviceptr in = engine.buffer(100);
    if (engine.is("freed between")) MUST(cuMemFree(extra));
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(out, in); }); });
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_restored();
  starts.expect_miss("buffer_changed", "one of 2 of that size at capture, but now there are 3", "live");
  starts.expect_miss("buffer_changed", "another order", "freed between");
}

TEST(drift, changed_config_and_stages_are_misses) {
  scenario starts(engine_with_two_stages);
  starts.expect_captured();
  starts.expect_miss("config_changed,earlier_miss",
                     R"(config "model" was "small" at capture, and is now "large")", "other config");
  starts.expect_miss("config_changed,earlier_miss", R"(config "extra" was not given)", "more config");
  starts.expect_miss("config_changed,earlier_miss", "none now", "no config");
  starts.expect_miss("stage_changed,earlier_miss,earlier_miss", "\"profile\"", "extra stage");
  starts.expect_miss("restored,restored,stage_changed", "ended after 2 stages", "last stage");

  starts.expect_captured("no config");
  starts.engine.emplace_back("--fast");
  starts.expect_miss("config_changed,earlier_miss",
                     "argument 2 was not given at capture, and is now \"--fast\"", "no config");
}

TEST(drift, a_rebuilt_program_is_a_miss) {
  scenario starts(engine_with_two_stages);
  starts.expect_captured();
  std::string bytes = read_file(starts.engine[0]);
  // The build id's note. Its header is put together here, so that the program holds no second copy.
  std::string header(12, '\0');
  header[0] = 20;
  header[4] = 3;
  const std::size_t note = bytes.find(header.replace(8, 3, "GNU"));
  ASSERT_NE(note, std::string::npos);
  bytes[note + 12] ^= 1;
  starts.engine[0] = starts.folder / "engine";
  write_file(starts.engine[0], bytes);
  fs::permissions(starts.engine[0], fs::perms::owner_all);
  starts.expect_miss("program_changed,earlier_miss", "starts_test has changed");
}

TEST(drift, another_machine_is_a_miss) {
  ONLY_ON_EMULATOR();
  scenario starts(engine_with_two_stages);
  starts.expect_captured();
  const auto expect = [&](const char* variable, const char* value, const std::string& reason,
                          const char* text) {
    starts.changes = {{variable, value}};
    starts.expect_miss(reason + ",earlier_miss", text);
  };
  expect("MEDUSA_EMULATOR_NAME", "Other emulated GPU", "gpu_changed", "this is Other emulated GPU");
  expect("MEDUSA_EMULATOR_COMPUTE_CAPABILITY", "8.6", "gpu_changed", "sm_86");
  expect("MEDUSA_EMULATOR_DRIVER_VERSION", "13010", "driver_changed", "CUDA 13.1");
  expect("MEDUSA_EMULATOR_MEMORY", "100M", "out_of_memory", "went on to need 200.0 MiB");
  expect("MEDUSA_EMULATOR_NO_VMM", "1", "restore_failed", "virtual memory");
}

TEST(drift, a_replica_restores_on_any_gpu) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start(starts_fatbin, std::stoi(engine.variant()));
    add_plain_stage(engine);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "3";
  starts.expect_restored("0");
  starts.expect_stages("restored", "2");
}

TEST(drift, a_folder_of_archives_serves_a_mixed_fleet) {
  ONLY_ON_EMULATOR();
  scenario starts(engine_with_two_stages);
  starts.archive = starts.folder.path();
  starts.expect_miss("archive_missing,earlier_miss", "holds no archive");
  const std::array<environment, 3> fleet{
      environment{}, {{"MEDUSA_EMULATOR_NAME", "B/emulated"}}, {{"MEDUSA_EMULATOR_DRIVER_VERSION", "13010"}}};
  for (const environment& machine : fleet) {
    starts.changes = machine;
    starts.expect_captured();
  }
  write_file(starts.folder / "a broken one.medusa", "?");
  for (const environment& machine : fleet) {
    starts.changes = machine;
    starts.expect_stages(both);
  }
  fs::remove(starts.folder / "a broken one.medusa");
  starts.changes = {{"MEDUSA_EMULATOR_DRIVER_VERSION", "13020"}};
  starts.expect_miss("driver_changed,earlier_miss", "none of the 3 archives");
}

TEST(drift, a_missing_or_damaged_archive_gives_a_normal_start) {
  scenario starts(engine_with_two_stages);
  starts.expect_miss("archive_missing,earlier_miss", "test.medusa");
  starts.expect_captured();
  const std::string whole = read_file(starts.archive);
  for (std::size_t place = 40; place < whole.size(); place += whole.size() / 7) {
    std::string flipped = whole;
    flipped[place] ^= 0x10;
    for (const std::string& damaged : {flipped, whole.substr(0, place)}) {
      write_file(starts.archive, damaged);
      starts.expect_miss("archive_damaged,earlier_miss", "damaged");
    }
  }
}

TEST(drift, strict_ends_the_process_at_a_miss_and_disable_turns_all_off) {
  scenario starts(engine_with_two_stages);
  starts.expect_captured();
  starts.options = {"--strict"};
  starts.expect_stages(both);
  const start ended = starts.restore("resized");
  EXPECT_EQ(ended.status, 70);
  EXPECT_EQ(ended.stages, "restored,buffer_changed");
  EXPECT_EQ(ended.results, "");
  starts.changes["MEDUSA_DISABLE"] = "1";
  EXPECT_EQ(starts.expect_stages("", "resized").err, "");
}

TEST(drift, an_earlier_stage_that_goes_another_way_stops_the_later_ones) {
  scenario starts([](program& engine) {
    engine.start();
    int restored = 0;
    MUST(medusa_stage_begin("probe", &restored));
    MUST(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2048));
    engine.put_address("answer",
                       engine.is("other value") ? 0x6E6F74697274 : 0x73616C627563);  // "triton", "cublas"
    MUST(medusa_stage_end(engine.is("fails") ? 0 : 1));
    add_plain_stage(engine);
  });
  starts.expect_always_runs("cuCtxSetLimit");
  starts.expect_miss("always_runs,earlier_miss", "\"probe\" put other values", "other value");
  starts.expect_miss("always_runs,earlier_miss", "\"probe\" failed", "fails");
  starts.expect_always_runs("discarded", "fails");
}

TEST(drift, a_stage_may_create_the_context) {
  scenario([](program& engine) {
    CUdeviceptr out = 0;
    engine.stage("set-up", [&] {
      engine.start();
      out = engine.buffer(4);
    });
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(out, out); }); });
    engine.run("graph");
    engine.show(out);
  }).expect_always_runs("no CUDA context");
}

void careless_engine(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  CUdeviceptr in = 0;
  const auto allocate = [&] {
    MUST(cuCtxSetCurrent(engine.context));
    in = engine.buffer(2);
  };
  engine.variant().starts_with("race") ? std::thread(allocate).join() : allocate();
  if (engine.is("race with names")) MUST(medusa_name_buffer("in", in, buffer_bytes));
  if (engine.is("race with names") || engine.is("leftover"))
    MUST(medusa_name_buffer("out", out, buffer_bytes));
  if (engine.is("leftover in scratch")) MUST(medusa_mark_scratch(out, buffer_bytes));
  const CUdeviceptr unused = engine.buffer(3, 3000);
  engine.stage("graphs", [&] {
    if (engine.is("scratch marked inside")) {
      MUST(medusa_mark_scratch(unused, 3000));
      engine.mix(unused, in);
    }
    if (engine.variant().starts_with("freed in")) in = engine.buffer(3, 2000);
    if (engine.variant().starts_with("leftover")) engine.mix(out, in);
    if (engine.is("global leftover")) engine.launch("count_in_global");
    CUgraph graph = engine.capture([&] { engine.mix(out, in); });
    if (engine.is("freed in the stage, early")) MUST(cuMemFree(in));
    engine.put("graph", graph);
    if (engine.is("freed in the stage")) MUST(cuMemFree(in));
  });
  if (engine.is("freed later") || engine.is("freed at exit")) MUST(cuMemFree(in));
  if (!engine.is("freed at exit")) MUST(medusa_ready());
}

TEST(warnings, name_what_a_restore_could_get_wrong) {
  scenario starts(careless_engine);
  const auto warnings = [&](const char* variant) { return starts.expect_captured(variant).err; };
  EXPECT_THAT(warnings("race"), HasSubstr("2 threads race to allocate buffers of 128 bytes"));
  EXPECT_THAT(warnings("leftover"), HasSubstr("buffer \"out\""));
  EXPECT_THAT(warnings("global leftover"), HasSubstr("global \"device_words\""));
  for (const char* variant : {"freed in the stage", "freed in the stage, early", "freed later"}) {
    EXPECT_THAT(warnings(variant), ::testing::AllOf(HasSubstr("node 0 (kernel \"mix\") of graph \"graph\""),
                                                    HasSubstr("freed afterwards")))
        << variant;
  }
  for (const char* variant :
       {"", "race with names", "leftover in scratch", "scratch marked inside", "freed at exit"}) {
    EXPECT_THAT(warnings(variant), Not(HasSubstr("warning"))) << variant;
  }
}

}  // namespace
}  // namespace medusa::testing
