// The host's side of kernels/all_reduce.cu, with the protocol of vLLM's custom all-reduce.
//
// A kernel finds the ranks' inputs in a row of a table on the device. Row 0 holds staging buffers,
// which an eager call copies its input to. A captured call takes the next row instead, and reads its
// input in place. Those rows are filled after capture, when the ranks exchange IPC handles.
#include <algorithm>
#include <map>

#include "samples/llm/kernels/arguments.hpp"
#include "samples/llm/log.hpp"
#include "samples/llm/parallel/all_reduce.hpp"
#include "samples/llm/parallel/rank_group.hpp"

extern "C" const unsigned char llm_all_reduce_image[];

namespace medusa::llm {
namespace {

struct shared_address {
  CUipcMemHandle allocation;
  std::size_t offset;
};

shared_address share(CUdeviceptr address) {
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  LLM_CUDA(cuMemGetAddressRange, &base, &bytes, address);
  shared_address shared{.offset = address - base};
  LLM_CUDA(cuIpcGetMemHandle, &shared.allocation, base);
  return shared;
}

class custom_all_reduce final : public all_reduce {
 public:
  custom_all_reduce(rank_group& group, const custom_all_reduce_limits& limits, CUstream stream)
      : group_(group),
        limits_(limits),
        signals_(sizeof(rank_signals) + limits.bytes / group.size() + all_reduce_pack_bytes),
        staging_(limits.bytes),
        table_((1 + limits.captured_calls) * sizeof(peer_buffers)) {
    for (const number_format format : {number_format::bf16, number_format::fp16, number_format::fp32}) {
      kernels_[format] = {find_kernel(module_, fmt::format("one_shot_{}", name_of(format))),
                          find_kernel(module_, fmt::format("two_shot_{}", name_of(format)))};
    }
    LLM_CUDA(cuMemsetD8Async, signals_.address(), 0, sizeof(rank_signals), stream);
    LLM_CUDA(cuMemsetD8Async, table_.address(), 0, table_.bytes(), stream);
    LLM_CUDA(cuStreamSynchronize, stream);  // before any peer can signal
    peer_signals_ = exchange({signals_.address()}).front();
    fill_rows({staging_.address()}, stream);
  }

  void enqueue(CUdeviceptr input, CUdeviceptr output, std::size_t bytes, number_format format,
               CUstream stream) override {
    if (bytes > limits_.bytes || bytes % all_reduce_pack_bytes != 0) {
      fail("an all-reduce takes a multiple of 16 bytes up to {}, not {}", limits_.bytes, bytes);
    }
    const std::size_t row = row_for(input, bytes, stream);
    const int packs = static_cast<int>(bytes / all_reduce_pack_bytes);
    const bool two_shot = bytes >= limits_.two_shot_bytes;
    const int blocks = tiles(two_shot ? tiles(packs, group_.size()) : packs, all_reduce_threads);
    launch(two_shot ? kernels_[format].two_shot : kernels_[format].one_shot,
           {std::min(blocks, all_reduce_max_blocks)}, all_reduce_threads, stream,
           all_reduce_arguments{.inputs = table_.as<peer_buffers>() + row,
                                .signals = peer_signals_,
                                .output = reinterpret_cast<void*>(output),
                                .rank = group_.rank(),
                                .ranks = group_.size(),
                                .packs = packs});
  }

  void register_captured_inputs(CUstream stream) override {
    if (!captured_inputs_.empty()) fill_rows(std::exchange(captured_inputs_, {}), stream);
  }

  [[nodiscard]] int cursor() const override { return filled_rows_; }
  void set_cursor(int cursor) override { filled_rows_ = cursor; }

  // Warm-ups advance the signals' counters, which need only be equal on all ranks. Ranks skip a
  // stage together, so they are.
  [[nodiscard]] std::vector<buffer_description> buffers() const override {
    std::vector<buffer_description> all = {
        {"all-reduce.table", table_.address(), table_.bytes()},
        {"all-reduce.staging", staging_.address(), staging_.bytes(), true}};
    for (int rank = 0; rank < group_.size(); ++rank) {
      all.push_back({fmt::format("all-reduce.signals.{}", rank), address_of(peer_signals_.of_rank[rank]),
                     signals_.bytes(), true});
    }
    return all;
  }

  void disconnect() override {
    for (const auto& opened : std::exchange(opened_, {})) LLM_CUDA(cuIpcCloseMemHandle, opened.second);
    group_.barrier();
  }

 private:
  struct kernel_pair {
    CUfunction one_shot = nullptr;
    CUfunction two_shot = nullptr;
  };

  std::size_t row_for(CUdeviceptr input, std::size_t bytes, CUstream stream) {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    LLM_CUDA(cuStreamIsCapturing, stream, &capture);
    if (capture == CU_STREAM_CAPTURE_STATUS_NONE) {
      LLM_CUDA(cuMemcpyDtoDAsync, staging_.address(), input, bytes, stream);
      return 0;
    }
    const std::size_t row = filled_rows_ + captured_inputs_.size();
    if (row > limits_.captured_calls) fail("graphs hold more than {} all-reduces", limits_.captured_calls);
    captured_inputs_.push_back(input);
    return row;
  }

  CUdeviceptr open(const shared_address& shared) {
    CUdeviceptr& base = opened_[std::string(shared.allocation.reserved, CU_IPC_HANDLE_SIZE)];
    if (base == 0) LLM_CUDA(cuIpcOpenMemHandle, &base, shared.allocation, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return base + shared.offset;
  }

  // For each of this rank's addresses, the matching one of every rank.
  std::vector<peer_buffers> exchange(const std::vector<CUdeviceptr>& own) {
    std::vector<shared_address> shared(own.size());
    std::ranges::transform(own, shared.begin(), share);
    shared = group_.all_gather(shared.data(), shared.size());
    std::vector<peer_buffers> rows(own.size());
    for (int rank = 0; rank < group_.size(); ++rank) {
      for (std::size_t i = 0; i < own.size(); ++i) {
        const CUdeviceptr address = rank == group_.rank() ? own[i] : open(shared[rank * own.size() + i]);
        rows[i].of_rank[rank] = reinterpret_cast<void*>(address);
      }
    }
    return rows;
  }

  void fill_rows(const std::vector<CUdeviceptr>& inputs, CUstream stream) {
    const std::vector<peer_buffers> rows = exchange(inputs);
    upload(address_of(table_.as<peer_buffers>() + filled_rows_), rows.data(),
           rows.size() * sizeof(peer_buffers), stream);
    filled_rows_ += static_cast<int>(rows.size());
  }

  rank_group& group_;
  custom_all_reduce_limits limits_;
  owned_module module_ = load_module(llm_all_reduce_image);
  std::map<number_format, kernel_pair> kernels_;
  device_buffer signals_;
  device_buffer staging_;
  device_buffer table_;
  std::map<std::string, CUdeviceptr> opened_;  // by the handle's bytes
  peer_buffers peer_signals_{};
  int filled_rows_ = 0;
  std::vector<CUdeviceptr> captured_inputs_;  // for the rows after the filled ones
};

}  // namespace

std::unique_ptr<all_reduce> make_custom_all_reduce(rank_group& group, const custom_all_reduce_limits& limits,
                                                   CUstream stream) {
  return std::make_unique<custom_all_reduce>(group, limits, stream);
}

}  // namespace medusa::llm
