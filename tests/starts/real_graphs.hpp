// Reads the graphs that the authors of the Medusa paper logged on an A100. docs/internals/testing.md says
// where they are.
#pragma once

#include <array>
#include <deque>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace medusa::testing {

struct real_node {
  bool operator==(const real_node&) const = default;

  std::string kernel;  // empty for a fill
  std::array<unsigned, 3> grid{};
  std::array<unsigned, 3> block{};
  unsigned shared_bytes = 0;
  std::vector<std::size_t> offsets;    // of the parameters
  std::vector<std::string> arguments;  // the bytes of each
  std::array<std::size_t, 3> fill{};   // the size of an element, their number and their value
};

struct real_graph {
  std::string name;
  std::vector<const real_node*> nodes;
  std::vector<std::pair<std::size_t, std::size_t>> edges;  // sorted
};

// The logs describe only the nodes of a model's first layer, and name the others. Each of those shares the
// description of the last node that has the same kernel, or that is a fill too.
class real_graphs {
 public:
  // Takes a folder that holds a folder of logs for each model. Throws if a log is not as expected.
  explicit real_graphs(const std::filesystem::path& folder);

  std::map<std::string, std::vector<real_graph>> by_model;
  std::map<std::string, const real_node*> by_kernel;  // the last description of each kernel, and of a fill

 private:
  real_graph read(const std::string& stem);

  std::deque<real_node> descriptions_;
};

}  // namespace medusa::testing
