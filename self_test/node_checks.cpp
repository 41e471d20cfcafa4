// Graphs with each kind of node, attribute and edge that a stage saves.

#include <medusa/medusa.h>

#include "self_test/engine.hpp"
#include "self_test/images.hpp"
#include "self_test/protocol.hpp"

namespace medusa::self_test {
namespace {

void kernel_arguments(engine& program) {
  const CUdeviceptr in = program.buffer(100);
  program.stage([&] {
    program.put([&] {
      program.fold(in + 16, 8);
      program.call(program.function("mixed"), char{1}, program.word + 4, short{20},
                   std::array<std::uint64_t, 2>{30, 400});
      std::array<std::uint64_t, 5> packed{2, program.word + 8, 50, 60, 700};
      std::size_t size = sizeof packed;
      std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, packed.data(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                                 &size, CU_LAUNCH_PARAM_END};
      MUST_SUCCEED(cuLaunchKernel(program.function("mixed"), 1, 1, 1, 1, 1, 1, 0, program.stream, nullptr,
                                  extra.data()));
    });
  });
}

void graphs_of_one_shape(engine& program) {
  const CUdeviceptr in = program.buffer(100);
  program.stage([&] {
    for (unsigned i = 1; i <= 4; ++i) {
      program.put([&] {
        MUST_SUCCEED(cuMemsetD32Async(in, i, i, program.stream));
        MUST_SUCCEED(cuMemcpyDtoDAsync(program.word + 32 * i, in, 4 + 4 * i, program.stream));
        program.fold(in, 2 * i);
        program.call(i <= 2 ? program.append : program.store, program.word + 4 * i, 5 + i);
      });
    }
  });
}

void branches(engine& program) {
  CUstream other = program.make_stream();
  program.stage([&] {
    CUevent event = program.make_event();
    const auto make_wait = [&](CUstream waiting, CUstream awaited) {
      MUST_SUCCEED(cuEventRecord(event, awaited));
      MUST_SUCCEED(cuStreamWaitEvent(waiting, event, 0));
    };
    program.put([&] {
      program.call(program.append, program.word + 4, 1U);
      make_wait(other, program.stream);
      MUST_SUCCEED(program.launch(program.append, program.word + 4, 2, other));
      program.call(program.append, program.word + 8, 3U);
      make_wait(program.stream, other);
      program.fold(program.word + 4, 2);
    });
    CUgraph graph = program.make_graph();
    CUgraphNode first = program.add_append(graph, 4);
    CUgraphNode empty = nullptr;
    MUST_SUCCEED(cuGraphAddEmptyNode(&empty, graph, &first, 1));
    program.add_append(graph, 5, {empty});
    program.put(graph);
  });
}

void copies(engine& program) {
  // cuda.h lets a copy within a device fail if its pitch does not come from cuMemAllocPitch.
  constexpr unsigned rows = 8;
  CUdeviceptr from = 0;
  std::size_t pitch = 0;
  MUST_SUCCEED(cuMemAllocPitch(&from, &pitch, engine::buffer_bytes, 2 * rows, sizeof(unsigned)));
  MUST_SUCCEED(cuMemsetD8Async(from, 0, 2 * rows * pitch, program.stream));
  for (unsigned row = 0; row < rows; ++row) program.fill(from + row * pitch, 100 * row);
  const CUdeviceptr to = from + rows * pitch;
  const CUDA_MEMCPY2D flat{.srcXInBytes = 4,
                           .srcY = 1,
                           .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                           .srcDevice = from,
                           .srcPitch = pitch,
                           .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                           .dstDevice = to,
                           .dstPitch = pitch,
                           .WidthInBytes = 12,
                           .Height = 2};
  const CUDA_MEMCPY3D box{.srcZ = 1,
                          .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                          .srcDevice = from,
                          .srcPitch = pitch,
                          .srcHeight = 2,
                          .dstXInBytes = 32,
                          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                          .dstDevice = to,
                          .dstPitch = pitch,
                          .dstHeight = 3,
                          .WidthInBytes = 16,
                          .Height = 2,
                          .Depth = 2};
  program.stage([&] {
    program.put([&] {
      MUST_SUCCEED(cuMemcpy2DAsync(&flat, program.stream));
      MUST_SUCCEED(cuMemcpy3DAsync(&box, program.stream));
      for (unsigned row = 0; row < 5; ++row)
        MUST_SUCCEED(cuMemcpyDtoDAsync(program.word + 1 + 48 * row, to + row * pitch, 48, program.stream));
    });
  });
}

void fills(engine& program) {
  program.stage([&] {
    program.put([&] {
      MUST_SUCCEED(cuMemsetD8Async(program.word + 3, 7, 5, program.stream));
      MUST_SUCCEED(cuMemsetD32Async(program.word + 16, 0x01020304, 3, program.stream));
      MUST_SUCCEED(cuMemsetD2D16Async(program.word + 64, 32, 0x1234, 5, 4, program.stream));
    });
  });
}

void child_graphs(engine& program) {
  program.stage([&] {
    CUgraph graph = program.capture([&] { program.call(program.append, program.word, 1U); });
    for (const unsigned digit : {2, 3}) {
      CUgraph parent = program.make_graph();
      CUgraphNode first = program.add_append(parent, digit);
      CUgraphNode child = nullptr;
      MUST_SUCCEED(cuGraphAddChildGraphNode(&child, parent, &first, 1, graph));
      graph = parent;
    }
    program.put(graph);
  });
}

void event_nodes(engine& program) {
  CUevent begun = program.make_event(CU_EVENT_DEFAULT);
  CUevent done = program.make_event(CU_EVENT_DEFAULT);
  require_medusa(medusa_bind_event("done", done));
  program.stage([&] {
    CUevent own = program.make_event();
    program.put([&] {
      program.call(program.append, program.word, 1U);
      MUST_SUCCEED(cuEventRecordWithFlags(own, program.stream, CU_EVENT_RECORD_EXTERNAL));
    });
    program.put([&] {
      MUST_SUCCEED(cuStreamWaitEvent(program.stream, own, CU_EVENT_WAIT_EXTERNAL));
      program.call(program.append, program.word, 2U);
      MUST_SUCCEED(cuEventRecordWithFlags(done, program.stream, CU_EVENT_RECORD_EXTERNAL));
    });
  });
  program.current().before_launches = [=, &program] { MUST_SUCCEED(cuEventRecord(begun, program.stream)); };
  program.current().after_launches = [=] {
    // This fails unless the graph has recorded this very event. The call is the older one, because cuda.h's
    // default is missing from drivers for CUDA 12.5.
    const auto elapsed =
        reinterpret_cast<decltype(&cuEventElapsedTime)>(dlsym(nullptr, "cuEventElapsedTime"));
    float milliseconds = 0;
    require_success(elapsed(&milliseconds, begun, done), "cuEventElapsedTime");
  };
}

void launch_attributes(engine& program) {
  std::vector<CUlaunchAttribute> attributes{{.id = CU_LAUNCH_ATTRIBUTE_PRIORITY, .value = {.priority = -1}}};
  if (workbench::attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH) != 0)
    attributes.push_back({.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {.cooperative = 1}});
  if (workbench::attribute(CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE) != 0) {
    const CUaccessPolicyWindow window{reinterpret_cast<void*>(program.word), engine::buffer_bytes, 0.5F,
                                      CU_ACCESS_PROPERTY_STREAMING, CU_ACCESS_PROPERTY_STREAMING};
    attributes.push_back(
        {.id = CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, .value = {.accessPolicyWindow = window}});
  }
  const auto launch_all = [&] {
    for (const CUlaunchAttribute& one : attributes) MUST_SUCCEED(program.launch_with(program.append, {one}));
  };
  program.stage([&] { program.put(launch_all, CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY); });
}

void large_shared_memory(engine& program) {
  CUfunction kernel = program.function("use_shared");
  program.stage([&] {
    MUST_SUCCEED(
        cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, large_shared_bytes));
    program.put([&] {
      MUST_SUCCEED(
          program.launch(kernel, program.word, large_shared_bytes, program.stream, large_shared_bytes));
    });
  });
}

