// Capture compares the state and the replays of a normal and a restored start.

#include <semaphore>
#include <thread>

#include "tests/starts/evidence.hpp"
#include "tests/starts/ranks.hpp"

namespace medusa::testing {
namespace {

// A number that differs from start to start. With its top bit set, words that are filled from it cannot spell
// an address in a sanitizer's shadow memory, and so be compared as pointers.
unsigned seed_of_this_start() { return 0x80000000 + getpid(); }

using ::testing::AllOf;

TEST(comparison, a_plain_program_takes_two_starts_and_says_what_was_proved) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr in = engine.buffer(1);
    const CUdeviceptr out = engine.buffer(2);
    engine.stage("graphs", [&] {
      engine.put("first", [&] { engine.mix(out, in); });
      engine.put("second", [&] { engine.launch("mix_globals", out); });
    });
    MUST(medusa_ready());
    // The replays must have put back what they wrote.
    engine.show(out);
  });
  const start captured = starts.expect_captured();
  EXPECT_THAT(captured.err, AllOf(HasSubstr("in 2 starts"), HasSubstr("in 2 buffers and 3 globals"),
                                  HasSubstr("2 graphs read back"), HasSubstr("no answers were compared"),
                                  HasSubstr("answers reached 0 of 2 graphs, replays 2 more")));
  EXPECT_THAT(captured.out, Not(HasSubstr("result 0: 64")));
  EXPECT_THAT(run({starts.medusa, "inspect", starts.archive}).out,
              AllOf(HasSubstr("replays 2 more"), HasSubstr("graph \"first\": 1 node; it was replayed")));
  EXPECT_THAT(starts.expect_stages("restored").err, HasSubstr("replays reached 2 of 2 graphs"));

  starts.options = {"--report", starts.folder / "report.json"};
  ASSERT_EQ(
      run(command{starts.medusa, "run", starts.archive} + starts.options + command{"--"} + starts.engine,
          {{"MEDUSA_TEST_VARIANT", ""}})
          .status,
      0);
  EXPECT_EQ(nlohmann::json::parse(read_file(starts.options[1]))["ranks"][0]["evidence"], evidence_of(starts));

  starts.options = {"--no-check"};
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("unchecked"));
  starts.options = {};
  EXPECT_EQ(evidence_of(starts)["level"], "unchecked");
  EXPECT_THAT(starts.expect_stages("restored").err, HasSubstr("the archive is unchecked"));
}

// The middle stage's kernel leaves something in memory of the variant's kind.
void leaves_something(program& engine) {
  engine.start();
  const CUdeviceptr in = engine.buffer(engine.is("other input") ? 7 : 1);
  CUdeviceptr data = 0;
  if (engine.is("global")) {
    data = engine.global("device_words");
  } else if (engine.is("pool")) {
    MUST(cuMemAllocAsync(&data, buffer_bytes, engine.stream));
  } else if (engine.is("managed")) {
    MUST(cuMemAllocManaged(&data, buffer_bytes, CU_MEM_ATTACH_GLOBAL));
  } else if (void* pinned = nullptr; engine.is("pinned")) {
    MUST(cuMemAllocHost(&pinned, buffer_bytes));
    data = as_address(pinned);
  } else {
    MUST(cuMemAlloc(&data, buffer_bytes));
  }
  engine.fill(data, 50);
  const auto plain = [&](const std::string& name) {
    engine.stage(name.c_str(), [&] { engine.put(name, [&] { engine.mix(in, in); }); });
  };
  plain("before");
  engine.stage("middle", [&] { engine.mix(data, in); });
  for (int i = 0; i < (engine.is("never ready") ? 300 : 1); ++i) plain("after " + std::to_string(i));
  if (!engine.is("never ready")) become_ready();
  engine.show(data);
}

TEST(comparison, what_a_kernel_leaves_in_earlier_memory_is_repaired) {
  scenario starts(leaves_something);
  for (const char* variant : {"global", "pinned", "buffer"}) {
    EXPECT_THAT(starts.expect_captured(variant).err,
                AllOf(HasSubstr("repaired: 128 bytes"), Not(HasSubstr("warning"))));
    EXPECT_EQ(evidence_of(starts)["starts"], 4) << variant;
    starts.expect_stages("restored,restored,restored", variant);
  }
  EXPECT_EQ(starts.verify("buffer").status, 0);
  // The repair holds what the kernel computed from the capture's input.
  starts.expect_miss("restored,contents_changed,earlier_miss", "held something else at capture",
                     "other input");

  EXPECT_THAT(starts.expect_captured("never ready").err, HasSubstr("repaired: 128 bytes"));
  EXPECT_EQ(evidence_of(starts)["starts"], 5);
  EXPECT_EQ(starts.restore("never ready").results, starts.normal("never ready").results);
}

