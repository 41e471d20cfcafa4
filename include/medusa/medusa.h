/* Medusa's C API. docs/integration.md explains how to use it.
 *
 * A stage is a named part of start-up that a later start may skip. `medusa capture` records what each stage
 * leaves behind, and `medusa run` restores that. A miss means that a stage cannot be restored in this start,
 * so the program runs it as usual.
 *
 * There is nothing to link: each call looks for the preloaded libmedusa.so at run time. Without it
 * the calls do nothing, `restored` is 0 and the get calls return MEDUSA_NOT_FOUND. */
#ifndef MEDUSA_MEDUSA_H
#define MEDUSA_MEDUSA_H

#include <cuda.h>
#include <dlfcn.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum medusa_status {
  MEDUSA_OK = 0,
  MEDUSA_NOT_FOUND = 1,        /* the key was not restored */
  MEDUSA_INVALID_ARGUMENT = 2, /* a null pointer, an empty name, a repeated key */
  MEDUSA_INVALID_STATE = 3,    /* a call out of order, such as a stage inside a stage */
  MEDUSA_FAILED = 4            /* the driver or the system refused; the program can carry on */
} medusa_status;

/* Gathers `bytes_per_rank` bytes from every rank into `receive`, in rank order. Returns 0 on success. */
typedef int (*medusa_allgather_fn)(void* context, const void* send, void* receive, size_t bytes_per_rank);

typedef enum medusa_mode {
  MEDUSA_MODE_NORMAL = 0,  /* no further stage will be saved or restored */
  MEDUSA_MODE_RECORD = 1,  /* a recording start of `medusa capture`, or that of `medusa verify` */
  MEDUSA_MODE_RESTORE = 2, /* the next stage may restore */
  MEDUSA_MODE_CHECK = 3    /* the next stage may restore, and `medusa capture` is checking the result */
} medusa_mode;

typedef enum medusa_outcome {
  MEDUSA_OUTCOME_NONE = 0, /* no stage has ended, or there is no Medusa */
  MEDUSA_OUTCOME_SAVED = 1,
  MEDUSA_OUTCOME_RESTORED = 2,
  MEDUSA_OUTCOME_ALWAYS_RUNS = 3, /* it could not be saved; later stages can still restore */
  MEDUSA_OUTCOME_MISS = 4         /* something differs from the capture; all later stages run too */
} medusa_outcome;

typedef enum medusa_memory_list {
  /* One byte at each address that the stage's graphs point to, and the ranges that it copied or filled. */
  MEDUSA_MEMORY_USED = 0,
  /* The stage's live allocations and address reservations. */
  MEDUSA_MEMORY_ALLOCATED = 1
} medusa_memory_list;

typedef enum medusa_answer_type {
  MEDUSA_ANSWER_BYTES = 0,   /* must be equal */
  MEDUSA_ANSWER_FLOAT32 = 1, /* numbers, which may differ by a little if normal starts do */
  MEDUSA_ANSWER_FLOAT64 = 2
} medusa_answer_type;

enum { MEDUSA_ANSWER_EAGER = 1 /* the answer ran the program's paths that use no graph */ };

typedef struct medusa_range {
  CUdeviceptr address;
  size_t bytes;
} medusa_range;

#ifdef MEDUSA_BUILDING_LIBRARY
#define MEDUSA_API __attribute__((visibility("default")))
#else
#define MEDUSA_API static inline
#endif

/* Declares a host value on which the work of later stages depends. Those stages restore only if it is the
 * same as at capture. A program that sets none gets its command-line arguments as its config. */
MEDUSA_API medusa_status medusa_set_config(const char* key, const char* value);

/* Names a buffer. Later stages restore only if the name covers the same addresses as at capture. */
MEDUSA_API medusa_status medusa_name_buffer(const char* name, CUdeviceptr address, size_t bytes);

/* Names an event that graphs record or wait for and that the program also uses outside them.
 * Call it before the stage, at every start: restored graphs then use this event. */
MEDUSA_API medusa_status medusa_bind_event(const char* name, CUevent event);

/* Call before the first allocation. The default is rank 0 of 1. With several ranks,
 * every rank must call medusa_stage_begin, which calls `allgather` on the caller's thread. */
MEDUSA_API medusa_status medusa_set_ranks(int rank, int world_size, medusa_allgather_fn allgather,
                                          void* context);

/* Opens a stage on this thread. When *restored is 1, skip the stage's work. Stages do not nest. */
MEDUSA_API medusa_status medusa_stage_begin(const char* name, int* restored);

