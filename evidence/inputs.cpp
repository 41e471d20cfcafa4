#include "evidence/inputs.hpp"

#include "evidence/digests.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

std::optional<memory_part> find_in_global(process_state& process, const input_record& input) {
  const module_pointer module = process.modules.find(input.module);
  if (!module || !process.devices.has_context(input.device)) return std::nullopt;
  const std::optional<range> whole = process.modules.find_global(*module, input.global, input.device);
  if (!whole || input.addresses.end() > whole->size) return std::nullopt;
  return memory_part{{whole->address + input.addresses.address, input.addresses.size}, input.device};
}

std::optional<memory_part> find(process_state& process, const input_record& input) {
  if (!input.global.empty()) return find_in_global(process, input);
  const range wanted = input.addresses;
  const std::optional<allocation> buffer = process.memory.find(wanted.address);
  if (!buffer || !buffer->addresses().holds(wanted)) return std::nullopt;
  const bool is_reservation = buffer->kind() == memory_kind::reservation;
  if (is_reservation && !process.mappings.covers(wanted)) return std::nullopt;
  return memory_part{wanted, process.device_of(wanted.address), buffer->kind() != memory_kind::pinned,
                     is_reservation ? 0 : buffer->addresses().end()};
}

}  // namespace

std::string describe(const input_record& input) {
  if (!input.global.empty()) return "global " + in_quotes(input.global);
  return fmt::format("the {} at {:#x}", count_text(input.addresses.size, "byte"), input.addresses.address);
}

std::vector<input_seen> inputs_at(process_state& process, const std::vector<range>& addresses,
                                  bool are_required) {
  std::uint64_t total = 0;
  for (const range& one : addresses) total += one.size;
  memory_reader reader(process.devices, total);
  std::vector<input_seen> inputs;
  for (range rest : addresses) {
    // Neighbouring buffers may have been listed as one range.
    while (rest.size != 0) {
      const std::optional<allocation> buffer = process.memory.find(rest.address);
      input_record input{{rest.address, buffer
                                            ? std::min(rest.end(), buffer->addresses().end()) - rest.address
                                            : rest.size}};
      rest = {input.addresses.end(), rest.size - input.addresses.size};
      const std::optional<memory_part> part = find(process, input);
      if (!part && are_required) fail("it copies from {}, which are gone by its end", describe(input));
      if (!part) continue;
      input.digests = reader.digests(*part);
      inputs.push_back(
          {.description = describe(input), .input = std::move(input), .is_required = are_required});
    }
  }
  return inputs;
}

std::vector<std::uint64_t> changed_inputs(process_state& process, const inputs_record& saved) {
  std::uint64_t total = 0;
  for (const input_record& input : saved.inputs) total += input.addresses.size;
  memory_reader reader(process.devices, total);
  std::vector<std::uint64_t> changed;
  for (std::size_t number = 0; number < saved.inputs.size(); ++number) {
    const std::vector<std::uint64_t>& wanted = saved.inputs[number].digests;
    const std::optional<memory_part> part = find(process, saved.inputs[number]);
    const std::vector<std::uint64_t> now =
        part ? reader.digests(*part) : std::vector(wanted.size(), no_digest);
    for (std::size_t block = 0; block < wanted.size(); ++block) {
      if (wanted[block] != no_digest && wanted[block] != now[block])
        changed.push_back(number * most_blocks + block);
    }
  }
  return changed;
}

}  // namespace medusa
