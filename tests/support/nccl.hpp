// NCCL's header, for a test that must also load with a library older than 2.28.
#pragma once

#include <nccl.h>

#pragma weak ncclAlltoAll
#pragma weak ncclGather
#pragma weak ncclScatter

namespace medusa::testing {

// Whether those three may be called. Their addresses do not tell, since Medusa's hooks have the same names.
inline bool nccl_has_gather_and_scatter() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION(2, 28, 0);
}

}  // namespace medusa::testing