/* Says that nothing reads these bytes before writing them, so their contents need no saving. */
MEDUSA_API medusa_status medusa_mark_scratch(CUdeviceptr address, size_t bytes);

/* Saves a graph as it is now. The program keeps the graph, and may destroy it afterwards. */
MEDUSA_API medusa_status medusa_put_graph(const char* key, CUgraph graph,
                                          unsigned long long instantiate_flags);
MEDUSA_API medusa_status medusa_put_value(const char* key, const void* data, size_t bytes);

/* Closes this thread's stage, restored or not. `succeeded` = 0 discards what it put. */
MEDUSA_API medusa_status medusa_stage_end(int succeeded);

/* Returns a restored graph, and builds it first if the background thread has not yet done so. Medusa owns it.
 * It stays valid until its context, or an NCCL communicator that it uses, is destroyed. */
MEDUSA_API medusa_status medusa_get_graph(const char* key, CUgraphExec* exec);

/* Launches a restored graph into `stream`, like medusa_get_graph followed by cuGraphLaunch. If the driver
 * refuses to build the graph, this issues its nodes one by one, which computes the same more slowly. A null
 * stream is the legacy default stream of the graph's context. */
MEDUSA_API medusa_status medusa_launch_graph(const char* key, CUstream stream);

/* Returns a restored value. Medusa owns the bytes, which stay valid until the process ends. */
MEDUSA_API medusa_status medusa_get_value(const char* key, const void** data, size_t* bytes);

/* A copy of the graph that medusa_get_graph instantiates, to examine or to embed in another graph.
 * The program owns it, and destroys it with cuGraphDestroy. Graphs with NCCL calls have no copies. */
MEDUSA_API medusa_status medusa_copy_graph(const char* key, CUgraph* graph);

/* Start-up is over. `medusa capture` stops the program once every rank has called this. */
MEDUSA_API medusa_status medusa_ready(void);

/* Why the last failed call on this thread failed. Never null. */
MEDUSA_API const char* medusa_last_error(void);

/* ---- For an engine with a caching allocator, such as PyTorch. Medusa sees only the driver's allocations,
 * so the engine has to check the blocks that it cuts from them. */

/* Tells what kind of start this is. */
MEDUSA_API medusa_status medusa_get_mode(medusa_mode* mode);
/* Gives the outcome of the stage that ended last. While recording, other ranks may have another. */
MEDUSA_API medusa_status medusa_get_outcome(medusa_outcome* outcome);

/* Takes back medusa_mark_scratch, for bytes that are put to another use. */
MEDUSA_API medusa_status medusa_unmark_scratch(CUdeviceptr address, size_t bytes);

/* Lists memory of the stage that this thread is recording; the list is empty in any other start, or once
 * the stage is known to always run. It is sorted, and valid until the next such call or the stage's end. */
MEDUSA_API medusa_status medusa_list_memory(medusa_memory_list which, const medusa_range** ranges,
                                            size_t* count);

/* Call in a stage, to keep it from being saved. `reason` completes the sentence "it always runs: ". */
MEDUSA_API medusa_status medusa_always_run(const char* reason);

/* Saves a condition: a value that a later start can read before the stage begins, to decide whether it may
 * restore. Unlike other values it is not searched for pointers, and a stage that runs again need not put it
 * again. */
MEDUSA_API medusa_status medusa_put_condition(const char* key, const void* data, size_t bytes);
/* Call outside stages, with a context current. Returns a condition or value of the next stage, or of the last
 * stage that was recorded. The bytes are as they were put, and stay in memory until the next such call. */
MEDUSA_API medusa_status medusa_get_condition(const char* key, const void** data, size_t* bytes);
/* Call outside stages. Makes the next stage a miss if it would have restored. `reason` says what differs. */
MEDUSA_API medusa_status medusa_fail_condition(const char* reason);

/* Call outside stages, when a host value that a condition compares differs from the capture's. A value that
 * already differs in capture's checking start is noise, such as a random name. The archive then keeps `name`,
 * and *is_noise is 1 in that start and in later ones. Do not ask about a difference that a skipped stage
 * could have caused. */
MEDUSA_API medusa_status medusa_is_noise(const char* name, int* is_noise);
/* While `enabled` is not 0, cuEventQuery on this thread waits until the event has completed. A caching
 * allocator asks that way whether it can reuse a block, so its addresses then do not depend on timing. */
