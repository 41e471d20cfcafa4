// The modules and libraries that are loaded, by the program or from the archive. Safe on several threads.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "runtime/devices.hpp"
#include "runtime/image.hpp"
#include "runtime/objects.hpp"

namespace medusa {

// A call that loads an image.
struct load_request {
  load_call call = load_call::module_data;
  const void* image = nullptr;
  std::string file;  // the image was read from here
  std::vector<jit_option> options;
  bool has_host_options = false;  // some option points into this process, so the call cannot be repeated
  const void* caller = nullptr;
  std::uint32_t scope = 0;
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
  std::uint32_t scope = 0;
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
};

using module_pointer = std::shared_ptr<loaded_module>;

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

  [[nodiscard]] module_pointer by_handle(void* handle) const;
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

  // Where its globals differ from those of a fresh copy, which this loads for a moment.
  [[nodiscard]] std::vector<range> changes_to_globals(const module_pointer& module, std::uint32_t device);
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
};

}  // namespace medusa
