// Builds a stage record's tables of modules, kernels, globals, events and communicators. Each method takes a
// handle, adds an entry unless the handle has one, and returns the entry's index.
// Every method throws `unsaveable` for a handle that a later start could not get again.
#pragma once

#include <map>

#include "capture/declaration_recorder.hpp"
#include "capture/observations.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class stage_tables {
 public:
  stage_tables(process_state& process, observations& seen, const declaration_recorder& declared,
               stage_record& record, std::uint32_t stage_id);

  [[nodiscard]] std::uint32_t device(CUcontext context) const;
  [[nodiscard]] std::uint32_t device(std::uint32_t number) const;
  // The GPU in whose context a copy node or a fill node runs, or `likely` if Medusa does not know.
  [[nodiscard]] std::uint32_t device(CUgraphNode node, std::uint32_t likely) const {
    return device(process_.devices.known_context(process_.node_contexts.find(node)).value_or(likely));
  }
  [[nodiscard]] std::uint32_t kernel(const CUDA_KERNEL_NODE_PARAMS& launch);
  // Lists a kernel whose attributes the stage sets, even if no graph uses the kernel. The driver has no
  // getter for the cache configuration, so `preference` gives that if it is what the stage has set.
  void keep_attributes(const CUDA_KERNEL_NODE_PARAMS& launch, std::optional<CUfunc_cache> preference);
  // Call at the stage's end. `keep_attributes` puts off the kernels of modules that a stage loaded until
  // then, since a stage that tunes kernels unloads most of them again.
  void keep_waiting_attributes();
  [[nodiscard]] std::uint32_t global(const known_global& used);
  [[nodiscard]] std::uint32_t event(CUevent handle);
  // Also lists the registrations that hold the call's buffers.
  [[nodiscard]] std::uint32_t communicator(const live_collective& call);

  // Returns the attributes that a fresh node of this kernel has. `read` is called unless they are cached.
  [[nodiscard]] std::shared_ptr<const std::vector<node_attribute>> node_defaults(
      std::uint32_t kernel, const std::function<std::vector<node_attribute>(CUcontext)>& read);
  [[nodiscard]] live::cluster_size required_cluster(std::uint32_t kernel);
  // Returns each module that the stage uses, paired with each GPU that it is used on.
  [[nodiscard]] std::set<std::pair<module_pointer, std::uint32_t>> modules_in_use() const;
  // Saves the images that stages loaded, and the functions' attributes as they are now.
  // Returns the files that the modules came from.
  [[nodiscard]] std::set<std::string> finish(chunk_sink& chunks,
                                             std::map<module_pointer, std::vector<blob>>& saved_images);

 private:
  struct live_kernel {
    CUfunction function = nullptr;
    CUkernel kernel = nullptr;
    std::uint32_t most_shared_bytes = 0;
    std::optional<function_attribute> cache_preference;
  };

  struct attribute_change {
    module_pointer module;
    CUDA_KERNEL_NODE_PARAMS launch;
    std::optional<CUfunc_cache> preference;
  };

  [[nodiscard]] std::uint32_t module(const module_pointer& used);
  [[nodiscard]] void* owner_of(const CUDA_KERNEL_NODE_PARAMS& launch) const;
  void keep(const attribute_change& change);
  void add_kernel(const CUDA_KERNEL_NODE_PARAMS& launch);
  [[nodiscard]] std::vector<function_attribute> attributes_of(const live_kernel& live,
                                                              std::uint32_t device) const;

  process_state& process_;
  observations& seen_;
  const declaration_recorder& declared_;
  stage_record& record_;
  std::uint32_t stage_id_;
  std::vector<bool> had_context_;  // for each GPU, when the stage began
  std::vector<module_pointer> modules_;
  std::vector<live_kernel> kernels_;
  std::map<std::tuple<CUfunction, CUkernel, CUcontext>, std::uint32_t> kernel_numbers_;
  std::vector<attribute_change> waiting_attributes_;
  std::map<std::uint64_t, std::uint32_t> global_numbers_;
  std::map<CUevent, std::uint32_t> event_numbers_;
  std::map<ncclComm_t, std::uint32_t> communicator_numbers_;
};

// Returns an empty string if the driver does not tell the name.
[[nodiscard]] std::string kernel_name(const CUDA_KERNEL_NODE_PARAMS& launch);

}  // namespace medusa
