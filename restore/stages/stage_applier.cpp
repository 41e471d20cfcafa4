#include "restore/stages/stage_applier.hpp"

#include <algorithm>
#include <ranges>

#include "restore/reporting/miss.hpp"
#include "restore/reporting/timeline.hpp"
#include "runtime/graphs/live_nodes.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

bool is_import(const allocation_record& record) { return record.key.group.kind == memory_kind::imported; }

// Returns the value that an attribute gets. A limit is never lowered, because another stage or the program
// may have raised it, and may still need it.
int merged(CUfunction_attribute which, int current, int recorded) {
  const bool only_rises = which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
                          which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
  return only_rises ? std::max(current, recorded) : recorded;
}

// This has no undo, since the driver does not tell the earlier preference. No result depends on it, and a
// stage that runs after a miss sets its own.
void set_cache_preference(const function_attribute& preference, const restored_stage::kernel& kernel,
                          CUdevice ordinal) {
  const auto config = static_cast<CUfunc_cache>(preference.value);
  if (preference.of_kernel) return MEDUSA_CUDA(cuKernelSetCacheConfig, kernel.in_library, config, ordinal);
  MEDUSA_CUDA(cuFuncSetCacheConfig, kernel.function, config);
}

}  // namespace

stage_applier::stage_applier(process_state& process, const chunk_source& chunks,
                             const prepared_stage& prepared, std::uint32_t stage_id,
                             const stage_code* cached_code)
    : process_(process),
      chunks_(chunks),
      stage_id_(stage_id),
      cached_code_(cached_code),
      prepared_(prepared),
      stage_(prepared.stage),
      record_(stage_->record) {
  stage_->process = &process_;
  for (std::uint32_t device = 0; device < record_.devices.size(); ++device)
    stage_->contexts.push_back(process_.devices.context_or_null(device));
}

stage_applier::~stage_applier() {
  for (const std::function<void()>& step : std::views::reverse(undo_)) {
    try {
      step();
    } catch (const std::exception& failure) {
      log_line(std::string("part of a restore could not be undone: ") + failure.what());
    }
  }
}

bool stage_applier::has_imports() const { return std::ranges::any_of(record_.allocations, is_import); }

void stage_applier::apply(std::function<void()> before_resizing_clusters) {
  before_resizing_clusters_ = std::move(before_resizing_clusters);
  find_communicators();
  if (cached_code_ == nullptr) {
    load_modules();
    find_kernels();
  } else {
    stage_->kernels = cached_code_->kernels;
  }
  find_events();
  find_globals();
  allocate();
  {
    // Nearly every stage waits for the GPU when it runs, and programs rely on that without knowing it.
    const timeline_span span("wait for the GPU");
    process_.settle(record_.device);
  }
  write_contents();
  for (const value_record& value : record_.values) {
    stage_->apply(value.patches, stage_->values.emplace_back(get_blob(chunks_, value.bytes)));
  }
}

void stage_applier::find_events() {
  for (const event_record& event : record_.events) {
    CUevent handle = nullptr;
    if (event.name.empty()) {
      const context_scope scope(process_.devices.context(event.device));
      MEDUSA_CUDA(cuEventCreate, &handle, event.flags);
      undo_.emplace_back([handle] { MEDUSA_CLEAN(cuEventDestroy, handle); });
    } else {
      const CUevent* bound = process_.declared.events.find(event.name);
      if (bound == nullptr)
        missed(reason::event_unbound, "event {} has not been bound", in_quotes(event.name));
      handle = *bound;
    }
    stage_->events.push_back(handle);
  }
}

void stage_applier::find_communicators() {
  for (const communicator_record& wanted : record_.communicators) {
    ncclComm_t found = process_.communicators.find(wanted);
    if (found == nullptr) {
      missed(reason::communicator_changed, "it needs NCCL communicator {} of the process, as rank {} of {}",
             wanted.number, wanted.rank, wanted.size);
    }
    stage_->communicators.push_back(found);
  }
}

void stage_applier::load_modules() {
  const timeline_span span("load modules");
  for (const module_record& wanted : record_.modules) {
    module_pointer module = process_.modules.find(wanted);
    if (!module && is_known_by_names(wanted)) {
      missed(reason::module_missing,
             "the program has not loaded the kernels from {} that its graphs use, or has loaded several with "
             "the same names",
             in_quotes(wanted.origin));
    }
    if (!module && wanted.parts.empty()) {
      missed(reason::module_missing,
             "the program has not loaded the image of {} from {} that its graphs use, or the image has been "
             "rebuilt",
             count_text(wanted.image_size, "byte"), in_quotes(wanted.origin));
    }
    if (!module) {
      std::vector<std::string> parts;
      parts.reserve(wanted.parts.size());
      for (const blob& part : wanted.parts) parts.push_back(get_blob(chunks_, part));
      module = process_.modules.load(wanted,
                                     std::make_shared<owned_image>(wanted.wrapper_version, std::move(parts)));
      undo_.emplace_back([this, module] { process_.modules.unload(module); });
    }
    modules_.push_back(module);
  }
}