TEST(comparison, what_cannot_be_repaired_makes_its_stage_alone_run) {
  scenario starts(leaves_something);
  for (const char* variant : {"pool", "managed"}) {
    EXPECT_THAT(starts.expect_captured(variant).err, HasSubstr("stage \"middle\" always runs: it changes"));
    EXPECT_EQ(evidence_of(starts)["starts"], 4) << variant;
    starts.expect_stages("restored,always_runs,restored", variant);
    EXPECT_EQ(starts.verify(variant).status, 0);
  }
}

TEST(comparison, a_copy_of_what_a_kernel_computed_is_not_made_again) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr workspace = engine.buffer(1);
    const CUdeviceptr earlier = engine.buffer(2);
    engine.stage("table", [&] {
      const CUdeviceptr table = engine.is("own") ? engine.buffer(0) : earlier;
      engine.launch("store", workspace, 900U);
      MUST(cuMemcpyAsync(table, workspace, buffer_bytes, engine.stream));
      engine.put_address("table", table);
    });
    engine.fill(workspace, 1);
    add_plain_stage(engine);
    become_ready();
    engine.show(engine.address("table"));
  });
  for (const char* variant : {"own", "earlier"})
    starts.expect_always_runs("stage \"table\" always runs", variant);
}

TEST(comparison, a_capture_whose_every_stage_must_run_succeeds_and_says_so) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    unsigned lost = 0;
    engine.stage("first", [&] { engine.put("first", [&] { engine.mix(out, out); }); });
    engine.stage("second", [&] { lost = 5; });
    engine.fill(out, lost);
    become_ready();
    engine.show(out);
  });
  EXPECT_THAT(starts.expect_captured().err,
              AllOf(HasSubstr("every stage must run"), HasSubstr("Save the host state")));
  starts.expect_stages("always_runs,always_runs");
}

TEST(comparison, catches_a_driver_that_builds_another_graph) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr workspace = engine.buffer(2, 1024);
    MUST(medusa_mark_scratch(workspace, 1024));
    engine.stage("graphs", [&] {
      for (const unsigned value : {10U, 20U}) {
        engine.put(std::to_string(value), [&] {
          engine.mix(out, out, value);
          engine.launch("store", workspace, value);
        });
      }
    });
    engine.stage("copy", [&] {
      engine.put("copy", [&] { MUST(cuMemcpyAsync(workspace, out, buffer_bytes, engine.stream)); });
    });
    become_ready();
    engine.run_undescribed("20");
    engine.show(out);
    engine.show(workspace);
  });
  // No getter shows the dropped node, and it writes only scratch, so nothing but a replay can find it.
  for (const auto& [fault, message] : {std::pair{"stale-argument", "graph \"20\" was not the program's own"},
                                       {"lost-node", "graph \"10\" was not the program's own"},
                                       {"dropped-node", "a replay of graph \"10\" wrote other bytes"}}) {
    starts.changes = {{"MEDUSA_EMULATOR_MISBEHAVE", fault}};
    starts.expect_always_runs(message);
  }
}

