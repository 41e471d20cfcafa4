#include "cli/capture_lock.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "cli/leftovers.hpp"
#include "cli/origin.hpp"
#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

std::string lock_path(const options& chosen, const local_gpus& gpus) {
  const destination target(chosen.archive);
  const origin_record origin{.command = pack_words(storable_words(chosen.command)),
                             .variables = pack_words(engine_variables()),
                             .program = software_id(request_for(chosen.command).program, id_kind::whole)};
  digest key = chain(digest_of(tag_of(origin)), target.chosen_name());
  for (const machine_record& machine : gpus.machines) key = chain(chain(key, machine.gpu), machine.driver);
  return fmt::format("{}/.medusa-{}.lock", target.folder(), key.hex().substr(0, 16));
}

}  // namespace

void capture_lock::acquire(const options& chosen, const local_gpus& gpus) {
  if (is_one_of_several_hosts(storable_words(chosen.command))) return;
  path_ = lock_path(chosen, gpus);
  bool has_waited = false;
  for (progress clock;; stop_if_asked(std::chrono::milliseconds(250))) {
    descriptor opened(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    // NFS locks only a file that is open for writing, and the other captures may be other users'.
    if (opened) (void)fchmod(opened.get(), 0666);
    if (opened && lock_if_free(opened, path_)) {
      held_ = std::move(opened);
      return;
    }
    if (errno != EWOULDBLOCK && errno != ESTALE) {
      return log_line(fmt::format("warning: cannot lock {} ({}), so other captures may do the same work",
                                  path_, std::strerror(errno)));
    }
    if (!std::exchange(has_waited, true))
      log_line("waiting for another capture of this command on such a GPU");
    if (clock.is_due()) log_line(fmt::format("the other capture still runs after {:.0f} s", clock.seconds()));
  }
}

void capture_lock::release() {
  if (held_) unlink(path_.c_str());
  held_ = {};
}

}  // namespace medusa::cli
