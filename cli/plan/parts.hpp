// The variables of the start plan, which docs/start-plan.md explains.
#pragma once

#include <string>
#include <string_view>

namespace medusa::cli {

inline constexpr const char* plan_off_variable = "MEDUSA_PLAN_OFF";
// The folder whose files a capture saves, and which holds them again in each later start.
inline constexpr const char* start_cache_variable = "MEDUSA_START_CACHE";

// Returns false if MEDUSA_PLAN_OFF lists `part` or "all". Throws if it lists something that is no part.
[[nodiscard]] bool is_part_on(std::string_view part);
[[nodiscard]] inline bool is_plan_on() { return is_part_on("all"); }

// Gives the program its start cache, and the Python modules that use it.
void give_start_cache(const std::string& folder);

}  // namespace medusa::cli
