// What an archive holds besides graphs. docs/archive-format.md describes how it is stored.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "serialization/graph.hpp"
#include "support/digest.hpp"
#include "support/range_set.hpp"

namespace medusa {

// The digest of a chunk's uncompressed bytes, so equal chunks are stored once.
using chunk_id = digest;

// Bytes of any length, stored as a sequence of chunks.
struct blob {
  std::uint64_t size = 0;
  std::vector<chunk_id> pieces;
};

// ---- Memory

enum class memory_kind : std::uint32_t {
  device,       // cuMemAlloc and its like
  pinned,       // cuMemHostAlloc
  reservation,  // cuMemAddressReserve
  imported,     // cuIpcOpenMemHandle
};

// A group of allocations that are so alike that Medusa can tell them apart only by their order.
struct size_class {
  std::uint32_t stage_id = 0;  // 0 outside stages, or else 1 + the index of the stage that allocated
  memory_kind kind = memory_kind::device;
  std::uint32_t device = 0;  // 0 for pinned memory and reservations
  std::uint64_t size = 0;
  auto operator<=>(const size_class&) const = default;
};

// Identifies an allocation from one start to the next.
struct allocation_key {
  size_class group;
  std::uint32_t slot = 0;  // the lowest number that no live allocation of its group had
  auto operator<=>(const allocation_key&) const = default;
};

// The address that the allocation with this key gets in every start.
struct placement {
  allocation_key key;
  std::uint64_t address = 0;  // for an import, the start of the mapping that holds the buffer
};

// A live allocation, as the recording saw it.
struct allocation_record {
  allocation_key key;
  std::uint64_t address = 0;
  std::uint32_t order = 0;     // of a dependency, how many live allocations of its group are older
  std::uint32_t siblings = 0;  // of a dependency, how many of its group are live, itself included
  std::uint32_t flags = 0;     // cuMemHostAlloc's; 1 for a graph's own memory; how often an import is open
  bool exported = false;       // through cuIpcGetMemHandle
  std::uint32_t peer_rank = 0;
  std::uint64_t peer_address = 0;  // of an import, its address in the exporting rank
  std::vector<range> scratch;      // only older archives have these; see stage_record::scratch
  std::vector<range> mapped;       // of a reservation that is a dependency, the mappings that the stage uses
  std::string name;                // from medusa_name_buffer, for messages
};

struct access_record {
  std::uint32_t device = 0;
  std::uint32_t flags = 0;  // CUmemAccess_flags
};

// Memory that the stage made with cuMemCreate and mapped whole into a reservation.
struct mapping_record {
  range addresses;
  std::uint32_t device = 0;
  std::uint32_t handle_types = 0;
  std::string allocation_flags;  // the bytes of CUmemAllocationProp::allocFlags, at most 8
  std::vector<access_record> access;
};

struct region {
  place start;
  std::uint64_t size = 0;
};

// Saved contents of memory. The chunk `bytes` holds the regions' bytes, one region after another.
struct contents_record {
  std::vector<region> regions;
  chunk_id bytes;
  std::vector<patch> patches;
  bool earlier = false;  // the regions existed before the stage, so a miss must undo the writes
};

// A copy from an earlier buffer, which restore makes again before it writes any contents.
struct replayed_copy {
  place from;
  place to;
  std::uint64_t size = 0;
};

// ---- Code

// A program, shared library or image file. Files are compared by `id`, and the paths only help to find them.
struct file_record {
  std::string id;  // "build-id <hex>" or "contents <hex>"
  std::string path;
  std::string path_from_program;
};

enum class load_call : std::uint32_t { module_data, module_data_with_options, module_fatbin, library_data };

struct jit_option {
  std::uint32_t option = 0;  // a CUjit_option whose value is a number
  std::uint64_t value = 0;
  bool operator==(const jit_option&) const = default;
};

struct module_record {
  digest image;
  std::uint64_t image_size = 0;
  load_call call = load_call::module_data;
  std::vector<jit_option> options;
  std::uint32_t device = 0;  // 0 for a CUlibrary, which serves every GPU
  std::uint32_t copy = 0;    // how many modules of the same image are older
  std::string origin;        // the name of the file that held or loaded the image, for messages
  // The image is saved only if a stage loaded it. Otherwise the program must load it again.
  std::vector<blob> parts;
  std::uint32_t wrapper_version = 0;  // 0 when the program passed the image with no fatbin wrapper
};

// A library can generate an image whose bytes differ in every start. The record of such a module has no size,
// and its `image` is a digest of its origin and its kernels' names.
[[nodiscard]] inline bool is_known_by_names(const module_record& module) { return module.image_size == 0; }

// Among a kernel's attributes, this number stands for the CUfunc_cache that a stage made it prefer.
inline constexpr std::uint32_t cache_preference_attribute = 1 << 16;

struct function_attribute {
  std::uint32_t attribute = 0;  // a CUfunction_attribute, or cache_preference_attribute
  std::int64_t value = 0;
  bool of_kernel = false;  // the attribute is the CUkernel's, which is separate from its CUfunction's
  bool operator==(const function_attribute&) const = default;
};

struct parameter {
  std::uint32_t offset = 0;
  std::uint32_t size = 0;
  bool operator==(const parameter&) const = default;
};

struct kernel_record {
  std::uint32_t module = 0;
  std::string name;
  std::uint32_t device = 0;
  bool is_library_kernel = false;  // nodes name its CUkernel, not its CUfunction
  std::vector<parameter> parameters;
  std::vector<function_attribute> attributes;
};

struct global_record {
  std::uint32_t module = 0;
  std::string name;
  std::uint32_t device = 0;
  std::uint64_t size = 0;
};

struct event_record {
  std::string name;  // from medusa_bind_event; empty for an event that the stage created
  std::uint32_t flags = 0;
  std::uint32_t device = 0;
};

// Memory that the program has registered with an NCCL communicator.
struct registration_record {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  bool is_window = false;
  std::uint32_t flags = 0;  // a window's
  auto operator<=>(const registration_record&) const = default;
};

struct communicator_record {
  std::uint32_t number = 0;  // counts the process's NCCL communicators as they are created
  std::uint32_t rank = 0;
  std::uint32_t size = 0;
  std::vector<registration_record> registrations;  // those that hold a buffer of the stage's calls, sorted
  bool lists_registrations = false;                // older archives do not
};

// ---- Stages

struct config_entry {
  std::string key;
  std::string value;
  bool operator==(const config_entry&) const = default;
};

// A stage's config. If `previous` is set, `entries` holds only what has been set since that record.
struct config_record {
  bool from_arguments = false;        // the program set no config, and the keys are "1", "2", ...
  std::vector<config_entry> entries;  // sorted by key, or in the arguments' order
  chunk_id previous;                  // a config_record
};

struct named_buffer {
  std::string name;
  range addresses;
};

// The named buffers at a stage's beginning. If `previous` is set, `buffers` holds only the changes since that
// record, and an address of 0 takes a name off the list.
struct names_record {
  std::vector<named_buffer> buffers;  // sorted by name
  chunk_id previous;                  // a names_record
};

// Where a graph is stored: see graph_store.hpp.
struct graph_entry {
  std::string key;
  std::uint64_t instantiate_flags = 0;
  std::uint64_t nodes = 0;  // with those of child graphs
  bool has_collectives = false;
  chunk_id shape;
  chunk_id base;
  chunk_id body;
};

struct value_record {
  std::string key;
  blob bytes;
  std::vector<patch> patches;
};

struct device_record {
  std::string gpu;
  std::int64_t ordinal_offset = 0;  // from the ordinal of device 0
};

struct stage_record {
  std::uint32_t device = 0;            // current when the stage began
  std::vector<device_record> devices;  // all that the process had used by the stage's end
  chunk_id config;                     // a config_record
  chunk_id names;                      // a names_record, as of the stage's beginning
  std::vector<named_buffer> new_names;
  std::vector<file_record> files;  // the program first

