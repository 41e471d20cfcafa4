// gemm_program DIVISOR WORKSPACE_BYTES
//
// Captures cuBLAS GEMMs through the CUDA runtime in a stage, replays them, and checks every product.
// The divisor shrinks the matrices. With 0 bytes, cuBLAS finds its own workspace.
// The inputs are small integers, so each product is exact in whatever order cuBLAS adds.
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <medusa/medusa.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define REQUIRE(call) require(static_cast<int>(call), #call)
#define CUBLAS(name) reinterpret_cast<Type_##name>(find_in_cublas(#name))

namespace {

using Type_cublasCreate_v2 = decltype(&cublasCreate_v2);
using Type_cublasSetStream_v2 = decltype(&cublasSetStream_v2);
using Type_cublasSetWorkspace_v2 = decltype(&cublasSetWorkspace_v2);
// The header overloads this one.
using Type_cublasGemmEx = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                             int, const void*, const void*, cudaDataType, int, const void*,
                                             cudaDataType, int, const void*, void*, cudaDataType, int,
                                             cublasComputeType_t, cublasGemmAlgo_t);

void require(int status, const char* call) {
  if (status == 0) return;
  std::fprintf(stderr, "%s failed with %d %s\n", call, status, medusa_last_error());
  std::exit(1);
}

// cuBLAS is too large for the GPU bundle, so the machine's own is used.
void* find_in_cublas(const char* name) {
  static void* library = dlopen("libcublas.so.13", RTLD_NOW);
  if (library == nullptr) library = dlopen("libcublas.so.12", RTLD_NOW);
  void* const found = library != nullptr ? dlsym(library, name) : nullptr;
  if (found != nullptr) return found;
  std::fprintf(stderr, "no cuBLAS: %s\n", dlerror());
  std::exit(77);
}

// outputs x tokens = (inputs x outputs)^T (inputs x tokens), as in a model's linear layer.
struct product {
  cudaDataType type;
  int outputs;
  int tokens;
  int inputs;
  void* weights = nullptr;
  void* activations = nullptr;
  void* result = nullptr;
};

__host__ __device__ int element(unsigned index, unsigned seed) {
  return static_cast<int>(((index + seed) * 2654435761U >> 16) % 5) - 2;
}

__global__ void fill(void* matrix, cudaDataType type, unsigned count, const unsigned* seed) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const auto value = static_cast<float>(element(index, *seed));
  if (type == CUDA_R_32F) static_cast<float*>(matrix)[index] = value;
  if (type == CUDA_R_16F) static_cast<__half*>(matrix)[index] = __float2half(value);
  if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(matrix)[index] = __float2bfloat16(value);
}

void* allocate_scratch(std::size_t bytes) {
  void* buffer = nullptr;
  REQUIRE(cudaMalloc(&buffer, bytes));
  REQUIRE(medusa_mark_scratch(reinterpret_cast<CUdeviceptr>(buffer), bytes));
  return buffer;
}

void enqueue(const product& next, const unsigned* seeds, cublasHandle_t cublas, cudaStream_t stream) {
  const unsigned weights = next.inputs * next.outputs;
  const unsigned activations = next.inputs * next.tokens;
  fill<<<(weights + 255) / 256, 256, 0, stream>>>(next.weights, next.type, weights, seeds);
  fill<<<(activations + 255) / 256, 256, 0, stream>>>(next.activations, next.type, activations, seeds + 1);
  REQUIRE(cudaGetLastError());
  const float one = 1;
  const float zero = 0;
  REQUIRE(CUBLAS(cublasGemmEx)(cublas, CUBLAS_OP_T, CUBLAS_OP_N, next.outputs, next.tokens, next.inputs, &one,
                               next.weights, next.type, next.inputs, next.activations, next.type, next.inputs,
                               &zero, next.result, CUDA_R_32F, next.outputs, CUBLAS_COMPUTE_32F,
                               CUBLAS_GEMM_DEFAULT));
}

