// Programs with no Medusa calls: preparing in the background must not disturb them.

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <fstream>

#include "tests/starts/unstaged.hpp"

namespace medusa::testing {
namespace {

void one_graph(program& engine, CUdeviceptr out, unsigned addend = 1) {
  run_and_show(engine, instantiate(engine.capture([&] { engine.mix(out, out, addend); })), out);
}

std::size_t free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  MUST(cuMemGetInfo(&free, &total));
  return free;
}

TEST(unstaged, an_image_that_is_loaded_early_is_the_programs_one_copy) {
  unstaged_scenario starts([](program& engine) {
    engine.start(nullptr);
    const CUdeviceptr out = engine.buffer(1);
    await(1);
    const void* image = engine.is("rebuilt") ? starts_rebuilt_fatbin : starts_fatbin;
    for (unsigned round = 1; round <= 2; ++round) {
      MUST(cuModuleLoadData(&engine.module, image));
      if (on_emulator() && !engine.is("rebuilt")) MUST_HOLD(live_count("modules") == 1);
      const CUdeviceptr global = engine.global("device_words");
      CUgraphExec exec = instantiate(engine.capture([&] {
        engine.launch("count_in_global");
        engine.mix(out, global, round);
      }));
      run_and_show(engine, exec, out);
      engine.show(global);  // which starts from zero again in the second round
      MUST(cuGraphExecDestroy(exec));
      if (round == 1) await(2);
      MUST(cuModuleUnload(engine.module));
    }
    await(1, "nothing more is prepared");
    if (on_emulator()) MUST_HOLD(live_count("modules") == 0 && live_count("execs") == 0);
  });
  starts.expect_captured();
  starts.changes["MEDUSA_PATIENCE"] = "2";
  for (const char* variant : {"", "rebuilt"}) {
    const start restored = starts.restore(variant);
    EXPECT_EQ(restored.status, 0) << restored;
    EXPECT_EQ(restored.results, starts.normal(variant).results);
    EXPECT_THAT(restored.stages, ::testing::StartsWith(*variant == 0 ? "restored," : "graph_changed,"));
  }
}

TEST(unstaged, a_graph_waits_for_the_attributes_and_buffers_that_the_program_gives_it) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    constexpr auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    CUfunction kernel = engine.function("mix_shared");
    await(1, "load kernel");
    int before = 0;
    MUST(cuFuncGetAttribute(&before, limit, kernel));
    engine.print(std::to_string(before));

