#include "restore/reporting/timeline.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "restore/reporting/destination.hpp"
#include "serialization/milestones.hpp"
#include "support/error.hpp"
#include "support/scope_exit.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"
#include "support/thread_id.hpp"

namespace medusa {
namespace {

// Every timeline begins and ends with these bytes.
constexpr std::string_view opening = "[\n{\"name\":\"thread_name\",\"ph\":\"M\",\"pid\":";
constexpr std::string_view closing = "\n]\n";

// When `medusa run` began, in microseconds since boot.
constexpr const char* began_variable = "MEDUSA_TIMELINE_BEGAN";

// The start time is field 22 of /proc/self/stat. Field 2 is the process's name in parentheses, which may
// contain spaces, so counting starts after it.
std::uint64_t process_start() {
  const std::string status = read_whole_file("/proc/self/stat");
  std::size_t position = status.rfind(')');
  for (int field = 2; field < 22; ++field) position = status.find(' ', position) + 1;
  return std::stoull(status.substr(position)) * 1'000'000 / sysconf(_SC_CLK_TCK);
}

std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const char character : printable(text)) {
    if (character == '"' || character == '\\') result += '\\';
    result += character;
  }
  return result + '"';
}

// The file has two independent locks. A process holds the fcntl lock while it writes. It holds a shared flock
// for as long as it lives, so a process that gets the flock exclusively is the first of a new start, unless
// `medusa run` has begun the timeline already.
class timeline_file {
 public:
  // A process that may outlive its start by a moment takes no flock, so that the next start empties the file.
  timeline_file(const std::string& path, bool keeps_it)
      : file_(open_destination(path)), identity_(identity()) {
    // This comes before the locks, which the owner of another kind of file could hold for ever.
    if (!opening.starts_with(first_bytes(file_, opening.size()))) refuse_to_replace(file_, "a timeline");
    lock(F_WRLCK);
    const scope_exit unlock([&] { lock(F_UNLCK); });
    const bool has_begun = !settings::text(began_variable).empty();
    if (!has_begun && flock(file_.number(), LOCK_EX | LOCK_NB) == 0 && ftruncate(file_.number(), 0) != 0)
      fail_with_errno("cannot empty " + path);
    if (keeps_it) flock(file_.number(), LOCK_SH | LOCK_NB);
  }

  // Overwrites the closing bracket with the event and a new closing bracket.
  void append(const std::string& event) {
    const std::lock_guard threads(mutex_);
    // A program that closes all its descriptors may have opened a file of its own under this number.
    if (identity() != identity_) fail("the program has closed the descriptor of {}", file_.path());
    lock(F_WRLCK);
    const scope_exit unlock([&] { lock(F_UNLCK); });
    const std::uint64_t size = file_.size();
    const std::uint64_t end = size - std::min(size, closing.size());
    if (size != 0 && file_.read_at(end, size - end) != closing)
      fail("{} no longer ends as a timeline does", file_.path());
    lseek(file_.number(), static_cast<off_t>(end), SEEK_SET);
    file_.write(fmt::format("{}\n{}{}", size == 0 ? '[' : ',', event, closing));
  }

 private:
  [[nodiscard]] std::pair<dev_t, ino_t> identity() const {
    struct stat status{};
    fstat(file_.number(), &status);  // a closed descriptor leaves zeros, which match no file
    return {status.st_dev, status.st_ino};
  }

  void lock(short type) const {
    struct flock whole{.l_type = type, .l_whence = SEEK_SET};
    while (fcntl(file_.number(), F_SETLKW, &whole) != 0 && errno == EINTR) {
    }
  }

  file file_;
  std::pair<dev_t, ino_t> identity_;
  std::mutex mutex_;
};

constinit std::atomic<timeline_file*> timeline = nullptr;  // null while the timeline is off
constinit thread_local pid_t named_thread = 0;             // this thread's id, once its name is in the file

constinit std::atomic<std::uint64_t> process_start_time = 0;
constinit std::atomic<std::uint64_t> beginning = 0;  // of the whole start

