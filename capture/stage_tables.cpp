#include "capture/stage_tables.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "runtime/graphs/live_nodes.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

std::vector<parameter> parameters_of(CUfunction function, CUcontext context) {
  const context_scope scope(context);
  return live::parameters_of(function);
}

}  // namespace

std::string kernel_name(const CUDA_KERNEL_NODE_PARAMS& launch) {
  const char* name = nullptr;
  const CUresult status = launch.kern != nullptr ? MEDUSA_TRY(cuKernelGetName, &name, launch.kern)
                                                 : MEDUSA_TRY(cuFuncGetName, &name, launch.func);
  return status == CUDA_SUCCESS && name != nullptr ? name : "";
}

stage_tables::stage_tables(process_state& process, observations& seen, const declaration_recorder& declared,
                           stage_record& record, std::uint32_t stage_id)
    : process_(process), seen_(seen), declared_(declared), record_(record), stage_id_(stage_id) {
  for (std::uint32_t number = 0; number < record.devices.size(); ++number) {
    had_context_.push_back(process.devices.has_context(number));
  }
}

std::uint32_t stage_tables::device(std::uint32_t number) const {
  if (number >= had_context_.size() || !had_context_[number]) {
    fail<unsaveable>("it is the first to use GPU {}; allocate something there before the stage",
                     process_.devices.at(number).ordinal);
  }
  return number;
}

std::uint32_t stage_tables::device(CUcontext context) const {
  if (context == nullptr) return record_.device;
  const std::optional<std::uint32_t> number = process_.devices.known_context(context);
  if (!number)
    fail<unsaveable>(
        "it uses a context in which the program had allocated nothing, or a second one on a GPU");
  return device(*number);
}

std::uint32_t stage_tables::module(const module_pointer& used) {
  const auto found = std::ranges::find(modules_, used);
  if (found != modules_.end()) return found - modules_.begin();
  if (used->stage_id != 0 && used->has_host_options) {
    fail<unsaveable>("its module was loaded in a stage, with options that point into the process");
  }
  record_.modules.push_back(process_.modules.describe(used));
  modules_.push_back(used);
  return modules_.size() - 1;
}

void* stage_tables::owner_of(const CUDA_KERNEL_NODE_PARAMS& launch) const {
  if (launch.kern != nullptr) {
    CUlibrary library = nullptr;
    MEDUSA_CUDA(cuKernelGetLibrary, &library, launch.kern);
    return library;
  }
  CUmodule holder = nullptr;
  MEDUSA_CUDA(cuFuncGetModule, &holder, launch.func);
  return process_.modules.owner_of(holder) ? static_cast<void*>(holder) : launch.func;
}

void stage_tables::keep(const attribute_change& change) {
  const std::uint32_t number = kernel(change.launch);
  if (!change.preference) return;
  kernels_[number].cache_preference = {cache_preference_attribute, *change.preference,
                                       change.launch.kern != nullptr};
}

void stage_tables::keep_attributes(const CUDA_KERNEL_NODE_PARAMS& launch,
                                   std::optional<CUfunc_cache> preference) {
  const module_pointer loaded = process_.modules.owner_of(owner_of(launch));
  if (!loaded)
    fail<unsaveable>("it sets an attribute of kernel {}, whose module Medusa did not see load",
                     in_quotes(kernel_name(launch)));
  if (loaded->stage_id == 0) {
    keep({loaded, launch, preference});
  } else {
    waiting_attributes_.push_back({loaded, launch, preference});
  }
}

void stage_tables::keep_waiting_attributes() {
  for (const attribute_change& change : std::exchange(waiting_attributes_, {})) {
    const module_pointer& loaded = change.module;
    if (process_.modules.by_handle(loaded->handle) != loaded) continue;
    try {
      if (process_.modules.image_of(*loaded).parts.empty())
        fail("the library that held its image has been closed");
      keep(change);
    } catch (const error& failure) {
      fail<unsaveable>("it sets an attribute of kernel {}, which cannot be saved: {}",
                       in_quotes(kernel_name(change.launch)), failure.what());
    }
  }
}

