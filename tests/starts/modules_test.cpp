// Code comes back however it was loaded, with its globals.

#include <array>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

constexpr const char* image_variable = "MEDUSA_TEST_IMAGE";

std::string fatbin() { return {reinterpret_cast<const char*>(starts_fatbin), starts_fatbin_size}; }
std::string rebuilt_fatbin() {
  return {reinterpret_cast<const char*>(starts_rebuilt_fatbin), starts_rebuilt_fatbin_size};
}

CUfunction load_linked(program& engine) {
  CUlinkState link = nullptr;
  std::string ptx = reinterpret_cast<const char*>(starts_ptx);
  void* image = nullptr;
  MUST(cuLinkCreate(0, nullptr, nullptr, &link));
  MUST(cuLinkAddData(link, CU_JIT_INPUT_PTX, ptx.data(), ptx.size() + 1, "kernels", 0, nullptr, nullptr));
  std::size_t size = 0;
  MUST(cuLinkComplete(link, &image, &size));
  MUST(cuModuleLoadData(&engine.module, image));
  MUST(cuLinkDestroy(link));
  return engine.function("mix");
}

CUfunction load_library(program& engine, const std::string& way) {
  struct wrapper {
    unsigned magic = 0x466243B1;
    unsigned version = 1;
    const void* fatbin = starts_fatbin;
    const void* unused = nullptr;
  };
  static const wrapper wrapped;
  CUlibrary library = nullptr;
  if (way == "library file") {
    MUST(cuLibraryLoadFromFile(&library, std::getenv(image_variable), nullptr, nullptr, 0, nullptr, nullptr,
                               0));
  } else {
    const void* image = way == "library wrapper" ? static_cast<const void*>(&wrapped) : starts_fatbin;
    MUST(cuLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0));
  }
  if (way == "library module") {
    MUST(cuLibraryGetModule(&engine.module, library));
    return engine.function("mix");
  }
  CUkernel kernel = nullptr;
  MUST(cuLibraryGetKernel(&kernel, library, "mix"));
  auto* function = reinterpret_cast<CUfunction>(kernel);
  if (way == "library function") MUST(cuKernelGetFunction(&function, kernel));
  return function;
}

