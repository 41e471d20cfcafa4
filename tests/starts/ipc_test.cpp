// Memory that ranks share.

#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "tests/starts/sharing.hpp"

namespace medusa::testing {
namespace {

CUipcMemHandle handle_of_next_rank(program& engine, CUdeviceptr own) {
  CUipcMemHandle handle{};
  CUipcMemHandle again{};
  MUST(cuIpcGetMemHandle(&handle, own));
  MUST(cuIpcGetMemHandle(&again, own));
  MUST_HOLD(std::memcmp(&handle, &again, sizeof handle) == 0);
  engine.gather(&handle, sizeof handle)
      .copy(handle.reserved, sizeof handle, (engine.rank + 1) % engine.world_size * sizeof handle);
  return handle;
}

CUdeviceptr open_next_rank(program& engine, CUdeviceptr own) {
  CUdeviceptr opened = 0;
  MUST(cuIpcOpenMemHandle(&opened, handle_of_next_rank(engine, own), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  return opened;
}

// Each rank reads the next one's buffers: opened before the stage or in it, and made before it or in it.
void ranks_that_share(program& engine) {
  engine.become_ranks(engine.is("two ranks") ? 2 : 3);
  const auto on_rank_1 = [&](const char* variant) { return engine.rank == 1 && engine.is(variant); };

  engine.start();
  MUST(medusa_set_config("rank 1", on_rank_1("other config") ? "changed" : "same"));
  const unsigned first = 1000 * engine.rank;
  const CUdeviceptr out = engine.buffer(1);
  const CUdeviceptr early = engine.buffer(first + 100, 1000);
  const CUdeviceptr late =
      engine.buffer(first + 200, on_rank_1("resized export") ? 4 * two_mebibytes : 3 * two_mebibytes);
  const CUdeviceptr next_early = open_next_rank(engine, early);
  engine.stage("graphs", [&] {
    const std::array rows{next_early, open_next_rank(engine, late),
                          open_next_rank(engine, engine.buffer(first + 300, 2000))};
    const CUdeviceptr table = engine.buffer(0);
    MUST(cuMemcpyHtoD(table, rows.data(), sizeof rows));
    MUST(cuCtxSynchronize());
    if (on_rank_1("always runs")) MUST(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2048));
    engine.put_address("opened", rows[1]);
    engine.put("graph", [&] { engine.launch("mix_table", out, table, 3); });
  });
  MUST(medusa_set_config("later", on_rank_1("later miss") ? "changed" : "same"));
  add_plain_stage(engine);

  engine.fill(late, first + 400);
  meet(engine);
  engine.run("graph");
  engine.show(out);
  CUdeviceptr again = 0;
  MUST(cuIpcOpenMemHandle(&again, handle_of_next_rank(engine, late), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  MUST_HOLD(again == engine.address("opened"));
  for (const CUdeviceptr opened : {again, again, next_early}) MUST(cuIpcCloseMemHandle(opened));
  MUST_HOLD(cuIpcCloseMemHandle(again) != CUDA_SUCCESS);
  meet(engine);
}

TEST(ipc, ranks_restore_together_or_not_at_all) {
  scenario starts(ranks_that_share);
  starts.expect_captured();

  std::filesystem::rename(starts.archive, starts.folder / "other.medusa");
  EXPECT_THAT(starts.expect_captured().err, Not(HasSubstr("warning")));

  const auto on_three = [](const std::string& others, const std::string& rank_1) {
    return others + " | " + rank_1 + " | " + others;
  };
  const std::string following = "peer_miss,earlier_miss";
  starts.expect_stages(on_three("restored,restored", "restored,restored"));
  starts.changes["MEDUSA_TEST_ARCHIVE_OF_RANK_1"] = starts.folder / "absent.medusa";
  starts.expect_stages(on_three(following, "archive_missing,earlier_miss"));
  starts.changes["MEDUSA_TEST_ARCHIVE_OF_RANK_1"] = starts.folder / "other.medusa";
  EXPECT_THAT(starts.expect_stages(on_three(following, following)).err, HasSubstr("from another capture"));
  starts.changes.clear();
  starts.expect_stages(on_three(following, "config_changed,earlier_miss"), "other config");
  starts.expect_stages(on_three(following, "buffer_changed,earlier_miss"), "resized export");

  starts.expect_stages(on_three("restored,peer_miss", "restored,config_changed"), "later miss");
  starts.expect_stages("ranks_changed,earlier_miss | ranks_changed,earlier_miss", "two ranks");

  starts.expect_captured("always runs");
  starts.expect_stages(on_three("always_runs,restored", "always_runs,restored"), "always runs");
}

TEST(ipc, any_driver_call_may_fail_on_one_rank) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    const auto fail_call =
        reinterpret_cast<int (*)(unsigned long long, int)>(emulator_function("medusa_emulator_fail_call"));
    engine.become_ranks(2);
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr in = engine.buffer(100 * engine.rank, 1000);
    int restored = 0;
    if (engine.rank == 1) fail_call(std::stoull(engine.variant()), CUDA_ERROR_UNKNOWN);
    MUST(medusa_stage_begin("graphs", &restored));
    if (engine.rank == 1 && fail_call(0, 0) == 0) std::fputs("no call failed\n", stderr);
    if (restored == 0) {
      MUST_HOLD(live_count("mappings") <= 1);
      const CUdeviceptr next = open_next_rank(engine, in);
      engine.put("graph", [&] { engine.mix(out, next); });
    }
    MUST(medusa_stage_end(1));
    engine.run("graph");
    engine.show(out);
    meet(engine);
  });
  starts.expect_captured("0");
  const start expected = starts.expect_stages("restored | restored", "0");
  int misses = 0;
  for (int call = 1;; ++call) {
    const start actual = starts.restore(std::to_string(call));
    ASSERT_EQ(actual.results, expected.results) << "call " << call << '\n' << actual;
    if (actual.err.find("no call failed") != std::string::npos) break;
    ASSERT_THAT(actual.stages,
                ::testing::AnyOf("restored | restored", "peer_miss | driver_error", "peer_miss | peer_miss"))
        << call;
    ASSERT_THAT(actual.err, HasSubstr(actual.stages == expected.stages ? "restored 1" : "CUDA_ERROR_UNKNOWN"))
        << call;
    misses += actual.stages != expected.stages ? 1 : 0;
  }
  EXPECT_GT(misses, 10);
}

TEST(ipc, another_user_gets_no_descriptor) {
  if (geteuid() != 0) GTEST_SKIP() << "Only root can become another user.";
  scenario starts([](program& engine) {
    engine.become_ranks(2);
    engine.start();
    const CUipcMemHandle handle = handle_of_next_rank(engine, engine.buffer(1));
    meet(engine);
    // Each end checks the other. This makes the exporter's check the one that has to refuse.
    if (engine.rank == 1) MUST(seteuid(65534));
    meet(engine);
    CUdeviceptr opened = 0;
    engine.print(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) == CUDA_SUCCESS
                     ? "opened"
                     : "refused");
    meet(engine);
    MUST(seteuid(0));
    add_plain_stage(engine);
  });
  const start captured = starts.expect_captured();
  EXPECT_THAT(captured.out + captured.err, HasSubstr("result 0: refused"));
  EXPECT_THAT(captured.out + captured.err, HasSubstr("result 1: refused"));
  EXPECT_THAT(captured.err, HasSubstr("another user"));
}

TEST(ipc, a_stage_that_opens_an_outsiders_memory_always_runs) {
  scenario starts([](program& engine) {
    std::array<int, 2> ends{};
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()));
    const bool is_outsider = fork() == 0;
    close(ends[is_outsider ? 1 : 0]);
    engine.start();
    const CUdeviceptr own = engine.buffer(is_outsider ? 500 : 1);
    CUipcMemHandle handle{};
    if (is_outsider) {
      MUST(cuIpcGetMemHandle(&handle, own));
      MUST_HOLD(write(ends[0], &handle, sizeof handle) == sizeof handle);
      _exit(static_cast<int>(read(ends[0], &handle, 1)));
    }
    MUST_HOLD(read(ends[1], &handle, sizeof handle) == sizeof handle);
    engine.stage("graphs", [&] {
      CUdeviceptr opened = 0;
      MUST(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
      engine.put("graph", [&] { engine.mix(own, opened); });
    });
    engine.run("graph");
    engine.show(own);
    add_plain_stage(engine);
  });
  starts.expect_always_runs("none of the ranks");
}