constexpr std::array row_names{"the whole start", "capture's first start", "the start plan", "reading ahead"};
// The rows that belong to no thread get ids above those of Linux's threads.
constexpr int first_row_id = 1 << 23;

// With no `row`, the event goes into this thread's.
void add_event(std::string_view name, std::string_view fields,
               std::optional<timeline_row> row = {}) noexcept {
  timeline_file* const target = timeline;
  if (target == nullptr) return;
  try {
    const std::string ids = fmt::format(R"("pid":{},"tid":{})", getpid(),
                                        row ? first_row_id + static_cast<int>(*row) : this_thread_id());
    if (row || std::exchange(named_thread, this_thread_id()) != this_thread_id()) {
      std::array<char, 16> thread{};
      pthread_getname_np(pthread_self(), thread.data(), thread.size());
      target->append(
          fmt::format(R"({{"name":"thread_name","ph":"M",{},"args":{{"name":{}}}}})", ids,
                      json_string(row ? row_names.at(static_cast<std::size_t>(*row)) : thread.data())));
    }
    target->append(fmt::format(R"({{"name":{},{},{}}})", json_string(name), ids, fields));
  } catch (const std::exception& failure) {
    static constinit std::atomic<bool> has_said = false;
    if (!has_said.exchange(true)) log_line(std::string("the timeline is incomplete: ") + failure.what());
  }
}

void add_bar(std::string_view name, std::uint64_t start, std::string_view result) {
  const std::string arguments =
      result.empty() ? "" : fmt::format(R"(,"args":{{"result":{}}})", json_string(result));
  add_event(name, fmt::format(R"("ph":"X","ts":{},"dur":{}{})", start, std::max(boot_time(), start) - start,
                              arguments));
}

bool turn_on(const std::string& path, bool keeps_it) {
  try {
    if (standard_descriptor_at(path)) fail("{} is where the program's own output goes", path);
    process_start_time = process_start();
    beginning = settings::number(began_variable, process_start_time);
    timeline = new timeline_file(path, keeps_it);
    return true;
  } catch (const std::exception& failure) {
    log_line(std::string("there will be no timeline: ") + failure.what());
    return false;
  }
}

}  // namespace

bool join_timeline(const std::string& path) { return turn_on(path, false); }

void open_timeline(const std::string& path) {
  if (turn_on(path, true)) add_bar("the program, until it first needs Medusa", process_start_time, "");
}

bool begin_timeline(const std::string& path) {
  unsetenv(began_variable);
  const std::uint64_t now = boot_time();
  if (!turn_on(path, true)) return false;
  beginning = now;
  setenv(began_variable, std::to_string(now).c_str(), 1);
  add_event("medusa run", fmt::format(R"("ph":"i","s":"p","ts":{})", now), timeline_row::start_plan);
  return true;
}

std::uint64_t timeline_beginning() { return beginning; }

void add_timeline_phase(timeline_row row, std::string_view name, std::uint64_t start, std::uint64_t end) {
  if (timeline == nullptr) return;
  if (start == 0) start = beginning;
  add_event(name, fmt::format(R"("ph":"X","ts":{},"dur":{})", start, std::max(end, start) - start), row);
}

void name_timeline_process(const std::string& name) {
  if (timeline != nullptr)
    add_event("process_name", fmt::format(R"("ph":"M","args":{{"name":{}}})", json_string(name)));
}

void mark_timeline(std::string_view name) {
  if (timeline != nullptr) add_event(name, fmt::format(R"("ph":"i","s":"p","ts":{})", boot_time()));
}

timeline_span::timeline_span(const char* name, std::string_view subject) {
  if (timeline == nullptr) return;
  name_ = subject.empty() ? name : fmt::format("{} {}", name, in_quotes(subject));
  start_ = boot_time();
}

void timeline_span::set_result(std::string_view result) {
  if (!name_.empty()) result_ = result;
}

timeline_span::~timeline_span() {  // NOLINT(bugprone-exception-escape): only when memory runs out
  if (!name_.empty()) add_bar(name_, start_, result_);
}

}  // namespace medusa