// The program stands in for a faulty restore: it damages what a restored stage has just put in place.
TEST(comparison, catches_a_restore_that_leaves_other_state) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const bool is_restored = engine.stage("damaged", [&] {
      engine.put_address("own", engine.buffer(30));
      engine.fill(engine.global("constant_words"), 40);
      MUST(cuFuncSetAttribute(engine.function("mix_shared"), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                              60'000));
    });
    if (is_restored && engine.is("lost write")) engine.fill(engine.address("own"), 0);
    if (is_restored && engine.is("wrong global")) engine.fill(engine.global("constant_words"), 41);
    if (is_restored && engine.is("wrong attribute"))
      MUST(cuFuncSetAttribute(engine.function("mix_shared"), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                              100));
    add_plain_stage(engine);
    become_ready();
    engine.launch("mix_globals", out);
    engine.mix(out, engine.address("own"));
    engine.show(out);
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored");
  starts.expect_always_runs("the buffer of 128 bytes", "lost write");
  starts.expect_always_runs("global \"constant_words\" differed", "wrong global");
  starts.expect_always_runs("kernel \"mix_shared\" had other attributes", "wrong attribute");
}

TEST(comparison, a_kernel_that_is_configured_as_a_function_and_launched_as_a_kernel_agrees) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUlibrary library = nullptr;
    CUkernel kernel = nullptr;
    CUfunction function = nullptr;
    MUST(cuLibraryLoadData(&library, starts_rebuilt_fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0));
    MUST(cuLibraryGetKernel(&kernel, library, "mix"));
    MUST(cuKernelGetFunction(&function, kernel));
    MUST(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 60'000));
    add_plain_stage(engine);
    engine.stage("graphs", [&] {
      engine.put("graph", [&] { engine.launch(reinterpret_cast<CUfunction>(kernel), out, out, 1U); });
    });
    become_ready();
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored");
}

TEST(comparison, catches_a_wrong_row_in_a_table_of_peers) {
  scenario starts([](program& engine) {
    engine.become_ranks(3);
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUipcMemHandle own{};
    MUST(cuIpcGetMemHandle(&own, engine.buffer(100 * engine.rank, 1000)));
    const std::string handles = engine.gather(&own, sizeof own);
    std::array<CUdeviceptr, 2> rows{};
    for (std::size_t i = 0; i < rows.size(); ++i) {
      handles.copy(own.reserved, sizeof own, (engine.rank + 1 + i) % 3 * sizeof own);
      MUST(cuIpcOpenMemHandle(&rows.at(i), own, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    }
    const bool is_restored = engine.stage("peers", [&] {
      const CUdeviceptr table = engine.buffer(0);
      MUST(cuMemcpyHtoD(table, rows.data(), sizeof rows));
      engine.put_address("table", table);
      engine.put("graph", [&] { engine.launch("mix_table", out, table, 2); });
    });
    if (is_restored && engine.rank == 1 && engine.is("wrong row"))
      MUST(cuMemcpyHtoD(engine.address("table"), &rows[1], sizeof rows[1]));
    MUST(cuCtxSynchronize());
    add_plain_stage(engine);
    become_ready();
    engine.run("graph");
    engine.show(out);
    meet(engine);
  });
  starts.expect_captured();
  EXPECT_EQ(evidence_of(starts)["starts"], 2);
  EXPECT_THAT(starts.expect_captured("wrong row").err, HasSubstr("on rank 1 differed"));
  starts.expect_stages("always_runs,restored | always_runs,restored | always_runs,restored", "wrong row");
}

TEST(comparison, noise_and_moving_pointers_raise_no_alarm) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr sums = engine.buffer(0, 256);
    const CUdeviceptr other = engine.buffer(0, 2048);
    CUdeviceptr fresh = 0;
    if (engine.is("fresh memory")) MUST(cuMemAlloc(&fresh, 100'000));
    if (engine.is("seed")) engine.fill(other, seed_of_this_start());
    const std::array pointers{engine.global("device_words"), as_address(&engine),
                              as_address(engine.variant().data())};
    if (engine.is("pointers")) MUST(cuMemcpyHtoD(other, pointers.data(), sizeof pointers));
    const auto add = [&] {
      MUST(cuMemsetD8Async(sums, 0, 256, engine.stream));
      CUdeviceptr argument = sums;
      std::array<void*, 1> arguments{&argument};
      MUST(cuLaunchKernel(engine.function("add_atomically"), 8, 1, 1, 64, 1, 1, 0, engine.stream,
                          arguments.data(), nullptr));
    };
    engine.stage("graphs", [&] {
      if (engine.is("leftovers")) MUST(cuMemFree(engine.buffer(77, 4000)));
      if (engine.is("atomics")) add();
      engine.put("graph", add);
    });
    if (engine.is("leftovers")) MUST(cuMemAlloc(&fresh, 4000));
    become_ready();
    engine.print("ready");
  });
  for (const auto& [variant, most_starts] :
       {std::pair{"pointers", 2}, {"fresh memory", 3}, {"seed", 3}, {"leftovers", 3}, {"atomics", 2}}) {
    starts.changes = {{"MEDUSA_EMULATOR_UNTIDY", std::string(variant) == "leftovers" ? "0" : "1"}};
    starts.expect_restored(variant);
    EXPECT_LE(evidence_of(starts)["starts"], most_starts) << variant;
  }
}

TEST(comparison, what_a_stage_may_compute_from_noise_is_not_repaired) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr in = engine.buffer(1, 1024);
    const CUdeviceptr state = engine.buffer(0);
    engine.fill(engine.is("in place") ? state : in + (engine.is("beside its input") ? 512 : 0),
                seed_of_this_start());
    engine.stage("seeding", [&] { engine.mix(state, in); });
    add_plain_stage(engine);
    become_ready();
  });
  for (const char* variant : {"from a seed", "in place", "beside its input"}) {
    EXPECT_THAT(starts.expect_captured(variant).err,
                HasSubstr("stage \"seeding\" always runs: what it saves may come from"));
    EXPECT_EQ(starts.restore(variant).stages, "always_runs,restored");
  }
}

