/* The three functions of PyTorch 2.11's stable interface that vLLM's kernels need and 2.10 lacks. */
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

/* Their places in c10::ScalarType. */
int32_t torch_dtype_float8_e8m0fnu(void) { return 44; }
int32_t torch_dtype_float4_e2m1fn_x2(void) { return 45; }

typedef int32_t (*from_blob)(void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t, int32_t,
                             int32_t, void**, int32_t, const uint8_t*, int64_t);

/* 2.10 takes no deleter, so it is called at once. vLLM's only drops a reference to a pinned tensor, which
 * the owner of the view also holds. */
int32_t torch_from_blob(void* data, int64_t dimensions, const int64_t* sizes, const int64_t* strides,
                        int64_t offset, int32_t type, int32_t device_type, int32_t device, void** tensor,
                        int32_t layout, const uint8_t* metadata, int64_t metadata_size,
                        void (*deleter)(void*, void*), void* context) {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  from_blob create = NULL;
  if (torch != NULL) *(void**)&create = dlsym(torch, "aoti_torch_create_tensor_from_blob_v2");
  if (create == NULL) return 1;
  const int32_t status = create(data, dimensions, sizes, strides, offset, type, device_type, device, tensor,
                                layout, metadata, metadata_size);
  if (status == 0 && deleter != NULL) deleter(data, context);
  return status;
}
