// NCCL calls in stages and in graphs.

#include "tests/starts/nccl.hpp"

namespace medusa::testing {
namespace {

void every_call(program& engine, ncclComm_t group, CUdeviceptr out, CUdeviceptr work) {
  const auto [from, to] = std::pair(as_pointer(out), as_pointer(work));
  const int next = (engine.rank + 1) % engine.world_size;
  const int previous = (engine.rank + engine.world_size - 1) % engine.world_size;
  const auto then_mix = [&](ncclResult_t result) {
    MUST(result);
    engine.mix(out, work);
  };
  then_mix(ncclAllReduce(from, to, words, ncclUint32, ncclSum, group, engine.stream));
  then_mix(ncclBroadcast(from, to, words, ncclUint32, 1, group, engine.stream));
  then_mix(ncclBcast(to, words, ncclUint32, 0, group, engine.stream));
  then_mix(ncclReduce(from, to, words, ncclUint32, ncclMax, 1, group, engine.stream));
  then_mix(ncclAllGather(from, to, 8, ncclUint32, group, engine.stream));
  then_mix(ncclReduceScatter(from, to, 8, ncclUint32, ncclMin, group, engine.stream));
  if (nccl_has_gather_and_scatter()) {
    then_mix(ncclAlltoAll(from, to, 8, ncclUint32, group, engine.stream));
    then_mix(ncclGather(from, to, 8, ncclUint32, 0, group, engine.stream));
    then_mix(ncclScatter(from, to, 8, ncclUint32, 1, group, engine.stream));
  }
  MUST(ncclGroupStart());
  MUST(ncclSend(from, 16, ncclUint32, next, group, engine.stream));
  MUST(ncclRecv(to, 16, ncclUint32, previous, group, engine.stream));
  MUST(ncclGroupEnd());
  then_mix(ncclAllReduce(to, to, 16, ncclUint32, ncclSum, group, engine.stream));
}

void ranks_with_nccl(program& engine) {
  engine.become_ranks(3);
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  const CUdeviceptr work = engine.buffer(0, 1024);
  for (const CUdeviceptr one : {out, work}) MUST(medusa_mark_scratch(one, buffer_bytes));
  ncclComm_t spare = engine.is("no spare") ? nullptr : join(engine);
  ncclComm_t group = engine.is("made inside") ? nullptr : join(engine);
  const bool restored = engine.stage("graphs", [&] {
    if (group == nullptr) group = join(engine);
    every_call(engine, group, out, work);
    for (const char* key : {"first", "second"})
      engine.put(key, [&] { every_call(engine, group, out, work); });
    engine.put("without", [&] { engine.mix(out, out); });
  });
  CUgraph copy = nullptr;
  if (restored) MUST_HOLD(medusa_copy_graph("first", &copy) == MEDUSA_FAILED);
  add_plain_stage(engine);

  engine.fill(out, 50 * engine.rank);
  engine.fill(work, 0);
  for (const char* key : {"first", "without", "second", "first"}) {
    engine.run_undescribed(key);
    MUST(ncclAllReduce(as_pointer(out), as_pointer(work), words, ncclUint32, ncclSum, group, engine.stream));
    engine.show(work);
  }
  // NCCL waits here for graphs that use the communicator, Medusa's included.
  engine.destroy_graphs();
  if (engine.rank == 0) MUST(ncclCommFinalize(group));
  MUST(ncclCommDestroy(group));
  if (spare != nullptr) MUST(ncclCommDestroy(spare));
}

TEST(nccl, every_call_is_issued_again_at_its_place) {
  scenario starts(ranks_with_nccl);
  const auto on_all = [](const std::string& stages) { return stages + " | " + stages + " | " + stages; };
  EXPECT_THAT(starts.expect_captured().err, Not(HasSubstr("warning")));
  starts.expect_stages(on_all("restored,restored"));
  starts.expect_stages(on_all("communicator_changed,earlier_miss"), "no spare");
  const start captured = starts.expect_captured("made inside");
  EXPECT_THAT(captured.out + captured.err, HasSubstr("it creates an NCCL communicator"));
  starts.expect_stages(on_all("always_runs,restored"), "made inside");
}

TEST(nccl, work_that_is_captured_inside_a_group_stays_in_its_place) {
  scenario starts([](program& engine) {
    engine.become_ranks(engine.is("one rank") ? 1 : 2);
    engine.start();
    const CUdeviceptr first = engine.buffer(1);
    const CUdeviceptr second = engine.buffer(2);
    const CUdeviceptr sums = engine.buffer(0, 2 * buffer_bytes);
    ncclComm_t group = join(engine);
    const auto sum = [&](CUdeviceptr from, CUdeviceptr to) {
      MUST(ncclAllReduce(as_pointer(from), as_pointer(to), words, ncclUint32, ncclSum, group, engine.stream));
    };
    sum(first, sums);
    MUST(cuStreamSynchronize(engine.stream));
    engine.stage("graphs", [&] {
      engine.put("graph", [&] {
        MUST(ncclGroupStart());
        sum(first, sums);
        engine.launch("store", second, 100 + engine.rank);
        sum(second, sums + buffer_bytes);
        engine.mix(first, second);
        MUST(ncclGroupEnd());
        engine.mix(sums, first);
      });
    });
    engine.run_undescribed("graph");
    engine.show(sums, 2 * buffer_bytes);
  });
  starts.expect_restored("one rank");
  starts.expect_captured("two ranks");
  starts.expect_stages("restored | restored", "two ranks");
}

TEST(nccl, later_stages_restore_calls_on_a_communicator_that_a_stage_created) {
  scenario starts([](program& engine) {
    engine.become_ranks(2);
    engine.start();
    const CUdeviceptr out = engine.buffer(engine.rank);
    MUST(medusa_mark_scratch(out, buffer_bytes));
    ncclComm_t group = nullptr;
    const auto sum = [&] {
      MUST(ncclAllReduce(as_pointer(out), as_pointer(out), words, ncclUint32, ncclSum, group, engine.stream));
    };
    engine.stage("first use", [&] {
      group = join(engine);
      sum();
    });
    engine.stage("graphs", [&] { engine.put("sum", sum); });
    engine.run_undescribed("sum");
    engine.show(out);
  });
  starts.expect_captured();
  starts.expect_stages("always_runs,restored | always_runs,restored");
}

TEST(nccl, an_all_gather_that_fails_ends_the_process_with_a_message) {
  scenario starts([](program& engine) {
    engine.become_ranks(2);
    if (engine.is("fails"))
      MUST(medusa_set_ranks(
          engine.rank, 2, [](void*, const void*, void*, std::size_t) { return 3; }, nullptr));
    engine.start();
    add_plain_stage(engine);
  });
  starts.expect_captured();
  const start ended = starts.restore("fails");
  EXPECT_EQ(ended.status, 70) << ended;
  EXPECT_THAT(ended.err,
              HasSubstr("rank 0 ends while voting in stage \"plain\": the program's all-gather returned 3"));
  starts.changes["MEDUSA_PEER_TIMEOUT"] = "soon";
  EXPECT_THAT(starts.expect_stages("restored | restored").err,
              HasSubstr("not a number, so ranks wait without a limit"));
}

TEST(nccl, graphs_are_finished_after_their_stage_and_in_any_order) {
  constexpr int graphs = 40;
  scenario starts([](program& engine) {
    engine.become_ranks(2);
    engine.start();
    const CUdeviceptr out = engine.buffer(engine.rank);
    MUST(medusa_mark_scratch(out, buffer_bytes));
    ncclComm_t group = join(engine);
    engine.stage("graphs", [&] {
      all_reduce(engine, group, out, out);
      for (unsigned number = 0; number < graphs; ++number) {
        engine.put(std::to_string(number), [&] {
          for (unsigned node = 0; node < 30; ++node) {
            engine.mix(out, out, number + node);
            if (node % 10 == 4) all_reduce(engine, group, out, out);
          }
        });
      }
    });
    engine.fill(out, engine.rank);
    // The ranks ask for different graphs first, and make eager calls while the others are being built.
    if (!engine.is("unused")) engine.exec(std::to_string(graphs - 1 - engine.rank));
    for (int number = graphs - 1; number >= 0 && !engine.is("unused"); number -= 3) {
      all_reduce(engine, group, out, out);
      engine.run_undescribed(std::to_string(number));
    }
    engine.show(out);
    // NCCL waits here for every graph with its nodes, whether or not that has been instantiated.
    engine.destroy_graphs();
    MUST(ncclCommDestroy(group));
  });
  starts.expect_captured();
  for (const char* variant : {"", "unused"}) starts.expect_stages("restored | restored", variant);
}

// Only ranks 1 and 2 group their all-reduces with a transfer. Rank 2 may receive outside its graph.
void unlike_ranks(program& engine) {
  engine.become_ranks(3);
  engine.start();
  const CUdeviceptr data = engine.buffer(0, 1024);
  MUST(medusa_mark_scratch(data, 1024));
  unsigned* const values = as_pointer(data);
  for (const char* name : {"first", "second"}) {
    ncclComm_t group = join(engine);
    const auto receive = [&] {
      if (engine.rank == 2) MUST(ncclRecv(values + 16, 4, ncclUint32, 1, group, engine.stream));
    };
    const auto in_graph = [&] {
      for (int i = 0; i < 2; ++i) {
        MUST(ncclGroupStart());
        MUST(ncclAllReduce(values, values + 8, 4, ncclUint32, ncclSum, group, engine.stream));
        if (engine.rank == 1 && !engine.is("eager receive"))
          MUST(ncclSend(values, 4, ncclUint32, 2, group, engine.stream));
        if (!engine.is("eager receive")) receive();
        MUST(ncclGroupEnd());
      }
      if (engine.rank == 1 && engine.is("eager receive"))
        MUST(ncclSend(values, 4, ncclUint32, 2, group, engine.stream));
    };
    const auto after_graph = [&] {
      if (engine.is("eager receive")) receive();
    };
    engine.stage(name, [&] {
      in_graph();
      after_graph();
      engine.put(name, in_graph);
    });
    for (unsigned step = 1; step <= 3; ++step) {
      engine.fill(data, 100 * step + engine.rank);
      MUST(cuGraphLaunch(engine.exec(name), engine.stream));
      after_graph();
      engine.show(data);
    }
    engine.destroy_graphs();
    MUST(ncclCommDestroy(group));
  }
  add_plain_stage(engine);
}

TEST(nccl, connects_only_with_calls_that_every_partner_runs) {
  scenario starts(unlike_ranks);
  const auto on_all = [](const std::string& stages) { return stages + " | " + stages + " | " + stages; };
  starts.changes["MEDUSA_PEER_TIMEOUT"] = "0";
  starts.expect_captured();
  starts.expect_stages(on_all("restored,restored,restored"));
  starts.expect_captured("eager receive");
  EXPECT_THAT(starts.expect_stages(on_all("always_runs,always_runs,restored"), "eager receive").err,
              HasSubstr("do not pair up"));
}

}  // namespace
}  // namespace medusa::testing
