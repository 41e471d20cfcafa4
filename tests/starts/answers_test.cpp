// The answers and caches that a program hands to capture.

#include <cmath>
#include <filesystem>
#include <random>

#include "tests/starts/evidence.hpp"

namespace medusa::testing {
namespace {

using ::testing::AllOf;

// Its warm-up leaves something in a buffer that every request overwrites.
void dirties_its_output(program& engine) {
  engine.start();
  const CUdeviceptr in = engine.buffer(1);
  const CUdeviceptr out = engine.buffer(0);
  if (engine.is("weights")) MUST(medusa_mark_weights(out, buffer_bytes));
  const auto step = [&](unsigned value) {
    engine.launch("store", out, value);
    engine.mix(out, in);
  };
  engine.stage("graphs", [&] {
    step(9);
    if (engine.is("global")) engine.launch("count_in_global");
    engine.put("first", [&] { step(1); });
    engine.put("second", [&] { step(2); });
  });
  if (wants_answers()) {
    for (const char* key : {"first", "second"}) {
      if (engine.is("one graph") && key[0] == 's') continue;
      engine.run_undescribed(key);
      answer_with(engine, key, out);
    }
    step(3);
    answer_with(engine, "eager", out, MEDUSA_ANSWER_BYTES,
                engine.is("no eager paths") ? 0 : MEDUSA_ANSWER_EAGER);
  }
  become_ready();
  engine.run("second");
  engine.show(out);
}

TEST(answers, excuse_a_difference_only_if_they_ran_all_that_could_read_it) {
  scenario starts(dirties_its_output);
  EXPECT_THAT(starts.expect_captured().err,
              AllOf(HasSubstr("in 2 starts"), HasSubstr("3 answers agreed"),
                    HasSubstr("answers reached 2 of 2 graphs"), HasSubstr("harmless: 128 bytes")));
  EXPECT_EQ(inspected(starts)["ranks"][0]["stages"][0]["graphs"][1]["reached_by"], "answers");
  EXPECT_THAT(starts.expect_stages("restored").err, HasSubstr("answers at capture reached 2 of 2 graphs"));
  for (const char* variant : {"no eager paths", "weights", "global", "one graph"}) {
    starts.expect_restored(variant);
    EXPECT_EQ(evidence_of(starts)["repaired_bytes"], buffer_bytes) << variant;
  }
  EXPECT_EQ(evidence_of(starts)["graphs_reached_by_answers"], 1);
}

TEST(answers, one_that_differs_is_laid_to_its_graphs_or_else_to_the_memory_that_differs) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(0);
    const CUdeviceptr table = engine.buffer(1);
    unsigned lost = 0;
    for (const std::string name : {"first", "second"}) {
      engine.stage(name.c_str(), [&] {
        engine.launch("store", out, 9U);
        if (name == "first" && engine.is("host state")) lost = 1;
        if (name == "first" && engine.is("table")) engine.launch("store", table, 8U);
        engine.put(name, [&] { engine.launch("store", out, 1U); });
      });
    }
    if (wants_answers()) {
      for (const char* key : {"second", "first"}) {
        engine.run_undescribed(key);
        if (key[0] == 'f') engine.mix(out, out, lost);
        answer_with(engine, key, out);
      }
      answer_with(engine, "eager", table, MEDUSA_ANSWER_BYTES, MEDUSA_ANSWER_EAGER);
    }
    become_ready();
    engine.print(std::to_string(lost));
    engine.show(table);
  });
  starts.expect_always_runs("stage \"first\" always runs: answer \"first\" differed", "host state");
  EXPECT_EQ(evidence_of(starts)["repaired_bytes"], 0);
  EXPECT_THAT(starts.expect_captured("table").err, HasSubstr("repaired: "));
  starts.expect_stages("restored,restored", "table");
}

// The first stage sets a number on the host, which a restored start lacks. The answer that uses it launches
// that stage's graph, and has noise of the variant's size.
void loses_host_state(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  const CUdeviceptr other = engine.buffer(2);
  const auto number_after = [&](const char* word) {
    return std::stod(engine.variant().substr(engine.variant().find(word) + std::strlen(word)));
  };
  const double noise = number_after("noise");
  const double effect = number_after("effect");
  double lost = 0;
  engine.stage("scale", [&] {
    lost = effect;
    engine.put("scaled", [&] { engine.mix(out, out); });
  });
  engine.stage("plain", [&] { engine.put("plain", [&] { engine.mix(other, other); }); });
  if (wants_answers()) {
    std::random_device random;
    std::array<double, 200> numbers{};
    for (double& one : numbers) one = 1 + lost + std::uniform_real_distribution(-noise, noise)(random);
    numbers[0] = -HUGE_VAL;
    numbers[1] = NAN;
    engine.run_undescribed("scaled");
    MUST(medusa_put_answer("numbers", MEDUSA_ANSWER_FLOAT64, numbers.data(), sizeof numbers, 0));
    engine.run_undescribed("plain");
    answer_with(engine, "plain", other);
    const unsigned id = noise == 0 ? 0 : random();
    MUST(medusa_put_answer("id", MEDUSA_ANSWER_BYTES, &id, sizeof id, 0));
  }
  become_ready();
  engine.print(std::to_string(lost));
}

