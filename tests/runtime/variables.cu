// One variable of each kind, for image_test.cpp.

__device__ int initialised = 5;
__device__ float zeroed[4096];
__device__ int* pointer = &initialised;
__constant__ int constant[2] = {1, 2};
__managed__ int managed;

extern "C" __global__ void use_all(int* __restrict__ result, int index) {
  __shared__ int tile[8192];
  tile[threadIdx.x] = *pointer + constant[index] + managed;
  __syncthreads();
  zeroed[index] += 1;
  *result = tile[index];
}
