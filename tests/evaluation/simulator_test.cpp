#include "evaluation/simulation/simulator.hpp"

#include <algorithm>
#include <random>

#include "evaluation/json.hpp"
#include "evaluation/modes.hpp"
#include "tests/evaluation/helpers.hpp"

namespace medusa::eval {
namespace {

using ::testing::ElementsAre;

// Loading takes 2 s, a prefill 0.1 s, and a decode step 0.01 s for each request in the batch.
profile round_numbers() {
  return {.model = "m",
          .process_start = 0.5,
          .loading = {{"sync", 2}, {"without_cuda_graph", 1}},
          .prefill = prefill_time{0.1, 0},
          .graph_steps = {{1, 0.01}, {2, 0.02}},
          .eager_steps = {{1, 0.05}}};
}

simulation run(std::vector<request> requests, const policy& chosen = {},
               const profile& times = round_numbers()) {
  return simulate(times, sync_mode, {std::move(requests)}, chosen);
}

TEST(Simulator, OneRequestWaitsForLoadingAndPrefill) {
  const simulation result = run({{0, 5, 11}});
  EXPECT_THAT(result.ttft, ElementsAre(2.1));
  EXPECT_EQ(result.seconds, 3);  // it ends at 2.2, and the next poll frees the slot
  EXPECT_THAT(simulate(round_numbers(), sync_mode, {{{0, 5, 11}}}, {}, true).ttft, ElementsAre(2.6));
  // 1 + 0.1 + 40 eager steps of 0.05
  EXPECT_EQ(simulate(round_numbers(), eager_mode, {{{0, 5, 41}}}, {}).seconds, 4);
}

TEST(Simulator, AWorkerAdmitsOneRequestAStep) {
  EXPECT_THAT(run({{0, 5, 9}, {0.5, 5, 9}, {1, 5, 9}}).ttft, ElementsAre(2.1, 1.7, 1.3));
}

TEST(Simulator, AnArrivalWaitsForTheStepUnderWay) {
  // Steps end at 2.11, 2.12 and so on. After the second prefill they take 0.02, from 2.61.
  EXPECT_THAT(run({{0, 5, 500}, {2.504, 5, 500}, {2.65, 5, 2}}).ttft, ElementsAre(2.1, 0.106, 0.1));
}

TEST(Simulator, AnIdleWorkerServesUntilThePollAndThenGoes) {
  const simulation result = run({{0, 5, 1}, {2.5, 5, 1}, {3, 5, 1}, {1000.5, 5, 1}});
  EXPECT_THAT(result.ttft, ElementsAre(2.1, 0.1, 2.1, 2.1));
  EXPECT_EQ(result.cold_starts, 3);
  EXPECT_EQ(result.seconds, 1003);
}

TEST(Simulator, CountsFallOnlyAtAPoll) {
  // The second request has ended by 2.3, yet it fills the first worker until 3.
  const std::vector<request> requests{{0, 5, 500}, {0, 5, 1}, {2.9, 5, 1}, {3, 5, 1}};
  EXPECT_THAT(run(requests, {.in_flight_limit = 2}).ttft, ElementsAre(2.1, 2.2, 2.1, 0.1));
}

TEST(Simulator, AFullBatchMakesRequestsWait) {
  profile times = round_numbers();
  times.max_batch = 1;
  times.prefill = {0.1, 0.001};
  EXPECT_THAT(run({{0, 100, 11}, {0, 300, 1}}, {}, times).ttft, ElementsAre(2.2, 2.7));
}

TEST(Autoscaler, MatchesThePolicyAsItIsWorded) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): it must repeat
  autoscaler scaler({.slots = 5, .in_flight_limit = 3});
  std::vector<int> counts(5);
  std::vector<int> running(5);
  for (int event = 0; event < 20000; ++event) {
    const unsigned choice = random() % 16;
    if (choice < (event / 200 % 2 == 0 ? 8U : 2U)) {
      auto expected = std::ranges::find_if(counts, [](int count) { return count > 0 && count < 3; });
      if (expected == counts.end()) expected = std::ranges::min_element(counts);
      const autoscaler::placement place = scaler.place();
      ASSERT_EQ(place.slot, expected - counts.begin());
      ASSERT_EQ(place.starts_worker, ++*expected == 1);
      ++running[place.slot];
    } else if (choice == 15) {
      scaler.poll();
      counts = running;
    } else if (const int slot = static_cast<int>(random() % 5); running[slot] > 0) {
      --running[slot];
      scaler.note_end(slot);
    }
  }
}

TEST(Profile, InterpolatesStepsAndSurvivesSaving) {
  const step_times known{{1, 1}, {3, 2}, {7, 6}};
  EXPECT_EQ(step_seconds(known, 2), 1.5);
  EXPECT_EQ(step_seconds(known, 9), 8);
  EXPECT_EQ(step_seconds({{1, 2}, {2, 1}}, 50), 1);

  const testing::temporary_folder folder;
  testing::write_file(folder / "p.json", "\xef\xbb\xbf" + profile_json(round_numbers()));
  EXPECT_EQ(profile_json(load_profile(folder / "p.json")), profile_json(round_numbers()));
  const auto refusal = [&](const char* text) {
    testing::write_file(folder / "p.json", text);
    return testing::run(medusa_eval({"simulate", "--profile", folder / "p.json", "--mode", "sync"})).err;
  };
  EXPECT_THAT(refusal(R"({"loading_s": {"sync": -1}})"), HasSubstr("/loading_s/sync must be from 0"));
  EXPECT_THAT(refusal(R"({"loading_s": {"sync": 1}})"), HasSubstr("lacks /prefill"));
  EXPECT_THAT(refusal("{\n\"a\": }"), HasSubstr("line 2"));
}

