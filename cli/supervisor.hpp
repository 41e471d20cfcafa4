// Runs work that starts other programs so that nothing is left of it, however it ends.
//
// The work runs in a second process, in a session of its own. If either process is killed, even with its
// whole process group, the other stops the programs and removes the temporary folder.
#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace medusa::cli {

// `work` gets a private temporary folder. Returns its status. If a signal interrupted it, this process ends
// by that signal, as shells expect.
[[nodiscard]] int supervise(const std::function<int(const std::string& folder)>& work);

// For the work. Waits until a child ends, a request to stop comes, or the time is up. True for a request.
[[nodiscard]] bool wait_for_stop_request(std::chrono::milliseconds time);
// Throws if there is a request to stop.
void stop_if_asked(std::chrono::milliseconds wait = {});

}  // namespace medusa::cli
