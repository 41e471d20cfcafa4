// Whatever a stage leaves behind is either restored, or makes the stage run.

#include <sys/mman.h>

#include <array>

#include "tests/starts/scenario.hpp"

extern "C" const unsigned char effects_fatbin[];

namespace medusa::testing {
namespace {

constexpr std::size_t saved_piece = 8 << 20;  // capture reads memory in steps of this size

CUmodule load_effects() {
  CUmodule module = nullptr;
  MUST(cuModuleLoadData(&module, effects_fatbin));
  return module;
}

CUfunction function_in(CUmodule module, const char* name) {
  CUfunction found = nullptr;
  MUST(cuModuleGetFunction(&found, module, name));
  return found;
}

void upload(program& engine, CUdeviceptr to, const void* from, std::size_t bytes) {
  MUST(cuMemcpyHtoDAsync(to, from, bytes, engine.stream));
  MUST(cuStreamSynchronize(engine.stream));
}

void copy(program& engine, CUdeviceptr to, CUdeviceptr from) {
  MUST(cuMemcpyAsync(to, from, buffer_bytes, engine.stream));
  MUST(cuStreamSynchronize(engine.stream));
}

// A page at an address as low as those of NVIDIA's pools. It is 0 where a sanitizer keeps such addresses.
CUdeviceptr map_low_page() {
  void* const wanted = as_pointer(0x335863000);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  return mmap(wanted, 4096, PROT_READ | PROT_WRITE, flags, -1, 0) == wanted ? as_address(wanted) : 0;
}

// The program's own calls are hooked, and the driver's are not.
void register_as_the_driver_would(CUdeviceptr page) {
  Dl_info driver{};
  MUST_HOLD(dladdr(dlsym(RTLD_DEFAULT, "cuInit"), &driver) != 0);
  using function = void* (*)(void*, const char*);
  const auto unhooked_dlsym =
      reinterpret_cast<function>(dlvsym(dlopen("libc.so.6", RTLD_NOW), "dlsym", "GLIBC_2.2.5"));
  MUST_HOLD(unhooked_dlsym != nullptr);
  void* const found = unhooked_dlsym(dlopen(driver.dli_fname, RTLD_NOW), "cuMemHostRegister_v2");
  MUST_HOLD(found != nullptr);
  MUST(reinterpret_cast<decltype(&cuMemHostRegister)>(found)(as_pointer(page), 4096,
                                                             CU_MEMHOSTREGISTER_DEVICEMAP));
}

void numbers_that_spell_an_address(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  CUmodule module = load_effects();
  const CUdeviceptr page = map_low_page();
  MUST_HOLD(page != 0);
  if (engine.is("the driver's own")) {
    register_as_the_driver_would(page);
  } else {
    MUST(cuMemHostRegister(as_pointer(page), 4096, CU_MEMHOSTREGISTER_DEVICEMAP));
  }
  const CUdeviceptr spelt = page + 0x7BC;
  engine.stage("graphs", [&] {
    engine.put("graph", [&] {
      CUfunction numbers = function_in(module, "take_numbers");
      if (engine.is("two parameters")) {
        engine.launch(numbers, out, static_cast<unsigned>(spelt), static_cast<unsigned>(spelt >> 32));
      } else if (engine.is("packed")) {
        std::array arguments{out, spelt};
        std::size_t size = sizeof arguments;
        std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, arguments.data(),
                                   CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
        MUST(cuLaunchKernel(numbers, 1, 1, 1, words, 1, 1, 0, engine.stream, nullptr, extra.data()));
      } else {
        engine.launch("mix_struct",
                      std::array<CUdeviceptr, sizeof(mix_arguments) / 8>{spelt, out, 0, out, 5});
      }
    });
  });
  engine.run_undescribed("graph");
  engine.show(out);
  if (engine.is("the program's")) add_plain_stage(engine);
}

TEST(numbers, are_not_taken_for_pointers_to_low_addresses) {
  scenario starts(numbers_that_spell_an_address);
  if (map_low_page() == 0) GTEST_SKIP() << "Low addresses are taken in this process.";
  for (const char* variant : {"two parameters", "packed", "the driver's own"})
    starts.expect_restored(variant);
  starts.expect_always_runs("host memory that the program registered", "the program's");
}

// The variant begins with what the row points at.
void packed_row(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  CUmodule module = load_effects();
  CUdeviceptr data = engine.global("device_words");
  if (engine.is("buffer with a sibling")) engine.buffer(9000, 1000);
  if (engine.variant().starts_with("buffer")) data = engine.buffer(0, 1000);
  if (engine.is("pool")) MUST(cuMemAllocAsync(&data, buffer_bytes, engine.stream));
  engine.fill(data, 100);
  engine.stage("graphs", [&] {
    const CUdeviceptr table = engine.buffer(0, 4 * saved_piece);
    std::vector<CUdeviceptr> rows{table + 2, table + 67, table + 4 * saved_piece - sizeof(packed_arguments)};
    const CUdeviceptr seam = (table / saved_piece + 1) * saved_piece;
    if (engine.is("global on seams")) rows = {seam - 2, seam + saved_piece - 5, seam + 2 * saved_piece - 8};
    const packed_arguments row{3, as_pointer(data)};
    for (const CUdeviceptr address : rows) upload(engine, address, &row, sizeof row);
    engine.put("graph", [&] {
      for (const CUdeviceptr address : rows) engine.launch(function_in(module, "read_row"), out, address);
    });
  });
  engine.run_undescribed("graph");
  engine.show(out);
  if (engine.is("pool")) add_plain_stage(engine);
}

TEST(contents, hold_pointers_at_any_offset) {
  scenario starts(packed_row);
  starts.expect_restored("global");
  starts.expect_restored("global on seams");
  starts.expect_restored("buffer");
  starts.expect_miss("buffer_changed", "1000 bytes", "buffer with a sibling");
  starts.expect_always_runs("in a memory pool", "pool");
}

// The variant is a way to copy. The source's contents come from a variable.
void copy_of_earlier_memory(program& engine) {
  engine.start();
  CUdeviceptr source = engine.buffer(0, 1000);
  const CUdeviceptr middle = engine.buffer(200, 2000);
  void* pinned = nullptr;
  MUST(cuMemAllocHost(&pinned, buffer_bytes));
  std::memset(pinned, 0, buffer_bytes);
  if (engine.is("from a global")) source = engine.global("device_words");
  if (engine.is("from a pool")) MUST(cuMemAllocAsync(&source, buffer_bytes, engine.stream));
  if (engine.is("from pinned memory")) source = as_address(pinned);
  if (engine.is("from scratch")) MUST(medusa_mark_scratch(source, buffer_bytes));
  engine.fill(source, std::getenv("MEDUSA_TEST_OTHER_CONTENTS") != nullptr ? 7000 : 1000);
  engine.stage("copies", [&] {
    CUdeviceptr kept = engine.buffer(0);
    if (engine.is("chain") || engine.is("into a temporary") || engine.is("cleared by a fill")) {
      copy(engine, middle, source);
      copy(engine, kept, middle);
    } else if (engine.is("to pinned memory")) {
      copy(engine, kept = as_address(pinned), source);
    } else {
      if (engine.is("partly filled")) MUST(cuMemsetD32Async(source, 7, 1, engine.stream));
      copy(engine, kept, source);
    }
    if (engine.is("read by a kernel")) engine.mix(kept, kept);
    if (engine.is("source cleared")) MUST(cuMemsetD8Async(source, 0, buffer_bytes, engine.stream));
    if (engine.is("backup")) copy(engine, source, kept);
    if (engine.is("cleared by a fill")) MUST(cuMemsetD32Async(kept, 5, words, engine.stream));
    if (engine.is("from scratch")) engine.launch("store", kept, 5);
    if (engine.is("into a temporary")) MUST(medusa_mark_scratch(std::exchange(kept, middle), buffer_bytes));
    engine.put_address("kept", kept);
  });
  engine.show(engine.address("kept"));
  add_plain_stage(engine);
}

TEST(copies, that_are_saved_as_bytes_are_restored_only_while_their_source_is_the_same) {
  scenario starts(copy_of_earlier_memory);
  for (const char* variant :
       {"chain", "partly filled", "read by a kernel", "to pinned memory", "from pinned memory"}) {
    starts.changes.erase("MEDUSA_TEST_OTHER_CONTENTS");
    starts.expect_captured(variant);
    starts.expect_stages("restored,restored", variant);
    starts.changes["MEDUSA_TEST_OTHER_CONTENTS"] = "1";
    const start changed = starts.restore(variant);
    EXPECT_EQ(changed.results, starts.normal(variant).results) << variant;
    EXPECT_THAT(changed.err, HasSubstr("stage \"copies\" runs normally")) << variant;
  }
}

TEST(copies, whose_source_cannot_be_checked_make_the_stage_run) {
  scenario starts(copy_of_earlier_memory);
  starts.expect_always_runs("which it has overwritten since", "backup");
  starts.expect_always_runs("which it has overwritten since", "source cleared");
  starts.expect_always_runs("a copy of global \"device_words\"", "from a global");
  starts.expect_always_runs("which the driver has placed", "from a pool");
}

TEST(copies, that_leave_no_saved_bytes_set_no_condition) {
  scenario starts(copy_of_earlier_memory);
  for (const char* variant : {"into a temporary", "cleared by a fill", "from scratch"}) {
    starts.changes.erase("MEDUSA_TEST_OTHER_CONTENTS");
    starts.expect_captured(variant);
    starts.changes["MEDUSA_TEST_OTHER_CONTENTS"] = "1";
    starts.expect_stages("restored,restored", variant);
  }
}

TEST(graph_memory, keeps_what_a_launch_in_the_stage_left_there) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] {
      CUdeviceptr table = 0;
      engine.put("set-up", [&] {
        if (engine.is("in memory that was freed")) {
          MUST(cuMemAllocAsync(&table, buffer_bytes, engine.stream));
          MUST(cuMemFreeAsync(table, engine.stream));
        }
        MUST(cuMemAllocAsync(&table, buffer_bytes, engine.stream));
        engine.launch("store", table, 70);
      });
      engine.run_undescribed("set-up");
      engine.put("graph", [&] {
        engine.mix(out, table);
        if (engine.is("freed by its reader")) MUST(cuMemFreeAsync(table, engine.stream));
      });
    });
    engine.run_undescribed("graph");
    engine.show(out);
  });
  for (const char* variant : {"plain", "in memory that was freed", "freed by its reader"})
    starts.expect_restored(variant);
}

