// A safetensors file is the length of a JSON header in 8 bytes, the header, and the tensors' bytes.
#include <cstring>
#include <map>
#include <set>

#include "samples/llm/log.hpp"
#include "samples/llm/model/checkpoint.hpp"
#include "samples/llm/model/json.hpp"
#include "samples/llm/model/mapped_file.hpp"

namespace medusa::llm {
namespace {

constexpr std::int64_t largest_size = std::int64_t{1} << 50;

struct stored_tensor {
  std::string type;
  std::vector<std::size_t> shape;
  std::string_view bytes;
};

std::string shape_text(const std::vector<std::size_t>& shape) {
  std::string text;
  for (const std::size_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

stored_tensor parse_tensor(const json& entry, std::string_view data) {
  stored_tensor tensor{.type = text_field(entry, "dtype")};
  for (const json& size : array_field(entry, "shape")) {
    tensor.shape.push_back(as_integer(size, "shape", 0, largest_size));
  }
  const json& offsets = array_field(entry, "data_offsets");
  if (offsets.size() != 2) fail("\"data_offsets\" must hold two numbers");
  const std::int64_t begin = as_integer(offsets[0], "data_offsets", 0, largest_size);
  const std::size_t end = as_integer(offsets[1], "data_offsets", begin, largest_size);
  if (end > data.size()) {
    fail("it ends at byte {} of the data, but the file holds {}. Was the download cut short?", end,
         data.size());
  }
  tensor.bytes = data.substr(begin, end - begin);
  return tensor;
}

number_format parse_format(const std::string& type) {
  if (type == "BF16") return number_format::bf16;
  if (type == "F16") return number_format::fp16;
  if (type == "F32") return number_format::fp32;
  fail("dtype {} is not implemented, only BF16, F16 and F32", type);
}

std::set<std::string> list_shards(const std::filesystem::path& index_path) {
  std::set<std::string> names;
  const json index = read_object(index_path);
  for (const json& name : object_field(index, "weight_map")) {
    if (!name.is_string() || name.get<std::string>().find('/') != std::string::npos) {
      fail("\"weight_map\" must name files in the model's folder, not {}", excerpt(name));
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

class safetensors final : public checkpoint {
 public:
  explicit safetensors(const std::filesystem::path& folder) : folder_(folder) {
    std::set<std::string> names = {"model.safetensors"};
    if (!exists(folder / "model.safetensors")) {
      const auto index = folder / "model.safetensors.index.json";
      if (!exists(index)) fail("{} has neither model.safetensors nor model.safetensors.index.json", folder_);
      names = about(index.string(), [&] { return list_shards(index); });
    }
    for (const std::string& name : names) about((folder / name).string(), [&] { add_file(folder / name); });
  }

  [[nodiscard]] number_format format_of(const tensor_id& id) const override {
    return about(fmt::format("{}: tensor {}", folder_, id.name), [&] {
      const auto found = tensors_.find(id.name);
      if (found == tensors_.end()) fail("it is missing, and config.json calls for it");
      const stored_tensor& tensor = found->second;
      const auto shape = id.columns == 0 ? std::vector{id.rows} : std::vector{id.rows, id.columns};
      if (tensor.shape != shape) {
        fail("its shape is {}, and config.json calls for {}", shape_text(tensor.shape), shape_text(shape));
      }
      const number_format format = parse_format(tensor.type);
      const std::size_t bytes = id.rows * std::max<std::size_t>(id.columns, 1) * size_of(format);
      if (tensor.bytes.size() != bytes) {
        fail("it has {} bytes, and its shape and dtype need {}", tensor.bytes.size(), bytes);
      }
      return format;
    });
  }

  [[nodiscard]] std::string_view read(const tensor_id& id, std::string& /*storage*/) const override {
    return tensors_.at(id.name).bytes;
  }

 private:
  void add_file(const std::filesystem::path& path) {
    std::string_view bytes = files_.emplace_back(path).bytes();
    std::uint64_t header_size = 0;
    if (bytes.size() < sizeof header_size) fail("{} bytes are too few for a safetensors file", bytes.size());
    std::memcpy(&header_size, bytes.data(), sizeof header_size);
    bytes.remove_prefix(sizeof header_size);
    if (header_size > bytes.size()) fail("not a safetensors file, or cut short within its header");

    const json header = about("header", [&] { return parse_object(bytes.substr(0, header_size)); });
    for (const auto& entry : header.items()) {
      if (entry.key() == "__metadata__") continue;
      about("tensor " + entry.key(), [&] {
        if (!tensors_.emplace(entry.key(), parse_tensor(entry.value(), bytes.substr(header_size))).second) {
          fail("another file of the model has it too");
        }
      });
    }
  }

  std::string folder_;
  std::vector<mapped_file> files_;
  std::map<std::string, stored_tensor> tensors_;
};

}  // namespace

std::unique_ptr<checkpoint> open_safetensors(const std::filesystem::path& folder) {
  return std::make_unique<safetensors>(folder);
}

}  // namespace medusa::llm
