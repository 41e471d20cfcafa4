// Starts on drivers, and with libraries, that behave in the awkward ways that are reported of NVIDIA's.

#include <unistd.h>

#include <array>
#include <fstream>

#include "tests/starts/unstaged.hpp"

extern "C" const unsigned char cluster_fatbin[];

namespace medusa::testing {
namespace {

constexpr const char* quirks = "MEDUSA_EMULATOR_QUIRKS";

bool has_clusters() {
  int supported = 0;
  return cuInit(0) == CUDA_SUCCESS &&
         cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 0) == CUDA_SUCCESS &&
         supported != 0;
}

CUfunction library_kernel(const void* image, const char* name) {
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  MUST(cuLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0));
  MUST(cuLibraryGetKernel(&kernel, library, name));
  return reinterpret_cast<CUfunction>(kernel);
}

// Graphs of one node each, which differ only in the cluster size that is compiled into the kernel.
constexpr std::array cluster_kernels{"cluster_of_two", "any_cluster", "cluster_of_four", "any_cluster"};

CUgraph capture_clusters(program& engine, CUfunction kernel, CUdeviceptr out) {
  void* argument = &out;
  return engine.capture(
      [&] { MUST(cuLaunchKernel(kernel, 4, 1, 1, 1, 1, 1, 0, engine.stream, &argument, nullptr)); });
}

TEST(clusters, a_size_that_is_compiled_into_a_kernel_stays_with_that_kernel) {
  scenario starts([](program& engine) {
    engine.start(cluster_fatbin);
    const CUdeviceptr out = engine.buffer(0);
    engine.stage("graphs", [&] {
      for (std::size_t i = 0; i < cluster_kernels.size(); ++i) {
        const char* name = cluster_kernels.at(i);
        CUfunction kernel =
            engine.is("library") ? library_kernel(cluster_fatbin, name) : engine.function(name);
        engine.put(std::to_string(i), capture_clusters(engine, kernel, out));
      }
    });
    for (std::size_t i = 0; i < cluster_kernels.size(); ++i) engine.run_undescribed(std::to_string(i));
    engine.show(out, sizeof(unsigned));
  });
  if (!has_clusters()) GTEST_SKIP() << "no clusters";
  for (const char* chosen : {"-node-keeps-compiled-cluster", "node-keeps-compiled-cluster"}) {
    starts.changes[quirks] = chosen;
    for (const char* variant : {"module", "library"}) {
      starts.expect_captured(variant);
      EXPECT_THAT(starts.expect_stages("restored", variant).results, HasSubstr(" 2141 ")) << chosen;
    }
  }
}

TEST(clusters, prepared_graphs_have_the_compiled_sizes_too) {
  unstaged_scenario starts([](program& engine) {
    engine.start(cluster_fatbin);
    const CUdeviceptr out = engine.buffer(0);
    await(cluster_kernels.size());
    for (const char* name : cluster_kernels)
      MUST(cuGraphLaunch(instantiate(capture_clusters(engine, engine.function(name), out)), engine.stream));
    engine.show(out, sizeof(unsigned));
  });
  if (!has_clusters()) GTEST_SKIP() << "no clusters";
  starts.changes[quirks] = "node-keeps-compiled-cluster";
  starts.expect_captured();
  EXPECT_THAT(starts.expect_stages("restored,restored,restored,restored").results, HasSubstr(" 2141 "));
}

void require_clusters_of(int width, CUfunction kernel) {
  MUST(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, width));
  MUST(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT, 1));
  MUST(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH, 1));
}

TEST(clusters, a_size_that_is_required_after_a_stage_leaves_its_graphs_alone) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start(cluster_fatbin);
    const CUdeviceptr out = engine.buffer(0);
    CUfunction kernel = engine.function("any_cluster");
    engine.stage("first", [&] {
      if (engine.variant().starts_with("two")) require_clusters_of(2, kernel);
      engine.put("first", capture_clusters(engine, kernel, out));
    });
    if (engine.variant().ends_with("between")) require_clusters_of(4, kernel);
    engine.stage("second", [&] {
      if (engine.variant().ends_with("inside")) require_clusters_of(4, kernel);
      engine.put("second", capture_clusters(engine, kernel, out));
    });
    for (const char* key : {"first", "second"}) engine.run_undescribed(key);
    engine.show(out, sizeof(unsigned));
  });
  if (!has_clusters()) GTEST_SKIP() << "no clusters";
  for (const std::string place : {"between", "inside"}) {
    for (const auto& [before, sizes] : {std::pair{"none, ", " 14 "}, {"two, ", " 24 "}}) {
      starts.expect_captured(before + place);
      EXPECT_THAT(starts.expect_stages("restored,restored", before + place).results, HasSubstr(sizes));
    }
  }
}