void stage_tables::add_kernel(const CUDA_KERNEL_NODE_PARAMS& launch) {
  live_kernel live{launch.func, launch.kern};
  CUcontext context = launch.ctx;
  void* const owner = owner_of(launch);
  const module_pointer loaded = process_.modules.owner_of(owner);
  if (!loaded)
    fail<unsaveable>(
        "Medusa did not see its module load; NCCL's kernels are saved only as calls that a stage captures");
  if (const auto part = process_.modules.library_of(launch.kern != nullptr ? launch.func : owner);
      part && context == nullptr)
    context = part->context;

  kernel_record described{
      .module = module(loaded), .name = kernel_name(launch), .is_library_kernel = launch.kern != nullptr};
  if (described.name.empty()) fail<unsaveable>("the driver does not tell its name");
  described.device = loaded->is_library() ? device(context) : device(loaded->device);
  context = process_.devices.context(described.device);
  if (launch.kern != nullptr) {
    const context_scope scope(context);
    MEDUSA_CUDA(cuKernelGetFunction, &live.function, launch.kern);
  }
  described.parameters = seen_.kernels.parameters.get(process_.modules.version(), live.function,
                                                      [&] { return parameters_of(live.function, context); });
  record_.kernels.push_back(std::move(described));
  kernels_.push_back(live);
}

std::uint32_t stage_tables::kernel(const CUDA_KERNEL_NODE_PARAMS& launch) {
  const std::tuple key{launch.func, launch.kern, launch.ctx};
  auto found = kernel_numbers_.find(key);
  if (found == kernel_numbers_.end()) {
    add_kernel(launch);
    found = kernel_numbers_.emplace(key, kernels_.size() - 1).first;
  }
  std::uint32_t& most = kernels_[found->second].most_shared_bytes;
  most = std::max(most, launch.sharedMemBytes);
  return found->second;
}

std::shared_ptr<const std::vector<node_attribute>> stage_tables::node_defaults(
    std::uint32_t kernel, const std::function<std::vector<node_attribute>(CUcontext)>& read) {
  CUcontext context = process_.devices.context(record_.kernels.at(kernel).device);
  const live_kernel& live = kernels_[kernel];
  return seen_.kernels.node_defaults.get(
      process_.modules.attributes_version(), {live.function, live.kernel, context},
      [&] { return std::make_shared<const std::vector<node_attribute>>(read(context)); });
}

live::cluster_size stage_tables::required_cluster(std::uint32_t kernel) {
  const live_kernel& live = kernels_.at(kernel);
  return seen_.kernels.required_clusters.get(
      process_.modules.attributes_version(), {live.function, live.kernel}, [&] {
        const context_scope scope(process_.devices.context(record_.kernels[kernel].device));
        return live::required_cluster(live.function, live.kernel);
      });
}

std::uint32_t stage_tables::global(const known_global& used) {
  const range addresses = used.variable.addresses;
  if (const auto found = global_numbers_.find(addresses.address); found != global_numbers_.end())
    return found->second;
  record_.globals.push_back({module(used.module), used.variable.name, device(used.device), addresses.size});
  return global_numbers_[addresses.address] = record_.globals.size() - 1;
}

std::uint32_t stage_tables::event(CUevent handle) {
  if (const auto found = event_numbers_.find(handle); found != event_numbers_.end()) return found->second;
  const std::string name = declared_.name_of_event(handle);
  const std::optional<created_event> created = seen_.event(handle);
  if (!name.empty()) {
    record_.events.push_back({.name = name});
  } else if (created && created->is_interprocess()) {
    fail<unsaveable>(
        "its event is an interprocess one; only a stage can save that, if medusa_bind_event has named it "
        "before");
  } else if (created && created->stage_id == stage_id_) {
    record_.events.push_back({.flags = created->flags, .device = device(created->context)});
  } else {
    fail<unsaveable>(
        "its event is also used outside the stage; name it with medusa_bind_event before the stage");
  }
  return event_numbers_[handle] = record_.events.size() - 1;
}