void stage_applier::find_kernels() {
  const timeline_span span("load kernels");
  for (const kernel_record& wanted : record_.kernels) {
    std::optional<context_scope> scope;
    if (wanted.device != record_.device) scope.emplace(process_.devices.context(wanted.device));
    const loaded_module& module = *modules_.at(wanted.module);
    restored_stage::kernel found;
    if (module.is_library()) {
      MEDUSA_CUDA(cuLibraryGetKernel, &found.in_library, static_cast<CUlibrary>(module.handle),
                  wanted.name.c_str());
      MEDUSA_CUDA(cuKernelGetFunction, &found.function, found.in_library);
    } else {
      MEDUSA_CUDA(cuModuleGetFunction, &found.function, static_cast<CUmodule>(module.handle),
                  wanted.name.c_str());
    }
    if (is_known_by_names(record_.modules[wanted.module]) &&
        live::parameters_of(found.function) != wanted.parameters)
      missed(reason::module_missing, "kernel {} has other parameters than at capture",
             in_quotes(wanted.name));
    set_attributes(wanted, found);
    stage_->kernels.push_back(found);
  }
}

// An attribute that is set on a CUfunction overrides its CUkernel's value for good. So each of the two is set
// only where it differs from what it had at capture.
void stage_applier::set_attributes(const kernel_record& record, const restored_stage::kernel& kernel) {
  const CUdevice ordinal = process_.devices.at(record.device).ordinal;
  for (const function_attribute& attribute : record.attributes) {
    if (attribute.attribute == cache_preference_attribute) {
      set_cache_preference(attribute, kernel, ordinal);
      process_.modules.note_attribute_set();
      continue;
    }
    const auto which = static_cast<CUfunction_attribute>(attribute.attribute);
    const auto set = [kernel, which, ordinal, of_kernel = attribute.of_kernel](int value) {
      if (of_kernel) return MEDUSA_CUDA(cuKernelSetAttribute, which, value, kernel.in_library, ordinal);
      MEDUSA_CUDA(cuFuncSetAttribute, kernel.function, which, value);
    };
    int current = 0;
    if (attribute.of_kernel) {
      MEDUSA_CUDA(cuKernelGetAttribute, &current, which, kernel.in_library, ordinal);
    } else {
      MEDUSA_CUDA(cuFuncGetAttribute, &current, which, kernel.function);
    }
    if (const int value = merged(which, current, static_cast<int>(attribute.value)); value != current) {
      if (live::is_cluster_size(which)) before_resizing_clusters_();
      set(value);
      process_.modules.note_attribute_set();
      undo_.emplace_back([this, set, current] {
        set(current);
        process_.modules.note_attribute_set();
      });
    }
  }
}

void stage_applier::find_globals() {
  for (const global_record& wanted : record_.globals) {
    const std::optional<range> found =
        process_.modules.find_global(*modules().at(wanted.module), wanted.name, wanted.device);
    if (!found || found->size != wanted.size)
      missed(reason::module_missing, "its module has no global {} of {}", in_quotes(wanted.name),
             count_text(wanted.size, "byte"));
    stage_->globals.push_back(found->address);
  }
}

void stage_applier::allocate() {
  const timeline_span span("map memory");
  for (const allocation_record& made : record_.allocations) {
    if (is_import(made)) continue;
    process_.memory.recreate(
        made, made.key.group.kind == memory_kind::device ? made.key.group.device : record_.device);
    undo_.emplace_back([this, address = made.address] { process_.memory.discard(address); });
  }
  for (const mapping_record& mapping : record_.mappings) map(mapping);
  if (!prepared_.has_exports) return;
  for (const allocation_record& needed : record_.dependencies) {
    if (needed.exported) process_.memory.mark_exported(needed.address);
  }
}

