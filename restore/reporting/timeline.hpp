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
