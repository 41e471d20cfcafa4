// Makes a graph in a stage, launches it, and prints what it wrote.
#include <medusa/medusa.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call) must((int)(call), #call)

static void must(int status, const char* call) {
  if (status == 0) return;
  fprintf(stderr, "%s failed with %d %s\n", call, status, medusa_last_error());
  exit(1);
}

int main(void) {
  CUcontext context = NULL;
  CUstream stream = NULL;
  CUdeviceptr word = 0;
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  MUST(cuMemAlloc(&word, sizeof(unsigned)));

  int restored = 0;
  CUgraphExec exec = NULL;
  MUST(medusa_stage_begin("graphs", &restored));
  if (restored) {
    MUST(medusa_get_graph("fill", &exec));
  } else {
    CUgraph graph = NULL;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuMemsetD32Async(word, 1234, 1, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(medusa_put_graph("fill", graph, 0));
    MUST(cuGraphInstantiate(&exec, graph, 0));
  }
  MUST(medusa_stage_end(1));

  unsigned value = 0;
  MUST(cuGraphLaunch(exec, stream));
  MUST(cuStreamSynchronize(stream));
  MUST(cuMemcpyDtoH(&value, word, sizeof value));
  printf("%s %u\n", restored ? "restored" : "ran", value);
  return 0;
}
