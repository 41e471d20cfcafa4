// How command lines are stored and compared.
#include "serialization/command_words.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <sstream>

namespace medusa::testing {
namespace {

word_list split(const std::string& text) {
  word_list words;
  std::istringstream in(text);
  for (std::string word; in >> word;) words.push_back(word);
  return words;
}

command_outline outline(const word_list& command) { return outline_of(storable_words(command), {}, false); }

std::string shown(const word_list& command) {
  word_list words = storable_words(command);
  for (std::string& word : words) word = shown_word(word);
  return fmt::format("{}", fmt::join(words, "|"));
}

TEST(command_words, what_shapes_no_result_makes_no_other_command) {
  const command_outline plain = outline(split("vllm serve m --dtype half --max-num-seqs 8"));
  for (const char* same :
       {"/usr/bin/vllm serve m --max_num_seqs=8 --dtype half",
        "vllm serve --port 1 --headless m --host=h --dtype half --max-num-seqs 8",
        "vllm serve m --served-model-name a b --api-key k --dtype half --max-num-seqs 8",
        "vllm serve --model m --node-rank 1 --master-addr a --dtype half --max-num-seqs 8"})
    EXPECT_EQ(outline(split(same)), plain) << same;
  for (const char* other : {"vllm serve n --dtype half --max-num-seqs 8", "vllm serve m --dtype half",
                            "vllm serve m --dtype 8 --max-num-seqs half",
                            "vllm serve m --port 1 --dtype half --max-num-seqs 8 --enforce-eager"})
    EXPECT_NE(outline(split(other)), plain) << other;
  EXPECT_NE(outline(split("e --offload-to-host")), outline(split("e")));
  EXPECT_NE(outline(split("e --size 1 --size 2")), outline(split("e --size 2 --size 1")));
}

TEST(command_words, the_model_counts_for_more_than_any_options) {
  const command_outline now = outline(split("vllm serve /mnt/llama --a --b 1 --c"));
  const auto from = [&](const char* text) { return distance_between(outline(split(text)), now); };
  EXPECT_LT(from("vllm serve /mnt/llama --a --b 1"), from("vllm serve /mnt/llama"));
  EXPECT_LT(from("vllm serve /mnt/llama"), from("vllm serve /models/llama/"));
  EXPECT_LT(from("vllm serve /models/llama/"), from("vllm serve /mnt/qwen --a --b 1 --c"));
  const command_outline with_port = outline(split("e llama 8001"));
  EXPECT_LT(distance_between(outline(split("e llama 8000")), with_port),
            distance_between(outline(split("e qwen 8001")), with_port));
}

TEST(command_words, a_shells_script_is_read_as_its_words) {
  setenv("TESTED_MODEL", "my model", 1);
  setenv("TESTED_KEY", "hunter2hunter2", 1);
  EXPECT_EQ(
      shown({"/bin/bash", "-ec", "exec e \"${TESTED_MODEL}\" \\\n '$TESTED_MODEL' $UNSET -k $TESTED_KEY $"}),
      "/bin/bash|-ec|exec|e|my model|$TESTED_MODEL|$UNSET|-k|$TESTED_KEY|$");
  EXPECT_EQ(shown({"e", "-k", "hunter2hunter2"}), "e|-k|***");
  EXPECT_EQ(outline({"sh", "-c", "e m --port 1"}), outline({"sh", "-c", "e  m --port=2"}));
  unsetenv("TESTED_MODEL");
  unsetenv("TESTED_KEY");
}

TEST(command_words, a_variable_counts_in_every_form) {
  const word_list command{"sh", "-c",
                          "e ${TESTED:-1} ${TESTED-2} ${TESTED##*/} ${UNSET:-${TESTED}} ${TESTED"};
  EXPECT_EQ(shown(command), "sh|-c|e|${TESTED:-1}|${TESTED-2}|${TESTED##*/}|${UNSET:-${TESTED}}|${TESTED");
  setenv("TESTED", "a/b", 1);
  EXPECT_EQ(shown(command), "sh|-c|e|a/b|a/b|${a/b##*/}|${UNSET:-a/b}|${a/b");
  setenv("TESTED", "", 1);
  EXPECT_EQ(shown(command), "sh|-c|e|${:-1}|${##*/}|${UNSET:-}|${");
  unsetenv("TESTED");
}

TEST(command_words, a_difference_keeps_the_order_of_the_words) {
  EXPECT_EQ(
      difference_text(outline_of(split("vllm serve model"), {}, false), outline_of({"other"}, {}, false)),
      R"(it was captured with "vllm serve model", and this command has "other")");
}

TEST(command_words, secrets_are_not_stored) {
  EXPECT_EQ(shown(split("env HF_TOKEN=x e --api-key a b --admin-api-key=c --max-tokens 5 u:p@host")),
            "env|HF_TOKEN=***|e|--api-key|***|***|--admin-api-key=***|--max-tokens|5|***");
  for (const word_list& command : {word_list{"sh", "-c", "e --api-key 'hunter 2'"},
                                   {"sh", "-c", "cat > c <<E\npassword: hunter\ntoken = hunter\nE"},
                                   {"ssh", "host", "e --api-key hunter"},
                                   {"python", "-c", "serve(api_key = 'hunter')"},
                                   {"e", "--api-key", "HUNTER=="},
                                   {"e", "--config", R"({"token": "hunter"})"}}) {
    for (const std::string& word : storable_words(command))
      EXPECT_EQ(strcasestr(word.c_str(), "hunter"), nullptr) << word;
  }
}

TEST(command_words, show_a_job_of_several_hosts) {
  for (const char* part :
       {"vllm serve m --nnodes 2", "torchrun --nnodes=1:4 a.py", "e --node_rank 0", "ray start"})
    EXPECT_TRUE(is_one_of_several_hosts(split(part))) << part;
  for (const char* whole : {"vllm serve m -tp 8", "e --nnodes 1 --node-rank 0"})
    EXPECT_FALSE(is_one_of_several_hosts(split(whole))) << whole;
}

}  // namespace
}  // namespace medusa::testing
