// What a stream runs or a graph node holds. Work never changes once it is shared, so a snapshot of a
// graph is a list of pointers.
#pragma once

#include <array>
#include <optional>

#include "emulator/driver/context.hpp"

namespace medusa::emulator {

struct function;
struct graph;

struct work {
  explicit work(CUgraphNodeType type) : type(type) {}
  virtual ~work() = default;

  // Called without the lock, on a stream of `runner`. A failure is a fault of that context.
  virtual void run(context& /*runner*/) const {}

  CUgraphNodeType type;
};

using shared_work = std::shared_ptr<const work>;

template <CUgraphNodeType Type>
struct work_of : work {
  static constexpr CUgraphNodeType static_type = Type;
  work_of() : work(Type) {}
};

using dimensions = std::array<unsigned, 3>;

// The launch attributes that a kernel node keeps.
class kernel_attributes {
 public:
  [[nodiscard]] CUlaunchAttributeValue get(CUlaunchAttributeID id) const;
  void set(CUlaunchAttributeID id, const CUlaunchAttributeValue& value);

 private:
  std::vector<CUlaunchAttribute> values_;
};

struct kernel_work : work_of<CU_GRAPH_NODE_TYPE_KERNEL> {
  void run(context& runner) const override;

  // Checks the shape against the device and the function.
  void validate() const;

  // The arguments in the form that they were given in, for the getters.
  struct argument_block {
    std::vector<std::byte> bytes;
    std::size_t size = 0;
    std::vector<void*> pointers;
    bool packed = false;
  };

  std::shared_ptr<function> target;
  bool through_kernel = false;  // named by its CUkernel, whose attributes then apply
  dimensions grid{};
  dimensions block{};
  dimensions implied_cluster{};  // the function's own cluster size, or zeros
  unsigned shared_bytes = 0;
  std::shared_ptr<argument_block> arguments;
  kernel_attributes attributes;
};

struct copy_work : work_of<CU_GRAPH_NODE_TYPE_MEMCPY> {
  void run(context& runner) const override;

  CUDA_MEMCPY3D shape{};
  std::shared_ptr<context> user;
  bool from_pageable = false;
  bool to_pageable = false;
  std::vector<std::byte> staged;  // if not empty, the source's rows, read at the call
};

struct fill_work : work_of<CU_GRAPH_NODE_TYPE_MEMSET> {
  void run(context& runner) const override;

  CUDA_MEMSET_NODE_PARAMS shape{};
  std::shared_ptr<context> user;
};

struct host_work : work_of<CU_GRAPH_NODE_TYPE_HOST> {
  void run(context& /*runner*/) const override { callback.fn(callback.userData); }

  CUDA_HOST_NODE_PARAMS callback{};
};

// A record or a wait. The event is looked up at each launch.
struct event_work : work {
  event_work(CUgraphNodeType type, CUevent event) : work(type), event(event) {}

  CUevent event;
};

struct allocation_work : work_of<CU_GRAPH_NODE_TYPE_MEM_ALLOC> {
  allocation_work() = default;
  allocation_work(const allocation_work&) = delete;
  allocation_work& operator=(const allocation_work&) = delete;
  ~allocation_work() override;
  void run(context& runner) const override;

  CUDA_MEM_ALLOC_NODE_PARAMS parameters{};
  std::vector<CUmemAccessDesc> rights;
};

struct free_work : work_of<CU_GRAPH_NODE_TYPE_MEM_FREE> {
  void run(context& runner) const override;

  CUdeviceptr address = 0;
};

struct batch_work : work_of<CU_GRAPH_NODE_TYPE_BATCH_MEM_OP> {
  void run(context& runner) const override;

  std::vector<CUstreamBatchMemOpParams> operations;
  std::shared_ptr<context> user;
};

// A child graph node has one graph, and a conditional node has one for each branch.
struct nested_work : work {
  using work::work;

  std::vector<CUgraph> graphs;
  CUgraphConditionalNodeType branching = CU_GRAPH_COND_TYPE_IF;
  std::optional<unsigned> condition;  // the handle's default, which no emulated kernel can change
};

// These check their arguments as the driver does. `user` is the context that the work runs in.
[[nodiscard]] std::shared_ptr<kernel_work> make_kernel(const CUDA_KERNEL_NODE_PARAMS& parameters,
                                                       const std::shared_ptr<context>& user);
[[nodiscard]] std::shared_ptr<copy_work> make_copy(const CUDA_MEMCPY3D& shape,
                                                   const std::shared_ptr<context>& user);
[[nodiscard]] shared_work make_fill(const CUDA_MEMSET_NODE_PARAMS& shape,
                                    const std::shared_ptr<context>& user);
[[nodiscard]] shared_work make_batch(const std::shared_ptr<context>& user,
                                     const CUstreamBatchMemOpParams* operations, unsigned count,
                                     unsigned flags);
[[nodiscard]] shared_work make_host_call(CUhostFn function, void* data);
[[nodiscard]] shared_work make_allocation(CUDA_MEM_ALLOC_NODE_PARAMS& parameters);  // sets dptr
[[nodiscard]] shared_work make_free_node(CUdeviceptr address);

}  // namespace medusa::emulator
