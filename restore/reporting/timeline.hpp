// The Chrome trace of `medusa run --timeline`. Safe on several threads, and in several processes.
//
// Graphs are still being built after the program is ready, and a server never exits cleanly. So each
// event goes straight into the file, which is whole JSON after every write.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace medusa {

// Until this is called, spans cost next to nothing. The processes of one start share the file; the first
// of them empties it. A failure is logged, and leaves the timeline off.
void open_timeline(const std::string& path);
void name_timeline_process(const std::string& name);
void mark_timeline(std::string_view name);

// Shows as a bar on its thread's row, named `name "subject"`.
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
