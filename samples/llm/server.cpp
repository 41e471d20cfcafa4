#include "samples/llm/server.hpp"

#include <httplib.h>

#include <atomic>
#include <cstring>
#include <ctime>

#include "samples/llm/log.hpp"
#include "samples/llm/model/json.hpp"

namespace medusa::llm {
namespace {

constexpr const char* loopback = "127.0.0.1";
constexpr int default_max_tokens = 16;  // as in OpenAI's API
constexpr int spare_threads = 8;        // so that /health answers while a full batch streams
constexpr int max_body_mebibytes = 16;

void set_error(httplib::Response& response, int status, const std::string& message) {
  const json error = {{"message", message},
                      {"type", status < 500 ? "invalid_request_error" : "server_error"}};
  response.status = status;
  response.set_content(to_text({{"error", error}}), "application/json");
}

// httplib refuses a long body before any handler sees it, and gives no reason.
void explain_long_body(const httplib::Request&, httplib::Response& response) {
  if (response.status != 413) return;
  set_error(response, response.status,
            fmt::format("the body is too long: the limit is {} MiB with \"Content-Type: application/json\", "
                        "and {} bytes for a form, which is what curl -d sends without that header",
                        max_body_mebibytes, CPPHTTPLIB_FORM_URL_ENCODED_PAYLOAD_MAX_LENGTH));
}

// A setting that would change the answer is refused, since ignoring it would mislead.
void refuse_what_is_not_implemented(const json& body) {
  static const json neutral = parse_object(R"({
      "temperature": 0, "n": 1, "best_of": 1, "echo": false, "stop": [], "suffix": "", "logprobs": null,
      "logit_bias": {}, "presence_penalty": 0, "frequency_penalty": 0})");
  for (const auto& setting : neutral.items()) {
    const json& given = field(body, setting.key().c_str());
    if (!given.is_null() && given != setting.value()) {
      fail("\"{}\" must be {} or absent: this engine only decodes greedily", setting.key(),
           to_text(setting.value()));
    }
  }
}

std::vector<int> read_prompt(const json& body, const tokenizer& words) {
  const json& prompt = field(body, "prompt");
  if (!prompt.is_array()) return words.encode(text_field(body, "prompt"));
  std::vector<int> tokens;
  for (const json& token : prompt) {
    if (!token.is_number()) fail("\"prompt\" must be one string or one list of token ids");
    tokens.push_back(static_cast<int>(as_integer(token, "prompt", 0, INT32_MAX)));
  }
  return tokens;
}

// Turns one request's tokens into OpenAI's objects. Dropping it aborts the request.
class answer {
 public:
  answer(const json& body, std::string model_name, const tokenizer& words, scheduler& engine)
      : words_(words), model_name_(std::move(model_name)) {
    refuse_what_is_not_implemented(body);
    std::vector<int> prompt = read_prompt(body, words);
    prompt_tokens_ = prompt.size();
    output_ = engine.submit(std::move(prompt), count_field(body, "max_tokens", default_max_tokens),
                            flag_field(body, "ignore_eos", false));
  }
  ~answer() { output_->finish("abort"); }
  answer(const answer&) = delete;
  answer& operator=(const answer&) = delete;

  [[nodiscard]] bool finished() const { return finished_; }
  [[nodiscard]] bool aborted() const { return output_->finish_reason() == "abort"; }

  // Waits for the next token, or for the end.
  [[nodiscard]] std::string next_text() {
    const std::optional<int> token = output_->next();
    finished_ = !token;
    if (finished_) return characters_.finish();
    ++completion_tokens_;
    return characters_.add(words_.bytes_of(*token));
  }