TEST(refused_getters, make_a_stage_run_only_if_results_can_depend_on_the_attribute) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("kernel", [&] { engine.put("kernel", [&] { engine.mix(out, out); }); });
    engine.stage("fill",
                 [&] { engine.put("fill", [&] { MUST(cuMemsetD32Async(out, 7, 1, engine.stream)); }); });
    engine.run("kernel");
    engine.run("fill");
    engine.show(out);
  });
  starts.changes[quirks] = "no-serialization-getter,no-preferred-cluster-getter";
  starts.expect_captured();
  starts.expect_stages("restored,restored");

  starts.changes["MEDUSA_EMULATOR_MISBEHAVE"] = "hidden-cluster";
  starts.expect_always_runs("the driver does not tell a kernel node's cluster size");

  starts.changes["MEDUSA_EMULATOR_COMPUTE_CAPABILITY"] = "8.0";  // which has no clusters
  starts.expect_captured();
  starts.expect_stages("restored,restored");
}

TEST(cache_preferences, that_a_stage_sets_are_restored) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start(nullptr);
    MUST(medusa_set_config("kernels", "1"));
    const CUdeviceptr out = engine.buffer(1);
    auto* const kernel = reinterpret_cast<CUkernel>(library_kernel(starts_rebuilt_fatbin, "store"));
    const auto load_once = [&] {
      if (engine.module == nullptr) MUST(cuModuleLoadData(&engine.module, starts_fatbin));
    };
    if (engine.is("loaded before")) load_once();
    engine.stage("graphs", [&] {
      load_once();
      MUST(cuFuncSetCacheConfig(engine.function("mix"), CU_FUNC_CACHE_PREFER_EQUAL));
      MUST(cuFuncSetCacheConfig(engine.function("mix"), CU_FUNC_CACHE_PREFER_SHARED));
      MUST(cuKernelSetCacheConfig(kernel, CU_FUNC_CACHE_PREFER_L1, 0));  // no graph uses it
      engine.put("graph", [&] {
        engine.mix(out, out);
        engine.launch("store", out, 3);
      });
    });
    load_once();
    const auto preference_of =
        reinterpret_cast<int (*)(void*)>(emulator_function("medusa_emulator_cache_config"));
    MUST_HOLD(preference_of(engine.function("mix")) == CU_FUNC_CACHE_PREFER_SHARED);
    MUST_HOLD(preference_of(engine.function("store")) == CU_FUNC_CACHE_PREFER_NONE);
    MUST_HOLD(preference_of(kernel) == CU_FUNC_CACHE_PREFER_L1);
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_restored("loaded before");
  starts.expect_restored("loaded inside");
}

// Loads a kernel that stores a number, from an image whose comment differs in every process if it `varies`.
CUfunction generate(const program& engine, const std::string& name, int number, bool varies,
                    const std::string& more_parameters = "") {
  const std::string text =
      "// " + std::to_string(varies ? getpid() : 0) +
      "\n.version 7.0\n.target sm_80\n.address_size 64\n.visible .entry " + name + "(.param .u64 out" +
      more_parameters +
      ") {\n.reg .b64 %rd<2>;\nld.param.u64 %rd0, [out];\ncvta.to.global.u64 %rd1, %rd0;\n"
      "st.global.u32 [%rd1], " +
      std::to_string(number) + ";\nret;\n}\n";
  if (engine.is("library")) return library_kernel(text.c_str(), name.c_str());
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  MUST(cuModuleLoadData(&module, text.c_str()));
  MUST(cuModuleGetFunction(&function, module, name.c_str()));
  return function;
}

