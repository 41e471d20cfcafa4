#include "interpose/write_hooks.hpp"

#include "interpose/hook_state.hpp"

namespace medusa {
namespace {

// A box with very many rows counts as all that lies between its first byte and its last.
void note_write_elsewhere(recorder& recording, const written_box& box) {
  constexpr std::uint64_t most_rows = 4096;
  if (box.width == 0 || box.height == 0 || box.depth == 0) return;
  const auto row = [&](std::uint64_t y, std::uint64_t z) {
    return box.address + z * box.slice_pitch + y * box.pitch;
  };
  if (box.height * box.depth > most_rows) {
    return recording.threads().note_write(
        {box.address, row(box.height - 1, box.depth - 1) + box.width - box.address});
  }
  for (std::uint64_t z = 0; z < box.depth; ++z) {
    for (std::uint64_t y = 0; y < box.height; ++y) recording.threads().note_write({row(y, z), box.width});
  }
}

}  // namespace

CUresult note_write(const call_site& site, CUresult status, const written_box& box) {
  recorder* recording = session::using_cuda().recording();
  if (recording == nullptr || status != CUDA_SUCCESS) return status;
  if (session::stage_id() == 0) note_write_elsewhere(*recording, box);
  if (stage_recorder* stage = stage_of(site)) stage->note_write(box);
  return status;
}

CUresult note_write(const call_site& site, CUresult status, const written_box& box, CUstream stream) {
  if (session::using_cuda().recording() == nullptr || status != CUDA_SUCCESS) return status;
  try {
    if (capture_of(site.stream(stream))) return status;
  } catch (const driver_error& failure) {
    if (stage_recorder* stage = stage_of(site)) stage->refuse(failure.what());
  }
  return note_write(site, status, box);
}

void note_unrepeatable(const call_site& site) {
  if (stage_recorder* stage = stage_of(site))
    stage->refuse(fmt::format("it calls {}, whose effect Medusa cannot repeat", site.name));
}

void note_lasting_change(const call_site& site) {
  if (stage_recorder* stage = stage_of(site))
    stage->must_run(fmt::format("it calls {}, whose effect a restore does not repeat", site.name));
}

void note_opaque_handle(const call_site& site) {
  session::using_cuda().recording()->refuse_all(
      fmt::format("the program has called {}, and Medusa cannot find such handles in arguments", site.name));
}

}  // namespace medusa