    CUdeviceptr late = engine.buffer(2, 3000);
    MUST(cuFuncSetAttribute(kernel, limit, 60'000));
    await(1);
    MUST(cuMemFree(late));
    late = engine.buffer(3, 3000);
    await(2);
    // No capture is invalidated, whatever the background does meanwhile.
    CUgraph graph = engine.capture([&] {
      MUST(cuMemcpyDtoDAsync(out, late, buffer_bytes, engine.stream));
      unsigned offset = 14'000;
      std::array<const void*, 2> arguments{&out, &offset};
      MUST(cuLaunchKernel(kernel, 1, 1, 1, words, 1, 1, 60'000, engine.stream,
                          const_cast<void**>(arguments.data()), nullptr));
    });
    run_and_show(engine, instantiate(graph), out);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
}

TEST(unstaged, unloading_a_module_that_no_graph_uses_leaves_the_background_alone) {
  ONLY_ON_EMULATOR();
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const auto copy_from = [&](CUdeviceptr in) {
      return engine.capture([&] { MUST(cuMemcpyDtoDAsync(out, in, buffer_bytes, engine.stream)); });
    };
    CUgraph first = copy_from(engine.buffer(2));
    await(1);
    MUST(cuGraphExecDestroy(instantiate(first)));
    MUST(cuGraphDestroy(first));
    CUmodule other = nullptr;
    MUST(cuModuleLoadData(&other, starts_rebuilt_fatbin));
    MUST(cuModuleUnload(other));
    // An unload that waits for the thread also destroys the graph that it keeps for rewriting.
    if (is_run()) MUST_HOLD(live_count("graphs") == 1);
    CUgraph second = copy_from(engine.buffer(3));
    await(2);
    run_and_show(engine, instantiate(second), out);
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored");
}

TEST(unstaged, preparing_during_a_capture_leaves_it_valid) {
  unstaged_scenario starts([](program& engine) {
    engine.start(nullptr);
    const CUdeviceptr out = engine.buffer(1);
    CUgraph graph = engine.capture([&] {
      MUST(cuModuleLoadDataEx(&engine.module, starts_fatbin, 0, nullptr, nullptr));  // never loaded early
      engine.mix(out, out);
      await(1);
    });
    run_and_show(engine, instantiate(graph), out);
  });
  starts.expect_captured();
  starts.expect_stages("restored");
}

// 64 graphs of 96 KiB, on a GPU of 64 MiB.
void many_graphs(program& engine, CUdeviceptr out) {
  for (unsigned addend = 0; addend < 64; ++addend) {
    CUgraphExec exec = instantiate(engine.capture([&] {
      for (int node = 0; node < 32; ++node) engine.mix(out, out, addend);
    }));
    if (addend % 32 == 0) run_and_show(engine, exec, out);
    MUST(cuGraphExecDestroy(exec));
  }
}

TEST(unstaged, unclaimed_graphs_are_bounded_hidden_and_given_up_for_the_programs_memory) {
  ONLY_ON_EMULATOR();
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1, two_mebibytes);
    await(42);  // a sixteenth of the memory
    engine.print(std::to_string(free_memory()));
    if (is_run()) MUST_HOLD(live_count("execs") == 42);
    if (engine.is("full")) {
      CUdeviceptr all = 0;
      MUST(cuMemAlloc(&all, free_memory() / two_mebibytes * two_mebibytes));
      MUST(cuMemFree(all));
    }
    if (engine.is("idle")) await(1, "nothing more is prepared");
    if (!engine.is("")) MUST_HOLD(live_count("execs") == 0 && live_count("graphs") == 0);
    many_graphs(engine, out);
  });
  starts.changes["MEDUSA_EMULATOR_MEMORY"] = "64M";
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("the second start got 64 graphs prepared"));
  EXPECT_EQ(starts.restore().results, starts.normal().results);
  EXPECT_THAT(starts.expect_stages("", "full").err, HasSubstr("has run out of device memory"));
  starts.changes["MEDUSA_PATIENCE"] = "2";
  starts.expect_stages("", "idle");
}

TEST(unstaged, nothing_takes_memory_before_the_program_has_sized_its_cache_or_its_heap) {
  ONLY_ON_EMULATOR();
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    if (is_run()) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    MUST_HOLD(live_count("execs") == 0 && call_count("cuFuncLoad") == 0);
    CUdeviceptr cache = 0;
    if (engine.is("cache")) MUST(cuMemAlloc(&cache, free_memory() / 2));
    if (engine.is("heap")) MUST(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 16 << 20));
    await(1);
    one_graph(engine, out);
  });
  for (const char* variant : {"cache", "heap"}) {
    starts.expect_captured(variant);
    starts.expect_stages("restored", variant);
  }
}

TEST(unstaged, the_program_can_exit_fork_or_end_its_context_at_any_time) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    CUdeviceptr out = engine.buffer(1);
    engine.print("started");
    if (engine.is("exit")) return;
    if (engine.is("fork")) {
      const pid_t child = fork();
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
      if (child == 0) _exit(0);  // what the parent's other threads held would count as leaked
#endif
      if (child == 0) std::exit(0);
      int status = 1;
      MUST_HOLD(waitpid(child, &status, 0) == child && status == 0);
    }
    if (engine.is("reset later")) await(8);
    if (engine.variant().starts_with("reset")) {
      MUST(cuDevicePrimaryCtxReset(0));
      engine.start();
      out = engine.buffer(1);
    }
    if (engine.is("reset later")) await(16);
    many_graphs(engine, out);
  });
  starts.expect_captured();
  EXPECT_EQ(starts.expect_stages("", "exit").err, "");
  for (const char* variant : {"fork", "reset", "reset later"}) {
    const start restored = starts.restore(variant);
    EXPECT_EQ(restored.status, 0) << restored;
    EXPECT_EQ(restored.results, starts.normal(variant).results);
    EXPECT_THAT(restored.err, ::testing::MatchesRegex("medusa: prepared [0-9]+ of 64 graphs[^\n]*\n"));
  }
}

