// The smallest user of a stage. With "fork" it has a child that ends through exit() at each step.
#include <medusa/medusa.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

extern "C" const unsigned char contract_fatbin[];

#define REQUIRE(call) require(static_cast<int>(call), #call)

namespace {

void require(int status, const char* call) {
  if (status == 0) return;
  std::fprintf(stderr, "%s failed with %d %s\n", call, status, medusa_last_error());
  std::exit(1);
}

void run_child() {
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    std::exit(0);
  }
  int status = 1;
  waitpid(child, &status, 0);
  require(status, "the child");
}

CUgraphExec capture_graph(CUstream stream, CUdeviceptr word) {
  CUmodule module = nullptr;
  CUfunction store = nullptr;
  REQUIRE(cuModuleLoadData(&module, contract_fatbin));
  REQUIRE(cuModuleGetFunction(&store, module, "store"));
  unsigned value = 42;
  void* arguments[] = {&word, &value};
  CUgraph graph = nullptr;
  CUgraphExec exec = nullptr;
  REQUIRE(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  REQUIRE(cuLaunchKernel(store, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
  REQUIRE(cuStreamEndCapture(stream, &graph));
  REQUIRE(medusa_put_graph("store", graph, 0));
  REQUIRE(cuGraphInstantiate(&exec, graph, 0));
  return exec;
}

}  // namespace

int main(int count, char** /*arguments*/) {
  const auto maybe_fork = [&] {
    if (count > 1) run_child();
  };
  maybe_fork();
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUdeviceptr word = 0;
  REQUIRE(cuInit(0));
  REQUIRE(cuDevicePrimaryCtxRetain(&context, 0));
  REQUIRE(cuCtxSetCurrent(context));
  REQUIRE(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  REQUIRE(cuMemAlloc(&word, sizeof(unsigned)));
  REQUIRE(medusa_mark_scratch(word, sizeof(unsigned)));
  maybe_fork();

  int restored = 0;
  REQUIRE(medusa_stage_begin("graphs", &restored));
  maybe_fork();
  CUgraphExec exec = restored != 0 ? nullptr : capture_graph(stream, word);
  REQUIRE(medusa_stage_end(1));
  maybe_fork();
  if (restored != 0) REQUIRE(medusa_get_graph("store", &exec));

  unsigned value = 0;
  REQUIRE(cuGraphLaunch(exec, stream));
  REQUIRE(cuStreamSynchronize(stream));
  REQUIRE(cuMemcpyDtoH(&value, word, sizeof value));
  std::printf("%s, read %u\n", restored != 0 ? "restored" : "ran", value);
}
