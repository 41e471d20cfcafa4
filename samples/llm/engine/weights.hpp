// A rank's part of the model, on the device.
#pragma once

#include <string>
#include <vector>

#include "samples/llm/driver.hpp"
#include "samples/llm/model/model.hpp"

namespace medusa::llm {

struct matrix {
  const void* numbers = nullptr;
  int rows = 0;
  int columns = 0;
  const float* bias = nullptr;
};

struct layer_weights {
  const float* attention_norm = nullptr;
  matrix qkv;
  matrix attention_output;
  const float* mlp_norm = nullptr;
  matrix gate_up;
  matrix down;
};

// Allocating and uploading are apart, so that graphs can be made while another thread uploads.
class device_weights {
 public:
  device_weights(const model& source, const model_shard& shard);

  // Allocates nothing, and may run on any thread that has the context.
  void upload_all() const;

  [[nodiscard]] std::vector<buffer_description> buffers() const;

  number_format format = number_format::bf16;  // of every matrix. Vectors are fp32.
  matrix embeddings;
  std::vector<layer_weights> layers;
  const float* final_norm = nullptr;
  matrix output;

 private:
  struct range {
    int first = 0;
    int count = 0;
  };
  struct slice {
    tensor_id tensor;
    range rows;
    range columns;
  };
  struct stack {  // slices, one below the other
    device_buffer memory;
    std::vector<slice> slices;
  };

  [[nodiscard]] static slice whole(const std::string& name, int rows, int columns = 0);
  [[nodiscard]] layer_weights add_layer(const std::string& prefix, const model_shard& shard);
  [[nodiscard]] matrix add(std::vector<slice> slices);
  [[nodiscard]] const float* add_vector(std::vector<slice> slices);
  [[nodiscard]] std::string_view read(const slice& part, std::string& storage) const;

  const model& source_;
  std::vector<stack> stacks_;
};

}  // namespace medusa::llm
