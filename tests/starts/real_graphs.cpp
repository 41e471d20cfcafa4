#include "tests/starts/real_graphs.hpp"

#include <algorithm>
#include <fstream>
#include <set>

namespace medusa::testing {
namespace {

// Takes a line of the form "NAME = VALUE". The lines that are left out hold the handles of the logging
// process.
void read_field(real_node& node, const std::string& name, const std::string& value) {
  const auto number = [&] { return static_cast<unsigned>(std::stoul(value)); };
  if (name == "kernel_func.name mangled") node.kernel = value;
  if (name.starts_with("kernel_params.gridDim")) node.grid.at(name.back() - 'X') = number();
  if (name.starts_with("kernel_params.blockDim")) node.block.at(name.back() - 'X') = number();
  if (name == "kernel_params.sharedMemBytes") node.shared_bytes = number();
  if (name == "memset_params.elementSize") node.fill[0] = number();
  if (name == "memset_params.width") node.fill[1] = number();
  if (name == "memset_params.value") node.fill[2] = number();
  if (name == "memset_params.height" && number() != 1) throw std::runtime_error("a fill has several rows");
}

std::size_t number_after(const std::string& line, std::string_view label) {
  if (line.find(label) == std::string::npos) throw std::runtime_error("this line is incomplete: " + line);
  return std::stoul(line.substr(line.find(label) + label.size()));
}

std::vector<real_node> read_nodes(const std::string& path) {
  std::ifstream log(path);
  std::vector<real_node> nodes;
  for (std::string line; std::getline(log, line);) {
    const std::size_t equals = line.find(" = ");
    if (line.starts_with("node idx")) nodes.emplace_back();
    if (nodes.empty() || equals == std::string::npos) continue;
    if (!line.starts_with("paramIndex")) {
      read_field(nodes.back(), line.substr(0, equals), line.substr(equals + 3));
      continue;
    }
    nodes.back().offsets.push_back(number_after(line, "paramOffset = "));
    for (char& byte : nodes.back().arguments.emplace_back(number_after(line, "paramSize = "), '\0')) {
      unsigned value = 0;
      if (!(log >> std::hex >> value)) throw std::runtime_error(path + " lacks some bytes of an argument");
      byte = static_cast<char>(value);
    }
  }
  return nodes;
}

}  // namespace

real_graph real_graphs::read(const std::string& stem) {
  real_graph graph{stem.substr(stem.rfind('/') + 1)};
  for (real_node& node : read_nodes(stem + "_node")) {
    const real_node*& last = by_kernel[node.kernel];
    if (!node.arguments.empty() || node.fill[0] != 0) last = &descriptions_.emplace_back(std::move(node));
    if (last == nullptr) throw std::runtime_error(stem + "_node names a node that no earlier one describes");
    graph.nodes.push_back(last);
  }
  std::ifstream log(stem + "_dependency");
  for (std::pair<std::size_t, std::size_t> edge; log >> edge.first >> edge.second;)
    graph.edges.push_back(edge);
  if (!log.eof()) throw std::runtime_error(stem + "_dependency is missing, or is not a list of edges");
  std::ranges::sort(graph.edges);
  return graph;
}

real_graphs::real_graphs(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> logs;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.path().string().ends_with("_node")) logs.insert(entry.path());
  }
  for (const std::filesystem::path& log : logs)
    by_model[log.parent_path().filename()].push_back(read(log.string().substr(0, log.string().rfind('_'))));
}

}  // namespace medusa::testing
