// Buffers that NCCL allocates, and buffers and windows that are registered with it.

#include "tests/starts/nccl.hpp"

namespace medusa::testing {
namespace {

CUdeviceptr allocate_with_nccl(std::size_t bytes = buffer_bytes) {
  void* pointer = nullptr;
  MUST(ncclMemAlloc(&pointer, bytes));
  return as_address(pointer);
}

// Registers memory as a buffer, or as a window if the variant begins with "window".
class registration {
 public:
  registration(program& engine, ncclComm_t group)
      : is_window_(engine.variant().starts_with("window")), group_(group) {}

  void add(CUdeviceptr address) {
    MUST(is_window_
             ? ncclCommWindowRegister(group_, as_pointer(address), 4096, &window, NCCL_WIN_COLL_SYMMETRIC)
             : ncclCommRegister(group_, as_pointer(address), 4096, &handle_));
  }
  void remove() {
    MUST(is_window_ ? ncclCommWindowDeregister(group_, window) : ncclCommDeregister(group_, handle_));
  }

  ncclWindow_t window = nullptr;

 private:
  bool is_window_;
  ncclComm_t group_;
  void* handle_ = nullptr;
};

void ranks_that_register(program& engine) {
  const auto does = [&](const char* what) { return engine.variant().ends_with(what); };
  engine.become_ranks(2);
  // NCCL makes windows only among ranks of one host.
  if (engine.variant().starts_with("window")) unsetenv("NCCL_HOSTID");
  engine.start(starts_fatbin, engine.variant().starts_with("window") ? engine.rank : 0);
  ncclComm_t group = join(engine);
  const CUdeviceptr data = allocate_with_nccl();
  const CUdeviceptr other = allocate_with_nccl();
  const CUdeviceptr out = engine.buffer(1);
  for (const CUdeviceptr one : {data, other}) MUST(medusa_mark_scratch(one, two_mebibytes));
  registration used(engine, group);
  registration unused(engine, group);
  if (does("in a group")) MUST(ncclGroupStart());
  if (!does("never") && !does("inside")) used.add(data);
  if (does("in a group")) MUST(ncclGroupEnd());
  if (does("and another")) unused.add(other);
  if (does("and removed")) used.remove();

  engine.stage("graphs", [&] {
    if (does("inside")) used.add(data);
    if (does("removed by the stage")) used.remove();
    if (does("allocated by the stage")) MUST(ncclMemFree(as_pointer(allocate_with_nccl())));
    all_reduce(engine, group, data, data);
    engine.put("graph", [&] {
      engine.mix(data, out);
      all_reduce(engine, group, data, data);
      engine.mix(out, data);
      if (does("as an argument")) engine.launch("mix_table", out, used.window, 0);
    });
  });
  add_plain_stage(engine);
  engine.fill(data, 100 * engine.rank);
  engine.run_undescribed("graph");
  engine.show(out);
  meet(engine);
  MUST(ncclMemFree(as_pointer(other)));
}

void expect_registrations_to_count(scenario& starts, const std::string& kind) {
  const auto on_both = [](const std::string& stages) { return stages + " | " + stages; };
  const auto expect_miss = [&](const char* variant, const char* text) {
    EXPECT_THAT(starts.expect_stages(on_both("communicator_changed,earlier_miss"), kind + variant).err,
                HasSubstr(text));
  };
  EXPECT_THAT(starts.expect_captured(kind).err, Not(HasSubstr("warning")));
  for (const char* variant : {"", " in a group", " and another"})
    starts.expect_stages(on_both("restored,restored"), kind + variant);
  // The second would register the buffer in its stage, if that ran.
  for (const char* variant : {" and removed", " inside"})
    expect_miss(variant, "only the capture had registered");

  starts.expect_captured(kind + " never");
  starts.expect_stages(on_both("restored,restored"), kind + " and removed");
  expect_miss("", "the capture had not registered");

  for (const auto& [variant, call] :
       {std::pair(" inside", "Register"), {" removed by the stage", "Deregister"}}) {
    EXPECT_THAT(starts.expect_captured(kind + variant).err, HasSubstr(std::string(call) + ", whose effect"));
    starts.expect_stages(on_both("always_runs,restored"), kind + variant);
  }
}

TEST(nccl_buffers, restore_while_they_are_registered_as_at_capture) {
  scenario starts(ranks_that_register);
  expect_registrations_to_count(starts, "buffer");
  EXPECT_THAT(starts.expect_captured("allocated by the stage").err, HasSubstr("it calls ncclMemAlloc"));
}

TEST(nccl_buffers, windows_do_too) {
  scenario starts(ranks_that_register);
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  int devices = 0;
  if (!on_emulator() &&
      (cuInit(0) != CUDA_SUCCESS || cuDeviceGetCount(&devices) != CUDA_SUCCESS || devices < 2))
    GTEST_SKIP() << "Windows need a GPU for each of two ranks.";
  if (!nccl_has_windows()) GTEST_SKIP() << "This NCCL has no windows.";
  expect_registrations_to_count(starts, "window");
  if (on_emulator()) {
    EXPECT_THAT(starts.expect_captured("window as an argument").err,
                HasSubstr("the handle of an NCCL window"));
  }
}

}  // namespace
}  // namespace medusa::testing