std::uint32_t stage_tables::communicator(const live_collective& call) {
  if (!communicator_numbers_.contains(call.communicator)) {
    const std::optional<communicator_record> described = process_.communicators.describe(call.communicator);
    if (!described) fail<unsaveable>("its NCCL communicator has been destroyed, or was created unseen");
    if (described->size > process_.declared.ranks.world_size) {
      fail<unsaveable>("its NCCL communicator has {} ranks, but medusa_set_ranks told of {}", described->size,
                       process_.declared.ranks.world_size);
    }
    communicator_numbers_[call.communicator] = record_.communicators.size();
    record_.communicators.push_back(*described);
  }
  const std::uint32_t number = communicator_numbers_.at(call.communicator);
  process_.communicators.collect_registrations(call, record_.communicators[number].registrations);
  return number;
}

std::set<std::pair<module_pointer, std::uint32_t>> stage_tables::modules_in_use() const {
  std::set<std::pair<module_pointer, std::uint32_t>> used;
  for (const kernel_record& one : record_.kernels) used.emplace(modules_[one.module], one.device);
  for (const global_record& one : record_.globals) used.emplace(modules_[one.module], one.device);
  return used;
}

std::vector<function_attribute> stage_tables::attributes_of(const live_kernel& live,
                                                            std::uint32_t device) const {
  const context_scope scope(process_.devices.context(device));
  std::vector<function_attribute> attributes =
      live::attributes_of(live.function, live.kernel, process_.devices.at(device).ordinal);
  // The program may have lowered the limit on shared memory since it made a node that needs more.
  auto limits = attributes | std::views::filter([](const function_attribute& one) {
                  return one.attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                });
  if (std::ranges::all_of(
          limits, [&](const function_attribute& one) { return one.value < live.most_shared_bytes; })) {
    for (function_attribute& one : limits) one.value = live.most_shared_bytes;
  }
  return attributes;
}

std::set<std::string> stage_tables::finish(chunk_sink& chunks,
                                           std::map<module_pointer, std::vector<blob>>& saved_images) {
  std::set<std::string> files;
  for (std::size_t i = 0; i < modules_.size(); ++i) {
    const module_pointer& used = modules_[i];
    const image_view image = process_.modules.image_of(*used);
    if (process_.modules.by_handle(used->handle) != used || image.parts.empty()) {
      fail<unsaveable>("a module that it uses, from {}, has been unloaded",
                       in_quotes(record_.modules[i].origin));
    }
    files.insert(used->files.begin(), used->files.end());
    if (used->stage_id == 0) continue;
    if (!saved_images.contains(used)) {
      std::vector<blob> parts;
      parts.reserve(image.parts.size());
      for (const std::string_view part : image.parts) parts.push_back(put_blob(chunks, part));
      saved_images[used] = std::move(parts);
    }
    record_.modules[i].parts = saved_images[used];
    record_.modules[i].wrapper_version = image.wrapper_version;
  }
  for (std::size_t i = 0; i < kernels_.size(); ++i) {
    const live_kernel& live = kernels_[i];
    std::vector<function_attribute>& attributes = record_.kernels[i].attributes;
    attributes = seen_.kernels.attributes.get(process_.modules.attributes_version(),
                                              {live.function, live.kernel, live.most_shared_bytes},
                                              [&] { return attributes_of(live, record_.kernels[i].device); });
    // It comes first, in case a driver changes the carveout with it.
    if (live.cache_preference) attributes.insert(attributes.begin(), *live.cache_preference);
  }
  return files;
}

}  // namespace medusa
