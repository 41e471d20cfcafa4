#include "tests/starts/program.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <utility>

namespace medusa::testing {

void must(int status, const char* call, const char* file, int line) {
  if (status == 0) return;
  std::fprintf(stderr, "%s:%d: %s gave %d. %s\n", file, line, call, status, medusa_last_error());
  _exit(1);
}

struct program::meeting {
  pthread_barrier_t barrier;
  std::array<char, 4096> bytes;
};

void program::start(const void* image, CUdevice device) {
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, device));
  MUST(cuCtxSetCurrent(context));
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  if (image != nullptr) MUST(cuModuleLoadData(&module, image));
}

void program::become_ranks(int size) {
  meeting_ = static_cast<meeting*>(
      mmap(nullptr, sizeof(meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&meeting_->barrier, &shared, size);
  world_size = size;
  for (int other = 1; other < size && rank == 0; ++other) {
    const pid_t child = fork();
    if (child == 0) rank = other;
    children_.push_back(child);
  }
  if (rank != 0) {
    children_.clear();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
  }
  if (const char* own = std::getenv("MEDUSA_TEST_ARCHIVE_OF_RANK_1"); own != nullptr && rank == 1)
    setenv("MEDUSA_ARCHIVE", own, 1);
  // NCCL lets ranks share a GPU if each claims a host of its own.
  setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
  const auto allgather = [](void* self, const void* send, void* receive, std::size_t size) {
    const std::string all = static_cast<program*>(self)->gather(send, size);
    all.copy(static_cast<char*>(receive), all.size());
    return 0;
  };
  MUST(medusa_set_ranks(rank, size, allgather, this));
}

std::string program::gather(const void* bytes, std::size_t size) {
  MUST_HOLD(size * world_size <= meeting_->bytes.size());
  std::memcpy(&meeting_->bytes[rank * size], bytes, size);
  pthread_barrier_wait(&meeting_->barrier);
  std::string all(meeting_->bytes.data(), size * world_size);
  pthread_barrier_wait(&meeting_->barrier);
  return all;
}

int program::finish() {
  int worst = 0;
  for (const int child : children_) {
    int status = 0;
    if (waitpid(child, &status, 0) != child || status != 0) worst = 1;
  }
  return worst;
}

CUdeviceptr program::buffer(unsigned first, std::size_t bytes) {
  CUdeviceptr made = 0;
  MUST(cuMemAlloc(&made, bytes));
  MUST(cuMemsetD8Async(made, 0, bytes, stream));
  fill(made, first);
  return made;
}

void program::fill(CUdeviceptr address, unsigned first) {
  std::array<unsigned, words> values{};
  std::iota(values.begin(), values.end(), first);
  MUST(cuMemcpyAsync(address, as_address(values.data()), sizeof values, stream));
  MUST(cuStreamSynchronize(stream));
}

CUfunction program::function(const char* name) const {
  CUfunction found = nullptr;
  MUST(cuModuleGetFunction(&found, module, name));
  return found;
}

CUdeviceptr program::global(const char* name) const {
  CUdeviceptr found = 0;
  MUST(cuModuleGetGlobal(&found, nullptr, module, name));
  return found;
}

bool program::stage(const char* name, const std::function<void()>& work) {
  int restored = 0;
  MUST(medusa_stage_begin(name, &restored));
  if (restored == 0) work();
  MUST(medusa_stage_end(1));
  return restored != 0;
}

CUgraph program::capture(const std::function<void()>& work) {
  CUgraph graph = nullptr;
  MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  work();
  MUST(cuStreamEndCapture(stream, &graph));
  return graph;
}

void program::put(const std::string& key, CUgraph graph, unsigned long long flags) {
  MUST(medusa_put_graph(key.c_str(), graph, flags));
  CUDA_GRAPH_INSTANTIATE_PARAMS parameters{flags, stream};
  MUST(cuGraphInstantiateWithParams(&execs_[key], graph, &parameters));
  graphs_[key] = graph;
}

void program::put_address(const std::string& key, CUdeviceptr address) {
  MUST(medusa_put_value(key.c_str(), &address, sizeof address));
  addresses_[key] = address;
}

CUgraphExec program::exec(const std::string& key) {
  CUgraphExec found = nullptr;
  if (execs_.contains(key)) return execs_[key];
  MUST(medusa_get_graph(key.c_str(), &found));
  return found;
}

void program::run_undescribed(const std::string& key) {
  MUST(cuGraphLaunch(exec(key), stream));
  MUST(cuStreamSynchronize(stream));
}

void program::run(const std::string& key) {
  run_undescribed(key);
  cuuint64_t flags = 0;
  MUST(cuGraphExecGetFlags(exec(key), &flags));
  CUgraph copy = nullptr;
  if (!graphs_.contains(key)) MUST(medusa_copy_graph(key.c_str(), &copy));
  print(key + " with flags " + std::to_string(flags) + ": " +
        describe_graph(copy != nullptr ? copy : graphs_[key]));
  if (copy != nullptr) MUST(cuGraphDestroy(copy));
}

void program::destroy_graphs() {
  for (const auto& [key, exec] : std::exchange(execs_, {})) MUST(cuGraphExecDestroy(exec));
  for (const auto& [key, graph] : std::exchange(graphs_, {})) MUST(cuGraphDestroy(graph));
}

CUdeviceptr program::address(const std::string& key) {
  if (addresses_.contains(key)) return addresses_[key];
  const void* data = nullptr;
  std::size_t size = 0;
  CUdeviceptr found = 0;
  MUST(medusa_get_value(key.c_str(), &data, &size));
  MUST_HOLD(size == sizeof found && data != nullptr);
  std::memcpy(&found, data, sizeof found);
  return found;
}

void program::print(const std::string& line) const {
  const std::string whole = "result " + std::to_string(rank) + ": " + line + '\n';
  MUST_HOLD(write(STDOUT_FILENO, whole.data(), whole.size()) == static_cast<ssize_t>(whole.size()));
}

void program::show(CUdeviceptr address, std::size_t bytes) {
  std::vector<unsigned> values(bytes / sizeof(unsigned));
  MUST(cuMemcpyAsync(as_address(values.data()), address, bytes, stream));
  MUST(cuStreamSynchronize(stream));
  std::string line;
  for (const unsigned value : values) line += std::to_string(value) + ' ';
  print(line);
}

void* emulator_function(const char* name) {
  void* const found = dlsym(RTLD_DEFAULT, name);
  MUST_HOLD(found != nullptr);
  return found;
}

using counter = unsigned long long (*)(const char*);

unsigned long long live_count(const char* kind) {
  return reinterpret_cast<counter>(emulator_function("medusa_emulator_live_count"))(kind);
}

unsigned long long call_count(const char* function) {
  return reinterpret_cast<counter>(emulator_function("medusa_emulator_call_count"))(function);
}

}  // namespace medusa::testing
