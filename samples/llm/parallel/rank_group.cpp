#include "samples/llm/parallel/rank_group.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include "samples/llm/log.hpp"

namespace medusa::llm {
namespace {

// How long a rank that has lost a peer may go on with work that does not need it.
constexpr std::chrono::seconds grace(2);

}  // namespace

rank_group::rank_group(const rank_settings& settings, const std::vector<std::string>& arguments)
    : rank_(settings.rank), size_(settings.ranks) {
  if (size_ == 1) return;
  set_log_rank(rank_);
  const auto add = [&](channel end) {
    peers_.push_back({.rank = rank_ == 0 ? static_cast<int>(peers_.size()) + 1 : 0, .end = std::move(end)});
  };
  if (settings.channel >= 0) {
    add(channel(settings.channel));
  } else if (rank_ != 0) {
    add(join_rank_0(settings.rendezvous, rank_, size_, settings.rendezvous_seconds));
  } else if (!settings.rendezvous.empty()) {
    for (channel& end : accept_ranks(settings.rendezvous, size_, settings.rendezvous_seconds)) {
      add(std::move(end));
    }
  } else {
    for (int rank = 1; rank < size_; ++rank) {
      auto [end, child] = start_rank(arguments, rank);
      add(std::move(end));
      children_.push_back(child);
      log("rank {} is process {}", rank, child);
    }
  }
  for (peer& other : peers_) other.reader = std::thread([this, &other] { read_from(other); });
}

rank_group::~rank_group() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (peer& other : peers_) shutdown(other.end.socket(), SHUT_RDWR);
  for (peer& other : peers_) {
    if (other.reader.joinable()) other.reader.join();
  }
  reap(children_);
}

void rank_group::set_activity(std::string activity) {
  const std::lock_guard lock(mutex_);
  activity_ = std::move(activity);
}

std::string rank_group::activity() const {
  const std::lock_guard lock(mutex_);
  return activity_;
}

std::string rank_group::broadcast(std::string bytes_of_rank_0) {
  if (rank_ != 0) return receive(peers_.front());
  send_to_all(message_kind::data, bytes_of_rank_0);
  return bytes_of_rank_0;
}

std::string rank_group::all_gather_bytes(std::string bytes) {
  const std::size_t expected = bytes.size() * size_;
  if (rank_ == 0) {
    for (peer& other : peers_) bytes += receive(other);
  } else {
    send_to_all(message_kind::data, bytes);
  }
  bytes = broadcast(std::move(bytes));
  if (bytes.size() != expected) {
    fail("the ranks are out of step. Do all of them run under Medusa, or none, with the same options?");
  }
  return bytes;
}

void rank_group::leave() {
  send_to_all(message_kind::goodbye, {});
  for (peer& other : peers_) other.reader.join();
  if (!reap(std::exchange(children_, {}))) fail("a rank failed as it exited");
}

void rank_group::send_to_all(message_kind kind, std::string_view bytes) {
  const std::lock_guard lock(sending_);
  for (const peer& other : peers_) other.end.send(kind, bytes);
}

std::string rank_group::receive(peer& from) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !from.inbox.empty() || lost_; });
  if (from.inbox.empty()) end_process();
  std::string bytes = std::move(from.inbox.front());
  from.inbox.pop_front();
  return bytes;
}

void rank_group::read_from(peer& from) {
  std::optional<message> received;
  while ((received = from.end.receive()) && received->kind == message_kind::data) {
    const std::lock_guard lock(mutex_);
    from.inbox.push_back(std::move(received->bytes));
    changed_.notify_all();
  }
  if (received && received->kind == message_kind::goodbye) return;
  const bool relayed = received && received->kind == message_kind::failure;
  note_loss(relayed ? received->bytes : fmt::format("lost rank {}", from.rank));
}

void rank_group::note_loss(const std::string& cause) {
  std::unique_lock lock(mutex_);
  if (closing_) return;
  if (!std::exchange(lost_, true)) {
    log("{} during {}, so this rank ends", cause, activity_);
    if (rank_ == 0) send_to_all(message_kind::failure, cause);
    changed_.notify_all();
  }
  if (!changed_.wait_for(lock, grace, [&] { return closing_; })) end_process();
}

// Runs no destructors, since freeing device memory would wait for a kernel that waits for the peer.
// The caller holds mutex_.
void rank_group::end_process() {
  reap(children_);
  _exit(1);
}

int all_gather_for_medusa(void* group, const void* send, void* receive, std::size_t bytes) noexcept {
  try {
    const auto all =
        static_cast<rank_group*>(group)->all_gather_bytes({static_cast<const char*>(send), bytes});
    all.copy(static_cast<char*>(receive), all.size());
    return 0;
  } catch (const std::exception& error) {
    log_line(error.what());
    return 1;
  }
}

}  // namespace medusa::llm
