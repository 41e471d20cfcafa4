// Kernels come back with their arguments, attributes and edges.

#include <array>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

// Runs one graph twice over two buffers.
script graph_of(const std::function<void(program&, CUdeviceptr out, CUdeviceptr in)>& work) {
  return [=](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr in = engine.buffer(100, 4096);
    engine.stage("graphs", [&] { engine.put("graph", [&] { work(engine, out, in); }); });
    engine.run("graph");
    engine.run("graph");
    engine.show(out);
  };
}

void launch_with(program& engine, CUdeviceptr out, CUdeviceptr in, std::vector<CUlaunchAttribute> attributes,
                 unsigned blocks = 1) {
  unsigned addend = 3;
  std::array<void*, 3> arguments{&out, &in, &addend};
  const CUlaunchConfig config{blocks,
                              1,
                              1,
                              words,
                              1,
                              1,
                              0,
                              engine.stream,
                              attributes.data(),
                              static_cast<unsigned>(attributes.size())};
  MUST(cuLaunchKernelEx(&config, engine.function("mix"), arguments.data(), nullptr));
}

bool has_clusters() {
  int major = 0;
  MUST(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
  return major >= 9;
}

TEST(arguments, listed) {
  scenario(graph_of([](program& engine, CUdeviceptr out, CUdeviceptr in) {
    engine.mix(out, in + 16, 7);
  })).expect_restored();
}

TEST(arguments, packed_in_one_buffer) {
  scenario(graph_of([](program& engine, CUdeviceptr out, CUdeviceptr in) {
    std::array<CUdeviceptr, 3> buffer{out, in, 9};
    std::size_t size = 20;
    std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, buffer.data(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                               &size, CU_LAUNCH_PARAM_END};
    MUST(cuLaunchKernel(engine.function("mix"), 1, 1, 1, words, 1, 1, 0, engine.stream, nullptr,
                        extra.data()));
  })).expect_restored();
}

TEST(arguments, in_structs) {
  scenario(graph_of([](program& engine, CUdeviceptr out, CUdeviceptr in) {
    std::array<CUdeviceptr, sizeof(mix_arguments) / 8> given{'a', out, 2, in, 11};
    engine.launch("mix_struct", given);
    engine.launch("mix_packed", packed_arguments{3, as_pointer(out)});
  })).expect_restored();
}

TEST(arguments, an_unaligned_pointer_is_a_dependency) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1, engine.is("resized") ? 2048 : 1024);
    engine.stage("graphs", [&] {
      engine.put("graph", [&] { engine.launch("mix_packed", packed_arguments{3, as_pointer(out)}); });
    });
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_restored();
  starts.expect_miss("buffer_changed", "1024 bytes", "resized");
}

TEST(arguments, padding_that_looks_like_pointers_disqualifies_nothing) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr stale = engine.buffer(1, 777);
    MUST(cuMemFree(stale));
    const std::vector<int> heap(100);
    engine.stage("graphs", [&] {
      const std::array<CUdeviceptr, sizeof(mix_arguments) / 8> given{
          as_address(&out), out, as_address(heap.data()), out, (stale & ~0xFFFFFFFFULL) | 5};
      engine.put("graph", [&] { engine.launch("mix_struct", given); });
    });
    engine.run_undescribed("graph");
    engine.show(out);
  }).expect_restored();
}

TEST(arguments, a_pointer_and_the_number_after_it_make_no_second_pointer) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    if (!engine.is("without")) engine.buffer(1, 8 * two_mebibytes);
    // With the default range, bytes 3 to 10 of `out` and this addend spell an address in the large buffer.
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(out, out, out >> 40); }); });
    engine.run_undescribed("graph");
    engine.print("done");
  });
  starts.expect_restored();
  starts.expect_stages("restored", "without");
}

TEST(arguments, in_tensor_maps) {
  scenario(graph_of([](program& engine, CUdeviceptr out, CUdeviceptr in) {
    if (!has_clusters()) return engine.mix(out, in);
    CUtensorMap map{};
    const std::array<cuuint64_t, 2> sizes{words, 4};
    const cuuint64_t stride = buffer_bytes;
    const std::array<cuuint32_t, 2> box{words, 1};
    const std::array<cuuint32_t, 2> steps{1, 1};
    MUST(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, as_pointer(in), sizes.data(),
                                &stride, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    engine.launch("mix_tensor_map", out, map);
  })).expect_restored();
}

TEST(arguments, in_tables_on_the_device) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr first = engine.buffer(100, engine.is("resized") ? 2048 : 1024);
    const CUdeviceptr earlier_table = engine.buffer(0, 640);
    engine.stage("graphs", [&] {
      const CUdeviceptr own_table = engine.buffer(0);
      const std::array<CUdeviceptr, 3> rows{first, engine.buffer(200), engine.global("device_words")};
      MUST(cuMemcpyHtoD(own_table, rows.data(), sizeof rows));
      MUST(cuMemcpyHtoD(earlier_table + 64, rows.data(), sizeof rows));
      MUST(cuCtxSynchronize());
      engine.put("graph", [&] {
        engine.launch("mix_table", out, own_table, 3);
        engine.launch("mix_table", out, earlier_table + 64, 3);
      });
    });
    engine.fill(engine.global("device_words"), 300);
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_restored();
  starts.expect_miss("buffer_changed", "1024 bytes", "resized");
}