cudaGraphExec_t warm_up_and_capture(const std::vector<product>& products, const unsigned* seeds,
                                    cublasHandle_t cublas, cudaStream_t stream) {
  for (const product& next : products) enqueue(next, seeds, cublas, stream);
  REQUIRE(cudaStreamSynchronize(stream));
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t exec = nullptr;
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (const product& next : products) enqueue(next, seeds, cublas, stream);
  REQUIRE(cudaStreamEndCapture(stream, &graph));
  REQUIRE(medusa_put_graph("gemms", graph, 0));
  REQUIRE(cudaGraphInstantiate(&exec, graph, 0));
  REQUIRE(cudaGraphDestroy(graph));
  return exec;
}

std::vector<short> host_matrix(unsigned count, unsigned seed) {
  std::vector<short> matrix(count);
  for (unsigned index = 0; index < count; ++index) matrix[index] = static_cast<short>(element(index, seed));
  return matrix;
}

bool is_right(const product& next, const unsigned (&seeds)[2]) {
  std::vector<float> result(static_cast<std::size_t>(next.outputs) * next.tokens);
  REQUIRE(cudaMemcpy(result.data(), next.result, result.size() * sizeof(float), cudaMemcpyDeviceToHost));
  const std::vector<short> weights = host_matrix(next.inputs * next.outputs, seeds[0]);
  const std::vector<short> activations = host_matrix(next.inputs * next.tokens, seeds[1]);
  for (int token = 0; token < next.tokens; ++token) {
    for (int output = 0; output < next.outputs; ++output) {
      int sum = 0;
      for (int input = 0; input < next.inputs; ++input) {
        sum += weights[output * next.inputs + input] * activations[token * next.inputs + input];
      }
      if (result[token * next.outputs + output] != static_cast<float>(sum)) return false;
    }
  }
  return true;
}

}  // namespace

int main(int count, char** arguments) {
  REQUIRE(count != 3);
  const int divisor = std::atoi(arguments[1]);
  const std::size_t workspace_bytes = std::atoll(arguments[2]);
  // These shapes lead cuBLAS to different kernels: matrix-vector, split along the sum, and tiled.
  std::vector<product> products;
  for (const cudaDataType type : {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF}) {
    products.push_back({type, 1024 / divisor, 1, 1024 / divisor});
    products.push_back({type, 256 / divisor, 8, 8192 / divisor});
    products.push_back({type, 1024 / divisor, 256 / divisor, 512 / divisor});
  }
  cublasHandle_t cublas = nullptr;
  cudaStream_t stream = nullptr;
  REQUIRE(CUBLAS(cublasCreate_v2)(&cublas));
  REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  REQUIRE(CUBLAS(cublasSetStream_v2)(cublas, stream));
  if (workspace_bytes != 0) {
    REQUIRE(CUBLAS(cublasSetWorkspace_v2)(cublas, allocate_scratch(workspace_bytes), workspace_bytes));
  }
  auto* device_seeds = static_cast<unsigned*>(allocate_scratch(2 * sizeof(unsigned)));
  for (product& next : products) {
    next.weights = allocate_scratch(sizeof(float) * next.inputs * next.outputs);
    next.activations = allocate_scratch(sizeof(float) * next.inputs * next.tokens);
    next.result = allocate_scratch(sizeof(float) * next.outputs * next.tokens);
  }

  int restored = 0;
  REQUIRE(medusa_stage_begin("gemms", &restored));
  cudaGraphExec_t exec =
      restored != 0 ? nullptr : warm_up_and_capture(products, device_seeds, cublas, stream);
  REQUIRE(medusa_stage_end(1));
  if (restored != 0) REQUIRE(medusa_get_graph("gemms", &exec));

  // New inputs for each replay, so that no earlier result can pass for this one.
  int right = 0;
  for (const unsigned round : {1, 2}) {
    const unsigned seeds[2] = {round * 1000, round * 77777};
    REQUIRE(cudaMemcpyAsync(device_seeds, seeds, sizeof seeds, cudaMemcpyHostToDevice, stream));
    REQUIRE(cudaGraphLaunch(exec, stream));
    REQUIRE(cudaStreamSynchronize(stream));
    for (const product& next : products) right += is_right(next, seeds) ? 1 : 0;
  }
  std::printf("%s, %d of %zu products are right\n", restored != 0 ? "restored" : "ran", right,
              2 * products.size());
}
