// Where weights come from: safetensors files, or the built-in model's generator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace medusa::llm {

enum class number_format { bf16, fp16, fp32 };

[[nodiscard]] const char* name_of(number_format format);
[[nodiscard]] std::size_t size_of(number_format format);
[[nodiscard]] std::vector<float> to_floats(std::string_view bytes, number_format format);

// A tensor under its Hugging Face name. A vector has no columns.
struct tensor_id {
  std::string name;
  std::size_t rows = 0;
  std::size_t columns = 0;
};

class checkpoint {
 public:
  virtual ~checkpoint() = default;

  // Reads no weights. Throws unless the tensor exists with that shape.
  [[nodiscard]] virtual number_format format_of(const tensor_id& tensor) const = 0;

  // The tensor's bytes, which may be put in `storage`.
  [[nodiscard]] virtual std::string_view read(const tensor_id& tensor, std::string& storage) const = 0;
};

// model.safetensors, or the files that model.safetensors.index.json lists.
[[nodiscard]] std::unique_ptr<checkpoint> open_safetensors(const std::filesystem::path& folder);

}  // namespace medusa::llm
