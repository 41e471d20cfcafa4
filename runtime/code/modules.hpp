// The GPU code that is loaded, whether by the program or by Medusa from the archive. Safe on several threads.
//
// A "module" here is either a CUmodule or a CUlibrary, and "library" always means a CUlibrary. A shared
// object is the program or one of its .so files.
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

// The arguments of a driver call that loads an image.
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
  std::vector<std::string> files;  // the files that held the image, or whose code loaded it

  // No file or shared object holds the image, so a restore cannot tell whether it has been rebuilt.
  bool is_from_heap = false;

  [[nodiscard]] bool is_library() const { return call == load_call::library_data; }

 private:
  friend class module_table;
  // A shared object can hold gigabytes of images, so the digest of an image in one is computed only on
  // demand.
  std::optional<digest> image;
  std::optional<digest> names;          // of its origin and its kernels' names, also computed on demand
  std::optional<loaded_object> holder;  // the shared object that holds the image
  image_view in_holder;
  std::shared_ptr<owned_image> copy;
  std::optional<std::uint32_t> archived_copy;  // set if it came from the archive
  bool program_has_it = true;
  bool graphs_need_it = false;
  bool is_retired = false;  // the program has unloaded it, and it stays only for restored graphs
  // The stage id at the time when the program loaded a CUmodule, or first asked a CUlibrary for something.
  std::optional<std::uint32_t> first_use;
  // The kernels on which the program has set an attribute: the name, the GPU, and whether the program named
  // the kernel by a CUkernel.
  std::set<std::tuple<std::string, CUdevice, bool>> configured;
};

using module_pointer = std::shared_ptr<loaded_module>;

// Where a handle came from that a CUlibrary gave out: its module in a context, or the function of one of its
// kernels.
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

  // From now on, copies each image that the program may free, so that a stage can save it later.
  void keep_images() { keeps_images_ = true; }
  // From now on, `describe` takes an image that was generated outside stages to differ between starts, unless
  // it is among these, which an earlier start had too. It identifies such an image by its kernels' names.
  void expect_images(const std::vector<module_record>& earlier);

  // Version counters. A cache of kernel properties is valid while the counter that it read is unchanged.
  // `version` changes when a module or a context is added or removed. `attributes_version` also changes when
  // an attribute of any kernel is set.
  [[nodiscard]] std::uint64_t version() const { return version_; }
  [[nodiscard]] std::uint64_t attributes_version() const { return version_ + attributes_set_; }
  // Call it after the driver has set an attribute.
  void note_attribute_set() { ++attributes_set_; }

  void add(void* handle, const load_request& request);
  // If Medusa has already loaded the requested image from the archive, returns that module for the program to
  // use, so that there is one copy of each global. Returns null otherwise.
  [[nodiscard]] void* adopt(const load_request& request);
  // Call it when the program unloads a module. Returns false if the module has to stay loaded, because
  // restored graphs use it.
  [[nodiscard]] bool release(void* handle);
  void forget_context(std::uint32_t device);

  // These three are called only in the starts of `medusa capture`. The five queries after them therefore give
  // complete answers only in those starts.
  void note_library_part(void* handle, const library_part& part);
  void note_use(void* module_or_library, std::uint32_t stage_id);
  void note_configured(CUfunction function, CUkernel kernel, CUdevice ordinal);  // one of the two is null
  [[nodiscard]] std::optional<library_part> library_of(void* handle) const;
  // Returns every CUmodule, every module from the archive, and each CUlibrary that the program has asked for
  // a kernel, a module or a global, oldest first. The CUDA runtime registers thousands of other libraries,
  // and asking the driver anything about one of those would load it.
  [[nodiscard]] std::vector<module_pointer> in_use() const;
  // The modules whose code cannot have run before this stage id, so that their globals had their initial
  // values when the stage began.
  [[nodiscard]] std::vector<module_pointer> first_used_in(std::uint32_t stage_id) const;
  [[nodiscard]] bool is_first_used_in(const loaded_module& module, std::uint32_t stage_id) const;
  // Lists only kernels of modules that are still loaded, on GPUs that still have a context.
  [[nodiscard]] std::vector<configured_kernel> configured_kernels() const;

  [[nodiscard]] module_pointer by_handle(void* handle) const;
  // Like `by_handle`, but it also takes a module or a function that a CUlibrary gave out.
  [[nodiscard]] module_pointer owner_of(void* handle) const;
  [[nodiscard]] module_pointer find(const module_record& record);
  // Fills in all of the record except the bytes of the image.
  [[nodiscard]] module_record describe(const module_pointer& module);
  [[nodiscard]] image_view image_of(const loaded_module& module) const;

  [[nodiscard]] module_pointer load(const module_record& record, std::shared_ptr<owned_image> image);
  void unload(const module_pointer& module);
  void keep_for_graphs(const module_pointer& module);

  [[nodiscard]] std::optional<range> find_global(const loaded_module& module, const std::string& name,
                                                 std::uint32_t device) const;
  [[nodiscard]] std::vector<global_variable> globals(const loaded_module& module, std::uint32_t device) const;
  [[nodiscard]] bool has_globals(const loaded_module& module) const;

  // Returns the globals that differ from those of a fresh copy of the module, which it loads for a moment.
  // `is_data` tells whether an address lies in memory that the program has obtained. See
  // `global_copies::changes`.
  [[nodiscard]] std::vector<range> changes_to_globals(const module_pointer& module, std::uint32_t device,
                                                      const std::function<bool(std::uint64_t)>& is_data);
  // Whether the module has globals and a stage has loaded the same image before. A restored start would then
  // give the program the stage's module in place of this second copy.
  [[nodiscard]] bool would_be_adopted(const module_pointer& module);

 private:
  [[nodiscard]] bool has_image(loaded_module& module, const module_record& record) const;
  [[nodiscard]] bool is_ambiguous(const module_record& record) const;
  [[nodiscard]] bool differs_between_starts(const module_pointer& module);
  void read_kernel_names(const std::string& origin);

  device_table& devices_;
  bool keeps_images_ = false;
  std::atomic<std::uint64_t> version_ = 0;
  std::atomic<std::uint64_t> attributes_set_ = 0;
  mutable std::mutex mutex_;
  std::vector<module_pointer> modules_;  // oldest first
  std::map<void*, library_part> parts_;
  std::set<digest> expected_images_;
};

}  // namespace medusa