MEDUSA_API medusa_status medusa_wait_in_event_queries(int enabled);

/* Call in a stage, to replace Medusa's own measurement in the capture's summary and in the report. While
 * recording, give the time of the work without the engine's checks. When restored, include those checks. */
MEDUSA_API medusa_status medusa_set_stage_time(unsigned long long microseconds);

/* ---- Evidence. `medusa capture` compares a normal start with a restored one: see docs/evidence.md. */

/* Call on every rank after the last stage that does work, and before any request. *wanted is 1 only in a
 * start that capture compares. Its memory is then examined, and the program should run fixed requests that
 * reach every graph and the eager paths, put their answers, and call medusa_ready. */
MEDUSA_API medusa_status medusa_begin_answers(int* wanted);
/* Gives capture a result to compare. Call it outside stages and before medusa_ready. Keys are unique in a
 * rank. The answer counts for the graphs that have been launched since the previous one. */
MEDUSA_API medusa_status medusa_put_answer(const char* key, medusa_answer_type type, const void* data,
                                           size_t bytes, unsigned flags);
/* Marks a model's parameters. A difference in them counts even if all answers agree. */
MEDUSA_API medusa_status medusa_mark_weights(CUdeviceptr address, size_t bytes);
/* Call in a stage whose graphs cannot run by themselves. Capture then does not replay them. */
MEDUSA_API medusa_status medusa_skip_replays(void);
/* Call in a stage that does nothing but save a cache's files as a condition. If this start has added to the
 * cache, capture records again. `variable` may be null, or names the environment variable that moves the
 * cache's folder: a checking start then gets an empty one. */
MEDUSA_API medusa_status medusa_note_cache(const char* variable, int was_filled);

#ifndef MEDUSA_BUILDING_LIBRARY
/* NOLINTBEGIN(modernize-use-nullptr,bugprone-macro-parentheses): this is C. */

static inline void* medusa_find_function_(void** cache, const char* name) {
  void* found = __atomic_load_n(cache, __ATOMIC_ACQUIRE);
  if (found == NULL) {
    found = dlsym(NULL /* RTLD_DEFAULT */, name);
    if (found == NULL) {
      (void)dlerror();
      found = (void*)cache; /* remembers that the library is absent */
    }
    __atomic_store_n(cache, found, __ATOMIC_RELEASE);
  }
  return found == (void*)cache ? NULL : found;
}

