// The made-up engine on several ranks, whose graphs may have an all-reduce after each layer. It captures its
// graphs or restores them, whichever Medusa asks for. Rank 0 prints lines of "name number".
#include <medusa/medusa.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <numeric>
#include <thread>

#include "benchmarks/clock.hpp"
#include "benchmarks/model.hpp"
#include "benchmarks/program_main.hpp"

namespace medusa::bench {
namespace {

constexpr int most_ranks = 8;
constexpr std::size_t nodes_per_call = 14;
constexpr std::size_t words_per_token = 4;
constexpr std::chrono::milliseconds weight_loading(200);

void require(int status, const char* what) {
  if (status != 0) fail("{} failed with status {}. {}", what, status, medusa_last_error());
}

double processor_seconds() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

// Forks into ranks, which gather through shared memory.
class ranks {
 public:
  explicit ranks(int count)
      : size(count),
        shared_(static_cast<meeting*>(
            mmap(nullptr, sizeof(meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    pthread_barrierattr_t between_processes;
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared_->barrier, &between_processes, size);
    for (int other = 1; other < size && rank == 0; ++other) {
      if (fork() == 0) rank = other;
    }
    if (rank != 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    // NCCL lets ranks share a GPU if each claims a host of its own.
    setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
    require(medusa_set_ranks(rank, size, gather_bytes, this), "medusa_set_ranks");
  }

  template <typename Value>
  std::vector<Value> gather(const Value& own) {
    std::vector<Value> all(size);
    gather_bytes(this, &own, all.data(), sizeof own);
    return all;
  }

  int rank = 0;
  int size;

 private:
  struct meeting {
    pthread_barrier_t barrier;
    std::array<char, most_ranks * sizeof(ncclUniqueId)> bytes;
  };

  static int gather_bytes(void* context, const void* send, void* receive, std::size_t bytes) {
    const ranks& self = *static_cast<ranks*>(context);
    std::memcpy(&self.shared_->bytes.at(self.rank * bytes), send, bytes);
    pthread_barrier_wait(&self.shared_->barrier);
    std::memcpy(receive, self.shared_->bytes.data(), self.size * bytes);
    pthread_barrier_wait(&self.shared_->barrier);
    return 0;
  }

  meeting* shared_;
};

class engine {
 public:
  engine(ranks& all, const workload& work, bool uses_nccl)
      : all_(all), work_(work), uses_nccl_(uses_nccl), words_(work.graphs * words_per_token) {
    BENCH_CUDA(cuMemsetD32, ones_, 1, words_);
    medusa_mark_scratch(sums_, words_ * sizeof(unsigned));
    BENCH_CUDA(cuCtxSynchronize);
    ncclUniqueId id{};
    if (all.rank == 0) require(ncclGetUniqueId(&id), "ncclGetUniqueId");
    require(ncclCommInitRank(&communicator_, all.size, all.gather(id).front(), all.rank), "ncclCommInitRank");
  }

  // With `calls_alone`, the graph has nothing but its all-reduces.
  CUgraph capture_graph(int number, bool calls_alone = false) {
    const launches chain = calls_alone ? launches() : model_.launches_of(number);
    BENCH_CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_GLOBAL);
    for (std::size_t i = 0; i < static_cast<std::size_t>(work_.nodes_of(number)); ++i) {
      if (!calls_alone) launch(chain.nodes[i]);
      if (i % nodes_per_call == nodes_per_call - 1) all_reduce(number);
    }
    CUgraph graph = nullptr;
    BENCH_CUDA(cuStreamEndCapture, stream_, &graph);
    return graph;
  }

  // The least that NCCL asks of a restore: each distinct call once, and all calls under stream capture.
  void time_calls_alone() {
    all_.gather(0);
    const double processor_before = processor_seconds();
    report("calls", seconds_of([&] {
             for (int number = 0; number < work_.graphs; ++number) {
               warm_up(number);
               capture_graph(number, true);
             }
           }));
    report_processor_time_since(processor_before);
  }

  void start() {
    std::this_thread::sleep_for(weight_loading);
    all_.gather(0);
    const double began = now();
    const double processor_before = processor_seconds();
    int restored = 0;
    require(medusa_stage_begin("graphs", &restored), "medusa_stage_begin");
    for (int number = 0; restored == 0 && number < work_.graphs; ++number) {
      warm_up(number);
      CUgraph graph = capture_graph(number);
      require(medusa_put_graph(std::to_string(number).c_str(), graph, 0), "medusa_put_graph");
      BENCH_CUDA(cuGraphDestroy, graph);
    }
    require(medusa_stage_end(1), "medusa_stage_end");
    if (restored == 0) return;

    // The background thread would reach this graph last.
    CUgraphExec last = restored_graph(work_.graphs - 1);
    BENCH_CUDA(cuGraphLaunch, last, stream_);
    report("blocked", model_.first_allocation_seconds() + now() - began);
    for (int number = 0; number < work_.graphs; ++number) restored_graph(number);
    BENCH_CUDA(cuStreamSynchronize, stream_);
    report_processor_time_since(processor_before);
    check_result(last);
  }

  void report(const char* name, double value) const {
    if (all_.rank == 0) fmt::print("{} {}\n", name, value);
  }

 private:
  void report_processor_time_since(double before) {
    const std::vector<double> spent = all_.gather(processor_seconds() - before);
    report("processor_each", std::accumulate(spent.begin(), spent.end(), 0.0) / all_.size);
  }

  void launch(const CUDA_KERNEL_NODE_PARAMS& node) const {
    BENCH_CUDA(cuLaunchKernel, node.func, node.gridDimX, 1, 1, node.blockDimX, 1, 1, 0, stream_,
               node.kernelParams, nullptr);
  }

  // Each batch size has all-reduces of its own size.
  void all_reduce(int number) {
    if (!uses_nccl_) return;
    require(ncclAllReduce(reinterpret_cast<void*>(ones_), reinterpret_cast<void*>(sums_),
                          (number + 1) * words_per_token, ncclUint32, ncclSum, communicator_, stream_),
            "ncclAllReduce");
  }

  void warm_up(int number) {
    all_reduce(number);
    BENCH_CUDA(cuStreamSynchronize, stream_);
  }

  static CUgraphExec restored_graph(int number) {
    CUgraphExec exec = nullptr;
    require(medusa_get_graph(std::to_string(number).c_str(), &exec), "medusa_get_graph");
    return exec;
  }

  // A time counts only if the last graph computes what a captured one does.
  void check_result(CUgraphExec last) {
    unsigned sum = 0;
    BENCH_CUDA(cuMemcpyDtoH, &sum, sums_ + (words_ - 1) * sizeof sum, sizeof sum);
    CUgraphExec captured = nullptr;
    BENCH_CUDA(cuGraphInstantiateWithFlags, &captured, capture_graph(work_.graphs - 1), 0);
    if (model_.result_of(last, stream_) != model_.result_of(captured, stream_) ||
        (uses_nccl_ && sum != static_cast<unsigned>(all_.size)))
      fail("the graph computes something else than a captured one");
  }

  ranks& all_;
  workload work_;
  bool uses_nccl_;
  std::size_t words_;
  CUstream stream_ = open_gpu();
  model model_{work_};
  CUdeviceptr ones_ = allocate(words_ * sizeof(unsigned));
  CUdeviceptr sums_ = allocate(words_ * sizeof(unsigned));
  ncclComm_t communicator_ = nullptr;
};

void run(const std::vector<std::string>& words) {
  if (words.size() != 6 || (words[1] != "nccl" && words[1] != "plain" && words[1] != "calls"))
    fail("usage: bench_ranks_start nccl|plain|calls RANKS GRAPHS NODES TOPOLOGIES");
  const int size = std::stoi(words[2]);
  const workload work{std::stoi(words[3]), std::stoi(words[4]), std::stoi(words[5])};
  if (size < 1 || size > most_ranks) fail("RANKS must be from 1 to {}", most_ranks);
  if (work.topologies < 1 || work.topologies > std::min(work.graphs, work.nodes))
    fail("TOPOLOGIES must be at least 1, and at most GRAPHS and NODES");

  ranks all(size);
  engine own(all, work, words[1] != "plain");
  words[1] == "calls" ? own.time_calls_alone() : own.start();
  all.gather(0);
  for (int status = 0; all.rank == 0 && wait(&status) > 0;) {
    if (status != 0) fail("another rank has failed");
  }
  own.report("ended", now());
}

}  // namespace
}  // namespace medusa::bench

int main(int count, char** arguments) {
  return medusa::bench::program_main(count, arguments, medusa::bench::run);
}
