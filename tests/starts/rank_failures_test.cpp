// One of three ranks is killed, stalls, or has its archive damaged, at each step of a start.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <sstream>

#include "tests/starts/nccl.hpp"
#include "tests/support/sanitizers.hpp"

namespace medusa::testing {
namespace {

using ::testing::ContainsRegex;

constexpr int victim = 1;
// A recording has a step inside each of its two stages. A restore has two steps around its second vote
// instead.
constexpr int steps = 7;

// The variant is the fault, the number of its step, and "recording" or "restoring".
class fault {
 public:
  explicit fault(program& engine) : engine_(engine) {
    std::string when;
    std::istringstream(engine.variant()) >> kind_ >> steps_left_ >> when;
    if (engine.rank != victim || (when == "restoring") != (std::getenv("MEDUSA_ARCHIVE") != nullptr))
      kind_.clear();
    MUST(medusa_set_ranks(engine.rank, engine.world_size, gather, this));
  }

  // The first vote has no steps, since only the program's all-gather can name a rank that misses that one.
  // After the last vote, the ranks wait only in the program's own calls.
  void stage(const char* name, const std::function<void()>& work) {
    step();
    votes_ = 0;
    engine_.stage(name, [&] {
      step();
      work();
    });
    votes_ = -1;
  }

  void step(bool can_hang = true) {
    if (steps_left_-- != 0) return;
    if (kind_ == "kill") raise(SIGKILL);
    if (kind_ == "stop" || (kind_ == "hang" && !can_hang)) raise(SIGSTOP);
    if (kind_ == "hang") pause();
    if (kind_ == "truncate") MUST(truncate(std::getenv("MEDUSA_ARCHIVE"), 100));
  }

 private:
  static int gather(void* context, const void* send, void* receive, std::size_t size) {
    fault& self = *static_cast<fault*>(context);
    // To Medusa, a thread that hangs here looks like one that waits for the others.
    if (self.votes_ > 0) self.step(false);
    self.engine_.gather(send, size).copy(static_cast<char*>(receive), self.engine_.world_size * size);
    if (self.votes_ < 0) return 0;
    ++self.votes_;
    self.step();
    return 0;
  }

