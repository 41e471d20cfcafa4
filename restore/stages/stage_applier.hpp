// Puts into the process what a skipped stage would have left there, all but its graphs.
// Unless it is committed, it takes everything out again.
#pragma once

#include <functional>

#include "restore/stages/stage_memo.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class stage_applier {
 public:
  // It leaves out what `recalled` says that an earlier stage has done.
  stage_applier(process_state& process, const chunk_source& chunks, const prepared_stage& prepared,
                std::uint32_t stage_id, const stage_memo::findings& recalled = {});
  ~stage_applier();
  stage_applier(const stage_applier&) = delete;
  stage_applier& operator=(const stage_applier&) = delete;

  [[nodiscard]] const restored_stage& stage() const { return *stage_; }
  [[nodiscard]] const std::vector<module_pointer>& modules() const {
    return recalled_.known_code != nullptr ? recalled_.known_code->modules : modules_;
  }
  [[nodiscard]] bool has_imports() const;

  // All that needs no other rank. Call it with the stage's context current, and a relaxed capture mode.
  void install();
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
  void write_contents();
  [[nodiscard]] std::uint32_t device_of(const place& where) const;
  [[nodiscard]] bool is_own(const place& where) const;
  void keep_for_undo(std::uint32_t device, range addresses);

  process_state& process_;
  const chunk_source& chunks_;
  std::uint32_t stage_id_;
  stage_memo::findings recalled_;
  std::shared_ptr<restored_stage> stage_;
  const stage_record& record_;
  std::vector<module_pointer> modules_;
  std::vector<std::function<void()>> undo_;  // run last to first
};

}  // namespace medusa
