// Gathers, in one process, the evidence by which `medusa capture` compares a normal and a restored start:
// the state before any request, then the answers, and last the replays. All of it goes into the journal.
//
// The caller holds the mutex of the process's declarations. No failure in here reaches the program.
#pragma once

#include "evidence/graph_witness.hpp"
#include "evidence/stage_watch.hpp"
#include "evidence/state.hpp"

namespace medusa {

class witness {
 public:
  using exec_finder = std::function<CUgraphExec(const std::string& key)>;

  // `restored_graph` is empty in a normal start. A witness lives as long as its process.
  witness(process_state& process, journal_writer& journal, std::string folder, const evidence_plan& plan,
          exec_finder restored_graph = {});

  [[nodiscard]] graph_witness& graphs() { return graphs_; }

  void begin_stage();
  // Null unless this start is to find what the open stage changes.
  [[nodiscard]] stage_watch* watch() { return watch_ ? &*watch_ : nullptr; }
  void skip_replays() { skips_stage_replays_ = true; }
  void note_cache() { carries_caches_ = true; }
  // `stage` is null unless it was saved or restored. Other threads wrote `written_elsewhere` meanwhile.
  void end_stage(const stage_record* stage, const range_set& written_elsewhere = {});

  void begin_answers();
  void put_answer(answer_given answer, std::string_view bytes);
  void ready();

  // Runs `work`, and tells the command if it fails.
  void attempt(const char* what, const std::function<void()>& work);

 private:
  void guess_last_stage(const range_set& ignored);
  void take_state(const range_set& ignored);
  void report_state(state_seen state, const range_set& ignored);
  void take_final_state();
  void note_launches(bool by_probe);
  void replay_graphs();
  void serve_requests();

  process_state& process_;
  journal_writer& journal_;
  std::string folder_;
  evidence_plan plan_;
  rank_plan own_;
  exec_finder restored_graph_;
  global_catalog globals_{process_};
  state_taker state_{process_, globals_};
  graph_witness graphs_{process_, globals_, journal_};
  std::uint32_t stages_ended_ = 0;
  std::uint64_t spent_on_guesses_ = 0;
  bool has_final_state_ = false;

  // The members below belong to the open stage.
  std::optional<stage_watch> watch_;
  bool skips_stage_replays_ = false;
  bool carries_caches_ = false;
};

}  // namespace medusa
