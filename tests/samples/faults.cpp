// Preloaded in front of libmedusa.so, this makes one of its calls go wrong.
//
//   FAULT_GRAPH=KEY                  medusa_get_graph fails for KEY
//   FAULT_STAGE=NAME FAULT_CALL=N    the emulator fails the Nth driver call inside medusa_stage_begin
#define MEDUSA_BUILDING_LIBRARY
#include <medusa/emulator.h>
#include <medusa/medusa.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

bool chosen(const char* variable, const char* name) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::strcmp(value, name) == 0;
}

template <typename Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

medusa_status medusa_get_graph(const char* key, CUgraphExec* exec) {
  if (!chosen("FAULT_GRAPH", key)) return next<decltype(medusa_get_graph)>("medusa_get_graph")(key, exec);
  *exec = nullptr;
  return MEDUSA_FAILED;
}

medusa_status medusa_stage_begin(const char* name, int* restored) {
  auto* const begin = next<decltype(medusa_stage_begin)>("medusa_stage_begin");
  const char* call = std::getenv("FAULT_CALL");
  if (call == nullptr || !chosen("FAULT_STAGE", name)) return begin(name, restored);
  auto* const fail_call = next<decltype(medusa_emulator_fail_call)>("medusa_emulator_fail_call");
  fail_call(std::strtoull(call, nullptr, 10), CUDA_ERROR_OUT_OF_MEMORY);
  const medusa_status status = begin(name, restored);
  if (fail_call(0, 0) != 0) std::fputs("the fault happened\n", stderr);
  return status;
}
