// A shared library that holds kernels, as cuBLAS does.

#include <cstdlib>

extern "C" const unsigned char IMAGE[];

// It runs under the loader's lock.
__attribute__((constructor)) static void call_the_test() {
  const char* function = std::getenv("MEDUSA_TEST_CONSTRUCTOR");
  if (function != nullptr) reinterpret_cast<void (*)()>(std::strtoull(function, nullptr, 10))();
}

extern "C" __attribute__((visibility("default"))) const void* plugin_image() { return IMAGE; }
