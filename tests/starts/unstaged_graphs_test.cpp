// Programs with no Medusa calls: which graphs count as identical, and what the program can do with them.

#include <array>
#include <atomic>

#include "tests/starts/unstaged.hpp"

// cuda.h declares only the newest version.
extern "C" CUresult cuGraphInstantiate_v2(CUgraphExec*, CUgraph, CUgraphNode*, char*, std::size_t);

namespace medusa::testing {
namespace {

// The launch of `mix`, for building and updating by hand.
struct mix_launch {
  mix_launch(const program& engine, CUdeviceptr to, CUdeviceptr from, unsigned number)
      : out(to),
        in(from),
        addend(number),
        launch{engine.function("mix"), 1, 1, 1, words, 1, 1, 0, all.data()} {}

  CUgraphNode add_to(CUgraph graph, const std::vector<CUgraphNode>& after = {}) const {
    CUgraphNode node = nullptr;
    MUST(cuGraphAddKernelNode(&node, graph, after.data(), after.size(), &launch));
    return node;
  }

  CUdeviceptr out;
  CUdeviceptr in;
  unsigned addend;
  std::array<void*, 3> all{&out, &in, &addend};
  CUDA_KERNEL_NODE_PARAMS launch;
};

CUgraph new_graph() {
  CUgraph graph = nullptr;
  MUST(cuGraphCreate(&graph, 0));
  return graph;
}

TEST(unstaged, every_call_that_instantiates_gets_a_prepared_graph_of_its_own) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUgraph captured = engine.capture([&] { engine.mix(out, out); });
    CUgraph by_hand = new_graph();
    mix_launch(engine, out, out, 7).add_to(by_hand);
    await(5);
    const bool counts = is_run() && on_emulator();
    const unsigned long long before = counts ? live_count("execs") : 0;

    std::array<CUgraphExec, 5> execs{instantiate(captured), instantiate(captured)};
    MUST_HOLD(execs[0] != execs[1]);
    std::array<char, 8> log{'x'};
    MUST(cuGraphInstantiate_v2(&execs[2], by_hand, nullptr, log.data(), log.size()));
    CUDA_GRAPH_INSTANTIATE_PARAMS parameters{
        CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY, engine.stream,
        nodes_of(by_hand)[0], CUDA_GRAPH_INSTANTIATE_ERROR};
    MUST(cuGraphInstantiateWithParams(&execs[3], by_hand, &parameters));
    MUST_HOLD(parameters.hErrNode_out == nullptr && parameters.result_out == CUDA_GRAPH_INSTANTIATE_SUCCESS);
    std::thread([&] {
      MUST(cuCtxSetCurrent(engine.context));
      execs[4] = instantiate(by_hand, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    }).join();
    if (counts) MUST_HOLD(live_count("execs") == before && call_count("cuGraphUpload") == 1);

    MUST(cuGraphDestroy(captured));
    MUST(cuGraphDestroy(by_hand));
    for (CUgraphExec exec : execs) {
      cuuint64_t flags = 0;
      MUST(cuGraphExecGetFlags(exec, &flags));
      engine.print(std::to_string(flags));
      run_and_show(engine, exec, out);
      MUST(cuGraphExecDestroy(exec));
    }
    if (counts) MUST_HOLD(live_count("execs") == 0);
  });
  const start captured = starts.expect_captured();
  EXPECT_THAT(captured.err, HasSubstr("saved 5 of the 5 graphs"));
  EXPECT_THAT(captured.err, HasSubstr("the second start got 5 graphs prepared"));
  const start restored = starts.expect_stages("restored,restored,restored,restored,restored");
  EXPECT_THAT(restored.err, ::testing::MatchesRegex("medusa: prepared 5 of 5 graphs and 1 kernel in the "
                                                    "background [^\n]*own host code ran as usual\n"));
}

