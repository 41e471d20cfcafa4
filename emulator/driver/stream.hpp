// Streams and events. Each stream that has been given work has a thread.
#pragma once

#include <deque>

#include "emulator/driver/work.hpp"

namespace medusa::emulator {

struct capture;
class interprocess_event;

// A point in the work of some stream.
struct milestone {
  void reach();

  bool reached = false;
  double milliseconds = 0;             // when it was reached
  std::function<void()> when_reached;  // called with the lock; may be empty
};

using shared_milestone = std::shared_ptr<milestone>;

// Returns at once for null.
void wait_for(shared_milestone awaited);

// The nodes that the next captured work depends on.
struct frontier {
  void add(CUgraphNode node, const CUgraphEdgeData& data = {});

  std::vector<CUgraphNode> nodes;
  std::vector<CUgraphEdgeData> edges;
};

struct operation {
  std::vector<shared_milestone> after;
  std::function<void()> body;  // called with the lock, even after a fault; may be empty
  shared_milestone done;
};

struct stream : object_of<object_kind::stream, CUstream>, std::enable_shared_from_this<stream> {
  [[nodiscard]] bool is_legacy() const { return owner->legacy_stream.get() == this; }
  [[nodiscard]] bool is_blocking() const { return (flags & CU_STREAM_NON_BLOCKING) == 0; }

  // Adds a node if the stream is capturing, and otherwise queues the work.
  void submit(shared_work submitted);
  shared_milestone enqueue(std::function<void()> body, shared_milestone after = nullptr);
  void synchronize();

  // Its queued work still runs.
  void on_retire() override;

  unsigned flags = 0;
  int priority = 0;
  std::shared_ptr<capture> capturing;
  frontier captured;

  std::deque<operation> queue;
  shared_milestone last;
  condition has_work;
  bool has_thread = false;
  bool retired = false;
};

struct event : object_of<object_kind::event, CUevent> {
  // Records the event outside any capture. The milestone must not have been reached yet.
  void record(const shared_milestone& when);
  // Returns what a wait that begins now waits for, or null if there is nothing.
  [[nodiscard]] shared_milestone newest_record() const;
  // Fails if the event is another process's, and that has destroyed it.
  void check() const;
  void on_retire() override;

  unsigned flags = 0;
  shared_milestone recorded;             // in this process
  std::shared_ptr<capture> recorded_in;  // if it was last recorded by a capturing stream
  frontier captured;
  std::shared_ptr<interprocess_event> shared;  // null unless it is an interprocess event
};

// Resolves the default streams too. Works after a fault, and under any capture.
[[nodiscard]] std::shared_ptr<stream> find_stream(CUstream handle);

// The same for a call that orders work in the stream, and so needs a healthy context and capture.
[[nodiscard]] std::shared_ptr<stream> stream_for_work(CUstream handle);

void record_event(event& recorded, stream& recorder);
void wait_until_idle(context& busy);

// Runs work on a stream's thread, without the lock, unless the context has stopped. Records a fault.
void execute(const work& queued, context& runner);

}  // namespace medusa::emulator
