/* Stands before NVIDIA's NVRTC, and adds -lineinfo to each compilation. The machine code then holds its
 * PTX, which is what the emulator runs. All other functions are found in NVIDIA's library. */

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { out_of_memory = 1, invalid_input = 3, internal_error = 11 };

__attribute__((visibility("default"))) int nvrtcCompileProgram(void* program, int count,
                                                               const char* const* options) {
  int (*compile)(void*, int, const char* const*) = dlsym(RTLD_NEXT, "nvrtcCompileProgram");
  if (compile == NULL) return internal_error;
  if (count < 0 || (count > 0 && options == NULL)) return invalid_input;
  const char** all = (const char**)calloc(count + 1, sizeof *all);
  if (all == NULL) return out_of_memory;
  int kept = 0;
  all[kept++] = "-lineinfo";
  for (int at = 0; at < count; ++at) {
    if (strcmp(options[at], "-lineinfo") != 0 && strcmp(options[at], "--generate-line-info") != 0)
      all[kept++] = options[at];
  }
  const int result = compile(program, kept, all);
  free((void*)all);
  return result;
}
