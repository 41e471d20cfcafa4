/* What tests can ask of the emulator. Look these up with dlsym on libcuda.so.1: NVIDIA's driver
 * does not have them. docs/emulator.md lists the MEDUSA_EMULATOR_* variables. */
#ifndef MEDUSA_EMULATOR_H
#define MEDUSA_EMULATOR_H

#ifdef __cplusplus
extern "C" {
#endif

/* How often a function was called, by its name without _vN, _ptds or _ptsz. "*" counts all calls. */
unsigned long long medusa_emulator_call_count(const char* function);

/* Makes the Nth call from now, on any thread, fail with `error` and do nothing. 1 is the next
 * call, and 0 cancels. Returns whether the failure asked for before this one has happened. */
int medusa_emulator_fail_call(unsigned long long nth, int error);

/* How many of these exist now: "bytes" (of device memory), "allocations", "reservations", "handles",
 * "mappings", "host_registrations", "modules", "libraries", "streams", "events", "graphs", "execs". */
unsigned long long medusa_emulator_live_count(const char* kind);

/* This process's bytes on a device, which is numbered as if CUDA_VISIBLE_DEVICES were not set. */
unsigned long long medusa_emulator_used_bytes(int index);

/* The CUfunc_cache that a CUfunction prefers, or a CUkernel on device 0. -1 for any other handle. */
int medusa_emulator_cache_config(void* function_or_kernel);

#ifdef __cplusplus
}
#endif

#endif /* MEDUSA_EMULATOR_H */