TEST(ipc, imports_of_the_programs_own_handles_repeat) {
  scenario starts([](program& engine) {
    std::array<int, 2> ends{};
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()));
    engine.become_ranks(2);
    engine.start();
    const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED,
                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                         {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    std::array<CUmemGenericAllocationHandle, 2> handles{};
    MUST(cuMemCreate(handles.data(), two_mebibytes, &properties, 0));
    send_handle(ends[engine.rank], handles[0]);
    handles[1] = receive_handle(ends[engine.rank]);

    std::array<CUdeviceptr, 2> addresses{};  // this rank's memory, and the other's
    for (int i = 0; i < 2; ++i) {
      MUST(cuMemAddressReserve(&addresses[i], two_mebibytes, 0, 0, 0));
      MUST(cuMemMap(addresses[i], two_mebibytes, 0, handles[i], 0));
      MUST(cuMemSetAccess(addresses[i], two_mebibytes, &access, 1));
    }
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(out, addresses[1]); }); });
    engine.gather("", 1);  // the other rank's memory is compared as its stage ends, and includes this buffer
    engine.fill(addresses[0], 100 * (engine.rank + 1));
    engine.gather("", 1);
    engine.run("graph");
    engine.show(out);
    engine.gather("", 1);
  });
  starts.expect_captured();
  starts.expect_stages("restored | restored");
}

}  // namespace
}  // namespace medusa::testing
