// The least program that Medusa can speed up: one stage, with one graph that fills a buffer and adds to it.
// ADDEND changes an argument without telling Medusa, and EXTRA_BYTES makes an allocation that moves the
// others. With SERVE it waits after it is ready, as a server does.
#include <medusa/medusa.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr const char* kernel_text = R"(
.version 8.0
.target sm_80
.address_size 64
.visible .entry add(.param .u64 data, .param .u32 addend) {
  .reg .b32 %r<3>;
  .reg .b64 %rd<2>;
  ld.param.u64 %rd0, [data];
  ld.param.u32 %r0, [addend];
  cvta.to.global.u64 %rd1, %rd0;
  ld.global.u32 %r1, [%rd1];
  add.s32 %r2, %r1, %r0;
  st.global.u32 [%rd1], %r2;
  ret;
}
)";

void check(int status, const char* call) {
  if (status == 0) return;
  std::fprintf(stderr, "%s failed with %d %s\n", call, status, medusa_last_error());
  std::exit(3);
}
#define CHECK(call) check(call, #call)

unsigned setting(const char* name, unsigned otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : static_cast<unsigned>(std::strtoul(text, nullptr, 10));
}

CUgraphExec capture_graph(CUstream stream, CUdeviceptr data) {
  CUmodule module = nullptr;
  CUfunction add = nullptr;
  CHECK(cuModuleLoadData(&module, kernel_text));
  CHECK(cuModuleGetFunction(&add, module, "add"));
  unsigned addend = setting("ADDEND", 2);
  std::array<void*, 2> arguments{&data, &addend};
  CUgraph graph = nullptr;
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  CHECK(cuMemsetD32Async(data, 40, 1, stream));
  CHECK(cuLaunchKernel(add, 1, 1, 1, 1, 1, 1, 0, stream, arguments.data(), nullptr));
  CHECK(cuStreamEndCapture(stream, &graph));
  CHECK(medusa_put_graph("add", graph, 0));
  CUgraphExec exec = nullptr;
  CHECK(cuGraphInstantiate(&exec, graph, 0));
  CHECK(cuGraphDestroy(graph));
  return exec;
}

}  // namespace

int main(int count, char** arguments) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  // The first argument is the model, and the others shape nothing.
  if (setting("NO_CONFIG", 0) == 0) CHECK(medusa_set_config("model", count > 1 ? arguments[1] : "tiny"));
  CUdeviceptr data = 0;
  if (const unsigned extra = setting("EXTRA_BYTES", 0)) CHECK(cuMemAlloc(&data, extra));
  CHECK(cuMemAlloc(&data, 256));
  CHECK(cuMemsetD8(data, 0, 256));
  CHECK(cuCtxSynchronize());

  int restored = 0;
  CUgraphExec exec = nullptr;
  CHECK(medusa_stage_begin("graphs", &restored));
  if (restored == 0) exec = capture_graph(stream, data);
  CHECK(medusa_stage_end(1));
  if (restored != 0) CHECK(medusa_get_graph("add", &exec));

  unsigned result = 0;
  CHECK(cuGraphLaunch(exec, stream));
  CHECK(cuStreamSynchronize(stream));
  CHECK(cuMemcpyDtoH(&result, data, sizeof result));
  std::printf("%s %u at %llx\n", restored != 0 ? "restored" : "captured", result, data);
  std::fflush(stdout);
  CHECK(medusa_ready());
  while (setting("SERVE", 0) != 0) pause();
  return 0;
}