// Another thread writes `data` while the first stage is open.
void has_another_thread(program& engine) {
  engine.start();
  CUdeviceptr data = engine.buffer(1, 1024);
  const auto on_thread = [&](const std::function<void()>& work) {
    return std::thread([&engine, work] {
      MUST(cuCtxSetCurrent(engine.context));
      work();
    });
  };
  if (engine.is("allocated it")) on_thread([&] { data = engine.buffer(2, 1024); }).join();
  std::binary_semaphore may_load(0);
  std::thread loader;
  if (engine.is("loader's copy") || engine.is("loader's kernel")) {
    loader = on_thread([&] {
      may_load.acquire();
      engine.is("loader's copy") ? engine.fill(data, 70) : engine.mix(data, data);
    });
  }
  const auto load = [&] {
    may_load.release();
    if (loader.joinable()) loader.join();
  };
  engine.stage("first", [&] {
    if (engine.is("works for the stage")) on_thread([&] { engine.fill(data, 80); }).join();
    if (engine.is("allocated it")) engine.mix(data, data);
    load();
  });
  add_plain_stage(engine);
  if (loader.joinable()) load();
  engine.show(data);
}

TEST(comparison, a_loaders_work_is_never_saved_and_that_of_the_stages_own_threads_is) {
  scenario starts(has_another_thread);
  starts.expect_always_runs("another thread's kernels may have made it", "loader's kernel");
  for (const auto& [variant, repaired] :
       {std::pair{"loader's copy", 0}, {"works for the stage", 128}, {"allocated it", 128}}) {
    starts.expect_captured(variant);
    EXPECT_EQ(evidence_of(starts)["repaired_bytes"], repaired) << variant;
    starts.expect_stages("restored,restored", variant);
  }
}

TEST(comparison, a_copy_by_way_of_pageable_memory_makes_its_source_an_input) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr in = engine.buffer(engine.is("other") ? 2 : 1);
    engine.stage("copies", [&] {
      std::array<unsigned, words> host{};
      const CUdeviceptr own = engine.buffer(0);
      MUST(cuMemcpyDtoH(host.data(), in, buffer_bytes));
      MUST(cuMemcpyHtoD(own, host.data(), buffer_bytes));
      MUST(cuCtxSynchronize());
      engine.put_address("own", own);
    });
    engine.show(engine.address("own"));
  });
  starts.expect_restored();
  starts.expect_stages("contents_changed", "other");
}

TEST(comparison, a_graph_that_faults_without_a_request_counts_as_not_reached) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr table = engine.buffer(0);
    engine.stage("graphs", [&] {
      engine.put("a: fine", [&] { engine.mix(out, out); });
      engine.put("b: needs a table", [&] { engine.launch("mix_table", out, table, 1); });
    });
    engine.stage("piece", [&] {
      MUST(medusa_skip_replays());
      engine.put("a piece", [&] { engine.mix(out, out); });
    });
    become_ready();
    MUST(cuMemcpyHtoD(table, &out, sizeof out));
    MUST(cuCtxSynchronize());
    engine.run("b: needs a table");
    engine.show(out);
  });
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("replays 1 more, and neither reached 2"));
  starts.expect_stages("restored,restored");
}

TEST(verify, tells_padding_in_a_small_parameter_from_a_changed_number) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    // The kernel takes a pointer in this place, and the graph is never launched.
    const std::array<unsigned, 2> padded{static_cast<unsigned>(getpid()),
                                         engine.is("changed") ? 0x3F000000U : 0x3E800000U};
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch("mix", out, padded, 1U); }); });
  });
  starts.expect_captured();
  const start same = starts.verify();
  EXPECT_EQ(same.status, 0) << same;
  EXPECT_THAT(starts.verify("changed").err, HasSubstr("parameter 1 is 0x3e800000"));
}

TEST(comparison, digests_large_weights_on_the_device) {
  ONLY_ON_EMULATOR();
  constexpr std::size_t weights_bytes = 300 << 20;
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr weights = engine.buffer(1, weights_bytes);
    add_plain_stage(engine);
    const unsigned long long copies = call_count("cuMemcpyAsync");
    if (!wants_answers()) return engine.show(weights);
    MUST_HOLD(call_count("cuMemcpyAsync") < copies + 20);
    become_ready();
  });
  starts.expect_restored();
  EXPECT_GE(evidence_of(starts)["memory_bytes"], weights_bytes);
}

}  // namespace
}  // namespace medusa::testing
