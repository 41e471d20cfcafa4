// Kernels for tests of clusters, which need compute capability 9.0. Each appends the number of blocks in its
// cluster to a word, as a decimal digit.

__device__ void append_cluster_size(unsigned* word) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *word = *word * 10 + __clusterSizeInBlocks();
}

extern "C" {

__global__ void any_cluster(unsigned* word) { append_cluster_size(word); }
__global__ void __cluster_dims__(2, 1, 1) cluster_of_two(unsigned* word) { append_cluster_size(word); }
__global__ void __cluster_dims__(4, 1, 1) cluster_of_four(unsigned* word) { append_cluster_size(word); }
}
