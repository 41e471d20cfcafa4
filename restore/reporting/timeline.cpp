#include "restore/reporting/timeline.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <ctime>
#include <mutex>

#include "restore/reporting/destination.hpp"
#include "support/error.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// Every timeline begins and ends with these bytes.
constexpr std::string_view opening = "[\n{\"name\":\"thread_name\",\"ph\":\"M\",\"pid\":";
constexpr std::string_view closing = "\n]\n";

// Microseconds since boot. All processes share this clock, and the kernel gives their start times in it.
std::uint64_t now() {
  timespec time{};
  clock_gettime(CLOCK_BOOTTIME, &time);
  return time.tv_sec * 1'000'000 + time.tv_nsec / 1000;
}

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
// for as long as it lives, so a process that gets the flock exclusively is the first of a new start.
class timeline_file {
 public:
  explicit timeline_file(const std::string& path) : file_(open_destination(path)), identity_(identity()) {
    // This comes before the locks, which the owner of another kind of file could hold for ever.
    if (!opening.starts_with(first_bytes(file_, opening.size()))) refuse_to_replace(file_, "a timeline");
    lock(F_WRLCK);
    const scope_exit unlock([&] { lock(F_UNLCK); });
    if (flock(file_.number(), LOCK_EX | LOCK_NB) == 0 && ftruncate(file_.number(), 0) != 0)
      fail_with_errno("cannot empty " + path);
    flock(file_.number(), LOCK_SH | LOCK_NB);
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

void add_event(std::string_view name, std::string_view fields) noexcept {
  timeline_file* const target = timeline;
  if (target == nullptr) return;
  try {
    const std::string ids = fmt::format(R"("pid":{},"tid":{})", getpid(), gettid());
    if (std::exchange(named_thread, gettid()) != gettid()) {
      std::array<char, 16> thread{};
      pthread_getname_np(pthread_self(), thread.data(), thread.size());
      target->append(fmt::format(R"({{"name":"thread_name","ph":"M",{},"args":{{"name":{}}}}})", ids,
                                 json_string(thread.data())));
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
  add_event(name,
            fmt::format(R"("ph":"X","ts":{},"dur":{}{})", start, std::max(now(), start) - start, arguments));
}

}  // namespace

void open_timeline(const std::string& path) {
  try {
    if (standard_descriptor_at(path)) fail("{} is where the program's own output goes", path);
    const std::uint64_t start = process_start();
    timeline = new timeline_file(path);
    add_bar("the program, until it first needs Medusa", start, "");
  } catch (const std::exception& failure) {
    log_line(std::string("there will be no timeline: ") + failure.what());
  }
}

void name_timeline_process(const std::string& name) {
  if (timeline != nullptr)
    add_event("process_name", fmt::format(R"("ph":"M","args":{{"name":{}}})", json_string(name)));
}

void mark_timeline(std::string_view name) {
  if (timeline != nullptr) add_event(name, fmt::format(R"("ph":"i","s":"p","ts":{})", now()));
}

timeline_span::timeline_span(const char* name, std::string_view subject) {
  if (timeline == nullptr) return;
  name_ = subject.empty() ? name : fmt::format("{} {}", name, in_quotes(subject));
  start_ = now();
}

void timeline_span::set_result(std::string_view result) {
  if (!name_.empty()) result_ = result;
}

timeline_span::~timeline_span() {  // NOLINT(bugprone-exception-escape): only when memory runs out
  if (!name_.empty()) add_bar(name_, start_, result_);
}

}  // namespace medusa
