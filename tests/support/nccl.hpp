// NCCL's header, for a test that must also load with a library older than 2.28.
#pragma once

#include <nccl.h>

#pragma weak ncclAlltoAll
#pragma weak ncclCommWindowDeregister
#pragma weak ncclCommWindowRegister
#pragma weak ncclGather
#pragma weak ncclScatter

namespace medusa::testing {

inline bool is_nccl_at_least(int major, int minor) {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION(major, minor, 0);
}

// Whether those may be called. Their addresses do not tell, since Medusa's hooks have the same names.
inline bool nccl_has_gather_and_scatter() { return is_nccl_at_least(2, 28); }
inline bool nccl_has_windows() { return is_nccl_at_least(2, 27); }

}  // namespace medusa::testing
