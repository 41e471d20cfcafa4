// Graphs that use multicast objects, whose addresses repeat and are never read.

#include <sys/socket.h>

#include <array>

#include "tests/starts/sharing.hpp"

extern "C" const unsigned char multicast_fatbin[];

namespace medusa::testing {
namespace {

// Rank 0 creates the object, and rank 1 imports it.
CUmemGenericAllocationHandle shared_multicast_object(program& engine, int socket) {
  CUmemGenericAllocationHandle object = 0;
  if (engine.rank == 0) {
    const CUmulticastObjectProp properties{2, two_mebibytes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
    MUST(cuMulticastCreate(&object, &properties));
    send_handle(socket, object);
  } else {
    object = receive_handle(socket);
  }
  MUST(cuMulticastAddDevice(object, engine.rank));
  return object;
}

CUmemGenericAllocationHandle shareable_granule(CUdevice device) {
  const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED,
                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                       {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  CUmemGenericAllocationHandle memory = 0;
  MUST(cuMemCreate(&memory, two_mebibytes, &properties, 0));
  return memory;
}

CUdeviceptr map_granule(CUmemGenericAllocationHandle handle, CUdevice device) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUdeviceptr address = 0;
  MUST(cuMemAddressReserve(&address, two_mebibytes, 0, 0, 0));
  MUST(cuMemMap(address, two_mebibytes, 0, handle, 0));
  MUST(cuMemSetAccess(address, two_mebibytes, &access, 1));
  return address;
}

TEST(multicast, binds_what_it_would_without_medusa_and_is_never_read) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    std::array<int, 2> ends{};
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()));
    engine.become_ranks(2);
    engine.start(starts_fatbin, engine.rank);
    const CUmemGenericAllocationHandle object = shared_multicast_object(engine, ends[engine.rank]);
    const CUdeviceptr out = engine.buffer(1, two_mebibytes);
    MUST_HOLD(cuMulticastBindAddr(object, 0, out, two_mebibytes, 0) == CUDA_ERROR_INVALID_VALUE);
    const CUmemGenericAllocationHandle memory = shareable_granule(engine.rank);
    MUST(cuMulticastBindAddr(object, 0, map_granule(memory, engine.rank), two_mebibytes, 0));
    const CUdeviceptr to_all = map_granule(object, engine.rank);
    MUST(cuMemRelease(object));
    if (engine.is("reads")) {
      MUST(cuMemcpyAsync(out, to_all, 4, engine.stream));
      MUST_HOLD(cuStreamSynchronize(engine.stream) == CUDA_ERROR_ILLEGAL_ADDRESS);
      return;
    }
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch("mix_table", out, to_all, 0); }); });
    engine.run("graph");
    engine.show(out);
    meet(engine);
  });
  starts.changes = {{"MEDUSA_EMULATOR_DEVICES", "2"}, {"MEDUSA_EMULATOR_QUIRKS", "multicast"}};
  EXPECT_EQ(starts.normal("reads").status, 0);
  EXPECT_THAT(starts.expect_captured().err, Not(HasSubstr("emulator")));
  starts.expect_stages("restored | restored");
}

// Returns this rank's part of a zeroed symmetric buffer, and the multicast address of all the parts.
std::pair<CUdeviceptr, CUdeviceptr> symmetric_buffer(program& engine, int socket) {
  const CUmemGenericAllocationHandle object = shared_multicast_object(engine, socket);
  const CUmemGenericAllocationHandle memory = shareable_granule(engine.rank);
  MUST(cuMulticastBindMem(object, 0, memory, 0, two_mebibytes, 0));
  const CUdeviceptr own = map_granule(memory, engine.rank);
  MUST(cuMemsetD8Async(own, 0, two_mebibytes, engine.stream));
  meet(engine);
  return {own, map_granule(object, engine.rank)};
}