TEST(unstaged, a_graph_that_differs_in_anything_is_instantiated_as_usual) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr in = engine.buffer(2);
    CUmodule twin = nullptr;
    MUST(cuModuleLoadData(&twin, starts_fatbin));
    await(1);

    mix_arguments given{};
    std::memset(&given, engine.is("padding") ? 0x5a : 0, sizeof given);
    given.tag = 1;
    given.other = 2;
    given.out = as_pointer(out);
    given.in = as_pointer(engine.is("pointer") ? out : in);
    given.addend = engine.is("number") ? 4 : 3;
    void* argument = &given;
    CUDA_KERNEL_NODE_PARAMS launch{
        engine.function("mix_struct"),  1,        1, 1, engine.is("block") ? 8U : words, 1, 1,
        engine.is("shared") ? 16U : 0U, &argument};
    if (engine.is("module")) MUST(cuModuleGetFunction(&launch.func, twin, "mix_struct"));
    if (engine.is("function attribute"))
      MUST(cuFuncSetAttribute(launch.func, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 25));

    CUgraph graph = new_graph();
    std::array<CUgraphNode, 3> nodes{};
    const CUDA_MEMSET_NODE_PARAMS fill{in, 0, engine.is("fill") ? 8U : 9U, 4, words, 1};
    MUST(cuGraphAddMemsetNode(nodes.data(), graph, nullptr, 0, &fill, engine.context));
    MUST(cuGraphAddKernelNode(&nodes[1], graph, nodes.data(), 1, &launch));
    nodes[2] = mix_launch(engine, out, in, 5).add_to(graph);
    CUgraphEdgeData data{};
    if (engine.is("edge data"))
      data = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    MUST(cuGraphAddDependencies(graph, &nodes[1], &nodes[2], &data, 1));
    if (engine.is("edge")) MUST(cuGraphAddDependencies(graph, nodes.data(), &nodes[2], nullptr, 1));
    const CUlaunchAttributeValue priority{.priority = -1};
    if (engine.is("node attribute"))
      MUST(cuGraphKernelNodeSetAttribute(nodes[1], CU_LAUNCH_ATTRIBUTE_PRIORITY, &priority));
    run_and_show(engine,
                 instantiate(graph, engine.is("flags") ? CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY : 0),
                 out);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
  starts.options = {"--strict"};
  for (const char* variant : {"padding", "pointer", "number", "block", "shared", "module",
                              "function attribute", "fill", "edge data", "edge", "node attribute", "flags"}) {
    EXPECT_THAT(starts.expect_stages("graph_changed", variant).err,
                HasSubstr("prepared 0 of 1 graph and 2 kernels in the background"));
  }
}

TEST(unstaged, updates_reach_the_prepared_graph_through_the_programs_nodes) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr in = engine.buffer(2);
    const CUdeviceptr other = engine.buffer(300);
    const auto capture = [&](unsigned addend) {
      return engine.capture([&] {
        MUST(cuMemsetD32Async(in, addend, words, engine.stream));
        engine.mix(out, in, addend);
        MUST(cuMemcpyDtoDAsync(in, out, buffer_bytes, engine.stream));
        engine.mix(out, in, 2);
      });
    };
    CUgraph graph = capture(1);
    CUgraph sibling = capture(2);
    await(3);
    const std::array execs{instantiate(graph), instantiate(graph), instantiate(sibling)};
    const auto show_all = [&] {
      for (CUgraphExec exec : execs) run_and_show(engine, exec, out);
    };
    const std::vector<CUgraphNode> nodes = nodes_of(graph);
    const mix_launch changed(engine, out, other, 40);
    MUST(cuGraphKernelNodeSetParams(nodes[3], &changed.launch));  // which no executable graph sees
    MUST(cuGraphExecKernelNodeSetParams(execs[0], nodes[1], &changed.launch));
    show_all();

    const CUDA_MEMSET_NODE_PARAMS fill{in, 0, 77, 4, words, 1};
    MUST(cuGraphExecMemsetNodeSetParams(execs[1], nodes[0], &fill, engine.context));
    CUDA_MEMCPY3D copy{};
    MUST(cuGraphMemcpyNodeGetParams(nodes[2], &copy));
    copy.srcDevice = other;
    MUST(cuGraphExecMemcpyNodeSetParams(execs[0], nodes[2], &copy, engine.context));
    show_all();

    // Its sibling shares Medusa's graph, and the driver must still refuse its nodes.
    engine.print(std::to_string(cuGraphNodeSetEnabled(execs[0], nodes_of(sibling)[1], 0)));
    MUST(cuGraphDestroy(sibling));
    MUST(cuGraphDestroyNode(nodes[0]));
    MUST(cuGraphNodeSetEnabled(execs[1], nodes[3], 0));
    for (CUgraphExec exec : {execs[0], execs[1]}) {
      unsigned enabled = 9;
      MUST(cuGraphNodeGetEnabled(exec, nodes[3], &enabled));
      engine.print(std::to_string(enabled));
    }
    show_all();

    CUgraph later = capture(50);
    CUgraphExecUpdateResultInfo outcome{};
    MUST(cuGraphExecUpdate(execs[0], later, &outcome));
    MUST(cuGraphExecUpdate(execs[2], later, &outcome));
    show_all();
    MUST(cuGraphExecDestroy(execs[1]));
    CUgraphNodeParams general{CU_GRAPH_NODE_TYPE_KERNEL};
    general.kernel = {changed.launch.func, 1, 1, 1, words, 1, 1, 0, changed.launch.kernelParams};
    MUST(cuGraphExecNodeSetParams(execs[0], nodes[3], &general));
    MUST(cuGraphDestroy(graph));
    run_and_show(engine, execs[0], out);
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored,restored");
}

