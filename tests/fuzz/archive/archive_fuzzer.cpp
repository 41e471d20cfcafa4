// An input that begins like an archive is read as one, with its checksums made right. Any other is loose
// chunks. The readers may refuse it. A graph that they accept must survive being written and read again.
#include <sys/mman.h>

#include <cstdlib>

#include "serialization/archive.hpp"
#include "serialization/container.hpp"
#include "serialization/full_check.hpp"
#include "serialization/graph_store.hpp"
#include "tests/fuzz/archive/loose_chunks.hpp"
#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

// A failure here is no refusal of the input, so it ends the process.
void write_and_read_graphs(const chunk_source& source, const stage_record& stage) {
  graph_reader reader(source);
  memory_store store;
  graph_writer writer(store);
  graph_reader second_reader(store);
  try {
    for (const graph_entry& entry : stage.graphs) {
      const graph accepted = reader.get(entry, stage);
      if (second_reader.get(writer.put(accepted), stage) != accepted) std::abort();
    }
  } catch (const error&) {
    std::abort();
  }
}

void read_records(const chunk_source& source, const index_record& index) {
  check_all_records(source, index);
  if (index.ranks.empty()) return;
  for (const stage_entry& entry : index.ranks.front().stages) {
    if (is_saved(entry)) write_and_read_graphs(source, get_stage(source, entry.record));
  }
}

void read_archive(std::string bytes) {
  if (bytes.size() >= sizeof(archive_header))
    set_word(bytes, offsetof(archive_header, file_size), bytes.size());
  repair_checksums(bytes);
  const file memory("the input", descriptor(memfd_create("input", 0)));
  memory.write(bytes);
  const archive opened(fmt::format("/proc/self/fd/{}", memory.number()));
  opened.check_whole();
  read_records(opened, opened.index());
}

}  // namespace
}  // namespace medusa::testing

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace medusa;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  try {
    if (input.starts_with(archive_magic.front())) {
      testing::read_archive(std::string(input));
    } else {
      const testing::loose_chunks loose(input);
      testing::read_records(loose, get_index(loose, loose.last()));
    }
  } catch (const damaged_archive&) {
    return 0;
  } catch (const unknown_archive_version&) {
    return 0;
  }
  return 0;
}
