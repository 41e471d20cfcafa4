// The modules and libraries that are loaded, by the program or from the archive. Safe on several threads.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>

#include "runtime/code/image.hpp"
#include "runtime/driver/devices.hpp"
#include "runtime/driver/objects.hpp"

namespace medusa {

// A call that loads an image.
struct load_request {
  load_call call = load_call::module_data;
  const void* image = nullptr;
  std::string file;  // the image was read from here
  std::vector<jit_option> options;
  bool has_host_options = false;  // some option points into this process, so the call cannot be repeated
  const void* caller = nullptr;
  std::uint32_t stage_id = 0;
};

struct global_variable {
  std::string name;
  range addresses;
};

struct loaded_module {
  void* handle = nullptr;  // a CUmodule or CUlibrary
  load_call call = load_call::module_data;
  std::vector<jit_option> options;
  bool has_host_options = false;
  std::uint32_t device = 0;
  std::uint32_t stage_id = 0;
  std::uint64_t image_size = 0;
  std::string origin;              // for messages
  std::vector<std::string> files;  // that held the image or loaded it

  // No file or library holds its image, so a restore cannot tell whether that has been rebuilt.
  bool is_from_heap = false;

  [[nodiscard]] bool is_library() const { return call == load_call::library_data; }

 private:
  friend class module_table;
  // Libraries hold gigabytes of images, so one that lies in a library is hashed only when it matters.
  std::optional<digest> image;
  std::optional<loaded_object> holder;
  image_view in_holder;
  std::shared_ptr<owned_image> copy;
  std::optional<std::uint32_t> archived_copy;  // set if it came from the archive
  bool program_has_it = true;
  bool graphs_need_it = false;
  bool is_retired = false;  // the program has unloaded it, and it stays only for restored graphs
  // The stage id in which the program loaded a CUmodule, or first asked a CUlibrary for something.
  std::optional<std::uint32_t> first_use;
  // The kernels with an attribute set: each one's name, its GPU, and whether it was named by a CUkernel.
  std::set<std::tuple<std::string, CUdevice, bool>> configured;
};

using module_pointer = std::shared_ptr<loaded_module>;

// Something that a library gave out: its module in a context, or the function of one of its kernels.
struct library_part {
  CUlibrary library = nullptr;
  CUcontext context = nullptr;
};

// A kernel on which the program has set an attribute.
struct configured_kernel {
  module_pointer module;
  std::string name;
  std::uint32_t device = 0;
  bool is_library_kernel = false;  // the program named it by a CUkernel, not by a CUfunction
};

class module_table {
 public:
  explicit module_table(device_table& devices) : devices_(devices) {}

  // Keep the bytes of images that the program may free.
  void keep_images() { keeps_images_ = true; }

  // What is found out about kernels after reading one of these holds for as long as it stays the same.
  // The first moves when a module or a context comes or goes, and the second when an attribute is set too.
  [[nodiscard]] std::uint64_t version() const { return version_; }
  [[nodiscard]] std::uint64_t attributes_version() const { return version_ + attributes_set_; }
  // Call after the driver has set one.
  void note_attribute_set() { ++attributes_set_; }

  void add(void* handle, const load_request& request);
  // A module from the archive that is just what the program asks for, so that it has one copy of each
  // global. Null if there is none.
  [[nodiscard]] void* adopt(const load_request& request);
  // The program unloads it. False if it has to stay, for restored graphs.
  [[nodiscard]] bool release(void* handle);
  void forget_context(std::uint32_t device);

  // Hooks call these three only in the starts of `medusa capture`, so the five after them are for those
  // starts.
  void note_library_part(void* handle, const library_part& part);
  void note_use(void* module_or_library, std::uint32_t stage_id);
  void note_configured(CUfunction function, CUkernel kernel, CUdevice ordinal);  // one of the two is null
  [[nodiscard]] std::optional<library_part> library_of(void* handle) const;
  // Every CUmodule, every module from the archive, and each CUlibrary that the program has asked for a
  // kernel, a module or a global, oldest first. A runtime registers thousands of other libraries, and asking
  // the driver anything about one of those would load it.
  [[nodiscard]] std::vector<module_pointer> in_use() const;
  // Those whose code cannot have run before this stage id, so that their globals were fresh then.
  [[nodiscard]] std::vector<module_pointer> first_used_in(std::uint32_t stage_id) const;
  [[nodiscard]] bool is_first_used_in(const loaded_module& module, std::uint32_t stage_id) const;
  // Of live modules, on the GPUs that have a context.
  [[nodiscard]] std::vector<configured_kernel> configured_kernels() const;

  [[nodiscard]] module_pointer by_handle(void* handle) const;
  // The same, but it also takes a module or a function that a library gave out.
  [[nodiscard]] module_pointer owner_of(void* handle) const;
  [[nodiscard]] module_pointer find(const module_record& record);
  // All but the saved image.
  [[nodiscard]] module_record describe(const module_pointer& module);
  [[nodiscard]] image_view image_of(const loaded_module& module) const;

  [[nodiscard]] module_pointer load(const module_record& record, std::shared_ptr<owned_image> image);
  void unload(const module_pointer& module);
  void keep_for_graphs(const module_pointer& module);

  [[nodiscard]] std::optional<range> find_global(const loaded_module& module, const std::string& name,
                                                 std::uint32_t device) const;
  [[nodiscard]] std::vector<global_variable> globals(const loaded_module& module, std::uint32_t device) const;
  [[nodiscard]] bool has_globals(const loaded_module& module) const;

  // The globals that differ from those of a fresh copy, which this loads for a moment. `is_data` tells
  // whether an address lies in memory that the program has obtained. See `global_copies::changes`.
  [[nodiscard]] std::vector<range> changes_to_globals(const module_pointer& module, std::uint32_t device,
                                                      const std::function<bool(std::uint64_t)>& is_data);
  // Whether it has globals, and a stage has loaded its image before. A restore makes the two one module.
  [[nodiscard]] bool would_be_adopted(const module_pointer& module);

 private:
  [[nodiscard]] bool has_image(loaded_module& module, const module_record& record) const;

  device_table& devices_;
  bool keeps_images_ = false;
  std::atomic<std::uint64_t> version_ = 0;
  std::atomic<std::uint64_t> attributes_set_ = 0;
  mutable std::mutex mutex_;
  std::vector<module_pointer> modules_;  // oldest first
  std::map<void*, library_part> parts_;
};

}  // namespace medusa