  std::vector<allocation_record> dependencies;
  std::vector<allocation_record> allocations;  // that outlive the stage, oldest first
  std::vector<mapping_record> mappings;
  std::vector<replayed_copy> copies;
  std::vector<contents_record> contents;

  std::vector<module_record> modules;
  std::vector<kernel_record> kernels;
  std::vector<global_record> globals;
  std::vector<event_record> events;
  std::vector<communicator_record> communicators;

  std::vector<graph_entry> graphs;
  std::vector<value_record> values;
  std::vector<range> scratch;  // memory that has been marked as scratch since the previous saved stage
};

// Device memory around a stage, in bytes. "Held" is what the program had from the fixed range.
struct memory_use {
  bool asked_for_free = false;  // the stage called cuMemGetInfo, so its results may depend on it
  std::uint64_t free_at_begin = 0;
  std::uint64_t held_at_begin = 0;
  std::uint64_t temporary = 0;   // the stage's peak, above what was held at its end
  std::uint64_t held_later = 0;  // the most that was held outside stages, from its end until ready
};

// Memory from which a stage's saved bytes may have been computed. The stage restores only while that memory
// holds what it held at capture.
struct input_record {
  range addresses;       // in a global, the offset and the size
  module_record module;  // these three are set for a global
  std::string global;
  std::uint32_t device = 0;
  std::vector<std::uint64_t> digests;  // one for each block, or 0 for a block that may hold anything
};

struct inputs_record {
  std::vector<input_record> inputs;
};

// Says whether answers or a replay launched a saved graph in both of the starts that were compared.
enum class graph_reach : std::uint32_t { none, answers, replay };

struct stage_entry {
  std::string name;
  std::string always_runs;  // why the stage was not saved; empty if it was
  bool discarded = false;   // the program ended the stage with succeeded = 0
  digest values;            // of the keys and values that the stage put, in order
  chunk_id record;          // a stage_record, unless the stage always runs
  std::uint64_t graphs = 0;
  std::uint64_t nodes = 0;
  std::uint64_t microseconds = 0;  // how long the stage ran, without Medusa's own work
  memory_use memory;
  chunk_id inputs;                     // an inputs_record, if the stage has any
  std::vector<std::uint64_t> reached;  // a graph_reach for each graph, or empty if nothing was compared
  bool would_differ = false;           // the stage could be saved, but restoring it could change a result
};

// ---- The index

struct machine_record {
  std::string gpu;     // the model, with its compute capability and multiprocessor count
  std::string driver;  // the driver's release, if known, and the CUDA version
  bool operator==(const machine_record&) const = default;
};

struct layout_record {
  std::vector<placement> placements;
};

struct rank_record {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  std::uint64_t capture_id = 0;  // the same on all the ranks of one capture, on every host
  chunk_id layout;               // a layout_record
  std::vector<stage_entry> stages;
};

// A value on the host that already differed between the starts of one capture, such as a random name.
struct noisy_value {
  std::string name;
  auto operator<=>(const noisy_value&) const = default;
};

enum class check_level : std::uint32_t { not_recorded, unchecked, compared };

// What capture found to agree between a normal and a restored start, on all ranks together.
struct evidence_record {
  check_level level = check_level::not_recorded;
  std::uint32_t starts = 0;
  std::uint64_t memory_bytes = 0;
  std::uint64_t buffers = 0;
  std::uint64_t globals = 0;
  std::uint64_t kernels = 0;
  std::uint64_t graphs_read = 0;
  std::uint64_t answers = 0;
  std::uint64_t probe_bytes = 0;
  std::uint64_t tolerance_millionths = 0;  // the allowed difference, relative to an answer's largest number
  std::uint64_t repaired_bytes = 0;
  std::uint64_t harmless_bytes = 0;
  std::uint64_t noisy_bytes = 0;
  std::uint64_t noisy_answers = 0;
  std::vector<noisy_value> noisy_values;  // sorted
};

struct index_record {
  std::string medusa_version;
  std::uint64_t created = 0;  // Unix time
  machine_record machine;
  range addresses;
  std::vector<rank_record> ranks;  // sorted; one host may have only some of a job's
  evidence_record evidence;
};

}  // namespace medusa
