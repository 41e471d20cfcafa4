// The sample engine's HTTP server.
#include <gmock/gmock.h>
#include <httplib.h>

#include <future>

#include "tests/samples/engine.hpp"

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;

std::string completed_offline(const std::string& prompt, int max_tokens) {
  const command line = engine({"--prompt", prompt, "--max-tokens", std::to_string(max_tokens), "--json"});
  return report_of(run(line)).at("completions").at(0).at("text");
}

class server : public ::testing::Test {
 protected:
  server() {
    engine_.wait_for_output("listening on");
    port_ = number_after("listening on http://127.0.0.1:", engine_.err());
  }

  [[nodiscard]] httplib::Client client() const {
    httplib::Client made("127.0.0.1", port_);
    made.set_read_timeout(300);
    return made;
  }

  [[nodiscard]] httplib::Response post(const std::string& body) const {
    const httplib::Result result = client().Post("/v1/completions", body, "application/json");
    if (!result) throw std::runtime_error("no answer; the server printed:\n" + engine_.err());
    return *result;
  }

  [[nodiscard]] json complete(const json& prompt, int max_tokens) const {
    return llm::parse_object(post(json{{"prompt", prompt}, {"max_tokens", max_tokens}}.dump()).body);
  }

  process engine_{engine({"--port", "0", "--batch-sizes", "1,2,4"})};
  int port_ = 0;
};

TEST_F(server, is_healthy) {
  const httplib::Result health = client().Get("/health");
  ASSERT_TRUE(health);
  EXPECT_EQ(health->status, 200);
}

TEST_F(server, completes_text_or_token_ids) {
  const json answer = complete("hi", 20);
  EXPECT_EQ(answer["choices"][0]["text"], completed_offline("hi", 20));
  EXPECT_EQ(answer["choices"][0]["finish_reason"], "length");
  EXPECT_EQ(answer["usage"]["total_tokens"], 22);
  EXPECT_EQ(complete(json::array({104, 105}), 20)["choices"], answer["choices"]);
}

TEST_F(server, says_why_a_body_is_too_long) {
  const std::string padded = R"({"prompt": "hi", "max_tokens": 1})" + std::string(9000, ' ');
  EXPECT_EQ(post(padded).status, 200);
  const httplib::Result form = client().Post("/v1/completions", padded, "application/x-www-form-urlencoded");
  ASSERT_TRUE(form);
  for (const httplib::Response& response : {*form, post(padded + std::string(16 << 20, ' '))}) {
    EXPECT_EQ(response.status, 413);
    EXPECT_THAT(llm::parse_object(response.body).at("error").at("message").get<std::string>(),
                HasSubstr("16 MiB with \"Content-Type: application/json\""));
  }
}

TEST_F(server, streams_an_event_for_each_token) {
  const httplib::Response response = post(R"({"prompt": "hi", "max_tokens": 20, "stream": true})");
  EXPECT_EQ(response.get_header_value("Content-Type"), "text/event-stream");
  ASSERT_TRUE(response.body.ends_with("\n\ndata: [DONE]\n\n")) << response.body;

  std::string text;
  std::vector<json> reasons;
  std::istringstream lines(response.body);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("data: {")) continue;
    const json choice = llm::parse_object(line.substr(6))["choices"][0];
    text += choice["text"].get<std::string>();
    reasons.push_back(choice["finish_reason"]);
  }
  EXPECT_EQ(text, completed_offline("hi", 20));
  std::vector<json> expected(20);
  expected.emplace_back("length");
  EXPECT_EQ(reasons, expected);
}

TEST_F(server, more_requests_than_a_batch_holds_get_their_own_answers) {
  const auto ask = [&](int i) {
    return complete(std::string(1 + 5 * i, static_cast<char>('a' + i)), 10 + 3 * i);
  };
  std::vector<std::future<json>> together(10);
  for (int i = 0; i < 10; ++i) together[i] = std::async(std::launch::async, ask, i);
  for (auto& answer : together) answer.wait();
  for (int i = 0; i < 10; ++i) EXPECT_EQ(together[i].get().at("choices"), ask(i).at("choices"));
}

TEST_F(server, carries_on_after_clients_that_hang_up) {
  for (int i = 0; i < 6; ++i) {
    httplib::Request request;
    request.method = "POST";
    request.path = "/v1/completions";
    request.body = R"({"prompt": "hi", "max_tokens": 250, "stream": true})";
    request.content_receiver = [](const char*, std::size_t, std::uint64_t, std::uint64_t) { return false; };
    EXPECT_EQ(client().send(request).error(), httplib::Error::Canceled);
  }
  EXPECT_EQ(complete("hi", 20)["choices"][0]["text"], completed_offline("hi", 20));
}

TEST_F(server, bad_requests_get_400_and_the_cause) {
  for (const auto& [body, cause] : std::vector<std::pair<const char*, const char*>>{
           {"{", "not valid JSON"},
           {"{}", "\"prompt\" is missing"},
           {R"({"prompt": ""})", "the prompt is empty"},
           {R"({"prompt": ["a", "b"]})", "one string or one list of token ids"},
           {R"({"prompt": [256]})", "token 256"},
           {R"({"prompt": "a", "max_tokens": 0})", "max_tokens"},
           {R"({"prompt": "a", "max_tokens": 2147483647})", "exceed"},
           {R"({"prompt": "a", "stream": "yes"})", "true or false"},
           {R"({"prompt": "a", "temperature": 0.7})", "\"temperature\" must be 0"}}) {
    const httplib::Response response = post(body);
    EXPECT_EQ(response.status, 400) << body;
    EXPECT_THAT(llm::parse_object(response.body)["error"]["message"].get<std::string>(), HasSubstr(cause));
  }
  EXPECT_EQ(post(R"({"prompt": "a", "temperature": 0.0, "n": 1, "model": "any"})").status, 200);
}

TEST_F(server, a_second_one_cannot_take_the_port) {
  const outcome second = run(engine({"--port", std::to_string(port_)}));
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.err, HasSubstr("Address already in use"));
}

}  // namespace
}  // namespace medusa::testing
