// A stage reuses what earlier ones found out, but never after that has changed.

#include <thread>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

constexpr const char* all_four = "restored,restored,restored,restored";

// Stages that are alike but for their keys. By the last one, all that can be reused is known.
void four_stages(program& engine, const std::function<void(const std::string& key)>& work,
                 const std::function<void()>& before_the_last) {
  for (const std::string key : {"1", "2", "3", "4"}) {
    if (key == "4") before_the_last();
    engine.stage("piece", [&] { work(key); });
  }
}

TEST(later_stages, miss_when_what_earlier_ones_checked_has_changed) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr in = engine.buffer(100, 1024);
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUdeviceptr segment = 0;
    CUmemGenericAllocationHandle handle = 0;
    MUST(cuMemAddressReserve(&segment, two_mebibytes, 0, 0, 0));
    MUST(cuMemCreate(&handle, two_mebibytes, &properties, 0));
    MUST(cuMemMap(segment, two_mebibytes, 0, handle, 0));
    MUST(medusa_mark_scratch(segment, two_mebibytes));
    MUST(medusa_set_config("model", "small"));
    MUST(medusa_name_buffer("in", in, 128));
    const auto work = [&](const std::string& key) {
      engine.put(key, [&] {
        engine.mix(out, in);
        engine.mix(out, segment);
      });
    };
    four_stages(engine, work, [&] {
      if (engine.is("twin")) engine.buffer(0, 1024);
      if (engine.is("freed")) MUST(cuMemFree(in));
      if (engine.is("unmapped")) MUST(cuMemUnmap(segment, two_mebibytes));
      if (engine.is("config")) MUST(medusa_set_config("model", "large"));
      if (engine.is("same config")) MUST(medusa_set_config("model", "small"));
      if (engine.is("empty config")) MUST(medusa_set_config("cache", ""));
      if (engine.is("renamed")) MUST(medusa_name_buffer("in", in + 128, 128));
    });
    engine.show(out);
  });
  const std::string three = "restored,restored,restored,";
  starts.expect_captured();
  starts.expect_stages(all_four);
  starts.expect_miss(three + "buffer_changed", "but now there are 2", "twin");
  starts.expect_miss(three + "buffer_changed", "buffer \"in\"", "freed");
  starts.expect_miss(three + "buffer_changed", "not all there", "unmapped");
  starts.expect_miss(three + "config_changed", "\"large\"", "config");
  starts.expect_stages(all_four, "same config");
  starts.expect_miss(three + "config_changed", "\"cache\"", "empty config");
  starts.expect_miss(three + "name_changed", "\"in\"", "renamed");

  starts.expect_captured("renamed");
  starts.expect_miss(three + "name_changed", "\"in\"");
  starts.expect_captured("config");
  starts.expect_miss(three + "config_changed", "\"large\"");
}

TEST(later_stages, use_a_module_that_was_loaded_anew) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.fill(engine.global("device_words"), 10);
    const auto work = [&](const std::string& key) {
      engine.put(key, [&] { engine.launch("mix_globals", out); });
    };
    four_stages(engine, work, [&] {
      engine.destroy_graphs();
      MUST(cuModuleUnload(engine.module));
      MUST(cuModuleLoadData(&engine.module, starts_fatbin));
      engine.fill(engine.global("device_words"), 500);
    });
    engine.run("4");
    engine.show(out);
  });
  starts.expect_captured();
  starts.expect_stages(all_four);
}

// The variant says what has the attribute, and whether the program sets it between stages or in the last.
TEST(later_stages, leave_the_attributes_that_they_left_at_capture) {
  scenario starts([](program& engine) {
    constexpr CUfunction_attribute limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUlibrary library = nullptr;
    CUkernel kernel = nullptr;
    if (engine.variant().starts_with("kernel")) {
      MUST(cuLibraryLoadData(&library, starts_fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0));
      MUST(cuLibraryGetKernel(&kernel, library, "mix"));
    }
    CUfunction mix = kernel != nullptr ? reinterpret_cast<CUfunction>(kernel) : engine.function("mix");
    const auto set = [&](int bytes) {
      MUST(kernel != nullptr ? cuKernelSetAttribute(limit, bytes, kernel, 0)
                             : cuFuncSetAttribute(mix, limit, bytes));
    };
    const bool sets_between = engine.variant().ends_with("between");
    const auto work = [&](const std::string& key) {
      set(key == "4" && !sets_between ? 60'000 : 50'000);
      engine.put(key, [&] { engine.launch(mix, out, out, 3); });
    };
    four_stages(engine, work, [&] {
      if (sets_between) set(1024);
    });
    int bytes = 0;
    MUST(kernel != nullptr ? cuKernelGetAttribute(&bytes, limit, kernel, 0)
                           : cuFuncGetAttribute(&bytes, limit, mix));
    engine.print(std::to_string(bytes));
  });
  for (const char* variant : {"function between", "function last", "kernel between", "kernel last"}) {
    starts.expect_captured(variant);
    starts.expect_stages(all_four, variant);
  }
}