TEST(attributes, of_nodes) {
  scenario(graph_of([](program& engine, CUdeviceptr out, CUdeviceptr in) {
    const CUaccessPolicyWindow window{as_pointer(in), 256, 0.5F, CU_ACCESS_PROPERTY_PERSISTING,
                                      CU_ACCESS_PROPERTY_STREAMING};
    launch_with(engine, out, in, {{.id = CU_LAUNCH_ATTRIBUTE_PRIORITY, .value = {.priority = -1}}});
    launch_with(engine, out, in, {{.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {.cooperative = 1}}});
    launch_with(engine, out, in,
                {{.id = CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, .value = {.accessPolicyWindow = window}}});
    launch_with(
        engine, out, in,
        {{.id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, .value = {.sharedMemCarveout = 50}}});
    if (!has_clusters()) return;
    launch_with(engine, out, in,
                {{.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
                  .value = {.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE}}});
    // All zeros, and yet not the default.
    launch_with(engine, out, in,
                {{.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP, .value = {.memSyncDomainMap = {0, 0}}}});
    launch_with(engine, out, in,
                {{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {2, 1, 1}}},
                 {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
                  .value = {.clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_SPREAD}}},
                4);
  })).expect_restored();
}

TEST(attributes, of_functions) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUfunction shared = engine.function("mix_shared");
    engine.stage("graphs", [&] {
      MUST(cuFuncSetAttribute(shared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 90'000));
      MUST(cuFuncSetAttribute(shared, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 75));
      if (has_clusters())
        MUST(cuFuncSetAttribute(engine.function("mix"), CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                                1));
      engine.put("graph", [&] {
        CUdeviceptr target = out;
        unsigned offset = 19'000;
        std::array<void*, 2> arguments{&target, &offset};
        MUST(cuLaunchKernel(shared, 1, 1, 1, words, 1, 1, 80'000, engine.stream, arguments.data(), nullptr));
        if (has_clusters())
          launch_with(engine, out, out,
                      {{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {16, 1, 1}}}},
                      16);
      });
    });
    for (const auto which : {CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                             CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT}) {
      int value = 0;
      MUST(cuFuncGetAttribute(&value, which, shared));
      engine.print(std::to_string(value));
    }
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_restored();
}

TEST(attributes, of_kernels_that_no_graph_uses_and_that_the_program_raises_later) {
  scenario([](program& engine) {
    constexpr auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    engine.start();
    CUdeviceptr out = engine.buffer(1);
    CUlibrary library = nullptr;
    CUkernel kernel = nullptr;
    MUST(cuLibraryLoadData(&library, starts_fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0));
    MUST(cuLibraryGetKernel(&kernel, library, "mix_shared"));
    const auto launch = [&](void* function, unsigned shared_bytes) {
      unsigned offset = 0;
      std::array<void*, 2> arguments{&out, &offset};
      MUST(cuLaunchKernel(static_cast<CUfunction>(function), 1, 1, 1, words, 1, 1, shared_bytes,
                          engine.stream, arguments.data(), nullptr));
    };
    engine.stage("graphs", [&] {
      MUST(cuFuncSetAttribute(engine.function("mix_shared"), limit, 70'000));
      MUST(cuKernelSetAttribute(limit, 60'000, kernel, 0));
      engine.put("graph", [&] { launch(kernel, 60'000); });
    });
    engine.run("graph");
    launch(engine.function("mix_shared"), 70'000);
    MUST(cuKernelSetAttribute(limit, 90'000, kernel, 0));
    launch(kernel, 90'000);
    engine.show(out);
  }).expect_restored();
}

TEST(attributes, of_edges_despite_the_drivers_fault) {
  scenario(graph_of([](program& engine, CUdeviceptr out, CUdeviceptr in) {
    const CUlaunchAttribute programmatic{
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value = {.programmaticStreamSerializationAllowed = has_clusters() ? 1 : 0}};
    // Kernels on a programmatic edge may overlap, so each works on words of its own.
    for (unsigned i = 0; i < 5; ++i) {
      const CUdeviceptr own = in + (i + 1) * buffer_bytes;
      launch_with(engine, own, in, i % 2 == 1 ? std::vector{programmatic} : std::vector<CUlaunchAttribute>());
    }
    engine.mix(out, in + 5 * buffer_bytes);
  })).expect_restored();
}

TEST(attributes, instantiation_flags) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const std::array<unsigned long long, 3> flags{CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY,
                                                  CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
                                                  CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
    engine.stage("graphs", [&] {
      for (const auto one : flags)
        engine.put(std::to_string(one), engine.capture([&] { engine.mix(out, out); }), one);
    });
    for (const auto one : flags) engine.run(std::to_string(one));
    engine.show(out);
  }).expect_restored();
}

TEST(builder, graphs_of_one_shape_share_a_builder_graph_and_nothing_is_captured_or_launched) {
  ONLY_ON_EMULATOR();
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr in = engine.buffer(50, 4096);
    constexpr unsigned count = 40;
    const bool restored = engine.stage("graphs", [&] {
      for (unsigned i = 0; i < count; ++i) {
        engine.put(std::to_string(i), [&] {
          MUST(cuMemsetD32Async(in, i, 1 + i % words, engine.stream));
          MUST(cuMemcpyDtoDAsync(in + 512 + 4 * i, in, 8 + 4 * i, engine.stream));
          i % 2 == 0 ? engine.mix(out, in + 512, i)
                     : engine.launch("mix_packed", packed_arguments{static_cast<char>(i), as_pointer(out)});
        });
      }
    });
    for (unsigned i = count; i-- > 0;) engine.run_undescribed(std::to_string(i));
    if (restored) {
      MUST_HOLD(call_count("cuGraphAddKernelNode") == 1 &&
                call_count("cuGraphInstantiateWithFlags") == count);
      MUST_HOLD(call_count("cuStreamBeginCapture") == 0 && call_count("cuLaunchKernel") == 0);
    }
    for (unsigned i = 0; i < count; ++i) engine.run(std::to_string(i));
    engine.show(out);
  }).expect_restored();
}

}  // namespace
}  // namespace medusa::testing
