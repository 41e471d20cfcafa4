// The host's part of a group of calls. Kernels put each call's input in staging memory, a host function
// runs the exchange, and kernels take each output from there.
#pragma once

#include "emulator/nccl/communicator.hpp"

namespace medusa::emulator::nccl {

enum class call_kind {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  all_to_all,
  gather,
  scatter,
  send,
  receive
};

struct call {
  [[nodiscard]] bool is_collective() const { return kind < call_kind::send; }
  [[nodiscard]] std::size_t piece_bytes() const;  // what one rank sends to one other

  call_kind kind = call_kind::all_reduce;
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  int type = 0;
  int op = 0;
  int peer = 0;  // or the root
  CUstream stream = nullptr;
  std::shared_ptr<communicator> owner;
};

[[nodiscard]] std::vector<link> links_of(const call& made);

// What a kernel copies.
struct staged_buffer {
  const device_resources* owner = nullptr;
  const staging_area* area = nullptr;
  const void* buffer = nullptr;
  std::size_t offset = 0;
  std::size_t size = 0;
};

struct exchange {
  // The calls' links are complete, and their context is current.
  explicit exchange(const std::vector<call>& calls);

  // Blocks until the peers have run theirs. Makes no driver call.
  void run() noexcept;

  std::vector<staged_buffer> inputs;
  std::vector<staged_buffer> outputs;
  bool captured = false;
  std::atomic<bool> retired = false;  // it will not run again

 private:
  struct participant {
    std::shared_ptr<mesh> peers;
    std::byte* state;
  };
  struct pending_reduction {
    std::byte* arrays;
    std::size_t count;
    int ranks, type, op;
  };

  void add_communicator(communicator& owner, const std::vector<call>& calls);
  void add_message(const call& made, direction way, int peer, std::span<std::byte> bytes);
  void move_data();

  std::vector<participant> participants_;
  std::vector<message> messages_;
  std::vector<message> to_self_;  // paired with from_self_ by position
  std::vector<message> from_self_;
  std::vector<pending_reduction> reductions_;
};

// Each once, in the order of first use.
[[nodiscard]] std::vector<communicator*> communicators_of(const std::vector<call>& calls);

}  // namespace medusa::emulator::nccl
