// An archive's chunks with no compression and no checksums, so that a fuzzer's changes reach the decoders.
// They stand between separators, the index last, and a chunk's id is its position.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "serialization/chunks.hpp"

namespace medusa::testing {

class loose_chunks final : public chunk_sink, public chunk_source {
 public:
  loose_chunks() = default;
  explicit loose_chunks(std::string_view text) {
    for (std::size_t end = 0; (end = text.find(separator)) != std::string_view::npos;) {
      chunks_.emplace_back(text.substr(0, end));
      text.remove_prefix(end + separator.size());
    }
  }

  chunk_id put(std::string_view bytes) override {
    for (std::size_t i = 0; i < chunks_.size(); ++i) {
      if (chunks_[i] == bytes) return {i + 1, 0};
    }
    chunks_.emplace_back(bytes);
    return last();
  }

  [[nodiscard]] std::string get(const chunk_id& id) const override {
    if (id.low - 1 >= chunks_.size()) throw damaged_archive("it lacks a chunk");
    return chunks_[id.low - 1];
  }

  [[nodiscard]] chunk_id last() const { return {chunks_.size(), 0}; }

  [[nodiscard]] std::string text() const {
    std::string all;
    for (const std::string& chunk : chunks_) all.append(chunk).append(separator);
    return all;
  }

 private:
  static constexpr std::string_view separator = "<|>";
  std::vector<std::string> chunks_;
};

}  // namespace medusa::testing
