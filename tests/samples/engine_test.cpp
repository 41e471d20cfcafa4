// The sample engine on one rank, without Medusa.
#include "tests/samples/engine.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "tests/samples/model_folder.hpp"
#include "tests/samples/reference.hpp"

namespace medusa::testing {
namespace {

using llm::number_format;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Each token must be the reference's choice, or tie with it to within fp32's rounding.
void expect_as_reference(const json& report, const std::string& folder) {
  const llm::model source = llm::open_model(folder, {});
  std::set<int> distinct;
  for (const json& completion : report.at("completions")) {
    reference_sequence sequence(source);
    std::vector<double> logits;
    for (const int token : completion.at("prompt_tokens")) logits = sequence.append(token);
    for (const int token : completion.at("tokens")) {
      ASSERT_NEAR(logits.at(token), std::ranges::max(logits), 1e-3) << completion;
      logits = sequence.append(token);
      distinct.insert(token);
    }
  }
  EXPECT_GT(distinct.size(), 10) << "so few tokens would hide an error";
}

// The long one takes several steps to prefill, and more KV blocks than attention has warps.
command three_prompts() {
  std::string long_prompt;
  for (int i = 0; long_prompt.size() < 140; ++i) long_prompt += std::to_string(i * i) + " ";
  return {"--prompt",     "a",  "--prompt", "Two, or three?", "--prompt", long_prompt,
          "--max-tokens", "24", "--json"};
}

TEST(engine, the_built_in_model_computes_what_the_host_does) {
  expect_as_reference(report_of(run(engine({"--workload", "60", "--json"}))), "");
}

TEST(engine, llama_in_each_format_computes_what_the_host_does) {
  for (const number_format format : {number_format::bf16, number_format::fp16, number_format::fp32}) {
    SCOPED_TRACE(name_of(format));
    const model_folder folder(small_config("llama"), format);
    expect_as_reference(report_of(run(engine(three_prompts() + command{"--model", folder.path()}))),
                        folder.path());
  }
}

TEST(engine, qwen2_with_tied_embeddings_on_two_ranks_computes_what_the_host_does) {
  json config = small_config("qwen2");
  config["tie_word_embeddings"] = true;
  config["vocab_size"] = 4100;  // two blocks of argmax
  config["rope_theta"] = 500;
  const model_folder folder(config);
  const command options = three_prompts() + command{"--model", folder.path()} + on_ranks(2, "custom");
  expect_as_reference(report_of(run(engine(options))), folder.path());
}

TEST(engine, eight_ranks_compute_what_the_host_does) {
  NEEDS_RANKS(8, "custom");
  expect_as_reference(report_of(run(engine(three_prompts() + on_ranks(8, "custom")))), "");
}

TEST(engine, the_workload_mixes_every_graph_with_eager_steps) {
  const json report = report_of(run(engine({"--workload", "300", "--json"})));
  EXPECT_GT(report.at("eager_steps"), 10);
  for (const char* size : {"1", "2", "4", "8"}) EXPECT_GT(report.at("graph_steps").at(size), 10);
}

TEST(engine, tokens_do_not_depend_on_graphs_batches_or_loading) {
  const auto expected = tokens_of(report_of(run(engine(three_prompts()))));
  for (const command& change : {command{"--eager"}, command{"--async-load"}, command{"--batch-sizes", "1"},
                                command{"--batch-sizes", "11"}, command{"--profile-tokens", "200"}}) {
    EXPECT_EQ(tokens_of(report_of(run(engine(three_prompts() + change)))), expected) << change.front();
  }
}

TEST(engine, eager_mode_captures_nothing) {
  const json report = report_of(run(engine({"--prompt", "a", "--max-tokens", "5", "--eager", "--json"})));
  EXPECT_EQ(report.at("eager_steps"), 5);
  EXPECT_EQ(report.at("stages").size(), 1);
}

TEST(engine, requests_wait_for_kv_blocks_when_memory_is_short) {
  if (!on_emulator()) GTEST_SKIP() << "only the emulator's memory can be set";
  const command line = engine(three_prompts() + command{"--layers", "8"});
  const json roomy = report_of(run(line));
  const auto with_fraction = [&](double fraction) {
    return run(line + command{"--memory-fraction", std::to_string(fraction)},
               {{"MEDUSA_EMULATOR_MEMORY", "64M"}});
  };
  const outcome none = with_fraction(0);
  ASSERT_THAT(none.err, HasSubstr("no memory is left for the KV cache"));

  // The long prompt needs 6 blocks of 64 KiB, and the three together need 9.
  const double used_mib = 64 - number_after("KV cache: ", none.err);
  for (int sixteenths = -16; sixteenths < 16; sixteenths += 2) {
    const outcome tight = with_fraction((used_mib + sixteenths / 16.0) / 64);
    if (tight.status != 0) continue;
    EXPECT_LT(report_of(tight).at("kv_blocks"), 9);
    EXPECT_EQ(tokens_of(report_of(tight)), tokens_of(roomy));
    return;
  }
  FAIL() << "no fraction left room for the long prompt";
}

TEST(engine, an_end_token_stops_a_completion) {
  const model_folder folder(small_config("llama"));
  const command line = engine({"--model", folder.path(), "--prompt", "hello", "--chat", "--json"});
  const std::vector<int> unbounded = tokens_of(report_of(run(line))).front();
  folder.write("generation_config.json", {{"eos_token_id", unbounded[5]}});
  const json stopped = report_of(run(line));
  EXPECT_EQ(stopped.at("completions").at(0).at("finish_reason"), "stop");
  EXPECT_THAT(tokens_of(stopped),
              ElementsAre(std::vector(unbounded.begin(), std::ranges::find(unbounded, unbounded[5]) + 1)));
}

TEST(engine, prints_plain_text_without_json) {
  const json report = report_of(run(engine({"--prompt", "hello", "--json"})));
  EXPECT_EQ(run(engine({"--prompt", "hello"})).out,
            report["completions"][0]["text"].get<std::string>() + "\n");
}

TEST(engine, mistakes_get_an_error_that_names_them) {
  for (const auto& [options, cause] : std::vector<std::pair<command, const char*>>{
           {{"--prompt", ""}, "prompt"},
           {{"--prompt", "a", "--max-tokens", "256"}, "exceed the 256 that the context holds"},
           {{"--prompt", "a", "--model", "/no/such/model"}, "/no/such/model is not a folder"},
           {{"--prompt", "a", "--width", "100"}, "multiple of 64"},
           {{"--prompt", "a", "--batch-sizes", "0"}, "--batch-sizes"},
           {{"--prompt", "a", "--tensor-parallel", "3"}, "among 3 ranks"},
           {{"--prompt", "a", "--tensor-parallel", "2", "--rank", "1"}, "--rank requires --rendezvous"},
           {as_rank(0, "custom", "127.0.0.1"), "HOST:PORT"},
           {{"--json"}, "--json requires"}}) {
    const outcome result = run(engine(options));
    EXPECT_THAT((std::vector{1, 2}), Contains(result.status)) << result;
    EXPECT_THAT(result.err, HasSubstr(cause));
  }
}

}  // namespace
}  // namespace medusa::testing
