#include "restore/reporting/miss.hpp"

#include <array>

#include "restore/reporting/wording.hpp"
#include "runtime/memory/backing.hpp"
#include "serialization/archive.hpp"

namespace medusa {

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
  return fmt::format("{}{} {}", difference, difference.ends_with('.') ? "" : ".", remedy_for(why_));
}

}  // namespace medusa