TEST(multicast, an_all_reduce_restores_and_its_counters_stay_in_step) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    std::array<int, 2> ends{};
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()));
    engine.become_ranks(2);
    engine.start(multicast_fatbin, engine.rank);
    const auto [own, to_all] = symmetric_buffer(engine, ends[engine.rank]);
    if (!engine.is("unmarked")) MUST(medusa_mark_scratch(own, two_mebibytes));
    const CUdeviceptr out = engine.buffer(100 * engine.rank);
    const CUdeviceptr warm = engine.buffer(0);
    MUST(medusa_mark_scratch(warm, buffer_bytes));
    const auto reduce = [&, own = own, to_all = to_all](CUdeviceptr data) {
      engine.launch("all_reduce", data, own, to_all, 2U);
    };
    for (const std::string name : {"first", "second"}) {
      if (name == "second" && engine.is("misses") && engine.rank == 1) MUST(medusa_fail_condition("a test"));
      engine.stage(name.c_str(), [&] {
        reduce(warm);
        engine.put(name, [&] { reduce(out); });
      });
    }
    engine.run("first");
    reduce(out);
    engine.run("second");
    engine.show(out);
    meet(engine);
  });
  starts.changes = {{"MEDUSA_EMULATOR_DEVICES", "2"}, {"MEDUSA_EMULATOR_QUIRKS", "multicast"}};
  starts.expect_captured();
  starts.expect_stages("restored,restored | restored,restored");
  starts.expect_stages("restored,peer_miss | restored,condition_failed", "misses");
  // Without the mark or answers, nothing shows that the counters may differ from a normal start's.
  starts.capture("unmarked");
  starts.expect_stages("always_runs,always_runs | always_runs,always_runs", "unmarked");
}

// A multicast object for this process's one GPU, and the memory to bind to it.
struct lone_multicast {
  lone_multicast() {
    const CUmulticastObjectProp of_object{1, two_mebibytes};
    const CUmemAllocationProp of_memory{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                        .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    MUST(cuMulticastCreate(&object, &of_object));
    MUST(cuMemCreate(&memory, two_mebibytes, &of_memory, 0));
  }
  void add_gpu() const { MUST(cuMulticastAddDevice(object, 0)); }
  void bind() const { MUST(cuMulticastBindMem(object, 0, memory, 0, two_mebibytes, 0)); }

  CUmemGenericAllocationHandle object = 0;
  CUmemGenericAllocationHandle memory = 0;
};

TEST(multicast, a_stage_that_adds_a_gpu_or_unbinds_memory_always_runs) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const lone_multicast team;
    if (engine.is("unbinds")) {
      team.add_gpu();
      team.bind();
    }
    engine.stage("changes", [&] {
      if (engine.is("adds")) team.add_gpu();
      if (engine.is("unbinds")) MUST(cuMulticastUnbind(team.object, 0, 0, two_mebibytes));
      engine.put("graph", [&] { engine.mix(out, out); });
    });
    add_plain_stage(engine);
  });
  starts.changes["MEDUSA_EMULATOR_QUIRKS"] = "multicast";
  starts.expect_always_runs("it calls cuMulticastAddDevice", "adds");
  starts.expect_always_runs("it calls cuMulticastUnbind", "unbinds");
}

TEST(multicast, is_still_never_read_after_a_second_reference_is_released) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const lone_multicast team;
    team.add_gpu();
    team.bind();
    CUmemGenericAllocationHandle retained = 0;
    MUST(cuMemRetainAllocationHandle(&retained, as_pointer(map_granule(team.object, 0))));
    MUST(cuMemRelease(retained));
    const CUdeviceptr to_all = map_granule(team.object, 0);
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch("mix_table", out, to_all, 0); }); });
    engine.run("graph");
    engine.show(out);
  });
  starts.changes["MEDUSA_EMULATOR_QUIRKS"] = "multicast";
  starts.expect_restored();
}

}  // namespace
}  // namespace medusa::testing