TEST(answers, numbers_may_differ_by_four_times_the_noise_up_to_the_cap) {
  scenario starts(loses_host_state);
  EXPECT_THAT(starts.expect_captured("noise 0.001, effect 0").err,
              AllOf(HasSubstr("in 3 starts"), HasSubstr("2 answers agreed, within the noise"),
                    HasSubstr("1 answer differ between normal starts")));
  starts.expect_stages("restored,restored", "noise 0.001, effect 0");
  for (const char* variant : {"noise 0, effect 0.000001", "noise 0.001, effect 0.015"})
    starts.expect_always_runs("stage \"scale\" always runs: answer \"numbers\" differed by", variant);
  // Noise this large would hide anything.
  EXPECT_THAT(starts.expect_captured("noise 0.2, effect 0.1").err, HasSubstr("stage \"scale\" always runs"));
  EXPECT_EQ(starts.restore("noise 0.2, effect 0.1").stages, "always_runs,always_runs");
}

TEST(answers, misuse_is_an_error_with_a_message) {
  scenario starts([](program& engine) {
    engine.start();
    const auto expect = [](medusa_status status, const char* part) {
      MUST_HOLD(status != MEDUSA_OK && std::strstr(medusa_last_error(), part) != nullptr);
    };
    int wanted = 1;
    MUST(medusa_stage_begin("stage", &wanted));
    expect(medusa_begin_answers(&wanted), "outside stages");
    expect(medusa_note_cache("A=B", 0), "equals sign");
    MUST(medusa_stage_end(1));
    expect(medusa_skip_replays(), "no stage is open");
    expect(medusa_note_cache(nullptr, 0), "no stage is open");
    expect(medusa_begin_answers(nullptr), "null");
    expect(medusa_put_answer("key", MEDUSA_ANSWER_FLOAT32, "abcde", 5, 0), "no multiple");
    expect(medusa_put_answer("key", MEDUSA_ANSWER_BYTES, "", 0, 0), "empty");
    expect(medusa_put_answer("key", MEDUSA_ANSWER_BYTES, nullptr, 1, 0), "null");
    expect(medusa_put_answer("key", MEDUSA_ANSWER_BYTES, "a", 1, 2), "no such flag");
    MUST(medusa_put_answer("key", MEDUSA_ANSWER_BYTES, "a", 1, 0));
    expect(medusa_put_answer("key", MEDUSA_ANSWER_BYTES, "a", 1, 0), "given already");
    MUST_HOLD(wants_answers() == (mode_now() == MEDUSA_MODE_RECORD || mode_now() == MEDUSA_MODE_CHECK));
    become_ready();
    expect(medusa_put_answer("late", MEDUSA_ANSWER_BYTES, "a", 1, 0), "before medusa_ready");
  });
  starts.expect_captured();
  const start restored = starts.restore();
  EXPECT_EQ(restored.status, 0) << restored;
}

// A tuner that chooses differently each time, and keeps its choice in a cache that the archive carries.
void tunes(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  const std::string cache = std::string(std::getenv("TEST_CACHE")) + "/choice";
  const bool was_cold = !std::filesystem::exists(cache);
  const void* carried = nullptr;
  std::size_t size = 0;
  if (was_cold && medusa_get_condition("choice", &carried, &size) == MEDUSA_OK)
    write_file(cache, {static_cast<const char*>(carried), size});
  if (!std::filesystem::exists(cache)) write_file(cache, std::to_string(getpid()));
  const std::string choice = read_file(cache);
  engine.print(was_cold ? "cold" : "warm");
  unsigned lost = 0;
  engine.stage("graphs", [&] {
    lost = engine.is("loses state") ? 1 : 0;
    const int blocks = was_cold ? 10 : 20;
    MUST(medusa_put_value("blocks", &blocks, sizeof blocks));
    engine.put("graph", [&] { engine.launch("store", out, std::stoi(choice)); });
  });
  if (wants_answers()) {
    engine.launch("store", out, std::stoi(choice) + lost);
    answer_with(engine, "eager", out, MEDUSA_ANSWER_BYTES, MEDUSA_ANSWER_EAGER);
  }
  engine.stage("caches", [&] {
    MUST(medusa_put_condition("choice", choice.data(), choice.size()));
    MUST(medusa_note_cache("TEST_CACHE", was_cold));
  });
  become_ready();
  engine.print("choice " + choice);
  if (medusa_get_value("blocks", &carried, &size) == MEDUSA_OK)
    engine.print(std::to_string(*static_cast<const int*>(carried)) + " blocks");
}

TEST(caches, capture_records_a_warm_start_and_checks_it_with_only_the_archives_caches) {
  scenario starts(tunes);
  const auto use_empty_cache = [&](const char* name) {
    std::filesystem::create_directory(starts.folder / name);
    starts.changes = {{"TEST_CACHE", starts.folder / name}};
  };
  use_empty_cache("capture");
  const start cold = starts.expect_captured();
  EXPECT_EQ(cold.results, "result 0: cold\nresult 0: warm\nresult 0: cold\n");
  EXPECT_THAT(cold.err, HasSubstr("that filling them took here"));
  const start warm = starts.expect_captured();
  EXPECT_EQ(warm.results, "result 0: warm\nresult 0: cold\n");
  EXPECT_THAT(warm.err, HasSubstr("the compiling that they save was not measured"));
  const std::string choice = "choice " + read_file(starts.folder / "capture/choice");
  use_empty_cache("pod");
  EXPECT_THAT(starts.restore().results, AllOf(HasSubstr(choice), HasSubstr("20 blocks")));

  EXPECT_THAT(starts.expect_captured("loses state").err, HasSubstr("holds the caches alone"));
  use_empty_cache("another pod");
  const start restored = starts.restore("loses state");
  EXPECT_THAT(restored.results, HasSubstr(choice));
  EXPECT_THAT(restored.stages, ::testing::StartsWith("always_runs,"));
}

}  // namespace
}  // namespace medusa::testing
