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

#include "support/error.hpp"
#include "support/file.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::string_view closing = "\n]\n";

// The clock of the kernel's process start times, which all processes share.
std::uint64_t now() {
  timespec time{};
  clock_gettime(CLOCK_BOOTTIME, &time);
  return time.tv_sec * 1'000'000 + time.tv_nsec / 1000;
}

// The 22nd field of the process's status. The second, its name, may hold anything.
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

class trace_file {
 public:
  // Each process holds a shared flock while it lives, so one that can get it alone begins a new start.
  explicit trace_file(const std::string& path) : file_(path, O_RDWR | O_CREAT | O_NONBLOCK) {
    struct stat status{};
    if (fstat(file_.number(), &status) != 0 || !S_ISREG(status.st_mode))
      fail("{} is not a regular file", path);
    lock(F_WRLCK);
    const scope_exit unlock([&] { lock(F_UNLCK); });
    if (flock(file_.number(), LOCK_EX | LOCK_NB) == 0 && ftruncate(file_.number(), 0) != 0)
      fail_with_errno("cannot empty " + path);
    flock(file_.number(), LOCK_SH);
  }

  void append(const std::string& event) {
    const std::lock_guard threads(mutex_);
    lock(F_WRLCK);
    const scope_exit unlock([&] { lock(F_UNLCK); });
    const std::uint64_t size = file_.size();
    const bool is_first = size < closing.size();
    lseek(file_.number(), static_cast<off_t>(is_first ? 0 : size - closing.size()), SEEK_SET);
    file_.write(fmt::format("{}\n{}{}", is_first ? '[' : ',', event, closing));
  }

 private:
  void lock(short type) const {
    struct flock whole{.l_type = type, .l_whence = SEEK_SET};
    while (fcntl(file_.number(), F_SETLKW, &whole) != 0 && errno == EINTR) {
    }
  }

  file file_;
  std::mutex mutex_;
};

constinit std::atomic<trace_file*> trace = nullptr;
constinit thread_local pid_t named_thread = 0;

void add_event(std::string_view name, std::string_view fields) noexcept {
  trace_file* const target = trace;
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
    const std::uint64_t start = process_start();
    trace = new trace_file(path);
    add_bar("the program, until it first needs Medusa", start, "");
  } catch (const std::exception& failure) {
    log_line(std::string("there will be no timeline: ") + failure.what());
  }
}

void name_timeline_process(const std::string& name) {
  if (trace != nullptr)
    add_event("process_name", fmt::format(R"("ph":"M","args":{{"name":{}}})", json_string(name)));
}

void mark_timeline(std::string_view name) {
  if (trace != nullptr) add_event(name, fmt::format(R"("ph":"i","s":"p","ts":{})", now()));
}

timeline_span::timeline_span(const char* name, std::string_view subject) {
  if (trace == nullptr) return;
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
