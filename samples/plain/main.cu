// A CUDA program that knows nothing of Medusa. It captures a graph for each batch size of a small
// network, updates one of them, and prints what each computes.
//
//     nvcc -cudart shared -arch=compute_80 main.cu -o plain && ./plain [BATCH_SIZES]

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(call) check(call, #call)

namespace {

constexpr int width = 32;
constexpr int layers = 8;
constexpr int largest_batch = 64;

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "error: %s failed: %s\n", call, cudaGetErrorString(status));
  std::exit(1);
}

}  // namespace

// Integers, so that every GPU computes the same.
__global__ void embed(unsigned* rows, unsigned seed) {
  rows[blockIdx.x * width + threadIdx.x] = seed + blockIdx.x * 131 + threadIdx.x;
}

__global__ void multiply(unsigned* out, const unsigned* in, const unsigned* weights) {
  unsigned sum = 0;
  for (int i = 0; i < width; ++i) sum += in[blockIdx.x * width + i] * weights[i * width + threadIdx.x];
  out[blockIdx.x * width + threadIdx.x] = sum;
}

__global__ void activate(unsigned* out, const unsigned* in) {
  const unsigned value = in[blockIdx.x * width + threadIdx.x];
  out[blockIdx.x * width + threadIdx.x] = value ^ value >> 13;
}

__global__ void add_up(unsigned* total, const unsigned* rows) {
  atomicAdd(total, rows[blockIdx.x * width + threadIdx.x]);
}

namespace {

class network {
 public:
  network() {
    CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&weights_, layers * width * width * sizeof(unsigned)));
    CHECK(cudaMalloc(&rows_, largest_batch * width * sizeof(unsigned)));
    CHECK(cudaMalloc(&products_, largest_batch * width * sizeof(unsigned)));
    CHECK(cudaMalloc(&total_, sizeof(unsigned)));
    CHECK(cudaMallocHost(&result_, sizeof(unsigned)));
    std::vector<unsigned> weights(layers * width * width);
    for (unsigned i = 0; i < weights.size(); ++i) weights[i] = i * 2654435761U >> 7;
    CHECK(cudaMemcpyAsync(weights_, weights.data(), weights.size() * sizeof(unsigned), cudaMemcpyHostToDevice,
                          stream_));
    CHECK(cudaStreamSynchronize(stream_));
  }

  cudaGraph_t capture(int batch) const {
    CHECK(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    embed<<<batch, width, 0, stream_>>>(rows_, 1);
    for (int layer = 0; layer < layers; ++layer) {
      multiply<<<batch, width, 0, stream_>>>(products_, rows_, weights_ + layer * width * width);
      activate<<<batch, width, 0, stream_>>>(rows_, products_);
    }
    CHECK(cudaMemsetAsync(total_, 0, sizeof(unsigned), stream_));
    add_up<<<batch, width, 0, stream_>>>(total_, rows_);
    CHECK(cudaMemcpyAsync(result_, total_, sizeof(unsigned), cudaMemcpyDeviceToHost, stream_));
    cudaGraph_t graph = nullptr;
    CHECK(cudaStreamEndCapture(stream_, &graph));
    return graph;
  }

  // The graph's only root is its `embed`.
  void set_seed(cudaGraphExec_t exec, cudaGraph_t graph, unsigned seed) {
    cudaGraphNode_t root = nullptr;
    std::size_t count = 1;
    CHECK(cudaGraphGetRootNodes(graph, &root, &count));
    cudaKernelNodeParams launch{};
    CHECK(cudaGraphKernelNodeGetParams(root, &launch));
    void* arguments[] = {&rows_, &seed};
    launch.kernelParams = arguments;
    CHECK(cudaGraphExecKernelNodeSetParams(exec, root, &launch));
  }

  unsigned run(cudaGraphExec_t exec) const {
    CHECK(cudaGraphLaunch(exec, stream_));
    CHECK(cudaStreamSynchronize(stream_));
    return *result_;
  }

 private:
  cudaStream_t stream_ = nullptr;
  unsigned* weights_ = nullptr;
  unsigned* rows_ = nullptr;
  unsigned* products_ = nullptr;
  unsigned* total_ = nullptr;
  unsigned* result_ = nullptr;
};

}  // namespace

int main(int count, char** arguments) {
  char* end = nullptr;
  const long batch_sizes = count > 1 ? std::strtol(arguments[1], &end, 10) : 8;
  if (count > 2 || (end != nullptr && *end != 0) || batch_sizes < 1 || batch_sizes > largest_batch) {
    std::fprintf(stderr, "usage: %s [BATCH_SIZES], a number from 1 to %d\n", arguments[0], largest_batch);
    return 2;
  }

  network model;
  for (int batch = 1; batch <= batch_sizes; ++batch) {
    cudaGraph_t graph = model.capture(batch);
    cudaGraphExec_t exec = nullptr;
    CHECK(cudaGraphInstantiate(&exec, graph));
    const unsigned first = model.run(exec);
    model.set_seed(exec, graph, 2);
    std::printf("batch %d: %08x, and with another seed %08x\n", batch, first, model.run(exec));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaGraphExecDestroy(exec));
  }
  return 0;
}