TEST(unstaged, a_join_keeps_the_order_by_which_an_update_pairs_nodes) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr left = engine.buffer(1);
    const CUdeviceptr right = engine.buffer(2);
    const auto build = [&](unsigned addend) {
      CUgraph graph = new_graph();
      CUgraphNode first = mix_launch(engine, left, left, addend).add_to(graph);
      CUgraphNode second = mix_launch(engine, right, right, 2).add_to(graph);
      mix_launch(engine, left, right, 3)
          .add_to(graph, engine.is("sorted") ? std::vector{first, second} : std::vector{second, first});
      return graph;
    };
    await(1);
    CUgraphExec exec = instantiate(build(1));
    CUgraphExecUpdateResultInfo outcome{};
    MUST(cuGraphExecUpdate(exec, build(9), &outcome));
    run_and_show(engine, exec, left);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
  starts.expect_stages("graph_changed", "sorted");
}

TEST(unstaged, child_graphs_are_compared_and_can_be_updated) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const auto child = [&](unsigned addend) { return engine.capture([&] { engine.mix(out, out, addend); }); };
    CUgraph graph = new_graph();
    CUgraphNode first = mix_launch(engine, out, out, 2).add_to(graph);
    CUgraphNode parent = nullptr;
    MUST(cuGraphAddChildGraphNode(&parent, graph, &first, 1, child(engine.is("other") ? 4 : 3)));
    await(1);
    CUgraphExec exec = instantiate(graph);
    run_and_show(engine, exec, out);
    MUST(cuGraphExecChildGraphNodeSetParams(exec, parent, child(5)));
    run_and_show(engine, exec, out);
    CUgraph inside = nullptr;
    MUST(cuGraphChildGraphNodeGetGraph(parent, &inside));
    const mix_launch changed(engine, out, out, 6);
    engine.print(std::to_string(cuGraphExecKernelNodeSetParams(exec, nodes_of(inside)[0], &changed.launch)));
    run_and_show(engine, exec, out);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
  starts.expect_stages("graph_changed", "other");
}

TEST(unstaged, a_prepared_graph_records_and_waits_for_the_programs_events) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    await(1);
    std::array<CUevent, 3> events{};
    for (CUevent& event : events) MUST(cuEventCreate(&event, CU_EVENT_DEFAULT));
    CUgraph graph = engine.capture([&] {
      MUST(cuStreamWaitEvent(engine.stream, events[0], CU_EVENT_WAIT_EXTERNAL));
      engine.mix(out, out);
      MUST(cuEventRecordWithFlags(events[1], engine.stream, CU_EVENT_RECORD_EXTERNAL));
    });
    CUgraphExec exec = instantiate(graph);
    // An event that has never been recorded has no time.
    const auto show_recorded = [&] {
      MUST(cuEventRecord(events[0], engine.stream));
      run_and_show(engine, exec, out);
      float time = 0;
      for (CUevent event : events) engine.print(std::to_string(cuEventElapsedTime(&time, events[0], event)));
    };
    show_recorded();
    MUST(cuGraphExecEventRecordNodeSetEvent(exec, nodes_of(graph)[2], events[2]));
    MUST(cuGraphExecEventWaitNodeSetEvent(exec, nodes_of(graph)[0], events[1]));
    show_recorded();
  });
  starts.expect_captured();
  starts.expect_stages("restored");
}

TEST(unstaged, a_user_object_lives_as_long_as_the_executable_graph) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUgraph graph = engine.capture([&] { engine.mix(out, out); });
    static std::atomic<bool> is_destroyed = false;
    CUuserObject object = nullptr;
    MUST(cuUserObjectCreate(
        &object, &is_destroyed, [](void*) { is_destroyed = true; }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    MUST(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    CUgraph holder = graph;
    if (engine.is("clone")) MUST(cuGraphClone(&holder, graph));
    CUgraphNode parent = nullptr;
    if (engine.is("child") || engine.is("inside"))
      MUST(cuGraphAddChildGraphNode(&parent, holder = new_graph(), nullptr, 0, graph));
    if (holder != graph) MUST(cuGraphDestroy(graph));
    await(1);
    CUgraph chosen = holder;
    if (engine.is("inside")) MUST(cuGraphChildGraphNodeGetGraph(parent, &chosen));
    CUgraphExec exec = instantiate(chosen);
    MUST(cuGraphDestroy(holder));
    run_and_show(engine, exec, out);
    MUST_HOLD(!is_destroyed);
    MUST(cuGraphExecDestroy(exec));
    while (!is_destroyed) std::this_thread::yield();
  });
  for (const char* variant : {"", "clone", "child", "inside"}) {
    EXPECT_THAT(starts.expect_captured(variant).err, HasSubstr("it may retain user objects"));
    starts.expect_stages("always_runs", variant);
  }
}

