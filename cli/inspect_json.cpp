// Addresses and ids are strings, since many readers of JSON keep only 53 bits of a number.
#include <nlohmann/json.hpp>

#include <array>

#include "cli/inspect.hpp"
#include "cli/output.hpp"
#include "restore/archive/software.hpp"
#include "serialization/evidence_json.hpp"
#include "serialization/start_plan.hpp"
#include "serialization/unstaged.hpp"

namespace medusa::cli {
namespace {

using json = nlohmann::ordered_json;

std::string hex(std::uint64_t number) { return fmt::format("{:#x}", number); }

json allocations_json(const std::vector<allocation_record>& allocations) {
  constexpr std::array kinds{"device", "pinned", "reservation", "imported"};
  json list = json::array();
  for (const allocation_record& each : allocations) {
    list.push_back({{"name", each.name},
                    {"kind", kinds.at(static_cast<std::size_t>(each.key.group.kind))},
                    {"device", each.key.group.device},
                    {"address", hex(each.address)},
                    {"bytes", each.key.group.size}});
  }
  return list;
}

void add_record(json& out, const archive& opened, const stage_entry& saved) {
  const stage_record stage = get_stage(opened, saved.record);
  const config_record config = get_config(opened, stage.config);
  out["config_from_arguments"] = config.from_arguments;
  out["config"] = json::object();
  for (const config_entry& entry : config.entries) out["config"][entry.key] = entry.value;
  for (const char* list : {"graphs", "values", "files", "modules", "kernels"}) out[list] = json::array();
  for (const graph_entry& graph : stage.graphs) {
    out["graphs"].push_back({{"key", graph.key},
                             {"nodes", graph.nodes},
                             {"shape", graph.shape.hex()},
                             {"instantiate_flags", graph.instantiate_flags},
                             {"has_collectives", graph.has_collectives},
                             {"reached_by", code_of(reach_of(saved, out["graphs"].size()))}});
  }
  for (const value_record& value : stage.values) {
    out["values"].push_back({{"key", value.key}, {"bytes", value.bytes.size}});
  }
  for (const file_record& file : stage.files) out["files"].push_back({{"path", file.path}, {"id", file.id}});
  for (const module_record& module : stage.modules) {
    out["modules"].push_back({{"image", module.image.hex()},
                              {"bytes", module.image_size},
                              {"origin", module.origin},
                              {"saved", !module.parts.empty()}});
  }
  for (const kernel_record& kernel : stage.kernels) {
    out["kernels"].push_back({{"name", kernel.name}, {"module", kernel.module}});
  }
  out["dependencies"] = allocations_json(stage.dependencies);
  out["allocations"] = allocations_json(stage.allocations);
}

json rank_json(const archive& opened, const rank_record& rank) {
  json stages = json::array();
  for (const stage_entry& entry : rank.stages) {
    json stage{{"name", entry.name},
               {"saved", is_saved(entry)},
               {"always_runs", is_saved(entry) ? json() : json(why_it_always_runs(entry))},
               {"microseconds", entry.microseconds},
               {"nodes", entry.nodes}};
    if (is_saved(entry)) add_record(stage, opened, entry);
    stages.push_back(std::move(stage));
  }
  return {{"rank", rank.rank},
          {"world_size", rank.world_size},
          {"capture_id", fmt::format("{:016x}", rank.capture_id)},
          {"stages", std::move(stages)}};
}

json files_json(const std::vector<cached_file>& files) {
  json list = json::array();
  for (const cached_file& each : files) list.push_back({{"path", each.path}, {"bytes", each.bytes.size}});
  return list;
}

json plan_json(const plan_record& plan) {
  json out{{"program_memory", plan.program_memory}, {"start_cache", files_json(plan.start_cache)}};
  for (const char* list : {"caches", "reads", "phases"}) out[list] = json::array();
  for (const cache_record& cache : plan.caches)
    out["caches"].push_back(
        {{"name", cache.name}, {"folder", cache.folder}, {"files", files_json(cache.files)}});
  for (const read_file_record& read : plan.reads)
    out["reads"].push_back({{"path", read.path}, {"bytes", bytes_to_read(read)}});
  for (const phase_record& phase : plan.phases) {
    out["phases"].push_back({{"name", phase.name},
                             {"normal_microseconds", phase.normal},
                             {"restored_microseconds", phase.restored}});
  }
  return out;
}

constexpr std::uint64_t seconds_of_a_day = 24UL * 3600;

json shown_words(const std::string& packed) {
  json list = json::array();
  for (const std::string& word : unpack_words(packed)) list.push_back(shown_word(word));
  return list;
}

json packages_json(const origin_record& origin) {
  json packages = json::object();
  for (const file_record& folder : origin.needed) {
    for (const auto& [name, version] : packages_of(folder)) packages[name] = version;
  }
  return packages;
}

json unreadable_json(const std::string& path, const std::string& problem) {
  const file_facts facts = facts_of(path);
  return {{"path", path},
          {"error", problem},
          {"age_days", age_of(facts.modified) / seconds_of_a_day},
          {"bytes", {{"file", facts.bytes}}}};
}

json archive_json(const std::string& path, const options& chosen) {
  const archive opened(path);
  opened.check_whole();
  const index_record& index = opened.index();
  const stored_sizes sizes = measure(opened);
  const std::optional<plan_record> plan = get_plan(opened);
  const std::optional<origin_record> origin = get_origin(opened);
  json ranks = json::array();
  for (const rank_record* rank : chosen_ranks(opened, chosen)) ranks.push_back(rank_json(opened, *rank));
  return {{"path", path},
          {"format_version", archive_format_version},
          {"medusa_version", index.medusa_version},
          {"created", date_text(index.created)},
          {"age_days", age_of(index.created) / seconds_of_a_day},
          {"command", origin ? shown_words(origin->command) : json()},
          {"variables", origin ? shown_words(origin->variables) : json()},
          {"packages", origin ? packages_json(*origin) : json()},
          {"gpu", index.machine.gpu},
          {"driver", index.machine.driver},
          {"emulated", is_emulated(index.machine)},
          {"has_stages", !index.ranks.empty() && !unstaged::is_in(index)},
          {"range_base", hex(index.addresses.address)},
          {"range_bytes", index.addresses.size},
          {"bytes",
           {{"file", opened.file_size()},
            {"graphs", sizes.graphs},
            {"images", sizes.images},
            {"contents", sizes.contents},
            {"other", sizes.other}}},
          {"evidence", evidence_json<json>(index)},
          {"start_plan", plan ? plan_json(*plan) : json()},
          {"ranks", std::move(ranks)}};
}

}  // namespace

int print_json(const options& chosen) {
  json all = json::array();
  int status = 0;
  for (const std::string& path : archives_at(chosen)) {
    try {
      all.push_back(archive_json(path, chosen));
    } catch (const error& problem) {
      if (!is_folder(chosen.archive)) throw;
      all.push_back(unreadable_json(path, problem.what()));
      status = failure_status;
    }
  }
  // As ASCII, no text in it can steer a terminal.
  print((is_folder(chosen.archive) ? all : all.front()).dump(2, ' ', true, json::error_handler_t::replace) +
        '\n');
  return status;
}

}  // namespace medusa::cli
