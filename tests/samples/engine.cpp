#include "tests/samples/engine.hpp"

#include <dlfcn.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

namespace medusa::testing {
namespace {

int count_gpus() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) throw std::runtime_error(dlerror());
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  if (start(0) != 0 || get_count(&count) != 0) throw std::runtime_error("the driver cannot count its GPUs");
  return count;
}

}  // namespace

std::string obstacle_to(int ranks, const std::string& all_reduce) {
  if (all_reduce == "nccl" && dlopen("libnccl.so.2", RTLD_LAZY) == nullptr)
    return std::string("this machine has no NCCL: ") + dlerror();
  if (ranks >= 4 && !on_emulator() && count_gpus() < ranks)
    return "this machine has fewer than " + std::to_string(ranks) + " GPUs";
  return "";
}

command engine(const command& options) {
  command line = command{built("bin/medusa-sample-llm")} + options;
  for (const command& size : {command{"--batch-sizes", "1,2,4,8"}, command{"--profile-tokens", "16"},
                              command{"--context", "256"}}) {
    if (std::ranges::count(options, size.front()) == 0) line = line + size;
  }
  return line;
}

command on_ranks(int ranks, const std::string& all_reduce) {
  return {"--tensor-parallel", std::to_string(ranks), "--all-reduce", all_reduce, "--two-shot-bytes", "2048"};
}

command as_rank(int rank, const std::string& all_reduce, const std::string& rendezvous) {
  return on_ranks(2, all_reduce) + command{"--rank", std::to_string(rank), "--rendezvous", rendezvous};
}

std::string free_loopback_address() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  const bool found = bind(probe, reinterpret_cast<sockaddr*>(&address), size) == 0 &&
                     getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size) == 0;
  close(probe);
  if (!found) throw std::runtime_error("no loopback port is free");
  return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

json report_of(const outcome& result) {
  if (result.status != 0)
    throw std::runtime_error((std::ostringstream() << "the engine failed: " << result).str());
  return llm::parse_object(result.out);
}

std::vector<std::vector<int>> tokens_of(const json& report) {
  std::vector<std::vector<int>> tokens;
  for (const json& completion : report.at("completions")) tokens.push_back(completion.at("tokens"));
  return tokens;
}

std::vector<std::string> restored_stages(const json& report) {
  std::vector<std::string> names;
  for (const json& stage : report.at("stages")) {
    if (stage.at("restored")) names.push_back(stage.at("name"));
  }
  return names;
}

int number_after(const std::string& words, const std::string& text) {
  const std::size_t found = text.find(words);
  if (found == std::string::npos) throw std::runtime_error("\"" + words + "\" is not in:\n" + text);
  return std::stoi(text.substr(found + words.size()));
}

int occurrences(const std::string& words, const std::string& text) {
  int count = 0;
  for (std::size_t at = text.find(words); at != std::string::npos; at = text.find(words, at + 1)) ++count;
  return count;
}

}  // namespace medusa::testing
