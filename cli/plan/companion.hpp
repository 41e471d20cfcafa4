// Runs work beside the program that this process is about to become, where that program does not notice it.
#pragma once

#include <functional>

namespace medusa::cli {

// Runs `work` in a new process, since exec would end a thread. That process is no child that the program
// could wait for, sends it no SIGCHLD, holds none of its descriptors, and ends when the program does.
// This process must have one thread. Throws if no process can be started.
void start_companion(const char* name, const std::function<void()>& work);

}  // namespace medusa::cli
