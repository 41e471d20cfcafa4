// The installation: the folder with bin/ and lib/ that this program runs from. A build folder is one too.
// It is found from this program's own path, so it can be moved.
#pragma once

#include <string>

namespace medusa::cli {

// The installation's bin/, which holds `medusa`, the evaluation and the samples.
[[nodiscard]] std::string program_folder();

// These four return a path in the installation, and throw if the file is missing.
[[nodiscard]] std::string evaluation_program();
[[nodiscard]] std::string library_path();  // of libmedusa.so
[[nodiscard]] std::string self_test_program();
// The emulator's folder, under a name that can stand in LD_LIBRARY_PATH.
[[nodiscard]] std::string emulator_folder_for_loader();

// These two change LD_PRELOAD and LD_LIBRARY_PATH, so that the programs which this process starts load
// libmedusa.so or the emulator.
void preload_library();
// Adds, after that, the library that reports which files a start opens.
void preload_open_log();
void put_emulator_on_library_path();
// Makes each Python that starts from now on run the parts of the start plan that are in python/startup.
void put_start_plan_on_python_path();

}  // namespace medusa::cli