  [[nodiscard]] std::string object_with(const std::string& text) const {
    json choice = {{"index", 0}, {"text", text}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
    json object = {{"id", id_}, {"object", "text_completion"}, {"created", created_}, {"model", model_name_}};
    if (finished_) {
      choice["finish_reason"] = output_->finish_reason();
      object["usage"] = {{"prompt_tokens", prompt_tokens_},
                         {"completion_tokens", completion_tokens_},
                         {"total_tokens", prompt_tokens_ + completion_tokens_}};
    }
    object["choices"].push_back(std::move(choice));
    return to_text(object);
  }

 private:
  static inline std::atomic<std::uint64_t> count = 0;

  const tokenizer& words_;
  std::string model_name_;
  std::string id_ = fmt::format("cmpl-{}", ++count);
  std::time_t created_ = std::time(nullptr);
  std::shared_ptr<completion> output_;
  utf8_stream characters_;
  std::size_t prompt_tokens_ = 0;
  std::size_t completion_tokens_ = 0;
  bool finished_ = false;
};

void answer_at_once(answer& reply, httplib::Response& response) {
  std::string text;
  while (!reply.finished()) text += reply.next_text();
  if (reply.aborted()) return set_error(response, 503, "the engine has stopped");
  response.set_content(reply.object_with(text), "application/json");
}

void answer_as_events(const std::shared_ptr<answer>& reply, httplib::Response& response) {
  response.set_chunked_content_provider("text/event-stream", [reply](std::size_t, httplib::DataSink& sink) {
    std::string events = "data: " + reply->object_with(reply->next_text()) + "\n\n";
    if (reply->finished()) events += "data: [DONE]\n\n";
    if (!sink.write(events.data(), events.size())) return false;
    if (reply->finished()) sink.done();
    return true;
  });
}

std::string startup_text(const std::vector<worker_report::stage>& startup) {
  json stages = json::array();
  for (const worker_report::stage& each : startup) {
    stages.push_back({{"name", each.name}, {"restored", each.restored}, {"seconds", each.seconds}});
  }
  return to_text({{"stages", stages}});
}

// httplib's own options would let two servers share the port, and its backlog of 5 would drop bursts.
int listen_on(httplib::Server& http, int port) {
  const auto listener = std::make_shared<int>(-1);
  http.set_socket_options([listener](int socket) {
    const int yes = 1;
    setsockopt(*listener = socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  const int bound =
      port == 0 ? http.bind_to_any_port(loopback) : (http.bind_to_port(loopback, port) ? port : -1);
  if (bound < 0 || listen(*listener, SOMAXCONN) != 0) {
    fail("cannot listen on {}:{}: {}", loopback, port, std::strerror(errno));
  }
  return bound;
}

}  // namespace

server::server(int port, int max_sequences, const std::string& model_name, const tokenizer& words,
               scheduler& engine, const std::vector<worker_report::stage>& startup)
    : engine_(engine), http_(std::make_unique<httplib::Server>()) {
  http_->new_task_queue = [=] { return new httplib::ThreadPool(max_sequences + spare_threads); };
  http_->set_tcp_nodelay(true);
  http_->set_payload_max_length(max_body_mebibytes << 20);
  http_->set_error_handler(explain_long_body);
  http_->Get("/health", [](const httplib::Request&, httplib::Response& response) {
    response.set_content(R"({"status":"ok"})", "application/json");
  });
  http_->Get("/startup",
             [text = startup_text(startup)](const httplib::Request&, httplib::Response& response) {
               response.set_content(text, "application/json");
             });
  http_->Post("/v1/completions",
              [model_name, &words, &engine](const httplib::Request& request, httplib::Response& response) {
                try {
                  const json body = parse_object(request.body);
                  const bool streams = flag_field(body, "stream", false);
                  const auto reply = std::make_shared<answer>(body, model_name, words, engine);
                  streams ? answer_as_events(reply, response) : answer_at_once(*reply, response);
                } catch (const std::runtime_error& error) {
                  set_error(response, 400, error.what());
                }
              });
  port_ = listen_on(*http_, port);
  listener_ = std::thread([this] { http_->listen_after_bind(); });
  while (!http_->is_running()) std::this_thread::yield();  // `stop` does nothing before this
}

server::~server() {
  engine_.close();
  http_->stop();
  listener_.join();
}

}  // namespace medusa::llm