void run_generated_kernels(program& engine) {
  engine.start(nullptr);
  MUST(medusa_set_config("kernels", "1"));
  const CUdeviceptr out = engine.buffer(0);
  CUfunction steady = generate(engine, "steady", engine.is("steady one rebuilt") ? 2 : 1, false);
  if (engine.is("one more")) generate(engine, "unused", 3, true);
  if (engine.is("a namesake")) generate(engine, "varying", 3, true);
  CUfunction varying =
      generate(engine, engine.is("renamed") ? "other" : "varying", engine.is("other code") ? 5 : 4, true,
               engine.is("other parameters") ? ", .param .u64 spare" : "");
  engine.stage("graphs", [&] {
    engine.put("graph", [&] {
      engine.launch(steady, out);
      engine.launch(varying, out + 4, out);
    });
  });
  engine.run("graph");
  engine.show(out, 8);
}

TEST(generated_code, whose_bytes_differ_in_each_start_is_known_by_its_kernels_names) {
  scenario starts(run_generated_kernels);
  for (const char* variant : {"library", "module"}) {
    EXPECT_THAT(starts.expect_captured(variant).err, HasSubstr("has other bytes in each start"));
    EXPECT_THAT(starts.expect_stages("restored", variant).results, HasSubstr(" 1 4 "));
  }
  const start verified = starts.verify();
  EXPECT_EQ(verified.status, 0) << verified;
  starts.expect_stages("restored", "one more");
  EXPECT_THAT(starts.expect_stages("restored", "other code").results, HasSubstr(" 1 5 "));
  starts.expect_miss("module_missing", "has not loaded the kernels", "renamed");
  starts.expect_miss("module_missing", "several with the same names", "a namesake");
  starts.expect_miss("module_missing", "\"varying\" has other parameters", "other parameters");
  starts.expect_miss("module_missing", "has been rebuilt", "steady one rebuilt");
}

// Only the order of loading tells the two images apart, and a later start may load them in the other order.
TEST(generated_code, whose_kernels_share_a_name_is_not_known_by_it) {
  scenario starts([](program& engine) {
    engine.start();
    add_plain_stage(engine);
    const CUdeviceptr out = engine.buffer(0);
    const std::array kernels{generate(engine, "kernel", 1, true), generate(engine, "kernel", 2, true)};
    engine.stage("graphs", [&] {
      engine.put("graph", [&] {
        engine.launch(kernels[0], out);
        engine.launch(kernels[1], out + 4);
      });
    });
  });
  const start captured = starts.capture();
  EXPECT_NE(captured.status, 0) << captured;
  EXPECT_THAT(captured.err, HasSubstr("has been rebuilt"));
  EXPECT_THAT(captured.err, Not(HasSubstr("has other bytes in each start")));
}

// The first start compiles the kernel, and later ones take it from a cache that Medusa does not know of.
TEST(generated_code, that_differs_only_in_the_first_start_is_known_by_its_bytes) {
  scenario starts([](program& engine) {
    engine.start(nullptr);
    MUST(medusa_set_config("kernels", "1"));
    const CUdeviceptr out = engine.buffer(0);
    const char* cache = std::getenv("MEDUSA_TEST_CACHE");
    const bool compiles = !std::filesystem::exists(cache);
    MUST_HOLD(std::ofstream(cache).good());
    CUfunction kernel = generate(engine, "cached", engine.is("rebuilt") ? 2 : 1, compiles);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch(kernel, out); }); });
    engine.run("graph");
    engine.show(out, 4);
  });
  starts.changes["MEDUSA_TEST_CACHE"] = starts.folder / "cache";
  starts.expect_restored();
  starts.expect_miss("module_missing", "has been rebuilt", "rebuilt");
}

// The builder destroys its own graphs a second after the last stage.
TEST(background_threads, leave_an_open_stream_capture_intact) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(out, out); }); });
    engine.run_undescribed("graph");
    CUgraph late = engine.capture([&] {
      for (int tries = 0; is_run() && live_count("graphs") > 1; ++tries) {
        MUST_HOLD(tries < 10'000);
        usleep(2000);
      }
      engine.mix(out, out);
    });
    run_and_show(engine, instantiate(late), out);
  });
  starts.changes[quirks] = "graph-destroy-is-unsafe";
  starts.expect_restored();
}

}  // namespace
}  // namespace medusa::testing
