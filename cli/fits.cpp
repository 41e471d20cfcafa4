#include "cli/fits.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <map>

#include "cli/doctor.hpp"
#include "cli/inspect.hpp"
#include "cli/origin.hpp"
#include "cli/output.hpp"
#include "cli/process_tree.hpp"
#include "runtime/driver/devices.hpp"
#include "runtime/driver/objects.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// Returns the driver and then each GPU's model, or else only why that cannot be found.
word_list ask_driver(bool emulate) {
  try {
    if (emulate) load_emulator();
    if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) fail("{}", dlerror());
    word_list answer{driver_description()};
    MEDUSA_CUDA(cuInit, 0);
    int count = 0;
    MEDUSA_CUDA(cuDeviceGetCount, &count);
    if (count == 0) fail("the driver finds no GPU");
    for (int ordinal = 0; ordinal < count; ++ordinal) answer.push_back(examine_gpu(ordinal).model);
    return answer;
  } catch (const std::exception& problem) {
    return {problem.what()};
  }
}

// Why an archive does not fit, from the most basic difference to the least.
enum class obstacle { command_and_machine, command, machine, software, other_hosts, unchecked, damage };

struct objection {
  obstacle kind;
  std::string text;
};

// Whether one host can have the command and the software of both archives.
bool suit_one_host(const listed_archive& first, const listed_archive& second) {
  std::optional<origin_record> one;
  std::optional<origin_record> other;
  try {
    one = get_origin(*first.file);
    other = get_origin(*second.file);
  } catch (const error&) {
    return false;  // starts try an archive with a damaged origin last
  }
  if (!one || !other || outline_of(*one) != outline_of(*other) || one->program != other->program)
    return false;
  std::map<std::string_view, std::string_view> ids;
  for (const auto* files : {&one->needed, &one->used, &other->needed, &other->used}) {
    for (const file_record& each : *files) {
      if (ids.try_emplace(each.path, each.id).first->second != each.id) return false;
    }
  }
  return true;
}

class forecaster {
 public:
  forecaster(const options& chosen, const local_gpus& gpus, const std::vector<listed_archive>& all)
      : gpus_(gpus),
        all_(all),
        is_folder_(is_folder(chosen.archive)),
        needs_check_(chosen.if_missing && !chosen.no_check),
        request_(request_for(chosen.command)),
        software_(request_.program) {}

  std::optional<objection> object_to(const listed_archive& one) {
    try {
      const known_origin origin = origin_for(*one.file, request_);
      const std::string machine = other_machine(one.index());
      if (origin.distance != command_distance{})
        return {{machine.empty() ? obstacle::command : obstacle::command_and_machine, other_command(origin)}};
      if (!machine.empty()) return {{obstacle::machine, machine}};
      if (std::string text = other_software(*one.file, origin); !text.empty())
        return {{obstacle::software, std::move(text)}};
      if (is_folder_ && one.ranks_lacking != 0 && !origin.record.lacks_other_hosts) {
        return {{obstacle::other_hosts,
                 fmt::format("the folder lacks {} of its capture", count_text(one.ranks_lacking, "rank"))}};
      }
      if (std::string text = other_choice(one); !text.empty())
        return {{obstacle::other_hosts, std::move(text)}};
      if (needs_check_ && one.index().evidence.level == check_level::unchecked)
        return {{obstacle::unchecked, "it was captured with --no-check"}};
      has_matched_ = true;
      for (const listed_archive& part : all_) {
        if (&part == &one || are_parts_of_one_capture(part.index(), one.index())) part.file->check_whole();
      }
      return std::nullopt;
    } catch (const error& problem) {
      return {{has_matched_ ? obstacle::damage : obstacle::command, problem.what()}};
    }
  }

 private:
  [[nodiscard]] std::string other_command(const known_origin& origin) const {
    if (!origin.is_stored) return "an earlier release made it, and it does not show that this is its command";
    return difference_text(
        outline_of(origin.record),
        outline_of(storable_words(request_.command), engine_variables(), origin.record.needs_same_arguments));
  }

  // Each host chooses by its own command and software. One that has the same in two captures takes the
  // better of them, and no rank restores unless all have taken the same.
  [[nodiscard]] std::string other_choice(const listed_archive& one) const {
    for (const listed_archive& part : all_) {
      if (&part == &one || !are_parts_of_one_capture(part.index(), one.index())) continue;
      for (const listed_archive& rival : all_) {
        if (!is_better(rival, one) || are_parts_of_one_capture(rival.index(), one.index()) ||
            !serve_the_same_job(rival.index(), one.index()) || !suit_one_host(part, rival))
          continue;
        return fmt::format(
            "the host of rank {} would take {}, which is from another capture with the same command on that "
            "host. Capture again without --if-missing, and give each model and set of flags a folder of its "
            "own",
            part.index().ranks.front().rank, rival.file->path());
      }
    }
    return "";
  }

