// Lists all the memory of a process at one moment: its allocations, wherever they were placed, and its
// globals.
#pragma once

#include <unordered_map>

#include "evidence/digests.hpp"
#include "evidence/globals.hpp"
#include "runtime/driver/address_prober.hpp"
#include "serialization/evidence.hpp"

namespace medusa {

// An allocation or a global. Exactly one of the three pointers is set.
struct holder {
  std::uint64_t id = 0;  // the same in every start
  range addresses;
  std::uint32_t stage_id = 0;
  std::vector<memory_part> parts;  // what is mapped and is this process's own, sorted by address
  const allocation* buffer = nullptr;
  const driver_allocation* placed = nullptr;
  const listed_global* global = nullptr;

  // Whether a later start has the holder at the same address.
  [[nodiscard]] bool repeats() const { return buffer != nullptr && buffer->repeats; }
  [[nodiscard]] memory_span span_of(range inner) const {
    return {id, inner.address - addresses.address, inner.size};
  }
};

// Bytes of a holder that are live and mapped.
struct located_span {
  const holder* owner = nullptr;
  memory_part part;
};

class memory_survey {
 public:
  memory_survey(process_state& process, global_catalog& globals);
  memory_survey(const memory_survey&) = delete;
  memory_survey& operator=(const memory_survey&) = delete;

  // Returns the holders, sorted by address.
  [[nodiscard]] const std::vector<holder>& holders() const { return holders_; }
  [[nodiscard]] const holder* at(std::uint64_t address) const;
  // Returns nothing unless all of the span is live and mapped.
  [[nodiscard]] std::optional<located_span> locate(const memory_span& span) const;
  // Returns the live and mapped memory within these addresses.
  [[nodiscard]] std::vector<located_span> inside(range addresses) const;
  [[nodiscard]] std::vector<range> globals_of(const module_pointer& module) const;

  // Returns all memory that is not scratch, cut into areas where names and weights begin and end. The areas
  // have no digests yet.
  [[nodiscard]] std::vector<area_seen> areas() const;

  // Replaces each aligned pointer in `bytes`, which were read from `address`, by a number that stands for its
  // target in every start. Returns whether there was one.
  bool make_portable(std::string& bytes, std::uint64_t address) const;

 private:
  void add_buffer(const allocation& one);
  void add_placed(const driver_allocation& one);
  [[nodiscard]] std::vector<memory_part> mapped_parts(const allocation& reservation) const;
  [[nodiscard]] std::optional<std::uint64_t> portable_form(std::uint64_t word) const;

  process_state& process_;
  range fixed_;
  std::vector<allocation> buffers_;
  std::vector<driver_allocation> placed_;
  global_list globals_;
  std::vector<holder> holders_;
  std::unordered_map<std::uint64_t, const holder*> by_id_;
  std::map<module_pointer, std::vector<range>> globals_by_module_;
  mutable address_prober prober_;
};

[[nodiscard]] std::uint64_t total_bytes(const std::vector<area_seen>& areas);

}  // namespace medusa
