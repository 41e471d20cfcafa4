// A shared library that holds kernels, as cuBLAS does.

extern "C" const unsigned char IMAGE[];

extern "C" __attribute__((visibility("default"))) const void* plugin_image() { return IMAGE; }