TEST(unstaged, a_failure_in_the_background_never_reaches_the_program) {
  ONLY_ON_EMULATOR();
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    await(1, "load kernel");
    CUgraph graph = engine.capture([&] { engine.mix(out, out); });
    MUST(cuFuncSetAttribute(engine.function("mix"), CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 25));
    if (is_run()) {
      const auto fail_call = reinterpret_cast<void (*)(unsigned long long, CUresult)>(
          emulator_function("medusa_emulator_fail_call"));
      fail_call(std::stoi(engine.variant()), CUDA_ERROR_OUT_OF_MEMORY);
      await(1);
      fail_call(1'000'000, CUDA_ERROR_OUT_OF_MEMORY);
    }
    run_and_show(engine, instantiate(graph), out);
  });
  starts.expect_captured();
  const std::string expected = starts.normal().results;
  for (int call = 1; call < 120; call += 7) {
    const start restored = starts.restore(std::to_string(call));
    EXPECT_EQ(restored.status, 0) << call << restored;
    EXPECT_EQ(restored.results, expected) << call;
  }
}

TEST(unstaged, an_archive_that_cannot_be_used_gives_one_line_and_ends_a_strict_start) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    if (engine.is("stage")) return add_plain_stage(engine);
    one_graph(engine, out);
    one_graph(engine, out);
  });
  const auto expect_miss = [&](const std::string& code) {
    EXPECT_THAT(starts.expect_stages(code).err,
                ::testing::MatchesRegex("medusa: graphs are instantiated as usual: [^\n]*\n"));
    starts.options = {"--strict"};
    const start strict = starts.restore();
    EXPECT_EQ(strict.status, 70) << strict;
    EXPECT_EQ(strict.stages, code);
    starts.options = {};
  };
  starts.expect_captured();
  starts.expect_miss("stage_changed", "a program with no Medusa calls", "stage");
  EXPECT_THAT(starts.verify("stage").err,
              HasSubstr("the program is one with no Medusa calls in the archive"));
  if (on_emulator()) {
    starts.changes["MEDUSA_EMULATOR_NAME"] = "Another emulated GPU";
    expect_miss("gpu_changed");
    starts.changes.erase("MEDUSA_EMULATOR_NAME");
  }
  std::fstream(starts.archive, std::ios::in | std::ios::out).seekp(70).write("damage", 6);
  expect_miss("archive_damaged");
}

TEST(unstaged, a_program_with_stages_is_as_it_was) {
  unstaged_scenario starts([](program& engine) {
    // A helper process has graphs and no stage.
    if (const pid_t helper = fork(); helper != 0)
      MUST_HOLD(waitpid(helper, nullptr, 0) == helper);
    else {
      engine.start();
      one_graph(engine, engine.buffer(9));
      std::exit(0);
    }
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    one_graph(engine, out);
    MUST(medusa_set_config("model", "a"));
    one_graph(engine, out);
    if (engine.is("no stage")) return;
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(out, out); }); });
    one_graph(engine, out);
    engine.run("graph");
  });
  // With no archive to tell, only its stage may speak for such a program, or end it.
  EXPECT_THAT(
      starts.expect_stages("archive_missing").err,
      ::testing::MatchesRegex("medusa: stage \"graphs\" runs normally[^\n]*\n(medusa: restored 0[^\n]*\n)?"));
  starts.options = {"--strict"};
  const start without_stage = starts.restore("no stage");
  EXPECT_EQ(without_stage.status, 0);
  EXPECT_EQ(without_stage.err, "");
  starts.options = {};
  EXPECT_THAT(starts.expect_captured().err, Not(HasSubstr("Medusa calls")));
  EXPECT_THAT(starts.expect_stages("restored").err,
              ::testing::MatchesRegex("medusa: restored 1 of 1 stage, with 1 graph[^\n]*\n"));
  EXPECT_THAT(starts.expect_captured("no stage").err, HasSubstr("saved 1 of the 1 graph"));  // the helper's
}