CUfunction load(program& engine, const std::string& way) {
  if (way.starts_with("library")) return load_library(engine, way);
  if (way == "linked") return load_linked(engine);
  std::string copy = fatbin();
  std::array<char, 256> log{};
  std::array options{CU_JIT_MAX_REGISTERS, CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 3> values{as_pointer(64), log.data(), as_pointer(log.size())};
  if (way == "data") MUST(cuModuleLoadData(&engine.module, starts_fatbin));
  if (way == "heap") MUST(cuModuleLoadData(&engine.module, copy.data()));
  if (way == "fatbin") MUST(cuModuleLoadFatBinary(&engine.module, starts_fatbin));
  if (way == "file") MUST(cuModuleLoad(&engine.module, std::getenv(image_variable)));
  if (way == "ptx")
    MUST(cuModuleLoadDataEx(&engine.module, starts_ptx, options.size(), options.data(), values.data()));
  copy.assign(copy.size(), 'x');
  return engine.function("mix");
}

// The variant is a way to load, after "before " or "inside ".
void load_and_run(program& engine) {
  engine.start(nullptr);
  const CUdeviceptr out = engine.buffer(1);
  const std::string way = engine.variant().substr(7);
  if (std::getenv("MEDUSA_TEST_NO_CONFIG") == nullptr) MUST(medusa_set_config("kernels", "1"));
  CUfunction mix = engine.variant().starts_with("before") ? load(engine, way) : nullptr;
  engine.stage("graphs", [&] {
    if (mix == nullptr) mix = load(engine, way);
    engine.put("graph", [&] { engine.launch(mix, out, out, 3); });
  });
  engine.run("graph");
  engine.show(out);
}

TEST(modules, loaded_in_every_way_before_or_inside_the_stage) {
  scenario starts(load_and_run);
  write_file(starts.folder / "kernels.fatbin", fatbin());
  starts.changes[image_variable] = starts.folder / "kernels.fatbin";
  for (const std::string when : {"before ", "inside "}) {
    for (const char* way : {"data", "heap", "fatbin", "file", "ptx", "linked", "library kernel",
                            "library function", "library module", "library file", "library wrapper"}) {
      starts.expect_restored(when + way);
    }
  }
}

TEST(modules, capture_warns_of_code_that_nothing_checks) {
  scenario starts(load_and_run);
  starts.changes["MEDUSA_TEST_NO_CONFIG"] = "1";
  EXPECT_THAT(starts.expect_captured("inside heap").err, HasSubstr("Cover it with medusa_set_config"));
  starts.expect_restored("before heap");
}

TEST(modules, a_rebuilt_kernel_is_a_miss) {
  scenario starts(load_and_run);
  const std::string image = starts.folder / "kernels.fatbin";
  starts.changes[image_variable] = image;
  for (const auto& [variant, reason] :
       {std::pair("before file", "module_missing"), std::pair("inside file", "library_changed")}) {
    write_file(image, fatbin());
    starts.expect_restored(variant);
    write_file(image, rebuilt_fatbin());
    starts.expect_miss(reason, "kernels.fatbin", variant);
  }
}

TEST(modules, a_rebuilt_library_is_a_miss_and_a_moved_one_is_not) {
  scenario starts([](program& engine) {
    engine.start(nullptr);
    const CUdeviceptr out = engine.buffer(1);
    const auto open = [] { return dlopen(std::getenv(image_variable), RTLD_NOW); };
    void* library = engine.is("opened before") ? open() : nullptr;
    engine.stage("graphs", [&] {
      if (library == nullptr) library = open();
      MUST(cuModuleLoadData(&engine.module,
                            dlsym(library, "plugin_image") == nullptr
                                ? nullptr
                                : reinterpret_cast<const void* (*)()>(dlsym(library, "plugin_image"))()));
      engine.put("graph", [&] { engine.mix(out, out); });
    });
    engine.run("graph");
    engine.show(out);
  });
  const auto install = [&](const char* built_as, const char* name) {
    std::filesystem::copy_file(built(std::string("libexec/tests/") + built_as), starts.folder / name,
                               std::filesystem::copy_options::overwrite_existing);
    starts.changes[image_variable] = starts.folder / name;
  };
  for (const char* variant : {"opened inside", "opened before"}) {
    install("libstarts_plugin.so", "libkernels.so");
    starts.expect_restored(variant);
    install("libstarts_rebuilt_plugin.so", "libkernels.so");
    starts.expect_miss("library_changed", "libkernels.so", variant);
  }
  install("libstarts_plugin.so", "librenamed.so");
  starts.expect_stages("restored", "opened before");
}

TEST(globals, that_the_host_wrote_before_or_in_the_stage) {
  scenario starts([](program& engine) {
    const bool loads_inside = engine.is("module inside");
    engine.start(loads_inside ? nullptr : starts_fatbin);
    const CUdeviceptr out = engine.buffer(1);
    const auto write = [&](unsigned first) {
      engine.fill(engine.global("device_words"), first);
      engine.fill(engine.global("constant_words"), 2 * first);
    };
    if (!loads_inside) write(engine.is("other contents") ? 900 : 10);
    engine.stage("graphs", [&] {
      if (loads_inside) MUST(cuModuleLoadData(&engine.module, starts_fatbin));
      if (loads_inside || engine.is("inside")) write(70);
      MUST(cuMemsetD32Async(engine.global("device_words") + 8, 5, 3, engine.stream));
      engine.put_address("global", engine.global("device_words") + 4);
      engine.put("graph", [&] {
        engine.launch("mix_globals", out);
        engine.mix(engine.global("device_words"), out);
        MUST(cuMemsetD32Async(engine.global("device_words") + 16, 6, 2, engine.stream));
        MUST(cuMemcpyDtoDAsync(out, engine.global("device_words") + 12, 16, engine.stream));
      });
    });
    engine.run("graph");
    engine.run("graph");
    engine.show(out);
    engine.show(engine.address("global"), 64);
  });
  for (const char* variant : {"inside", "module inside", "before"}) starts.expect_restored(variant);
  starts.expect_stages("restored", "other contents");
}

TEST(globals, that_a_kernel_set_up_in_the_stages_own_module) {
  scenario starts([](program& engine) {
    engine.start(nullptr);
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] {
      MUST(cuModuleLoadData(&engine.module, starts_fatbin));
      engine.launch("count_in_global");
      engine.put("graph", [&] { engine.launch("mix_globals", out); });
    });
    if (engine.is("loads again")) MUST(cuModuleLoadData(&engine.module, starts_fatbin));
    MUST(medusa_ready());
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_restored();
  EXPECT_THAT(starts.expect_captured("loads again").err, HasSubstr("the two are one module"));
}

TEST(globals, whose_address_came_from_a_kernel) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] {
      const CUdeviceptr cell = engine.buffer(0);
      CUdeviceptr global = 0;
      engine.launch("publish_global", cell);
      MUST(cuStreamSynchronize(engine.stream));
      MUST(cuMemcpyDtoH(&global, cell, sizeof global));
      engine.put("graph", [&] {
        engine.launch("store", global, 12);
        engine.launch("mix_table", out, cell, 1);
      });
    });
    engine.run("graph");
    engine.show(out);
  }).expect_restored();
}

TEST(globals, exist_once_when_the_program_loads_a_restored_image_later) {
  scenario([](program& engine) {
    engine.start(nullptr);
    const CUdeviceptr out = engine.buffer(1);
    const auto load_once = [&] {
      if (engine.module == nullptr) MUST(cuModuleLoadData(&engine.module, starts_fatbin));
    };
    engine.stage("graphs", [&] {
      load_once();
      engine.put("graph", [&] { engine.launch("count_in_global"); });
    });
    engine.run("graph");
    load_once();
    engine.launch("count_in_global");
    engine.run("graph");
    engine.launch("mix_globals", out);
    engine.show(out);
  }).expect_restored();
}

TEST(globals, of_two_modules_of_one_image_stay_apart) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.fill(engine.global("device_words"), 10);
    MUST(cuModuleLoadData(&engine.module, starts_fatbin));
    engine.fill(engine.global("device_words"), 500);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch("mix_globals", out); }); });
    engine.run("graph");
    engine.show(out);
  }).expect_restored();
}

TEST(globals, that_an_earlier_stage_wrote_reach_a_later_one) {
  scenario starts([](program& engine) {
    engine.start(nullptr);
    const CUdeviceptr out = engine.buffer(1);
    const auto load_once = [&] {
      if (engine.module == nullptr) MUST(cuModuleLoadData(&engine.module, starts_fatbin));
    };
    engine.stage("tables", [&] {
      load_once();
      engine.fill(engine.global("constant_words"), 44);
    });
    MUST(medusa_set_config("variant", engine.variant().c_str()));
    engine.stage("graphs", [&] {
      load_once();
      engine.put("graph", [&] { engine.launch("mix_globals", out); });
    });
    engine.run("graph");
    engine.show(out);
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored");
  starts.expect_miss("restored,config_changed", "\"variant\"", "other");
}

}  // namespace
}  // namespace medusa::testing