void clusters(engine& program) {
  needs_attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, "thread block clusters");
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  MUST_SUCCEED(cuModuleLoadData(&module, cluster_ptx));
  MUST_SUCCEED(cuModuleGetFunction(&kernel, module, "append_cluster_size"));
  program.stage([&] {
    for (const unsigned size : {2, 4}) {
      const CUlaunchAttribute shape{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                    .value = {.clusterDim = {size, 1, 1}}};
      program.put([&] { MUST_SUCCEED(program.launch_with(kernel, {shape}, 4)); });
    }
  });
}

void programmatic_edges(engine& program) {
  needs_programmatic_launches();
  program.stage([&] {
    program.put([&] {
      // Kernels on a programmatic edge may overlap, so each writes a word of its own.
      for (unsigned i = 0; i < 4; ++i) {
        CUlaunchAttribute overlap{
            .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            .value = {.programmaticStreamSerializationAllowed = static_cast<int>(i % 2)}};
        const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, program.stream, &overlap, 1};
        word_arguments arguments(program.word + 4 * i, i);
        MUST_SUCCEED(cuLaunchKernelEx(&config, program.append, arguments.pointers, nullptr));
      }
    });
  });
}

void tensor_maps(engine& program) {
  needs_attribute(CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED, "tensor maps");
  const CUtensorMap map = tensor_map_of(program.buffer(100));
  const CUdeviceptr copy = program.buffer(0);
  MUST_SUCCEED(cuMemcpyHtoDAsync(copy, &map, sizeof map, program.stream));
  MUST_SUCCEED(cuStreamSynchronize(program.stream));
  program.stage([&] {
    program.put([&] { program.call(program.function("count_equal_words"), program.word, copy, map); });
  });
}

void host_callbacks(engine& program) {
  program.stage([&] {
    program.put([&] {
      program.call(program.append, program.word, 1U);
      MUST_SUCCEED(cuLaunchHostFunc(program.stream, [](void*) {}, nullptr));
    });
  });
}

constexpr graph_check checks[] = {
    {"kernel-arguments", "graphs with kernels", kernel_arguments},
    {"graphs-of-one-shape", "several graphs of one shape, such as one for each batch size",
     graphs_of_one_shape},
    {"branches", "graphs that span several streams", branches},
    {"copies", "graphs with copies", copies},
    {"fills", "graphs with fills", fills},
    {"child-graphs", "graphs with child graphs", child_graphs},
    {"event-nodes", "graphs that record or wait for events", event_nodes},
    {"launch-attributes", "kernels with a priority, a cooperative launch or an access policy",
     launch_attributes},
    {"large-shared-memory", "kernels that use over 48 KiB of shared memory, as attention does",
     large_shared_memory},
    {"clusters", "kernels with thread block clusters", clusters},
    {"programmatic-edges", "programmatic dependent launches", programmatic_edges},
    {"tensor-maps", "kernels that take tensor maps", tensor_maps},
    {protocol::unsaveable_check, "letting a stage run that cannot be saved", host_callbacks},
};

}  // namespace

std::span<const graph_check> node_checks() { return checks; }

}  // namespace medusa::self_test
