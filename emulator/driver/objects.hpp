// The driver's lock, and the table from handles to objects.
//
// One lock guards all state. Every call holds it, except while it waits. A stream's thread holds it
// between operations, and not while one runs. Whoever waits keeps shared pointers to what it needs
// afterwards, since anything can be destroyed meanwhile.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "emulator/driver/errors.hpp"

namespace medusa::emulator {

// State is never destroyed, because other threads may be inside a call while the process exits.
template <class T>
T& immortal() {
  static T* const instance = new T;
  return *instance;
}

class driver_lock {
 public:
  driver_lock();
  ~driver_lock();
  driver_lock(const driver_lock&) = delete;
  driver_lock& operator=(const driver_lock&) = delete;
};

class driver_unlock {
 public:
  driver_unlock();
  ~driver_unlock();
  driver_unlock(const driver_unlock&) = delete;
  driver_unlock& operator=(const driver_unlock&) = delete;
};

// Something that threads wait for while they let go of the driver's lock.
class condition {
 public:
  void wait();
  void notify();

 private:
  pthread_cond_t variable_ = PTHREAD_COND_INITIALIZER;
};

// Starts a detached thread that takes no signals. Calls from it fail, as they may from a callback.
void start_driver_thread(std::function<void()> body);
[[nodiscard]] bool on_driver_thread();

enum class object_kind {
  context,
  stream,
  event,
  module,
  function,
  library,
  kernel,
  link,
  graph,
  node,
  exec,
  user_object,
  conditional,
  memory_handle,
  pool,
};

struct context;

struct object {
  explicit object(object_kind kind) : kind(kind) {}
  virtual ~object() = default;
  object(const object&) = delete;
  object& operator=(const object&) = delete;

  // Releases what must go with the handle, even if something still points to the object.
  virtual void on_retire() {}

  const object_kind kind;
  bool implicit = false;           // made by the driver, so not the program's to destroy
  std::uint64_t id = 0;            // the handle's value
  std::shared_ptr<context> owner;  // the context that takes the object with it, if any
};

template <object_kind Kind, class Handle>
struct object_of : object {
  static constexpr object_kind static_kind = Kind;
  using handle_type = Handle;

  object_of() : object(Kind) {}
  [[nodiscard]] Handle handle() const { return (Handle)id; }  // a pointer or an integer
};

// Gives the object a handle, unless it has one. No handle is used twice, or by two processes.
void publish(const std::shared_ptr<object>& created);
void retire(std::uint64_t id);
[[nodiscard]] std::shared_ptr<object> lookup(std::uint64_t id, object_kind kind);
[[nodiscard]] std::vector<std::shared_ptr<object>> objects_where(const std::function<bool(object&)>& wanted);

template <class T>
std::shared_ptr<T> create(const std::shared_ptr<context>& owner = nullptr) {
  std::shared_ptr<T> created(new T);
  created->owner = owner;
  publish(created);
  return created;
}

template <class T>
std::shared_ptr<T> find_if_live(typename T::handle_type handle) {
  return std::static_pointer_cast<T>(lookup((std::uint64_t)handle, T::static_kind));
}

template <class T>
std::shared_ptr<T> find(typename T::handle_type handle, CUresult status = CUDA_ERROR_INVALID_HANDLE) {
  std::shared_ptr<T> found = find_if_live<T>(handle);
  require(found != nullptr, "a handle is null, destroyed or of another type", status);
  return found;
}

struct thread_state {
  std::uint64_t id = 0;
  std::vector<CUcontext> contexts;
  std::vector<CUstream> own_streams;  // its per-thread stream in each context
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool per_thread_call = false;  // the call came through a _ptds or _ptsz entry point
};

[[nodiscard]] thread_state& this_thread();

}  // namespace medusa::emulator
