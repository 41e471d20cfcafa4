// Small kernels that the self-test and the driver contract tests share.
#pragma once

extern "C" {

__device__ unsigned counter = 5;
__device__ unsigned* counter_address = &counter;
__constant__ unsigned factor = 3;

__global__ void store(unsigned* word, unsigned value) { *word = value; }

__global__ void copy_word(unsigned* to, const unsigned* from) { *to = *from; }

// Appends a decimal digit, so that the result shows the order of the launches.
__global__ void append(unsigned* word, unsigned digit) { *word = *word * 10 + digit; }

__global__ void count(unsigned* result) { *result = ++*counter_address * factor; }

struct pair {
  unsigned char small;
  unsigned long long large;
};

// Its parameters have padding between them, and inside the struct.
__global__ void mixed(unsigned char first, unsigned* sum, unsigned short second, pair rest) {
  *sum = first + second + rest.small + static_cast<unsigned>(rest.large);
}

// Passes the value through the last word of its dynamic shared memory.
__global__ void use_shared(unsigned* word, unsigned bytes) {
  extern __shared__ unsigned shared[];
  volatile unsigned* last = shared + bytes / sizeof(unsigned) - 1;
  *last = bytes;
  *word = *last;
}
}