TEST(Profile, FittingFindsThePrefillThatMadeTheData) {
  profile times = load_profile("llama-7b");
  const trace load = generate_trace({.rate = 2, .seconds = 40});
  const ttft_series known = series_of(simulate(times, sync_mode, load, {}), times, sync_mode, load);
  const double base = std::exchange(times.prefill, std::nullopt)->base;
  EXPECT_NEAR(fit_prefill(times, load, {}, {known}).base, base, base / 5);
}

TEST(Trace, IsPoissonWithShareGptLengthsAndRepeats) {
  const trace load = generate_trace({.rate = 50, .seconds = 200});
  const auto count = static_cast<double>(load.requests.size());
  double prompts = 0;
  double outputs = 0;
  for (const request& each : load.requests) {
    ASSERT_LT(each.prompt_tokens + each.output_tokens, 2048);
    prompts += each.prompt_tokens;
    outputs += each.output_tokens;
  }
  EXPECT_NEAR(count, 10000, 300);
  EXPECT_NEAR(prompts / count, 160, 15);
  EXPECT_NEAR(outputs / count, 357, 20);
  EXPECT_EQ(trace_csv(generate_trace({})), trace_csv(generate_trace({})));
  EXPECT_NE(trace_csv(generate_trace({})), trace_csv(generate_trace({.seed = 2})));
}

// Figure 3 times whole requests, so a step that is its time over 338 would count the prefills twice.
TEST(Profile, ShippedOnesGiveFigure3WhenItsRunsAreSimulated) {
  struct quoted {
    const char* profile;
    std::string_view mode;
    int batch;
    double seconds;
  };
  for (const quoted& each : {quoted{"qwen-4b", sync_mode, 1, 3.016137},
                             {"qwen-4b", sync_mode, 8, 3.789646},
                             {"qwen-4b", eager_mode, 1, 4.151223},
                             {"qwen-4b", eager_mode, 8, 4.557209},
                             {"llama-7b", sync_mode, 1, 4.406464},
                             {"llama-7b", sync_mode, 8, 5.047818},
                             {"llama-7b", eager_mode, 1, 4.489629},
                             {"llama-7b", eager_mode, 8, 5.091065}}) {
    profile times = load_profile(each.profile);
    times.loading[std::string(each.mode)] = 0;
    const trace together{std::vector<request>(each.batch, {0, 161, 338})};
    EXPECT_NEAR(simulate(times, each.mode, together, {.poll_seconds = 0.001}).seconds, each.seconds, 0.001)
        << each.profile << ' ' << each.mode << ' ' << each.batch;
  }
}

TEST(Simulate, PrintsJsonForALargeFleet) {
  const testing::outcome result =
      testing::run(medusa_eval({"simulate", "--profile", "qwen-4b", "--mode", "sync", "--qps", "3000",
                                "--requests", "100000", "--slots", "1000", "--json"}));
  ASSERT_EQ(result.status, 0) << result;
  const json_document printed(result.out);
  EXPECT_EQ(printed.number("/count"), 100000);
  EXPECT_LT(printed.number("/ttft_p50"), printed.number("/ttft_p99"));
  EXPECT_GT(printed.number("/throughput"), 1000);
  EXPECT_THAT(*printed.text("/origin"), ::testing::StartsWith("simulated from"));
}

TEST(Simulate, ABareEvalShowsRestoreAheadAtEveryRate) {
  const testing::temporary_folder folder;
  const testing::outcome result = testing::run(medusa_eval({"-o", folder / "out"}));
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_THAT(result.out, HasSubstr("Median error over 16 rows"));
  const std::vector<ttft_series> series = read_results({folder / "out"}).series;
  ASSERT_EQ(series.size(), 2U * 4 * 8);
  for (const ttft_series& each : series) {
    const name_parts parts = parts_of(each.name);
    const auto restored = std::ranges::find(
        series, series_name(parts.model, restored_mode, std::stod(parts.rate)), &ttft_series::name);
    EXPECT_LE(restored->p99, each.p99) << each.name;
  }
}

TEST(Simulate, ComesNearFigure10OnItsTraces) {
  if (reference_folder().empty()) GTEST_SKIP() << no_reference;
  const std::vector<ttft_series> published =
      read_results({reference_folder() + "/published/Figure10"}).series;
  const std::vector<trace> loads{read_trace(reference_folder() + "/traces/qps2.csv"),
                                 read_trace(reference_folder() + "/traces/qps10.csv")};
  std::vector<ttft_series> ours;
  for (const std::string& name : shipped_profiles()) {
    const profile times = load_profile(name);
    const prefill_time fitted = fit_prefill(times, loads[0], {}, published);
    EXPECT_NEAR(times.prefill->base, fitted.base, 1e-7);
    EXPECT_NEAR(times.prefill->per_token, fitted.per_token, 1e-10);
    for (const trace& load : loads) {
      for (const std::string_view mode : all_modes) {
        ours.push_back(series_of(simulate(times, mode, load, {}), times, mode, load));
      }
      EXPECT_EQ(std::ranges::min_element(ours.end() - 4, ours.end(), {}, &ttft_series::p99), ours.end() - 1);
    }
  }
  const std::vector<comparison> rows = compare(ours, published);
  ASSERT_EQ(rows.size(), 16U);
  EXPECT_LE(median_error(rows, &comparison::p50_error), 0.05);
  EXPECT_LE(median_error(rows, &comparison::p99_error), 0.10);
}

}  // namespace
}  // namespace medusa::eval
