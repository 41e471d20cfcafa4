// Calls that Medusa only reports to the session, because a restore would not repeat what they do.
#pragma once

#include "interpose/hooks/hook_state.hpp"

namespace medusa {

// Takes the status of such a call, and returns it.
inline CUresult note_side_effect(const call_site& site, side_effect effect, CUresult status) {
  if (status == CUDA_SUCCESS) the_session().note_side_effect(site, effect);
  return status;
}

template <typename Function, typename... Arguments>
CUresult on_unrepeatable(const original<Function>& real, Arguments... arguments) {
  return note_side_effect(real, side_effect::unrepeatable, real.call(arguments...));
}

template <typename Function, typename... Arguments>
CUresult on_lasting_change(const original<Function>& real, Arguments... arguments) {
  return note_side_effect(real, side_effect::lasting, real.call(arguments...));
}

template <typename Function, typename... Arguments>
CUresult on_create_opaque_handle(const original<Function>& real, Arguments... arguments) {
  return note_side_effect(real, side_effect::opaque_handle, real.call(arguments...));
}

}  // namespace medusa
