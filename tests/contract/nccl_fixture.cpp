#include "tests/contract/nccl_fixture.hpp"

#include <cstdlib>
#include <list>
#include <sstream>

namespace medusa::testing {
namespace {

std::string to_text(const ncclUniqueId& id) {
  std::string text;
  for (const char byte : id.internal) text += std::to_string(byte) + " ";
  return text;
}

ncclUniqueId from_text(const char* text) {
  ncclUniqueId id{};
  std::istringstream numbers(text);
  for (char& byte : id.internal) {
    int number = 0;
    numbers >> number;
    byte = static_cast<char>(number);
  }
  return id;
}

// Returns a list of the first `count` visible devices, which begins with device `first`.
std::string devices_from(int first, int count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream given(visible != nullptr ? visible : "");
  std::vector<std::string> names(count);
  for (int device = 0; device < count; ++device) {
    if (!std::getline(given, names[device], ',')) names[device] = std::to_string(device);
  }
  std::string list;
  for (int step = 0; step < count; ++step) list += (step == 0 ? "" : ",") + names[(first + step) % count];
  return list;
}

int number_in(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) throw std::runtime_error(std::string(variable) + " is not set");
  return std::stoi(text);
}

}  // namespace

void require_success(ncclResult_t result, const char* call, const char* file, int line) {
  if (result == ncclSuccess) return;
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + call + " returned \"" +
                           ncclGetErrorString(result) + "\": " + ncclGetLastError(nullptr));
}

std::vector<outcome> nccl_test::run_ranks(int size, const environment& changes) {
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  ncclUniqueId id{};
  if (!changes.contains("NCCL_COMM_ID")) OK(ncclGetUniqueId(&id));
  std::list<process> ranks;
  for (int rank = 0; rank < size; ++rank) {
    environment own = child_environment(changes);
    if (!changes.contains("NCCL_COMM_ID")) own["MEDUSA_TEST_NCCL_ID"] = to_text(id);
    own.insert({{"MEDUSA_TEST_RANK", std::to_string(rank)},
                {"MEDUSA_TEST_RANKS", std::to_string(size)},
                {"NCCL_HOSTID", "host" + std::to_string(rank)}});
    if (changes.contains("MEDUSA_TEST_OWN_DEVICE")) own["CUDA_VISIBLE_DEVICES"] = devices_from(rank, size);
    ranks.emplace_back(child_command(), own);
  }
  std::vector<outcome> outcomes;
  outcomes.reserve(ranks.size());
  for (process& one : ranks) outcomes.push_back(one.wait(90));
  return outcomes;
}

ncclResult_t nccl_test::join() {
  rank = number_in("MEDUSA_TEST_RANK");
  size = number_in("MEDUSA_TEST_RANKS");
  ncclUniqueId id{};
  if (const char* text = std::getenv("MEDUSA_TEST_NCCL_ID")) {
    id = from_text(text);
  } else {
    OK(ncclGetUniqueId(&id));
  }
  at_end([this] { EXPECT_EQ(ncclCommDestroy(comm), ncclSuccess); });
  return ncclCommInitRank(&comm, size, id, rank);
}

void* nccl_test::upload(const std::vector<unsigned>& words) {
  const CUdeviceptr buffer = allocate(words.size() * sizeof(unsigned));
  OK(cuMemcpyHtoDAsync(buffer, words.data(), words.size() * sizeof(unsigned), stream));
  OK(cuStreamSynchronize(stream));
  return reinterpret_cast<void*>(buffer);
}

std::vector<unsigned> nccl_test::download(const void* buffer, std::size_t count) {
  std::vector<unsigned> words(count);
  OK(cuMemcpyDtoHAsync(words.data(), reinterpret_cast<CUdeviceptr>(buffer), count * sizeof(unsigned),
                       stream));
  OK(cuStreamSynchronize(stream));
  return words;
}

ncclResult_t nccl_test::sum_word(CUstream in) {
  return ncclAllReduce(word_pointer(), word_pointer(), 1, ncclUint32, ncclSum, comm,
                       in != nullptr ? in : stream);
}

void nccl_test::warm_up() {
  OK(sum_word());
  write(word, 0);
}

}  // namespace medusa::testing