TEST(unstaged, a_graph_more_or_less_or_another_order_costs_at_most_one_other) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    await(3);
    const std::string order = engine.is("") ? "123" : engine.variant();
    for (const char addend : order)
      run_and_show(engine, instantiate(engine.capture([&] { engine.mix(out, out, addend); })), out);
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored,restored", "321");
  starts.expect_stages("restored,restored", "23");
  starts.expect_stages("restored,graph_changed,graph_changed,restored", "1923");
}

TEST(unstaged, an_identical_graph_is_still_found_after_many_that_differ) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    await(7);
    for (unsigned number = 0; number < 7; ++number) {
      const unsigned addend = engine.is("other") && number < 6 ? number + 100 : number;
      run_and_show(engine, instantiate(engine.capture([&] { engine.mix(out, out, addend); })), out);
    }
  });
  starts.expect_captured();
  std::string stages;
  for (int number = 0; number < 6; ++number) stages += "graph_changed,";
  starts.expect_stages(stages + "restored", "other");
}

TEST(unstaged, comparing_stops_soon_after_the_first_difference) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const unsigned changed = engine.is("") ? 100 : std::stoi(engine.variant());
    CUgraph graph = engine.capture([&] {
      for (unsigned node = 0; node < 100; ++node) engine.mix(out, out, node == changed ? 2 : 1);
    });
    await(1);
    const bool counts = is_run() && on_emulator() && !engine.is("");
    const unsigned long long nodes = counts ? call_count("cuGraphNodeGetType") : 0;
    const unsigned long long attributes = counts ? call_count("cuGraphKernelNodeGetAttribute") : 0;
    run_and_show(engine, instantiate(graph), out);
    if (counts) MUST_HOLD(call_count("cuGraphNodeGetType") - nodes <= 2 * changed + 1);
    if (counts) MUST_HOLD(call_count("cuGraphKernelNodeGetAttribute") == attributes);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
  for (const char* changed : {"0", "5", "64", "99"}) starts.expect_stages("graph_changed", changed);
}

TEST(unstaged, a_graph_is_prepared_again_when_a_limit_or_cache_preference_changes) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const auto prefer = [&] { MUST(cuFuncSetCacheConfig(engine.function("mix"), CU_FUNC_CACHE_PREFER_L1)); };
    await(1);
    prefer();
    await(2);
    MUST(cuCtxSetCacheConfig(CU_FUNC_CACHE_PREFER_SHARED));
    await(3);
    if (is_run()) MUST(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2048));
    await(4);
    CUgraph graph = engine.capture([&] { engine.mix(out, out); });
    prefer();  // which changes nothing
    run_and_show(engine, instantiate(graph), out);
    if (is_run()) MUST_HOLD(times_in_timeline("prepare graph") == 4);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
}

TEST(unstaged, a_graph_that_cannot_be_saved_is_listed_and_its_kernels_are_loaded) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    await(1);
    await(2, "load kernel");
    CUgraph with_callback = engine.capture([&] {
      MUST(cuLaunchHostFunc(engine.stream, [](void*) {}, nullptr));
      engine.launch("store", out, 4U);
    });
    run_and_show(engine, instantiate(with_callback), out);
    run_and_show(engine,
                 instantiate(engine.capture([&] { engine.mix(out, out, engine.is("other") ? 2 : 1); })), out);
  });
  const std::string reason = R"(is not saved: node 0 of graph "1" cannot be saved: it is a host callback)";
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("graph 1 " + reason));
  EXPECT_THAT(starts.expect_stages("always_runs,restored").err, HasSubstr("1 of 2 graphs and 2 kernels"));

  const command inspect{starts.medusa, "inspect", starts.archive};
  EXPECT_THAT(run(inspect).out,
              HasSubstr("graph \"1\" " + reason + "\n  graph \"2\": 1 node; uses 1 kernel"));
  EXPECT_THAT(run(inspect + command{"--json"}).out, HasSubstr(R"("has_stages": false)"));
  EXPECT_THAT(run(inspect + command{"--dot", "2"}).out, HasSubstr("n0 [label=\"mix"));
  EXPECT_THAT(starts.verify().out, HasSubstr("matches the command: 1 graph, 1 node"));
  const start other = starts.verify("other");
  EXPECT_EQ(other.status, 1);
  EXPECT_THAT(other.err, HasSubstr(R"(process 0: graph "2": node 0 (kernel "mix"): parameter 2 is 0x1 in)"));
}

}  // namespace
}  // namespace medusa::testing