  // An archive with no ranks holds a start plan alone, and is for any machine.
  [[nodiscard]] std::string other_machine(const index_record& index) const {
    if (index.ranks.empty() || std::ranges::count(gpus_.machines, index.machine) != 0) return "";
    return fmt::format("it was captured on {}, and {}", machine_text(index.machine),
                       gpus_.machines.empty() ? "no GPU can be used here: " + gpus_.problem
                                              : "this is " + machine_text(gpus_.machines.front()));
  }

  [[nodiscard]] std::string other_software(const archive& opened, const known_origin& origin) {
    constexpr std::size_t most_named = 3;
    if (request_.program.empty())
      return fmt::format("there is no program {}", in_quotes(request_.command[0]));
    const std::vector<std::string> changes = software_changes(opened, origin, software_);
    std::string text;
    for (std::size_t i = 0; i < std::min(changes.size(), most_named); ++i)
      text += (i == 0 ? "" : "; ") + changes[i];
    if (changes.size() > most_named)
      text += "; and " + count_text(changes.size() - most_named, "more change");
    if (!text.empty() || origin.is_stored) return text;
    const std::vector<file_record> files = files_of_stages(opened);
    const bool is_known = !files.empty() && !file_name(files.front().path).starts_with("python");
    return is_known ? "" : "an earlier release made it, and it does not list the software that it needs";
  }

  const local_gpus& gpus_;
  const std::vector<listed_archive>& all_;
  bool is_folder_;
  bool needs_check_;
  start_request request_;
  installed_software software_;
  bool has_matched_ = false;  // an archive has passed every check but that of its bytes
};

}  // namespace

local_gpus find_gpus(bool emulate) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_with_errno("pipe");
  const file reading("a pipe", descriptor(ends[0]));
  std::optional<file> writing(std::in_place, "a pipe", descriptor(ends[1]));
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child < 0) fail_with_errno("fork");
  if (child == 0) {
    _exit(reporting_errors([&] {
      writing->write(pack_words(ask_driver(emulate)));
      return 0;
    }));
  }
  writing.reset();
  const word_list answer = unpack_words(reading.read_to_end());
  int status = 0;
  waitpid(child, &status, 0);
  if (answer.empty()) return {.problem = "the process that asked the driver " + ending_text(status)};
  if (answer.size() == 1) return {.problem = answer.front()};
  local_gpus found;
  for (std::size_t i = 1; i < answer.size(); ++i) {
    const machine_record machine{answer[i], answer.front()};
    if (std::ranges::count(found.machines, machine) == 0) found.machines.push_back(machine);
  }
  return found;
}

forecast forecast_for(const options& chosen, const local_gpus& gpus) {
  forecast found;
  std::vector<listed_archive> all;
  const bool has_choice = is_folder(chosen.archive);
  try {
    all = list_archives(has_choice ? archives_in(chosen.archive) : word_list{chosen.archive},
                        [&](const std::string&, const error& problem) {
                          if (!has_choice) throw;
                          found.unreadable.emplace_back(problem.what());
                        });
  } catch (const error& problem) {
    return {.text = fmt::format("no archive fits: {}", problem.what())};
  }
  found.text = fmt::format("no archive fits: {} holds none{}", chosen.archive,
                           found.unreadable.empty() ? "" : " that can be read");
  sort_by_likeness(all, request_for(chosen.command));
  forecaster judge(chosen, gpus, all);
  std::optional<obstacle> closest;
  for (const listed_archive& one : all) {
    const std::optional<objection> refusal = judge.object_to(one);
    if (!refusal) return {true, one.file->path() + " fits this machine and command"};
    if (closest >= refusal->kind) continue;
    closest = refusal->kind;
    found.text = all.size() == 1
                     ? fmt::format("{} does not fit: {}", one.file->path(), refusal->text)
                     : fmt::format("none of {} fits. The closest is {}: {}",
                                   count_text(all.size(), "archive"), one.file->path(), refusal->text);
    // A start would choose this archive too, and not look further.
    if (closest == obstacle::damage) break;
  }
  return found;
}

int fits(const options& chosen) {
  const forecast found = forecast_for(chosen, find_gpus(chosen.emulate));
  print_line(found.text);
  for (const std::string& line : found.unreadable) print_line(line);
  return found.fits ? 0 : failure_status;
}

}  // namespace medusa::cli
