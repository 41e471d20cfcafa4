#include "emulator/nccl/rendezvous.hpp"

#include <unistd.h>

#include <thread>

#include "emulator/nccl/settings.hpp"

namespace medusa::emulator::nccl {
namespace {

constexpr std::uint64_t id_magic = 0x64696e75'6c63636e;
constexpr int most_ranks = 1024;

struct registration {
  int rank = 0;
  int size = 0;
  member self;
};

// Registered ranks say no more, so one that is readable has ended.
void wait_for_arrival(const descriptor& listener, const std::vector<descriptor>& ranks) {
  std::vector<pollfd> watched{{listener.get(), POLLIN}};
  for (const descriptor& one : ranks) watched.push_back({one.get(), POLLIN});
  if (!wait_for(watched, std::nullopt)) return;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    if (watched[rank + 1].revents != 0)
      throw failure(cause::remote, "rank " + std::to_string(rank) + " left");
  }
}

void introduce_ranks(descriptor listener, const label& about) {
  std::vector<descriptor> ranks;
  std::vector<member> members;
  for (std::size_t arrived = 0; ranks.empty() || arrived < ranks.size();) {
    wait_for_arrival(listener, ranks);
    descriptor connection = accept_from(listener);
    registration next;
    if (!connection || !read_greeting(connection, about, bytes_of(next))) continue;
    if (next.rank < 0 || next.rank >= next.size || next.size > most_ranks) continue;
    require(ranks.empty() || std::ssize(ranks) == next.size, cause::usage,
            "the ranks disagree on their number");
    ranks.resize(next.size);
    members.resize(next.size);
    require(!ranks[next.rank], cause::usage, "two processes gave one rank");
    ranks[next.rank] = std::move(connection);
    members[next.rank] = next.self;
    ++arrived;
  }
  // Under NCCL_COMM_ID, the ranks may go straight on to the next rendezvous at this address.
  listener = descriptor();
  std::vector<message> lists;
  lists.reserve(ranks.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank)
    lists.push_back(
        {ranks[rank].get(), direction::out, rank, about, std::as_writable_bytes(std::span(members))});
  transfer(lists);
}

// Returns the address, with its port.
sockaddr_in serve(const rendezvous_id& id) {
  descriptor listener = listen_at(id.address);
  const sockaddr_in address = address_of(listener);
  std::thread([listener = std::move(listener), about = label{id.magic, id.token}]() mutable {
    try {
      introduce_ranks(std::move(listener), about);
    } catch (const std::exception& error) {
      report(std::string("the rendezvous failed: ") + error.what());
    }
  }).detach();
  return address;
}

descriptor reach(const sockaddr_in& address, deadline retry_until) {
  for (;;) {
    if (descriptor connection = connect_to(address)) return connection;
    if (!retry_until || std::chrono::steady_clock::now() > *retry_until)
      throw failure(
          cause::remote,
          "cannot reach the rendezvous at " + to_string(address) +
              ". Its process has ended, or an interface is down: an address of this host needs `lo`.");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace

rendezvous_id make_rendezvous() {
  if (const auto chosen = chosen_rendezvous()) return {id_magic, 0, *chosen};
  const sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  rendezvous_id id{id_magic, 0, chosen_interface().value_or(loopback)};
  require(getentropy(&id.token, sizeof id.token) == 0, cause::system, "getentropy failed");
  id.address = serve(id);
  return id;
}

std::shared_ptr<mesh> join(rendezvous_id id, int rank, int size, const std::array<char, 16>& gpu) {
  require(rank >= 0 && rank < size && size <= most_ranks, cause::argument,
          "the rank or the number of ranks is out of range");
  require(id.magic == id_magic, cause::argument, "the id is not from ncclGetUniqueId");
  const deadline end = in_seconds(timeout_seconds());
  const std::optional<sockaddr_in> interface = chosen_interface();
  const bool served_by_rank_zero = id.token == 0;
  if (served_by_rank_zero && rank == 0) serve(id);
  const descriptor connection = reach(id.address, served_by_rank_zero && rank != 0 ? end : std::nullopt);

  sockaddr_in own = interface.value_or(address_of(connection));
  own.sin_port = 0;
  descriptor listener = listen_at(own);
  registration request{rank, size, {address_of(listener), host_identity(), gpu}};
  std::vector<member> members(size);
  const label about{id.magic, id.token};
  transfer({{connection.get(), direction::out, -1, about, bytes_of(request)},
            {connection.get(), direction::in, -1, about, std::as_writable_bytes(std::span(members))}},
           end);
  return std::make_shared<mesh>(id.token, rank, std::move(members), std::move(listener));
}

}  // namespace medusa::emulator::nccl
