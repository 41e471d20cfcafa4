// Applies a stage: puts into the process all that the skipped stage would have left there, apart from its
// graphs. Each step is noted in an undo list, which the destructor runs unless `commit` has been called.
#pragma once

#include <functional>

#include "restore/stages/code_cache.hpp"
#include "runtime/rows.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class stage_applier {
 public:
  // Unless `cached_code` is null, the applier does not set up modules and kernels again.
  stage_applier(process_state& process, const chunk_source& chunks, const prepared_stage& prepared,
                std::uint32_t stage_id, const stage_code* cached_code);
  ~stage_applier();
  stage_applier(const stage_applier&) = delete;
  stage_applier& operator=(const stage_applier&) = delete;

  [[nodiscard]] const restored_stage& stage() const { return *stage_; }
  [[nodiscard]] const std::vector<module_pointer>& modules() const {
    return cached_code_ != nullptr ? cached_code_->modules : modules_;
  }
  [[nodiscard]] bool has_imports() const;

  // Takes every step that needs no other rank. Call it with the stage's context current, and with a relaxed
  // stream capture mode. It calls `before_resizing_clusters` before it changes the cluster size that a kernel
  // requires, since the graphs of earlier stages have to be built with the old one.
  void apply(std::function<void()> before_resizing_clusters);
  void open_imports(const std::vector<ballot>& ballots);
  [[nodiscard]] std::shared_ptr<const restored_stage> commit();

 private:
  void find_events();
  void find_communicators();
  void load_modules();
  void find_kernels();
  void set_attributes(const kernel_record& record, const restored_stage::kernel& kernel);
  void find_globals();
  void allocate();
  void map(const mapping_record& mapping);
  void repeat_copies();
  void write_contents();
  [[nodiscard]] memory_row row_at(const place& start, std::uint64_t size, row_locator& in_fixed_range) const;
  [[nodiscard]] bool is_own(const place& where) const;
  void keep_for_undo(std::vector<memory_row> rows);

  process_state& process_;
  const chunk_source& chunks_;
  std::uint32_t stage_id_;
  const stage_code* cached_code_;
  const prepared_stage& prepared_;
  std::shared_ptr<restored_stage> stage_;
  const stage_record& record_;
  std::vector<module_pointer> modules_;
  std::function<void()> before_resizing_clusters_;
  std::vector<std::function<void()>> undo_;  // run last to first
};

}  // namespace medusa