// Once the limit is lowered, the driver refuses to make a fresh node like the first graph's.
TEST(later_stages, keep_a_zero_attribute_after_a_kernels_limit_was_lowered) {
  scenario starts([](program& engine) {
    constexpr CUfunction_attribute limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    engine.start();
    CUdeviceptr out = engine.buffer(1);
    unsigned addend = 3;
    CUfunction mix = engine.function("mix");
    const auto capture = [&](unsigned shared_bytes) {
      CUlaunchAttribute one_domain{.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP};
      const CUlaunchConfig config{1, 1, 1, words, 1, 1, shared_bytes, engine.stream, &one_domain, 1};
      std::vector<void*> arguments{&out, &out, &addend};
      return engine.capture([&] { MUST(cuLaunchKernelEx(&config, mix, arguments.data(), nullptr)); });
    };
    engine.stage("large", [&] {
      MUST(cuFuncSetAttribute(mix, limit, 60'000));
      CUgraph large = capture(60'000);
      MUST(cuFuncSetAttribute(mix, limit, 1024));
      MUST(medusa_put_graph("large", large, 0));
    });
    engine.stage("small", [&] { MUST(medusa_put_graph("small", capture(0), 0)); });
    if (!engine.is("restored")) return;
    for (const char* key : {"small", "large"}) {
      CUgraph graph = nullptr;
      CUgraphNode node = nullptr;
      std::size_t count = 1;
      CUlaunchAttributeValue value{};
      MUST(medusa_copy_graph(key, &graph));
      MUST(cuGraphGetNodes(graph, &node, &count));
      MUST(cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP, &value));
      engine.print(std::string(key) + ' ' + std::to_string(value.memSyncDomainMap.remote));
    }
  });
  ONLY_ON_EMULATOR();  // older GPUs have one domain
  starts.expect_captured();
  const start restored = starts.restore("restored");
  EXPECT_THAT(restored.results, ::testing::AllOf(HasSubstr("small 0"), HasSubstr("large 0"))) << restored;
}

TEST(later_stages, warn_of_a_race_and_a_freed_buffer_that_are_new) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const auto work = [&](const std::string& key) { engine.put(key, [&] { engine.mix(out, out); }); };
    four_stages(engine, work, [&] {
      std::thread([&] {
        MUST(cuCtxSetCurrent(engine.context));
        engine.buffer(2);
      }).join();
    });
    MUST(cuMemFree(out));
    MUST(medusa_ready());
  });
  EXPECT_THAT(
      starts.expect_captured().err,
      ::testing::AllOf(HasSubstr("2 threads race"), HasSubstr("of graph \"1\" uses the buffer of 128")));
}

TEST(later_stages, repair_the_one_small_buffer_among_many_that_a_kernel_changed) {
  scenario starts([](program& engine) {
    engine.start();
    std::vector<CUdeviceptr> buffers(40);
    for (unsigned i = 0; i < buffers.size(); ++i) buffers[i] = engine.buffer(i, 512 * (1 + i % 3));
    MUST(medusa_name_buffer("changed", buffers[20], 128));
    MUST(medusa_mark_scratch(buffers[21], 64));
    MUST(medusa_mark_scratch(buffers[22], 128));
    engine.stage("piece", [&] {
      engine.mix(buffers[20], buffers[0]);
      engine.mix(buffers[22], buffers[0]);
      engine.put("1", [&] { engine.mix(buffers[1], buffers[0]); });
    });
    engine.show(buffers[20]);
  });
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("repaired: 128 bytes"));
  starts.expect_stages("restored");
}

TEST(later_stages, ask_the_driver_nothing_about_known_kernels_and_are_built_unasked) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const auto questions = [] { return call_count("cuFuncGetAttribute") + call_count("cuFuncGetParamInfo"); };
    unsigned long long before = 0;
    unsigned long long waits = 0;
    const auto work = [&](const std::string& key) { engine.put(key, [&] { engine.mix(out, out); }); };
    four_stages(engine, work, [&] {
      before = questions();
      waits = call_count("cuCtxSynchronize");
    });
    MUST_HOLD(questions() == before);
    MUST_HOLD(call_count("cuCtxSynchronize") > waits);
    while (engine.is("restored") && live_count("execs") < 4) std::this_thread::yield();
  });
  starts.options = {"--no-check"};  // the comparison asks for the attributes after each stage
  starts.expect_captured();
  starts.options = {};
  const start restored = starts.restore("restored");
  EXPECT_EQ(restored.status, 0) << restored;
  EXPECT_EQ(restored.stages, all_four);
}

}  // namespace
}  // namespace medusa::testing