void stage_applier::map(const mapping_record& mapping) {
  const range addresses = mapping.addresses;
  CUmemAllocationProp properties{
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes = static_cast<CUmemAllocationHandleType>(mapping.handle_types),
      .location = {CU_MEM_LOCATION_TYPE_DEVICE, process_.devices.at(mapping.device).ordinal}};
  mapping.allocation_flags.copy(reinterpret_cast<char*>(&properties.allocFlags),
                                sizeof properties.allocFlags);
  if (!process_.mappings.inside(addresses).empty()) {
    missed(reason::buffer_changed, "it maps memory at {:#x}, where the program has mapped some already",
           addresses.address);
  }
  CUmemGenericAllocationHandle handle = 0;
  MEDUSA_CUDA(cuMemCreate, &handle, addresses.size, &properties, 0);
  const CUresult status = MEDUSA_TRY(cuMemMap, addresses.address, addresses.size, 0, handle, 0);
  MEDUSA_CLEAN(cuMemRelease, handle);  // the mapping keeps the memory, so unmapping it frees it
  check_status("cuMemMap", status);
  process_.mappings.add(addresses, stage_id_);
  undo_.emplace_back([this, addresses] {
    MEDUSA_CLEAN(cuMemUnmap, addresses.address, addresses.size);
    process_.mappings.remove(addresses);
  });
  for (const access_record& access : mapping.access) {
    const CUmemAccessDesc granted{{CU_MEM_LOCATION_TYPE_DEVICE, process_.devices.at(access.device).ordinal},
                                  static_cast<CUmemAccess_flags>(access.flags)};
    MEDUSA_CUDA(cuMemSetAccess, addresses.address, addresses.size, &granted, 1);
  }
}

memory_row stage_applier::row_at(const place& start, std::uint64_t size, row_locator& in_fixed_range) const {
  const range addresses{stage_->address(start), size};
  if (start.global == 0) return in_fixed_range(addresses);
  return {addresses, record_.globals.at(start.global - 1).device, stage_->globals.at(start.global - 1)};
}

bool stage_applier::is_own(const place& where) const {
  const std::optional<allocation> holder =
      where.global == 0 ? process_.memory.find(where.address) : std::nullopt;
  return holder && holder->stage_id() == stage_id_;
}

void stage_applier::keep_for_undo(std::vector<memory_row> rows) {
  std::string before = read_rows(process_.devices, rows);
  undo_.emplace_back([this, rows = std::move(rows), before = std::move(before)] {
    write_rows(process_.devices, rows, before);
  });
}

void stage_applier::repeat_copies() {
  row_locator targets(process_);
  row_locator sources(process_);
  std::vector<row_copy> copies;
  std::vector<memory_row> overwritten;
  for (const replayed_copy& copy : record_.copies) {
    copies.push_back({row_at(copy.to, copy.size, targets), row_at(copy.from, copy.size, sources)});
    if (!is_own(copy.to)) overwritten.push_back(copies.back().to);
  }
  keep_for_undo(std::move(overwritten));
  copy_rows(process_.devices, copies);
}

void stage_applier::write_contents() {
  const timeline_span span("write contents");
  if (!record_.copies.empty()) repeat_copies();
  if (record_.contents.empty()) return;
  row_locator in_fixed_range(process_);
  for (const contents_record& piece : record_.contents) {
    std::string bytes = get_contents(chunks_, piece);
    stage_->apply(piece.patches, bytes);
    std::vector<memory_row> rows;
    rows.reserve(piece.regions.size());
    for (const region& one : piece.regions) rows.push_back(row_at(one.start, one.size, in_fixed_range));
    if (piece.earlier) keep_for_undo(rows);
    write_rows(process_.devices, rows, bytes);
  }
}

void stage_applier::open_imports(const std::vector<ballot>& ballots) {
  for (const allocation_record& made : record_.allocations) {
    if (!is_import(made)) continue;
    try {
      if (made.peer_rank >= ballots.size() || ballots[made.peer_rank].peer_token == 0)
        fail("it exports nothing");
      process_.peers.reopen(made, ballots[made.peer_rank].peer_token);
    } catch (const driver_error&) {
      throw;
    } catch (const error& failure) {
      missed(reason::peer_miss, "the buffer at {:#x} of rank {} cannot be opened: {}", made.peer_address,
             made.peer_rank, failure.what());
    }
    undo_.emplace_back([this, address = made.address] { process_.memory.discard(address); });
  }
}

std::shared_ptr<const restored_stage> stage_applier::commit() {
  undo_.clear();
  for (const module_pointer& module : modules_) process_.modules.keep_for_graphs(module);
  for (const range& scratch : prepared_.scratch) process_.memory.mark_scratch(scratch);
  for (const named_buffer& named : record_.new_names)
    process_.declared.buffers.set(named.name, named.addresses);
  return stage_;
}

}  // namespace medusa