TEST(graph_memory, that_its_capture_frees_is_not_saved) {
  scenario starts([](program& engine) {
    engine.start();
    engine.buffer(1);
    CUdeviceptr managed = 0;
    MUST(cuMemAllocManaged(&managed, buffer_bytes, CU_MEM_ATTACH_GLOBAL));
    engine.fill(managed, 0);
    engine.stage("graphs", [&] {
      // The workspace is left with a pointer to managed memory, which could not be saved.
      engine.put("graph", [&] {
        CUdeviceptr workspace = 0;
        MUST(cuMemAllocAsync(&workspace, buffer_bytes, engine.stream));
        MUST(cuMemsetD32Async(workspace, static_cast<unsigned>(managed), 1, engine.stream));
        MUST(cuMemsetD32Async(workspace + 4, managed >> 32, 1, engine.stream));
        if (engine.is("freed")) MUST(cuMemFreeAsync(workspace, engine.stream));
      });
      engine.run_undescribed("graph");
    });
    add_plain_stage(engine);
  });
  starts.expect_captured("freed");
  starts.expect_stages("restored,restored", "freed");
  starts.expect_always_runs("in managed memory", "kept");
}

TEST(globals, that_start_as_an_address_are_compared_by_what_they_point_at) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] {
      CUmodule module = load_effects();
      engine.launch(function_in(module, "count_through_steady"));
      if (engine.is("at a buffer")) engine.launch(function_in(module, "point_at"), engine.buffer(77));
      if (engine.is("at another global")) engine.launch(function_in(module, "point_at_other"));
      engine.put("graph", [&] {
        engine.launch(function_in(module, "count_through_steady"));
        engine.launch(function_in(module, "read_current"), out);
      });
    });
    engine.run("graph");
    engine.show(out);
  });
  for (const char* variant : {"unchanged", "at a buffer", "at another global"})
    starts.expect_restored(variant);
}

