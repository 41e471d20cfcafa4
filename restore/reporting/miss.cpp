#include "restore/reporting/miss.hpp"

#include <array>

#include "runtime/memory/backing.hpp"
#include "serialization/archive.hpp"

namespace medusa {
namespace {

const char* advice_for(reason why) {
  switch (why) {
    case reason::archive_missing: return " Run `medusa capture` to make one.";
    case reason::archive_version: return " Upgrade Medusa, or run `medusa capture` again.";
    case reason::gpu_changed: return " Run `medusa capture` on this GPU; a folder holds an archive for each.";
    case reason::driver_changed: return " Run `medusa capture` again on this driver.";
    case reason::event_unbound: return " Call medusa_bind_event before the stage, at every start.";
    case reason::out_of_memory:
      return " Free some device memory, or run `medusa capture` again with this much.";
    case reason::driver_error:
    case reason::restore_failed: return " `medusa doctor` checks this machine.";
    case reason::graph_changed:
    case reason::graph_not_ready:
    case reason::peer_miss:
    case reason::earlier_miss:
    case reason::range_taken: return "";
    default: return " Run `medusa capture` again.";
  }
}

}  // namespace

const char* code_of(reason why) {
#define MEDUSA_NAME(name) #name,
  constexpr std::array codes{MEDUSA_MISS_REASONS(MEDUSA_NAME)};
#undef MEDUSA_NAME
  return codes.at(static_cast<std::size_t>(why));
}

miss miss::from_current_exception() {
  try {
    throw;
  } catch (const miss& known) {
    return known;
  } catch (const damaged_archive& failure) {
    return {reason::archive_damaged, fmt::format("the archive is damaged: {}", failure.what())};
  } catch (const unknown_archive_version& failure) {
    return {reason::archive_version, failure.what()};
  } catch (const range_taken& failure) {
    return {reason::range_taken, failure.what()};
  } catch (const driver_error& failure) {
    return {failure.status() == CUDA_ERROR_OUT_OF_MEMORY ? reason::out_of_memory : reason::driver_error,
            failure.what()};
  } catch (const std::exception& failure) {
    return {reason::restore_failed, failure.what()};
  }
}

std::string miss::message() const {
  const std::string_view difference = what();
  return fmt::format("{}{}{}", difference, difference.ends_with('.') ? "" : ".", advice_for(why_));
}

}  // namespace medusa
