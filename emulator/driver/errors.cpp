#include "emulator/driver/errors.hpp"

#include <unistd.h>

#include <cctype>
#include <map>

namespace medusa::emulator {
namespace {

struct named_status {
  CUresult status;
  const char* name;
};

#define STATUS(name) {CUDA_ERROR_##name, "CUDA_ERROR_" #name}
constexpr named_status statuses[] = {{CUDA_SUCCESS, "CUDA_SUCCESS"},
                                     STATUS(INVALID_VALUE),
                                     STATUS(OUT_OF_MEMORY),
                                     STATUS(NOT_INITIALIZED),
                                     STATUS(DEINITIALIZED),
                                     STATUS(PROFILER_DISABLED),
                                     STATUS(PROFILER_NOT_INITIALIZED),
                                     STATUS(PROFILER_ALREADY_STARTED),
                                     STATUS(PROFILER_ALREADY_STOPPED),
                                     STATUS(STUB_LIBRARY),
                                     STATUS(CALL_REQUIRES_NEWER_DRIVER),
                                     STATUS(DEVICE_UNAVAILABLE),
                                     STATUS(NO_DEVICE),
                                     STATUS(INVALID_DEVICE),
                                     STATUS(DEVICE_NOT_LICENSED),
                                     STATUS(INVALID_IMAGE),
                                     STATUS(INVALID_CONTEXT),
                                     STATUS(CONTEXT_ALREADY_CURRENT),
                                     STATUS(MAP_FAILED),
                                     STATUS(UNMAP_FAILED),
                                     STATUS(ARRAY_IS_MAPPED),
                                     STATUS(ALREADY_MAPPED),
                                     STATUS(NO_BINARY_FOR_GPU),
                                     STATUS(ALREADY_ACQUIRED),
                                     STATUS(NOT_MAPPED),
                                     STATUS(NOT_MAPPED_AS_ARRAY),
                                     STATUS(NOT_MAPPED_AS_POINTER),
                                     STATUS(ECC_UNCORRECTABLE),
                                     STATUS(UNSUPPORTED_LIMIT),
                                     STATUS(CONTEXT_ALREADY_IN_USE),
                                     STATUS(PEER_ACCESS_UNSUPPORTED),
                                     STATUS(INVALID_PTX),
                                     STATUS(INVALID_GRAPHICS_CONTEXT),
                                     STATUS(NVLINK_UNCORRECTABLE),
                                     STATUS(JIT_COMPILER_NOT_FOUND),
                                     STATUS(UNSUPPORTED_PTX_VERSION),
                                     STATUS(JIT_COMPILATION_DISABLED),
                                     STATUS(UNSUPPORTED_EXEC_AFFINITY),
                                     STATUS(UNSUPPORTED_DEVSIDE_SYNC),
                                     STATUS(CONTAINED),
                                     STATUS(INVALID_SOURCE),
                                     STATUS(FILE_NOT_FOUND),
                                     STATUS(SHARED_OBJECT_SYMBOL_NOT_FOUND),
                                     STATUS(SHARED_OBJECT_INIT_FAILED),
                                     STATUS(OPERATING_SYSTEM),
                                     STATUS(INVALID_HANDLE),
                                     STATUS(ILLEGAL_STATE),
                                     STATUS(LOSSY_QUERY),
                                     STATUS(NOT_FOUND),
                                     STATUS(NOT_READY),
                                     STATUS(ILLEGAL_ADDRESS),
                                     STATUS(LAUNCH_OUT_OF_RESOURCES),
                                     STATUS(LAUNCH_TIMEOUT),
                                     STATUS(LAUNCH_INCOMPATIBLE_TEXTURING),
                                     STATUS(PEER_ACCESS_ALREADY_ENABLED),
                                     STATUS(PEER_ACCESS_NOT_ENABLED),
                                     STATUS(PRIMARY_CONTEXT_ACTIVE),
                                     STATUS(CONTEXT_IS_DESTROYED),
                                     STATUS(ASSERT),
                                     STATUS(TOO_MANY_PEERS),
                                     STATUS(HOST_MEMORY_ALREADY_REGISTERED),
                                     STATUS(HOST_MEMORY_NOT_REGISTERED),
                                     STATUS(HARDWARE_STACK_ERROR),
                                     STATUS(ILLEGAL_INSTRUCTION),
                                     STATUS(MISALIGNED_ADDRESS),
                                     STATUS(INVALID_ADDRESS_SPACE),
                                     STATUS(INVALID_PC),
                                     STATUS(LAUNCH_FAILED),
                                     STATUS(COOPERATIVE_LAUNCH_TOO_LARGE),
                                     STATUS(TENSOR_MEMORY_LEAK),
                                     STATUS(NOT_PERMITTED),
                                     STATUS(NOT_SUPPORTED),
                                     STATUS(SYSTEM_NOT_READY),
                                     STATUS(SYSTEM_DRIVER_MISMATCH),
                                     STATUS(COMPAT_NOT_SUPPORTED_ON_DEVICE),
                                     STATUS(MPS_CONNECTION_FAILED),
                                     STATUS(MPS_RPC_FAILURE),
                                     STATUS(MPS_SERVER_NOT_READY),
                                     STATUS(MPS_MAX_CLIENTS_REACHED),
                                     STATUS(MPS_MAX_CONNECTIONS_REACHED),
                                     STATUS(MPS_CLIENT_TERMINATED),
                                     STATUS(CDP_NOT_SUPPORTED),
                                     STATUS(CDP_VERSION_MISMATCH),
                                     STATUS(STREAM_CAPTURE_UNSUPPORTED),
                                     STATUS(STREAM_CAPTURE_INVALIDATED),
                                     STATUS(STREAM_CAPTURE_MERGE),
                                     STATUS(STREAM_CAPTURE_UNMATCHED),
                                     STATUS(STREAM_CAPTURE_UNJOINED),
                                     STATUS(STREAM_CAPTURE_ISOLATION),
                                     STATUS(STREAM_CAPTURE_IMPLICIT),
                                     STATUS(CAPTURED_EVENT),
                                     STATUS(STREAM_CAPTURE_WRONG_THREAD),
                                     STATUS(TIMEOUT),
                                     STATUS(GRAPH_EXEC_UPDATE_FAILURE),
                                     STATUS(EXTERNAL_DEVICE),
                                     STATUS(INVALID_CLUSTER_SIZE),
                                     STATUS(FUNCTION_NOT_LOADED),
                                     STATUS(INVALID_RESOURCE_TYPE),
                                     STATUS(INVALID_RESOURCE_CONFIGURATION),
                                     STATUS(KEY_ROTATION),
                                     STATUS(UNKNOWN)};
#undef STATUS

// CUDA_ERROR_OUT_OF_MEMORY is "out of memory".
std::string describe(const named_status& entry) {
  if (entry.status == CUDA_SUCCESS) return "no error";
  std::string words(entry.name + std::string_view("CUDA_ERROR_").size());
  for (char& letter : words) letter = letter == '_' ? ' ' : static_cast<char>(std::tolower(letter));
  return words;
}

}  // namespace

void report(std::string_view message) {
  const std::string line = "medusa emulator: " + std::string(message) + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

void fail(CUresult status, const char* reason) { throw failure(status, reason); }

void fail_aloud(CUresult status, const std::string& reason) {
  report(reason);
  throw failure(status, reason);
}

void not_emulated(const char* feature) {
  fail_aloud(CUDA_ERROR_NOT_SUPPORTED, std::string("not emulated: ") + feature);
}

const char* status_name(CUresult status) {
  for (const named_status& entry : statuses) {
    if (entry.status == status) return entry.name;
  }
  return nullptr;
}

namespace api {

void get_error_name(CUresult status, const char** name) {
  given(name) = status_name(status);
  require(*name != nullptr, "no such status");
}

void get_error_string(CUresult status, const char** text) {
  static const auto* const descriptions = [] {
    auto* all = new std::map<CUresult, std::string>;
    for (const named_status& entry : statuses) all->emplace(entry.status, describe(entry));
    return all;
  }();
  const auto found = descriptions->find(status);
  given(text) = found == descriptions->end() ? nullptr : found->second.c_str();
  require(*text != nullptr, "no such status");
}

}  // namespace api
}  // namespace medusa::emulator