// Loads code and finds kernels at first use, as a runtime does.
class lazy_library {
 public:
  void load() {
    if (library_ == nullptr)
      MUST(cuLibraryLoadData(&library_, starts_fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0));
  }
  CUfunction function(const char* name) {
    load();
    CUkernel kernel = nullptr;
    CUfunction found = nullptr;
    MUST(cuLibraryGetKernel(&kernel, library_, name));
    MUST(cuKernelGetFunction(&found, kernel));
    return found;
  }

 private:
  CUlibrary library_ = nullptr;
};

TEST(globals, that_a_stage_set_up_are_saved_although_none_of_its_graphs_uses_them) {
  scenario starts([](program& engine) {
    engine.start(nullptr);
    const CUdeviceptr out = engine.buffer(1);
    lazy_library code;
    if (engine.is("registered before")) code.load();
    engine.stage("warm-up", [&] { engine.launch(code.function("count_in_global")); });
    engine.stage("graphs", [&] {
      CUfunction reader = code.function("mix_globals");
      engine.put("graph", [&] { engine.launch(reader, out); });
    });
    engine.run("graph");
    engine.launch(code.function("mix_globals"), out);
    engine.show(out);
  });
  for (const char* variant : {"loaded inside", "registered before"}) {
    starts.expect_captured(variant);
    starts.expect_stages("restored,restored", variant);
  }
}

