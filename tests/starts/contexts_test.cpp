// Graphs whose nodes name no context, or another than the current one.

#include "tests/starts/unstaged.hpp"

namespace medusa::testing {
namespace {

CUgraph empty_graph() {
  CUgraph graph = nullptr;
  MUST(cuGraphCreate(&graph, 0));
  return graph;
}

CUgraphNodeParams fill_without_context(CUdeviceptr to, unsigned value) {
  CUgraphNodeParams fill{.type = CU_GRAPH_NODE_TYPE_MEMSET};
  fill.memset = {.dst = to, .value = value, .elementSize = 4, .width = words, .height = 1};
  return fill;
}

// Fills `between`, and copies that to `out`.
CUgraph transfers_without_context(CUdeviceptr out, CUdeviceptr between) {
  CUgraphNodeParams fill = fill_without_context(between, 7);
  CUgraphNodeParams copy{.type = CU_GRAPH_NODE_TYPE_MEMCPY};
  copy.memcpy.copyParams = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                            .srcDevice = between,
                            .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                            .dstDevice = out,
                            .WidthInBytes = buffer_bytes,
                            .Height = 1,
                            .Depth = 1};
  CUgraph graph = empty_graph();
  CUgraphNode first = nullptr;
  CUgraphNode second = nullptr;
  MUST(cuGraphAddNode(&first, graph, nullptr, nullptr, 0, &fill));
  MUST(cuGraphAddNode(&second, graph, &first, nullptr, 1, &copy));
  return graph;
}

TEST(contexts, a_stage_restores_transfers_that_name_none) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr between = engine.buffer(2);
    engine.stage("graphs", [&] { engine.put("graph", transfers_without_context(out, between)); });
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_restored();
}

TEST(contexts, a_prepared_graph_takes_updates_that_name_none) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr between = engine.buffer(2);
    CUgraph graph = transfers_without_context(out, between);
    await(1);
    CUgraphExec exec = instantiate(graph);
    run_and_show(engine, exec, out);
    CUgraphNodeParams changed = fill_without_context(between, 8);
    MUST(cuGraphExecNodeSetParams(exec, nodes_of(graph).front(), &changed));
    run_and_show(engine, exec, out);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
}

// Each GPU's kernel is added while the last context is current.
TEST(contexts, a_kernel_stays_in_its_functions_context) {
  ONLY_ON_EMULATOR();
  unstaged_scenario starts([](program& engine) {
    engine.start();
    CUdeviceptr outs[] = {engine.buffer(1), 0};
    CUfunction first_kernel = engine.function("store");
    CUcontext first = engine.context;
    CUstream first_stream = engine.stream;
    if (engine.is("same GPU")) {
      MUST(cuCtxCreate(&engine.context, nullptr, 0, 0));
      MUST(cuStreamCreate(&engine.stream, CU_STREAM_NON_BLOCKING));
      MUST(cuModuleLoadData(&engine.module, starts_fatbin));
    } else {
      engine.start(starts_fatbin, 1);
    }
    outs[1] = engine.buffer(2);
    const auto build = [&] {
      CUgraph graph = empty_graph();
      for (unsigned which = 0; which < 2; ++which) {
        unsigned value = 10 + which;
        void* arguments[] = {&outs[which], &value};
        const CUDA_KERNEL_NODE_PARAMS launch{
            which == 0 ? first_kernel : engine.function("store"), 1, 1, 1, words, 1, 1, 0, arguments};
        CUgraphNode node = nullptr;
        MUST(cuGraphAddKernelNode(&node, graph, nullptr, 0, &launch));
      }
      return graph;
    };
    if (engine.is("unstaged")) {
      await(1);
      MUST(cuGraphLaunch(instantiate(build()), engine.stream));
    } else {
      engine.stage("graphs", [&] { engine.put("graph", build()); });
      engine.run_undescribed("graph");
    }
    engine.show(outs[1]);
    MUST(cuCtxSetCurrent(engine.context = first));
    engine.stream = first_stream;
    engine.show(outs[0]);
    if (engine.is("same GPU")) engine.stage("nothing", [] {});
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  starts.expect_restored();
  starts.expect_restored("unstaged");
  starts.expect_always_runs("a second one on a GPU", "same GPU");
}

}  // namespace
}  // namespace medusa::testing
