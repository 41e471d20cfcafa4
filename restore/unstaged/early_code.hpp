// Loads the images and kernels that a program's graphs will use, before the program asks for them.
//
// It changes nothing that the program can see. An image is loaded only if the program has not loaded it,
// and is then the module that the program gets. No attribute is set: the program will set them itself.
// Its owner serialises the calls, except where they are marked as safe on several threads.
#pragma once

#include <set>
#include <shared_mutex>

#include "restore/archive/restored_stage.hpp"
#include "runtime/process.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class early_code {
 public:
  // The modules and kernels that one graph uses, as indices into the lists that all graphs share.
  struct needs {
    std::vector<std::uint32_t> modules;
    std::vector<std::uint32_t> kernels;
  };

  early_code(process_state& process, const chunk_source& chunks) : process_(process), chunks_(chunks) {}

  [[nodiscard]] needs add(const stage_record& record);
  // Makes `load` search again for the modules that it did not find before.
  void look_again() { ++round_; }
  // Loads what it can. Returns why a graph with these needs cannot be built yet, or null.
  [[nodiscard]] const char* load(const needs& wanted, bool has_room);
  // Returns why the kernels do not yet have their recorded attributes, or null. A graph must be built with
  // the attributes that the program's own graph will be instantiated with.
  [[nodiscard]] const char* check_attributes(const needs& wanted);
  // Gives the stage its contexts, kernels and globals.
  void resolve(const needs& wanted, restored_stage& stage) const;

  [[nodiscard]] bool uses(const needs& wanted, void* module_or_library) const;
  // Forgets the handles of one module, or of all if it is null, because they are about to become invalid.
  void forget(void* module_or_library);
  // Unloads the images that the program has not asked for.
  void unload_unclaimed();

  // These three are safe on several threads. The program holds this lock while it loads an image and lists it
  // in the module table, so that the background does not load the same image meanwhile.
  [[nodiscard]] std::shared_lock<std::shared_timed_mutex> hold_loads();
  void note_adopted(void* module_or_library);
  [[nodiscard]] std::uint64_t kernels_loaded() const { return kernels_loaded_; }

 private:
  struct module_need {
    module_record record;
    module_pointer found;
    std::uint64_t round = 0;
    bool may_load = true;
  };
  struct kernel_need {
    std::uint32_t module = 0;
    kernel_record record;
    restored_stage::kernel found;
    bool has_failed = false;
    std::optional<std::uint64_t> version;  // of the attributes, when `has_attributes` was found
    bool has_attributes = false;
  };

  [[nodiscard]] bool find(module_need& need, bool has_room);
  void load_image(module_need& need);
  [[nodiscard]] bool find(kernel_need& need);
  [[nodiscard]] bool has_attributes(const kernel_need& need) const;

  process_state& process_;
  const chunk_source& chunks_;
  std::uint64_t round_ = 1;
  std::vector<module_need> modules_;
  std::vector<kernel_need> kernels_;
  std::map<std::string, std::uint32_t> module_numbers_;
  std::map<std::string, std::uint32_t> kernel_numbers_;
  std::set<CUfunction> counted_;
  std::atomic<std::uint64_t> kernels_loaded_ = 0;
  std::vector<module_pointer> loaded_;  // kept for their images, which must outlive the program's unload

  std::shared_timed_mutex loading_;
  std::mutex adopted_mutex_;
  std::set<void*> adopted_;
};

}  // namespace medusa
