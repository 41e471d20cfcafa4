#include "emulator/driver/context.hpp"

#include <algorithm>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/capture.hpp"
#include "emulator/driver/device.hpp"

namespace medusa::emulator {
namespace {

struct primary_context {
  CUcontext handle = nullptr;
  unsigned references = 0;
  unsigned flags = 0;
};

std::array<primary_context, max_devices> primaries;

primary_context& primary_of(CUdevice device) { return primaries[checked_device(device)]; }

bool is_primary(CUcontext handle) {
  return handle != nullptr && std::any_of(primaries.begin(), primaries.end(),
                                          [&](const auto& one) { return one.handle == handle; });
}

void check_flags(unsigned flags) { require((flags & ~CU_CTX_FLAGS_MASK) == 0, "unknown context flags"); }

CUcontext make_context(CUdevice device, unsigned flags, CUcontext handle) {
  static std::uint64_t serials = 0;
  const std::shared_ptr<context> created(new context);
  created->id = reinterpret_cast<std::uint64_t>(handle);
  created->device = device;
  created->flags = flags;
  created->serial = ++serials;
  publish(created);
  created->legacy_stream = create<stream>(created);
  created->legacy_stream->implicit = true;
  return created->handle();
}

void destroy_context(const std::shared_ptr<context>& doomed) {
  retire(doomed->id);
  doomed->destroyed = true;
  doomed->stopped = true;
  wait_until_idle(*doomed);
  for (const auto& owned : objects_where([&](object& live) { return live.owner == doomed; }))
    retire(owned->id);
  addresses().release_owned_by(*doomed);
  doomed->legacy_stream.reset();
}

CUcontext top_of_stack() { return this_thread().contexts.empty() ? nullptr : this_thread().contexts.back(); }

// Works after a fault too.
std::shared_ptr<context> named_or_current(CUcontext handle) {
  if (handle != nullptr) return find_context(handle);
  require(top_of_stack() != nullptr, "this thread has no current context", CUDA_ERROR_INVALID_CONTEXT);
  return find<context>(top_of_stack(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
}

void check_can_be_current(CUcontext handle) {
  require(is_primary(handle) || find_if_live<context>(handle), "no such context", CUDA_ERROR_INVALID_CONTEXT);
}

std::size_t& limit_of(context& owner, CUlimit limit) {
  require(limit < owner.limits.size(), "no such limit", CUDA_ERROR_UNSUPPORTED_LIMIT);
  return owner.limits[limit];
}

}  // namespace

void context::check() const {
  require(!destroyed, "the context is destroyed", CUDA_ERROR_CONTEXT_IS_DESTROYED);
  require(fault == CUDA_SUCCESS, "earlier work in this context faulted", fault);
}

std::shared_ptr<context> find_context(CUcontext handle) {
  return find<context>(handle,
                       is_primary(handle) ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_ERROR_INVALID_CONTEXT);
}

std::shared_ptr<context> context_or_current(CUcontext handle) {
  std::shared_ptr<context> found = named_or_current(handle);
  found->check();
  return found;
}

std::shared_ptr<context> current_context() { return context_or_current(nullptr); }

namespace api {

void device_primary_ctx_retain(CUcontext* handle, CUdevice device) {
  CUcontext& result = given(handle);
  primary_context& primary = primary_of(device);
  if (!find_if_live<context>(primary.handle))
    primary.handle = make_context(device, primary.flags, primary.handle);
  ++primary.references;
  result = primary.handle;
}

void device_primary_ctx_reset(CUdevice device) {
  if (const auto active = find_if_live<context>(primary_of(device).handle)) destroy_context(active);
}

void device_primary_ctx_release(CUdevice device) {
  primary_context& primary = primary_of(device);
  require(primary.references > 0, "the primary context is not retained", CUDA_ERROR_INVALID_CONTEXT);
  if (--primary.references == 0) device_primary_ctx_reset(device);
}

void device_primary_ctx_set_flags(CUdevice device, unsigned flags) {
  check_flags(flags);
  primary_of(device).flags = flags;
  if (const auto active = find_if_live<context>(primary_of(device).handle)) active->flags = flags;
}

void device_primary_ctx_get_state(CUdevice device, unsigned* flags, int* active) {
  given(flags) = primary_of(device).flags;
  given(active) = find_if_live<context>(primary_of(device).handle) ? 1 : 0;
}

void ctx_create(CUcontext* handle, CUctxCreateParams* options, unsigned flags, CUdevice device) {
  CUcontext& result = given(handle);
  check_flags(flags);
  if (options != nullptr && (options->numExecAffinityParams != 0 || options->cigParams != nullptr)) {
    not_emulated("execution affinity and graphics contexts");
  }
  result = make_context(checked_device(device), flags, nullptr);
  this_thread().contexts.push_back(result);
}

void ctx_destroy(CUcontext handle) {
  require(handle != nullptr, "the context is null");
  require(!is_primary(handle), "a primary context is released, not destroyed", CUDA_ERROR_INVALID_CONTEXT);
  destroy_context(find_context(handle));
  if (top_of_stack() == handle) this_thread().contexts.pop_back();
}

void ctx_push_current(CUcontext handle) {
  require(handle != nullptr, "the context is null");
  check_can_be_current(handle);
  this_thread().contexts.push_back(handle);
}

void ctx_pop_current(CUcontext* handle) {
  require(top_of_stack() != nullptr, "this thread has no current context", CUDA_ERROR_INVALID_CONTEXT);
  set_if_given(handle, top_of_stack());
  this_thread().contexts.pop_back();
}

void ctx_set_current(CUcontext handle) {
  if (handle != nullptr) check_can_be_current(handle);
  if (top_of_stack() != nullptr) this_thread().contexts.pop_back();
  if (handle != nullptr) this_thread().contexts.push_back(handle);
}

void ctx_synchronize(CUcontext handle) {
  const auto target = context_or_current(handle);
  refuse_if_capturing_in(*target);
  wait_until_idle(*target);
  target->check();
}

void ctx_get_current(CUcontext* handle) { given(handle) = top_of_stack(); }
void ctx_get_device(CUdevice* device, CUcontext handle) { given(device) = named_or_current(handle)->device; }
void ctx_get_id(CUcontext handle, unsigned long long* id) { given(id) = named_or_current(handle)->serial; }
void ctx_get_flags(unsigned* flags) { given(flags) = current_context()->flags; }
void ctx_get_limit(std::size_t* value, CUlimit limit) { given(value) = limit_of(*current_context(), limit); }
void ctx_set_limit(CUlimit limit, std::size_t value) { limit_of(*current_context(), limit) = value; }
void ctx_get_cache_config(CUfunc_cache* config) { given(config) = current_context()->cache_config; }
void ctx_set_cache_config(CUfunc_cache config) { current_context()->cache_config = config; }

void ctx_get_api_version(CUcontext handle, unsigned* version) {
  given(version) = named_or_current(handle)->is_legacy ? 3010 : 3020;
}

void ctx_get_stream_priority_range(int* least, int* greatest) {
  require_context();
  set_if_given(least, 0);
  set_if_given(greatest, greatest_stream_priority);
}

void ctx_enable_peer_access(CUcontext handle, unsigned flags) {
  const auto current = current_context();
  const auto peer = find_context(handle);
  require(flags == 0, "the flags must be 0");
  require(peer->device != current->device, "the peer is on this device", CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  require(std::count(current->peers.begin(), current->peers.end(), peer->serial) == 0, "already enabled",
          CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  current->peers.push_back(peer->serial);
}

void ctx_disable_peer_access(CUcontext handle) {
  const auto current = current_context();
  require(std::erase(current->peers, find_context(handle)->serial) != 0, "not enabled",
          CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
}

}  // namespace api
}  // namespace medusa::emulator
