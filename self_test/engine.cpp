#include "self_test/engine.hpp"

#include <medusa/medusa.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <numeric>

#include "support/digest.hpp"

namespace medusa::self_test {
namespace {

std::string key_of(const engine::part& owner, std::size_t graph) {
  return fmt::format("{} {}", owner.name, graph);
}

int gather_for_medusa(void* context, const void* send, void* receive, std::size_t size) {
  const engine& self = *static_cast<engine*>(context);
  try {
    const std::string own(static_cast<const char*>(send), size);
    const std::string all = self.rank() == 0 ? own + self.exchange(own) : self.exchange(own) + own;
    all.copy(static_cast<char*>(receive), all.size());
    return 0;
  } catch (const error&) {
    return 1;
  }
}

}  // namespace

void require_medusa(int status) {
  if (status != MEDUSA_OK) fail("{}", medusa_last_error());
}

void engine::become_two_ranks() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_with_errno("socketpair");
  child_ = fork();
  if (child_ < 0) fail_with_errno("fork");
  rank_ = child_ == 0 ? 1 : 0;
  socket_ = ends[rank_];
  close(ends[1 - rank_]);
  require_medusa(medusa_set_ranks(rank_, 2, gather_for_medusa, this));
}

std::string engine::exchange(std::string_view bytes) const {
  std::string received(bytes.size(), '\0');
  const auto size = static_cast<ssize_t>(bytes.size());
  expect(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == size &&
             recv(socket_, received.data(), received.size(), MSG_WAITALL) == size,
         "the other rank has ended");
  return received;
}

bool engine::wait_for_other_rank() const {
  int status = 0;
  return child_ <= 0 || (waitpid(child_, &status, 0) == child_ && status == 0);
}

engine::part& engine::begin_part(std::string_view name) {
  word = buffer(1);
  return parts_.emplace_back(part{std::string(name), word});
}

void engine::stage(const std::function<void()>& work) {
  part& own = current();
  int restored = 0;
  require_medusa(medusa_stage_begin(own.name.c_str(), &restored));
  own.is_restored = restored != 0;
  if (own.is_restored) {
    const void* data = nullptr;
    std::size_t size = 0;
    require_medusa(medusa_get_value(own.name.c_str(), &data, &size));
    expect_equal(size, 1, "the size of a restored value");
    own.graphs.resize(*static_cast<const unsigned char*>(data));
  } else {
    work();
    const auto count = static_cast<unsigned char>(own.graphs.size());
    require_medusa(medusa_put_value(own.name.c_str(), &count, sizeof count));
  }
  require_medusa(medusa_stage_end(1));
}

void engine::put(CUgraph graph, unsigned long long flags) {
  part& own = current();
  require_medusa(medusa_put_graph(key_of(own, own.graphs.size()).c_str(), graph, flags));
  own.graphs.push_back(instantiate(graph, flags));
}

std::string engine::compute(part& which) {
  word = which.out;
  const std::string before = read_buffer(word);
  if (which.before_launches) which.before_launches();
  std::string result;
  for (std::size_t i = 0; i < which.graphs.size(); ++i) {
    // medusa_launch_graph would hide a graph that cannot be built, by launching its nodes one by one.
    if (which.is_restored) require_medusa(medusa_get_graph(key_of(which, i).c_str(), &which.graphs[i]));
    cuuint64_t flags = 0;
    MUST_SUCCEED(cuGraphExecGetFlags(which.graphs[i], &flags));
    result += fmt::format("{} ", flags);
  }
  for (int round = 0; round < 2; ++round) {
    for (CUgraphExec graph : which.graphs) MUST_SUCCEED(cuGraphLaunch(graph, stream));
  }
  MUST_SUCCEED(cuStreamSynchronize(stream));
  if (which.after_launches) which.after_launches();
  const std::string after = read_buffer(word);
  expect(after != before, "the graphs wrote nothing");
  result = digest_of(result + after).hex();
  if (socket_ < 0) return result;
  const std::string other = exchange(result);
  return rank_ == 0 ? result + other : other + result;
}

CUdeviceptr engine::buffer(unsigned first) {
  const CUdeviceptr address = allocate(buffer_bytes);
  fill(address, first);
  return address;
}

void engine::fill(CUdeviceptr address, unsigned first) {
  std::array<unsigned, words> values{};
  std::iota(values.begin(), values.end(), first);
  MUST_SUCCEED(cuMemcpyHtoDAsync(address, values.data(), sizeof values, stream));
  MUST_SUCCEED(cuStreamSynchronize(stream));
}

std::string engine::read_buffer(CUdeviceptr address) {
  std::string bytes(buffer_bytes, '\0');
  MUST_SUCCEED(cuMemcpyDtoHAsync(bytes.data(), address, bytes.size(), stream));
  MUST_SUCCEED(cuStreamSynchronize(stream));
  return bytes;
}

}  // namespace medusa::self_test