TEST(unstaged, ranks_that_are_set_after_a_graph_get_buffers_of_their_own) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr early = engine.buffer(1);
    one_graph(engine, early);
    if (engine.is("")) return;
    MUST(medusa_set_ranks(0, 2, [](void*, const void*, void*, std::size_t) { return 1; }, nullptr));
    MUST_HOLD(engine.buffer(2) != early);
  });
  starts.expect_captured();
  EXPECT_EQ(starts.restore("ranks").status, 0);
  EXPECT_THAT(starts.capture("ranks").err, HasSubstr("the start plan alone"));
}

TEST(unstaged, processes_with_no_ranks_each_get_their_own_graphs) {
  unstaged_scenario starts([](program& engine) {
    const pid_t child = fork();
    engine.rank = (child == 0) == engine.is("swapped") ? 0 : 1;
    setenv("RANK", std::to_string(engine.rank).c_str(), 1);
    engine.start();
    const CUdeviceptr out = engine.buffer(1, buffer_bytes * (engine.rank + 1));
    await(engine.rank + 1);
    for (int graph = 0; graph <= engine.rank; ++graph) one_graph(engine, out, 10 * engine.rank + graph);
    int status = 0;
    MUST_HOLD(child == 0 || (waitpid(child, &status, 0) == child && status == 0));
  });
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("2 processes)"));
  EXPECT_THAT(starts.expect_stages("restored | restored,restored", "swapped").err,
              HasSubstr("process 1 prepared 2 of 2 graphs"));
  EXPECT_THAT(starts.verify("swapped").out, HasSubstr("matches the command: 3 graphs"));
}

// With port 0 it takes a free one. Until it listens, connections to it are refused.
int bound_socket(std::uint16_t& port) {
  const int made = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  MUST(bind(made, reinterpret_cast<sockaddr*>(&address), size));
  MUST(getsockname(made, reinterpret_cast<sockaddr*>(&address), &size));
  port = ntohs(address.sin_port);
  return made;
}

TEST(unstaged, a_server_is_captured_until_its_url_answers_and_within_a_limit) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUgraph graph = engine.capture([&] { engine.mix(out, out); });
    for (int i = 0; i < (engine.is("endless") ? 10'005 : 2); ++i)
      MUST(cuGraphExecDestroy(instantiate(graph)));
    if (engine.is("endless")) return;
    std::uint16_t port = std::stoi(engine.variant());
    const int listener = bound_socket(port);
    MUST(listen(listener, 8));
    while (true) {
      const int client = accept(listener, nullptr, nullptr);
      std::array<char, 1024> request{};
      const std::string_view answer = "HTTP/1.1 204 OK\r\n\r\n";
      if (recv(client, request.data(), request.size(), 0) > 0)
        send(client, answer.data(), answer.size(), MSG_NOSIGNAL);
      close(client);
    }
  });
  std::uint16_t port = 0;
  const int holder = bound_socket(port);
  starts.options = {"--ready-url", "http://127.0.0.1:" + std::to_string(port) + '/'};
  EXPECT_THAT(starts.expect_captured(std::to_string(port)).err,
              HasSubstr("second start got 2 graphs prepared"));
  close(holder);
  starts.options = {"--no-check"};
  EXPECT_THAT(starts.expect_captured("endless").err, HasSubstr("only the first 10000 graphs of a process"));
}

TEST(unstaged, a_server_that_goes_on_instantiating_is_left_to_the_driver) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    await(1);
    one_graph(engine, out);
    if (!engine.is("serving")) return;
    await(1, "nothing more is prepared");
    CUgraph graph = engine.capture([&] { engine.mix(out, out); });
    const unsigned long long calls = on_emulator() ? call_count("cuGraphGetNodes") : 0;
    for (int i = 0; i < 100; ++i) MUST(cuGraphExecDestroy(instantiate(graph)));
    if (on_emulator()) MUST_HOLD(call_count("cuGraphGetNodes") == calls);
    // So the summary and the report cannot have waited for the exit. ThreadSanitizer intercepts _exit, and
    // would object to the thread that an exit handler joins.
    syscall(SYS_exit_group, 0);
  });
  starts.expect_captured();
  EXPECT_THAT(starts.expect_stages("restored", "serving").err, HasSubstr("prepared 1 of 1 graph"));
}

}  // namespace
}  // namespace medusa::testing