TEST(attributes, of_a_kernel_that_only_runs_eagerly_are_restored) {
  scenario starts([](program& engine) {
    engine.start(nullptr);
    CUdeviceptr out = engine.buffer(1);
    constexpr int shared_bytes = 60 << 10;
    const auto raise_limit = [](CUfunction kernel) {
      MUST(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
    };
    lazy_library code;
    engine.stage("warm-up", [&] {
      // A tuner's candidate, which is gone by the stage's end.
      MUST(cuModuleLoadData(&engine.module, starts_rebuilt_fatbin));
      raise_limit(engine.function("mix_shared"));
      MUST(cuModuleUnload(engine.module));
      raise_limit(code.function("mix_shared"));
    });
    unsigned offset = 14'000;
    std::array<void*, 2> arguments{&out, &offset};
    MUST(cuLaunchKernel(code.function("mix_shared"), 1, 1, 1, words, 1, 1, shared_bytes, engine.stream,
                        arguments.data(), nullptr));
    engine.show(out);
  });
  starts.expect_restored();
}

TEST(modules, that_the_program_unloads_and_loads_again_are_fresh) {
  scenario starts([](program& engine) {
    engine.start(engine.is("by a stage") ? starts_fatbin : nullptr);
    const CUdeviceptr out = engine.buffer(1);
    const auto load = [&] { MUST(cuModuleLoadData(&engine.module, starts_fatbin)); };
    const auto use_and_reload = [&] {
      engine.launch("count_in_global");
      MUST(cuStreamSynchronize(engine.stream));
      MUST(cuModuleUnload(engine.module));
      load();
    };
    engine.stage("graphs", [&] {
      if (engine.is("by a stage")) return use_and_reload();
      load();
      engine.put("graph", [&] { engine.launch("mix_globals", out); });
    });
    if (engine.module == nullptr) load();
    if (engine.is("by a stage")) add_plain_stage(engine);
    MUST(medusa_ready());
    if (!engine.is("by a stage")) use_and_reload();
    engine.launch("mix_globals", out);
    engine.show(out);
  });
  starts.expect_restored("after ready");
  starts.expect_always_runs("it unloads a module", "by a stage");
}

CUgraphNode only_node(CUgraph graph) {
  CUgraphNode node = nullptr;
  std::size_t count = 1;
  MUST(cuGraphGetNodes(graph, &node, &count));
  return node;
}

void graph_that_changes(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  CUgraphExec own = nullptr;
  engine.stage("graphs", [&] {
    const auto filling = [&](unsigned value) {
      return engine.capture([&] { MUST(cuMemsetD32Async(out, value, words, engine.stream)); });
    };
    const CUDA_MEMSET_NODE_PARAMS other{out, 0, 9, 4, words, 1};
    if (engine.is("put again alike, after another")) MUST(medusa_put_graph("another", filling(2), 0));
    CUgraph graph = filling(5);
    MUST(medusa_put_graph("graph", graph, 0));
    MUST(medusa_put_value("value", "a", 1));
    if (engine.variant().starts_with("put again")) {
      graph = filling(engine.is("put again") ? 6 : 5);
      medusa_put_graph("graph", graph, 0);  // the status is ignored, as many programs do
      medusa_put_value("value", "a", 1);
    }
    if (engine.is("value put again")) medusa_put_value("value", "b", 1);
    CUgraphNode node = only_node(graph);
    if (engine.variant().starts_with("edited")) MUST(cuGraphMemsetNodeSetParams(node, &other));
    if (CUgraphNode added = nullptr; engine.is("extended"))
      MUST(cuGraphAddMemsetNode(&added, graph, &node, 1, &other, engine.context));
    MUST(cuGraphInstantiate(&own, graph, 0));
    if (engine.is("edited and put")) MUST(medusa_put_graph("edited", graph, 0));
    if (engine.is("node updated")) MUST(cuGraphExecMemsetNodeSetParams(own, node, &other, engine.context));
    if (engine.variant().starts_with("node disabled")) MUST(cuGraphNodeSetEnabled(own, node, 0));
    if (engine.variant().starts_with("node disabled, ")) {
      CUgraphExec other_exec = nullptr;
      MUST(cuGraphInstantiate(&other_exec, graph, 0));
      if (engine.is("node disabled, replaced")) std::swap(own, other_exec);
      MUST(cuGraphExecDestroy(other_exec));
    }
    if (CUgraphExecUpdateResultInfo result{}; engine.is("updated"))
      MUST(cuGraphExecUpdate(own, filling(7), &result));
  });
  MUST(cuGraphLaunch(own != nullptr ? own : engine.exec(engine.is("edited and put") ? "edited" : "graph"),
                     engine.stream));
  engine.show(out);
  add_plain_stage(engine);
}

TEST(graphs, that_end_up_other_than_they_were_put_make_the_stage_run) {
  scenario starts(graph_that_changes);
  starts.expect_always_runs("something else under key \"graph\"", "put again");
  starts.expect_always_runs("something else under key \"value\"", "value put again");
  starts.expect_always_runs("it changes graph \"graph\" after putting it", "edited");
  starts.expect_always_runs("it changes graph \"graph\" after putting it", "extended");
  starts.expect_always_runs("with cuGraphExecMemsetNodeSetParams", "node updated");
  starts.expect_always_runs("with cuGraphNodeSetEnabled", "node disabled");
  starts.expect_always_runs("with cuGraphNodeSetEnabled", "node disabled, another destroyed");
  starts.expect_always_runs("with cuGraphExecUpdate", "updated");
}

TEST(graphs, that_end_up_as_they_were_put_are_restored) {
  scenario starts(graph_that_changes);
  for (const char* variant :
       {"put again alike", "put again alike, after another", "edited and put", "node disabled, replaced"}) {
    starts.expect_captured(variant);
    starts.expect_stages("restored,restored", variant);
  }
}

void change_of_driver_state(program& engine) {
  program second("");
  second.start(nullptr, 1);
  second.buffer(0);
  engine.start();
  engine.buffer(0);
  alignas(4096) static std::array<unsigned, 1024> host{};
  CUdeviceptr pooled = 0;
  CUmemoryPool pool = nullptr;
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  MUST(cuMemPoolCreate(&pool, &properties));
  MUST(cuMemAllocAsync(&pooled, buffer_bytes, engine.stream));
  engine.fill(pooled, 0);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  engine.stage("set-up", [&] {
    const bool undoes_all = engine.is("undone");
    if (undoes_all || engine.is("registration")) MUST(cuMemHostRegister(host.data(), sizeof host, 0));
    if (undoes_all || engine.is("capture mode")) MUST(cuThreadExchangeStreamCaptureMode(&mode));
    if (undoes_all || engine.is("stack")) MUST(cuCtxPushCurrent(engine.context));
    if (engine.is("context")) MUST(cuCtxSetCurrent(second.context));
    if (engine.is("pool")) MUST(cuDeviceSetMemPool(0, pool));
    if (engine.is("cache")) MUST(cuCtxSetCacheConfig(CU_FUNC_CACHE_PREFER_SHARED));
    if (engine.is("free")) MUST(cuMemFreeAsync(pooled, engine.stream));
    if (const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 1}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        engine.is("pool access"))
      MUST(cuMemPoolSetAccess(pool, &access, 1));
    if (!undoes_all) return;
    CUcontext popped = nullptr;
    CUdeviceptr temporary = 0;
    MUST(cuCtxPopCurrent(&popped));
    MUST(cuThreadExchangeStreamCaptureMode(&mode));
    MUST(cuMemHostUnregister(host.data()));
    MUST(cuMemAllocAsync(&temporary, buffer_bytes, engine.stream));
    MUST(cuMemFreeAsync(temporary, engine.stream));
  });
  CUdevice device = 0;
  CUmemoryPool current = nullptr;
  CUfunc_cache cache{};
  MUST(cuCtxGetDevice(&device));
  MUST(cuDeviceGetMemPool(&current, 0));
  MUST(cuCtxGetCacheConfig(&cache));
  mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  for (const int value :
       std::array<int, 5>{device, current == pool, cache, mode, cuMemHostUnregister(host.data())})
    engine.print(std::to_string(value));
  MUST(cuCtxSetCurrent(engine.context));
  add_plain_stage(engine);
}

TEST(driver_state, that_a_stage_leaves_changed_makes_it_run) {
  ONLY_ON_EMULATOR();
  scenario starts(change_of_driver_state);
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  starts.expect_always_runs("of host memory that the program registered", "registration");
  starts.expect_always_runs("it changes the thread's stream capture mode", "capture mode");
  starts.expect_always_runs("it changes the stack of contexts", "stack");
  starts.expect_always_runs("it changes the current context", "context");
  starts.expect_always_runs("it changes the current memory pool on GPU 0", "pool");
  starts.expect_always_runs("cache configuration on GPU 0", "cache");
  starts.expect_always_runs("which is older than the stage", "free");
  starts.expect_always_runs("it calls cuMemPoolSetAccess", "pool access");
  starts.expect_captured("undone");
  starts.expect_stages("restored,restored", "undone");
}

}  // namespace
}  // namespace medusa::testing
