#include "restore/reporting/wording.hpp"

#include <atomic>
#include <nlohmann/json.hpp>

#include "support/text.hpp"

namespace medusa {
namespace {

using json = nlohmann::json;

constinit std::atomic<rewording_function> rewording = nullptr;

json text_or_null(const std::optional<std::string>& text) { return text ? json(*text) : json(); }

}  // namespace

// The switch has no default, so that the compiler asks for the remedy of each new reason.
const char* remedy_for(reason why) {
  switch (why) {
    case reason::archive_missing:
      return "Check the path and its permissions, or run `medusa capture` to make an archive.";
    case reason::archive_damaged: return "Copy the archive anew, or run `medusa capture` again.";
    case reason::archive_version: return "Upgrade Medusa, or run `medusa capture` again.";
    case reason::gpu_changed: return "Run `medusa capture` on this GPU; a folder holds an archive for each.";
    case reason::driver_changed: return "Run `medusa capture` again on this driver.";
    case reason::ranks_changed:
      return "Use as many GPUs as at capture and every file of that capture, or run `medusa capture` again.";
    case reason::config_changed:
    case reason::condition_failed: return "Undo the change, or run `medusa capture` again.";
    case reason::program_changed:
    case reason::library_changed:
    case reason::module_missing:
      return "Install the software that the capture had, or run `medusa capture` again.";
    case reason::buffer_changed:
    case reason::name_changed:
    case reason::contents_changed:
    case reason::communicator_changed:
    case reason::stage_changed:
      return "Start the program with the flags, input and software of the capture, or run `medusa capture` "
             "again.";
    case reason::event_unbound: return "Call medusa_bind_event before the stage, at every start.";
    case reason::earlier_miss: return "Put that stage right, or run `medusa capture` again.";
    case reason::range_taken: return "A new range needs `medusa capture` to be run again.";
    case reason::out_of_memory:
      return "Free some device memory, or run `medusa capture` again with this much.";
    case reason::peer_miss: return "Read that rank's log, and give all ranks the same command and archive.";
    case reason::graph_changed: return "If the command or its input has changed, run `medusa capture` again.";
    case reason::graph_not_ready: return "If every start has this, run `medusa capture` again.";
    case reason::driver_error:
    case reason::restore_failed: break;
  }
  return "Run `medusa doctor --self-test` to check this machine.";
}

void set_rewording(rewording_function reword) { rewording = reword; }

miss reworded(const miss& failure, const std::vector<config_change>& changes) {
  const rewording_function reword = rewording;
  if (reword == nullptr) return failure;
  json config = json::array();
  for (const config_change& one : changes)
    config.push_back(json::array({one.key, text_or_null(one.was), text_or_null(one.now)}));
  const json facts{
      {"reason", code_of(failure.why())}, {"cause", failure.what()}, {"config", std::move(config)}};
  const char* cause = reword(facts.dump(-1, ' ', false, json::error_handler_t::replace).c_str());
  return cause != nullptr ? miss(failure.why(), printable(cause)) : failure;
}

}  // namespace medusa
