#include "interpose/hooks/write_hooks.hpp"

#include "interpose/hooks/hook_state.hpp"

namespace medusa {

CUresult note_write(const call_site& site, CUresult status, const written_box& box) {
  if (status == CUDA_SUCCESS) the_session().note_written(site, box, nullptr);
  return status;
}

CUresult note_write(const call_site& site, CUresult status, const written_box& box, CUstream stream) {
  if (status == CUDA_SUCCESS) the_session().note_written(site, box, site.stream(stream));
  return status;
}

}  // namespace medusa
