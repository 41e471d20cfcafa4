#include "interpose/write_hooks.hpp"

#include "interpose/hook_state.hpp"

namespace medusa {

CUresult note_write(const call_site& site, CUresult status, const written_box& box) {
  if (stage_recorder* stage = stage_of(site); stage != nullptr && status == CUDA_SUCCESS)
    stage->note_write(box);
  return status;
}

CUresult note_write(const call_site& site, CUresult status, const written_box& box, CUstream stream) {
  stage_recorder* stage = stage_of(site);
  if (stage == nullptr || status != CUDA_SUCCESS) return status;
  stage->attempt([&] {
    if (!capture_of(site.stream(stream))) stage->note_write(box);
  });
  return status;
}

void note_unrepeatable(const call_site& site) {
  if (stage_recorder* stage = stage_of(site))
    stage->refuse(fmt::format("it calls {}, whose effect Medusa cannot repeat", site.name));
}

void note_opaque_handle(const call_site& site) {
  session::using_cuda().recording()->refuse_all(
      fmt::format("the program has called {}, and Medusa cannot find such handles in arguments", site.name));
}

}  // namespace medusa