  program& engine_;
  std::string kind_;
  int steps_left_ = 0;
  int votes_ = -1;  // in the open stage, or -1 if it has no steps
};

// A launcher that neither stops the ranks when one ends nor ends before they all have.
void become_patient_launcher() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  if (fork() == 0) return;
  int worst = 0;
  for (int status = 0; wait(&status) > 0;) worst |= status != 0 ? 1 : 0;
  _exit(worst);
}

void job(program& engine) {
  become_patient_launcher();
  engine.become_ranks(3);
  if (engine.rank != victim) prctl(PR_SET_PDEATHSIG, 0);
  fault planned(engine);
  engine.start();
  const CUdeviceptr in = engine.buffer(100 * engine.rank);
  const CUdeviceptr out = engine.buffer(0, 1024);
  MUST(medusa_mark_scratch(out, 1024));
  ncclComm_t group = join(engine);
  all_reduce(engine, group, in, out);
  CUipcMemHandle handle{};
  MUST(cuIpcGetMemHandle(&handle, in));
  engine.gather(&handle, sizeof handle)
      .copy(handle.reserved, sizeof handle, (engine.rank == victim ? 0 : victim) * sizeof handle);
  meet(engine);

  engine.stage("first vote", [] {});
  planned.stage("nccl", [&] { engine.put("nccl", [&] { all_reduce(engine, group, in, out); }); });
  planned.stage("imports", [&] {
    CUdeviceptr opened = 0;
    MUST(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    engine.put("imports", [&] { engine.mix(out, opened); });
  });
  planned.step();
  for (const char* key : {"nccl", "imports"}) engine.exec(key);
  engine.stage("last vote", [] {});
  for (const char* key : {"nccl", "imports"}) engine.run_undescribed(key);
  engine.show(out);
  meet(engine);
}

void expect_both_others_name_the_victim(const start& ended) {
  EXPECT_NE(ended.status, 0);
  EXPECT_EQ(ended.results, "");
  for (const std::string rank : {"0", "2"})
    EXPECT_THAT(ended.err, ContainsRegex("rank " + rank + " ends while [^\n]*The cause is that rank 1 "));
}

// The seeds 0, 1 and 2 together give every fault at every step.
int seed() {
  const char* text = std::getenv("MEDUSA_TEST_SEED");
  return text != nullptr ? std::stoi(text) : 0;
}

// The starts mostly wait for their timeouts, so they run side by side.
void sweep(start (scenario::*launch)(const std::string&), scenario& starts, int offset, const char* when,
           const std::function<void(const start&)>& check) {
  constexpr std::array faults{"kill", "stop", "hang"};
  std::map<std::string, std::future<start>> running;
  for (int step = 0; step < steps; ++step) {
    const std::string variant = std::string(faults.at((step + offset + seed()) % faults.size())) + ' ' +
                                std::to_string(step) + ' ' + when;
    running[variant] = std::async(std::launch::async, launch, &starts, variant);
  }
  for (auto& [variant, result] : running) {
    SCOPED_TRACE(variant);
    check(result.get());
  }
}

TEST(rank_failures, end_the_other_ranks_with_the_name_of_the_one_that_died_or_stalled) {
  ONLY_ON_EMULATOR();
  scenario starts(job);
  starts.expect_captured();
  const std::string archive = read_file(starts.archive);
  starts.changes["MEDUSA_PEER_TIMEOUT"] = has_shadow_memory ? "8" : "3";
  sweep(&scenario::restore, starts, 0, "restoring", expect_both_others_name_the_victim);

  // The command may stop the ranks before they have ended by themselves.
  const auto expect_failed_capture = [&](const start& ended) {
    EXPECT_EQ(ended.status, 1);
    EXPECT_THAT(ended.err,
                ContainsRegex("The cause is that rank 1 |of rank 1 cannot be opened|rank 1 ended before"));
    EXPECT_THAT(ended.err, Not(ContainsRegex("The cause is that (each|rank [02])")));
    EXPECT_TRUE(read_file(starts.archive) == archive);
  };
  sweep(&scenario::capture, starts, 1, "recording", expect_failed_capture);
  sweep(&scenario::capture, starts, 2, "restoring", expect_failed_capture);
}

TEST(rank_failures, a_damaged_archive_never_gives_other_sums) {
  ONLY_ON_EMULATOR();
  scenario starts(job);
  starts.expect_captured();
  const std::string whole = read_file(starts.archive);
  const std::string expected = starts.normal().results;
  ASSERT_NE(expected, "");
  const std::string own = starts.folder / "own.medusa";
  starts.changes["MEDUSA_TEST_ARCHIVE_OF_RANK_1"] = own;
  starts.changes["MEDUSA_PEER_TIMEOUT"] = "10";
  for (int step = 0; step < steps; ++step) {
    SCOPED_TRACE(step);
    std::string damaged = whole;
    damaged[(step * whole.size() / steps + seed()) % whole.size()] ^= 1;
    write_file(own, damaged);
    const start missed = starts.restore();
    EXPECT_EQ(missed.results, expected) << missed;
    EXPECT_THAT(missed.err,
                ContainsRegex("rank 0: stage \"first vote\" runs normally: rank 1 cannot restore it"));

    // Medusa may have read all that it needs by then. If it has not, the stage misses or the graph is an
    // error.
    write_file(own, whole);
    const start cut = starts.restore("truncate " + std::to_string(step) + " restoring");
    if (cut.status != 0) {
      expect_both_others_name_the_victim(cut);
    } else {
      EXPECT_EQ(cut.results, expected) << cut;
    }
  }
}

}  // namespace
}  // namespace medusa::testing
