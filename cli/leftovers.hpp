// Removes what killed captures have left behind. A live process holds a flock on each such file of its own,
// so a file that can be locked has no owner.
#pragma once

#include <string>

#include "support/file.hpp"

namespace medusa::cli {

// Locks a file without waiting. On failure errno is EWOULDBLOCK if another process holds the lock, ESTALE if
// the path no longer names that file, and anything else if the volume has no locks.
[[nodiscard]] bool lock_if_free(const descriptor& opened, const std::string& path);

// Removes, from a folder of archives, unfinished files, lock files, and the hosts' marks of more than a day
// ago.
void remove_leftovers_in(const std::string& folder);

// Marks a private temporary folder as in use until the returned file is closed.
[[nodiscard]] file claim_temporary_folder(const std::string& folder);
// Removes this user's temporary folders that were once claimed, and are no longer.
void remove_abandoned_temporary_folders();

}  // namespace medusa::cli
