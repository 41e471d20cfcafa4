#include "runtime/ranks/roll_call.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "runtime/ranks/socket_name.hpp"
#include "support/error.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

constexpr int rounds = 10;
constexpr std::chrono::milliseconds round_time(100);

// The same for all processes that can reach each other's abstract sockets.
std::uint64_t host_identity() {
  struct stat network{};
  if (stat("/proc/thread-self/ns/net", &network) != 0) fail_with_errno("cannot find the network namespace");
  return chain({network.st_ino, 0}, read_whole_file("/proc/sys/kernel/random/boot_id")).low;
}

std::string ranks_text(const std::vector<std::uint32_t>& ranks) {
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (const std::uint32_t rank : ranks) text += fmt::format("{} {}", rank == ranks.front() ? "" : ",", rank);
  return text;
}

std::string sentence(const std::vector<std::uint32_t>& ranks, const char* predicate) {
  return fmt::format("The cause is that {}{} {}.", ranks.size() == 1 ? "" : "each of ", ranks_text(ranks),
                     predicate);
}

}  // namespace

struct roll_call::message {
  enum kind_type : std::uint32_t { question, answer, leaving } kind = question;
  std::uint32_t rank = 0;
  std::uint64_t step = 0;
  std::uint64_t token = 0;  // where an answer goes
};

roll_call::roll_call(std::uint32_t rank)
    : rank_(rank), socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)) {
  try {
    const roll_call_address own{host_identity(), random_number() | 1};
    const socket_name name(own.token);
    if (!socket_ || bind(socket_.get(), name.get(), name.length) != 0) return;
    start_thread("medusa-roll", [this] { answer_questions(); }).detach();
    own_ = own;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): messages then name no rank
  }
}

void roll_call::meet(const std::vector<ballot>& ballots) {
  const std::lock_guard lock(mutex_);
  if (!peers_.empty()) return;
  for (const ballot& one : ballots) peers_.push_back({one.roll_call});
}

bool roll_call::send(const message& sent, std::uint64_t token) const {
  const socket_name name(token);
  return sendto(socket_.get(), &sent, sizeof sent, MSG_DONTWAIT | MSG_NOSIGNAL, name.get(), name.length) >=
             0 ||
         errno != ECONNREFUSED;
}

void roll_call::answer_questions() {
  while (true) {
    message got;
    const ssize_t size = recv(socket_.get(), &got, sizeof got, 0);
    if (size < 0 && errno != EINTR) return;  // the program has closed the socket
    if (size != sizeof got) continue;
    if (got.kind == message::question) {
      send({message::answer, rank_, step_}, got.token);
      continue;
    }
    const std::lock_guard lock(mutex_);
    if (got.rank >= peers_.size()) continue;
    peers_[got.rank].step = got.step;
    peers_[got.rank].is_leaving |= got.kind == message::leaving;
  }
}

bool roll_call::is_near(const peer& other) const {
  return own_.token != 0 && other.address.token != 0 && other.address.host == own_.host;
}

// A socket's queue is short, so a question is repeated until it is answered.
std::vector<roll_call::peer> roll_call::ask_all() {
  std::unique_lock lock(mutex_);
  const auto is_awaited = [&](const peer& other) {
    return is_near(other) && !other.step && !other.has_ended;
  };
  for (int round = 0; round < rounds && std::ranges::any_of(peers_, is_awaited); ++round) {
    for (peer& other : peers_) {
      if (is_awaited(other))
        other.has_ended = !send({message::question, rank_, 0, own_.token}, other.address.token);
    }
    lock.unlock();
    std::this_thread::sleep_for(round_time);
    lock.lock();
  }
  return peers_;
}

// Ranks that ask later would otherwise take this one's end for the cause.
void roll_call::announce_leaving(const std::vector<peer>& peers) const {
  for (const peer& other : peers) {
    if (is_near(other)) send({message::leaving, rank_, step_}, other.address.token);
  }
}

std::string roll_call::find_cause(bool has_waited) {
  const std::vector<peer> peers = ask_all();
  if (peers.empty()) return "No vote has ended yet, so only the all-gather can tell which rank is missing.";
  has_waited |= std::ranges::any_of(peers, &peer::is_leaving);
  std::uint64_t lowest_step = step_;
  for (const peer& other : peers) lowest_step = std::min(lowest_step, other.step.value_or(lowest_step));

  std::vector<std::uint32_t> ended;
  std::vector<std::uint32_t> silent;
  std::vector<std::uint32_t> behind;
  std::vector<std::uint32_t> far;
  for (std::uint32_t rank = 0; rank < peers.size(); ++rank) {
    const peer& other = peers[rank];
    if (rank == rank_) continue;
    if (!is_near(other)) {
      far.push_back(rank);
    } else if (!other.step) {
      (other.has_ended ? ended : silent).push_back(rank);
    } else if (has_waited && other.step == lowest_step && lowest_step < step_) {
      behind.push_back(rank);
    }
  }
  // A rank that ends with a failure of its own leaves unannounced, so that the others name it.
  if (has_waited || !ended.empty() || !silent.empty()) announce_leaving(peers);
  if (!silent.empty()) return sentence(silent, "does not answer");
  if (!ended.empty()) return sentence(ended, "has ended");
  if (!behind.empty()) return sentence(behind, "has not got this far");
  if (!far.empty()) return fmt::format("The cause may be {}, which this host cannot ask.", ranks_text(far));
  return "The other ranks are all running.";
}

}  // namespace medusa
