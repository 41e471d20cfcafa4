// The Chrome trace of `medusa run --timeline`. Safe on several threads, and in several processes.
//
// Graphs are still being built after the program is ready, and a server is usually killed and does not exit.
// So there is no good moment to write the whole file. Each event goes straight into it instead, and the file
// is valid JSON after every write.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace medusa {

// Turns the timeline on. Until then, everything below does nothing. The processes of one start share the
// file, and the first of them empties it. If the file cannot be opened or holds anything but a timeline,
// that is logged and the timeline stays off.
void open_timeline(const std::string& path);
// `medusa run` calls this, and then becomes the program. It empties the file, and sets a variable by which
// the program's processes know to keep what is in it. If that fails, it logs why and returns false.
[[nodiscard]] bool begin_timeline(const std::string& path);
// For a process of Medusa's own that runs beside the program.
[[nodiscard]] bool join_timeline(const std::string& path);
// When the start began, in microseconds since boot.
[[nodiscard]] std::uint64_t timeline_beginning();

// The rows that belong to no thread.
enum class timeline_row { whole_start, normal_start, start_plan, reading_ahead };
// The times are microseconds since boot. A `start` of 0 means the beginning of the start.
void add_timeline_phase(timeline_row row, std::string_view name, std::uint64_t start, std::uint64_t end);

void name_timeline_process(const std::string& name);
// Adds an event that has no duration.
void mark_timeline(std::string_view name);

// The lifetime of this object shows as a bar on its thread's row, with the label `name "subject"`.
class timeline_span {
 public:
  explicit timeline_span(const char* name, std::string_view subject = {});
  ~timeline_span();
  timeline_span(const timeline_span&) = delete;
  timeline_span& operator=(const timeline_span&) = delete;

  void set_result(std::string_view result);

 private:
  std::string name_;  // empty while the timeline is off
  std::string result_;
  std::uint64_t start_ = 0;
};

}  // namespace medusa