/* Returns the library's answer, and falls through when there is no library. */
#define MEDUSA_FORWARD_(name, arguments)                         \
  static void* cache;                                            \
  void* const found = medusa_find_function_(&cache, #name);      \
  if (found != NULL) {                                           \
    __typeof__(&name) function;                                  \
    __builtin_memcpy((void*)&function, &found, sizeof function); \
    return function arguments;                                   \
  }

MEDUSA_API medusa_status medusa_set_config(const char* key, const char* value) {
  MEDUSA_FORWARD_(medusa_set_config, (key, value))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_name_buffer(const char* name, CUdeviceptr address, size_t bytes) {
  MEDUSA_FORWARD_(medusa_name_buffer, (name, address, bytes))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_bind_event(const char* name, CUevent event) {
  MEDUSA_FORWARD_(medusa_bind_event, (name, event))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_set_ranks(int rank, int world_size, medusa_allgather_fn allgather,
                                          void* context) {
  MEDUSA_FORWARD_(medusa_set_ranks, (rank, world_size, allgather, context))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_stage_begin(const char* name, int* restored) {
  MEDUSA_FORWARD_(medusa_stage_begin, (name, restored))
  if (restored != NULL) *restored = 0;
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_mark_scratch(CUdeviceptr address, size_t bytes) {
  MEDUSA_FORWARD_(medusa_mark_scratch, (address, bytes))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_put_graph(const char* key, CUgraph graph,
                                          unsigned long long instantiate_flags) {
  MEDUSA_FORWARD_(medusa_put_graph, (key, graph, instantiate_flags))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_put_value(const char* key, const void* data, size_t bytes) {
  MEDUSA_FORWARD_(medusa_put_value, (key, data, bytes))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_stage_end(int succeeded) {
  MEDUSA_FORWARD_(medusa_stage_end, (succeeded))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_get_graph(const char* key, CUgraphExec* exec) {
  MEDUSA_FORWARD_(medusa_get_graph, (key, exec))
  if (exec != NULL) *exec = NULL;
  return MEDUSA_NOT_FOUND;
}

MEDUSA_API medusa_status medusa_launch_graph(const char* key, CUstream stream) {
  MEDUSA_FORWARD_(medusa_launch_graph, (key, stream))
  return MEDUSA_NOT_FOUND;
}

MEDUSA_API medusa_status medusa_get_value(const char* key, const void** data, size_t* bytes) {
  MEDUSA_FORWARD_(medusa_get_value, (key, data, bytes))
  if (data != NULL) *data = NULL;
  if (bytes != NULL) *bytes = 0;
  return MEDUSA_NOT_FOUND;
}

MEDUSA_API medusa_status medusa_copy_graph(const char* key, CUgraph* graph) {
  MEDUSA_FORWARD_(medusa_copy_graph, (key, graph))
  if (graph != NULL) *graph = NULL;
  return MEDUSA_NOT_FOUND;
}

MEDUSA_API medusa_status medusa_ready(void) {
  MEDUSA_FORWARD_(medusa_ready, ())
  return MEDUSA_OK;
}

MEDUSA_API const char* medusa_last_error(void) {
  MEDUSA_FORWARD_(medusa_last_error, ())
  return "";
}

MEDUSA_API medusa_status medusa_get_mode(medusa_mode* mode) {
  MEDUSA_FORWARD_(medusa_get_mode, (mode))
  if (mode != NULL) *mode = MEDUSA_MODE_NORMAL;
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_get_outcome(medusa_outcome* outcome) {
  MEDUSA_FORWARD_(medusa_get_outcome, (outcome))
  if (outcome != NULL) *outcome = MEDUSA_OUTCOME_NONE;
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_unmark_scratch(CUdeviceptr address, size_t bytes) {
  MEDUSA_FORWARD_(medusa_unmark_scratch, (address, bytes))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_list_memory(medusa_memory_list which, const medusa_range** ranges,
                                            size_t* count) {
  MEDUSA_FORWARD_(medusa_list_memory, (which, ranges, count))
  if (ranges != NULL) *ranges = NULL;
  if (count != NULL) *count = 0;
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_always_run(const char* reason) {
  MEDUSA_FORWARD_(medusa_always_run, (reason))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_put_condition(const char* key, const void* data, size_t bytes) {
  MEDUSA_FORWARD_(medusa_put_condition, (key, data, bytes))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_get_condition(const char* key, const void** data, size_t* bytes) {
  MEDUSA_FORWARD_(medusa_get_condition, (key, data, bytes))
  if (data != NULL) *data = NULL;
  if (bytes != NULL) *bytes = 0;
  return MEDUSA_NOT_FOUND;
}

MEDUSA_API medusa_status medusa_fail_condition(const char* reason) {
  MEDUSA_FORWARD_(medusa_fail_condition, (reason))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_is_noise(const char* name, int* is_noise) {
  MEDUSA_FORWARD_(medusa_is_noise, (name, is_noise))
  if (is_noise != NULL) *is_noise = 0;
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_wait_in_event_queries(int enabled) {
  MEDUSA_FORWARD_(medusa_wait_in_event_queries, (enabled))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_set_stage_time(unsigned long long microseconds) {
  MEDUSA_FORWARD_(medusa_set_stage_time, (microseconds))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_begin_answers(int* wanted) {
  MEDUSA_FORWARD_(medusa_begin_answers, (wanted))
  if (wanted != NULL) *wanted = 0;
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_put_answer(const char* key, medusa_answer_type type, const void* data,
                                           size_t bytes, unsigned flags) {
  MEDUSA_FORWARD_(medusa_put_answer, (key, type, data, bytes, flags))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_mark_weights(CUdeviceptr address, size_t bytes) {
  MEDUSA_FORWARD_(medusa_mark_weights, (address, bytes))
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_skip_replays(void) {
  MEDUSA_FORWARD_(medusa_skip_replays, ())
  return MEDUSA_OK;
}

MEDUSA_API medusa_status medusa_note_cache(const char* variable, int was_filled) {
  MEDUSA_FORWARD_(medusa_note_cache, (variable, was_filled))
  return MEDUSA_OK;
}

#undef MEDUSA_FORWARD_
/* NOLINTEND(modernize-use-nullptr,bugprone-macro-parentheses) */
#endif /* MEDUSA_BUILDING_LIBRARY */

#undef MEDUSA_API

#ifdef __cplusplus
}
#endif

#endif /* MEDUSA_MEDUSA_H */
