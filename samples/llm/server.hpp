// /v1/completions, /health and /startup, on loopback.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "samples/llm/engine/scheduler.hpp"
#include "samples/llm/engine/worker.hpp"
#include "samples/llm/model/tokenizer.hpp"

namespace httplib {
class Server;
}

namespace medusa::llm {

// Serves on threads of its own, which only submit requests. The caller drives the scheduler.
class server {
 public:
  server(int port, int max_sequences, const std::string& model_name, const tokenizer& words,
         scheduler& engine, const std::vector<worker_report::stage>& startup);
  ~server();
  server(const server&) = delete;
  server& operator=(const server&) = delete;

  [[nodiscard]] int port() const { return port_; }

 private:
  scheduler& engine_;
  std::unique_ptr<httplib::Server> http_;
  int port_;
  std::thread listener_;
};

}  // namespace medusa::llm
