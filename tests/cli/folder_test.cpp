// A folder of archives for several commands and images: `run`, `fits` and `capture --if-missing`.
#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "tests/cli/fixture.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;
using names = std::vector<std::string>;

class shared_folder : public command_test {
 protected:
  [[nodiscard]] outcome ask(const char* name, const command& words, const environment& changes = {}) const {
    return medusa(command{name, output, "--"} + words, changes);
  }
  [[nodiscard]] command if_missing(const command& words) const {
    return command{program, "capture", "--if-missing", "-o", output, "--"} + words;
  }
  void expect_captured(const command& words, environment changes = {}) const {
    changes.insert(usual.begin(), usual.end());
    EXPECT_TRUE(succeeds(run(if_missing(words), changes), {"medusa: wrote"}));
  }
  [[nodiscard]] bool restores(const command& words, const environment& changes = {}) const {
    return ask("run", words, changes).out.starts_with("restored 42");
  }

  // A command that says that it has begun, and then waits while the variable GATE names no file.
  [[nodiscard]] command gated(const command& words) const {
    write_file(folder / "gated",
               R"(echo "begun by $PPID"; until [ -e "${GATE:-/}" ]; do sleep 0.02; done; exec "$@")");
    return command{"sh", folder / "gated", engine} + words;
  }
  [[nodiscard]] environment with_gate() const {
    environment variables = usual;
    variables["GATE"] = folder / "gate";
    return variables;
  }

  std::string engine = built("libexec/tests/tiny_engine");
};

TEST_F(shared_folder, each_command_restores_from_its_own_archive) {
  EXPECT_TRUE(fails(ask("fits", {engine, "llama"}), {"holds none"}));
  expect_captured({engine, "llama", "--port", "1", "--api-key", "hunter2"});
  EXPECT_TRUE(
      fails(ask("fits", {engine, "qwen"}), {R"(captured with "llama", and this command has "qwen")"}));
  expect_captured({engine, "qwen", "--verbose"});
  ASSERT_EQ(names_in(output).size(), 2U);

  const command moved{engine, "llama", "--host=b", "--port", "2", "--api-key", "other", "--headless"};
  EXPECT_TRUE(succeeds(ask("fits", moved), {"fits this machine and command"}));
  EXPECT_TRUE(restores(moved));
  EXPECT_TRUE(restores({engine, "qwen"}));
  EXPECT_TRUE(restores({engine, "llama", "--verbose"}));
  EXPECT_TRUE(fails(ask("fits", moved, {{"VLLM_USE_X", "1"}}), {R"(captured without "VLLM_USE_X=1")"}));
  EXPECT_TRUE(succeeds(ask("fits", moved, {{"VLLM_SERVICE_PORT", "1"}})));
  for (const char* model : {"llama", "qwen"}) {
    EXPECT_TRUE(succeeds(ask("verify", {engine, model}), {"matches the command"}));
    EXPECT_TRUE(succeeds(run(command{engine, model} + (model[0] == 'q' ? command{"--verbose"} : command{}),
                             {{"LD_PRELOAD", built("lib/libmedusa.so")}, {"MEDUSA_ARCHIVE", output}}),
                         {"restored 42"}));
  }
  const outcome listed = medusa({"inspect", output});
  EXPECT_TRUE(succeeds(listed, {"in 2 files", "llama --port 1 --api-key ***", "qwen --verbose", " old\n"}));
  EXPECT_EQ(occurrences(listed.out + medusa({"inspect", output, "--json"}).out, "hunter2"), 0U);

  EXPECT_TRUE(succeeds(medusa(command{"capture", "-o", output, "--"} + moved)));
  EXPECT_EQ(names_in(output).size(), 2U);
}

TEST_F(shared_folder, every_argument_counts_for_a_program_that_sets_no_config) {
  usual["NO_CONFIG"] = "1";
  for (const char* port : {"--port=1", "--port=2"}) expect_captured({engine, port});
  for (const char* port : {"--port=1", "--port=2"}) EXPECT_TRUE(restores({engine, port}));
  EXPECT_TRUE(fails(ask("fits", {engine, "--port=3"}), {"--port 3"}));
}

TEST_F(shared_folder, a_new_image_gets_an_archive_beside_the_old_images) {
  const std::string installed = folder / "engine";
  const std::string old_bytes = read_file(engine);
  std::string new_bytes = old_bytes;
  const std::string note("\4\0\0\0\x14\0\0\0\3\0\0\0GNU\0", 16);
  ASSERT_NE(new_bytes.find(note), std::string::npos) << "the program has no build id";
  new_bytes[new_bytes.find(note) + note.size()] ^= 1;
  const auto install = [&](const std::string& bytes) {
    write_file(installed, bytes);
    fs::permissions(installed, fs::perms::owner_all);
  };
  for (const command& words : {command{installed}, {"sh", "-c", "exec " + installed}}) {
    install(old_bytes);
    expect_captured(words);
    install(new_bytes);
    EXPECT_TRUE(fails(ask("fits", words), {"engine has changed"}));
    expect_captured(words);
    for (const std::string& bytes : {old_bytes, new_bytes}) {
      install(bytes);
      EXPECT_TRUE(succeeds(ask("fits", words)));
      EXPECT_TRUE(restores(words));
    }
  }
  EXPECT_EQ(names_in(output).size(), 4U);
}

TEST_F(shared_folder, a_changed_package_source_or_named_file_does_not_fit) {
  const std::string packages = folder / "site-packages";
  for (const char* name : {"/vllm", "/vllm-1.0.dist-info"}) fs::create_directories(packages + name);
  write_file(packages + "/vllm/model.py", "a");
  write_file(folder / "settings.yaml", "a");
  // The command reads the source's bytecode, from where PYTHONPYCACHEPREFIX would put it.
  const std::string bytecode = (folder / "prefix") + packages + "/vllm/model.cpython-312.pyc";
  fs::create_directories(fs::path(bytecode).parent_path());
  write_file(bytecode, "a");
  const command words{"sh", "-c",
                      fmt::format("read a < {}; echo >> {}; exec {} m --config {}", bytecode, folder / "log",
                                  engine, folder / "settings.yaml")};
  expect_captured(words);
  EXPECT_TRUE(succeeds(medusa({"inspect", output}), {"vllm 1.0"}));
  fs::remove_all(folder / "prefix");
  write_file(folder / "log", "the command writes this");
  EXPECT_TRUE(succeeds(ask("fits", words)));
  write_file(folder / "settings.yaml", "b");
  write_file(packages + "/vllm/model.py", "patched");
  fs::rename(packages + "/vllm-1.0.dist-info", packages + "/vllm-1.1.dist-info");
  EXPECT_TRUE(fails(ask("fits", words), {"the package vllm was 1.0, and is now 1.1",
                                         "settings.yaml has changed", "model.py has changed"}));
  expect_captured(words);
  EXPECT_EQ(names_in(output).size(), 2U);
}

TEST_F(shared_folder, each_python_environment_on_the_path_has_its_own_archive) {
  const auto environment_with = [&](const std::string& name, const std::string& version) {
    const std::string prefix = folder / name;
    fs::create_directories(prefix + "/bin");
    fs::create_directories(prefix + "/lib/site-packages/vllm-" + version + ".dist-info");
    write_file(prefix + "/lib/site-packages/vllm.py", "a\n");
    write_file(prefix + "/bin/python3", "#!/bin/sh\nread a < ${0%/bin/*}/lib/site-packages/vllm.py; exec $1");
    fs::permissions(prefix + "/bin/python3", fs::perms::owner_all);
    return environment{{"PATH", prefix + "/bin:/usr/bin:/bin"}};
  };
  const environment older = environment_with("older", "1.0");
  const environment newer = environment_with("newer", "1.1");
  const command words{"sh", "-c", "exec python3 " + engine};
  expect_captured(words, older);
  EXPECT_TRUE(fails(ask("fits", words, newer), {"the package vllm was 1.0, and is now 1.1"}));
  expect_captured(words, newer);
  EXPECT_EQ(names_in(output).size(), 2U);
  for (const environment& each : {older, newer}) EXPECT_TRUE(succeeds(ask("fits", words, each)));
  write_file(folder / "newer/bin/python3", "another build");
  EXPECT_TRUE(fails(ask("fits", words, newer), {"python3 has changed"}));
}

TEST_F(shared_folder, other_weights_at_the_same_path_get_an_archive_of_their_own) {
  const std::string model = folder / "model";
  fs::create_directory(model);
  write_file(model + "/config.json", "{}");
  write_file(model + "/1.safetensors", std::string(100, 'a'));
  for (const char* name : {"", "/2.safetensors"}) {
    const command words{engine, model + name};
    const auto put = [&](char fill) { write_file(model + "/2.safetensors", std::string(2 << 20, fill)); };
    put('a');
    expect_captured(words);
    put('b');
    EXPECT_TRUE(fails(ask("fits", words), {"the weights in " + words[1] + " have changed"}));
    expect_captured(words);
    put('a');
    EXPECT_TRUE(succeeds(ask("fits", words)));
  }
  EXPECT_EQ(names_in(output).size(), 4U);
}

TEST_F(shared_folder, an_unchecked_archive_does_not_take_the_place_of_a_checked_one) {
  expect_captured({engine}, {{"MEDUSA_NO_CHECK", "1"}});
  EXPECT_TRUE(succeeds(medusa({"capture", "--if-missing", "--no-check", "-o", output, "--", engine}),
                       {"nothing is captured"}));
  EXPECT_TRUE(succeeds(run(if_missing({engine}), usual), {"captured with --no-check", "medusa: wrote"}));
  EXPECT_TRUE(succeeds(run(if_missing({engine}), usual), {"nothing is captured"}));
}

TEST_F(shared_folder, a_start_names_a_file_that_it_passes_over) {
  expect_captured({engine, "llama"});
  const std::string file = output + '/' + names_in(output).at(0);
  expect_captured({engine, "qwen"});
  fs::resize_file(file, 100);
  EXPECT_TRUE(succeeds(ask("run", {engine, "llama"}), {"may be its archive: " + file + " is damaged"}));
}

TEST_F(shared_folder, a_url_does_not_stop_a_start_that_has_medusa_turned_off) {
  EXPECT_TRUE(
      succeeds(medusa({"run", "s3://a/b", "--", engine}, {{"MEDUSA_DISABLE", "1"}}), {"captured 42"}));
}

TEST_F(shared_folder, a_damaged_archive_does_not_fit_and_is_captured_again) {
  expect_captured({engine});
  const std::string file = output + '/' + names_in(output).at(0);
  const std::string whole = read_file(file);
  std::string flipped = whole;
  flipped[flipped.size() / 3] ^= 1;
  for (const std::string& bytes : {flipped, whole.substr(0, 100)}) {
    write_file(file, bytes);
    EXPECT_TRUE(fails(ask("fits", {engine}), {"is damaged"}));
    expect_captured({engine});
    EXPECT_TRUE(restores({engine}));
    EXPECT_EQ(names_in(output).size(), 1U);
  }
}

TEST_F(shared_folder, with_an_archive_that_fits_nothing_is_started_or_written) {
  expect_captured(gated({}));
  const fs::file_time_type changed = fs::last_write_time(output);
  fs::permissions(output, static_cast<fs::perms>(0555));
  usual["TMPDIR"] = folder / "none";
  const outcome result = run(if_missing(gated({})), usual);
  fs::permissions(output, fs::perms::owner_all);
  EXPECT_TRUE(succeeds(result, {"nothing is captured"}));
  EXPECT_EQ(result.out, "");
  EXPECT_EQ(fs::last_write_time(output), changed);
}

TEST_F(shared_folder, a_capture_that_will_never_fit_says_so) {
  if (!on_emulator()) GTEST_SKIP() << "it renames the GPU";
  EXPECT_TRUE(succeeds(run(if_missing({"env", "MEDUSA_EMULATOR_NAME=Hidden", engine}), usual),
                       {"will capture again", "captured on \"Hidden"}));
}

TEST_F(shared_folder, of_many_at_once_one_captures_and_other_commands_and_gpus_do_not_wait) {
  const command words = gated({"llama"});
  std::list<process> pods;
  for (int i = 0; i < 4; ++i)
    pods.emplace_back(if_missing(words + command{"--port", std::to_string(i)}), with_gate());
  const auto count = [&](const char* text) {
    return std::ranges::count_if(
        pods, [&](const process& one) { return occurrences(one.out() + one.err(), text) != 0; });
  };
  ASSERT_TRUE(eventually([&] { return count("begun") == 1 && count("waiting for another capture") >= 3; }));
  expect_captured({"sh", folder / "gated", engine, "qwen"});
  if (on_emulator()) {
    const environment other{{"MEDUSA_EMULATOR_NAME", "Another emulated GPU"}};
    expect_captured(words, other);
    EXPECT_TRUE(fails(ask("fits", words), {"captured on \"Another emulated GPU"}));
  }
  write_file(folder / "gate", "");
  for (process& one : pods) EXPECT_TRUE(succeeds(one.wait()));
  EXPECT_EQ(count("begun"), 1);
  EXPECT_EQ(count("nothing is captured"), 3);
  EXPECT_EQ(names_in(output).size(), on_emulator() ? 3U : 2U);
}

TEST_F(shared_folder, a_killed_capture_blocks_nobody_and_its_leftovers_go) {
  const command words = gated({});
  process killed(if_missing(words), with_gate());
  killed.wait_for_output("\n");
  process waiting(if_missing(words), usual);
  ASSERT_TRUE(eventually([&] { return occurrences(waiting.err(), "waiting for another capture") != 0; }));
  // Neither of the capture's two processes gets the chance to tidy up.
  kill(killed.id(), SIGSTOP);
  kill(std::stoi(killed.out().substr(std::string("begun by ").size())), SIGKILL);
  kill(killed.id(), SIGKILL);
  killed.wait();
  EXPECT_TRUE(succeeds(waiting.wait(), {"medusa: wrote"}));

  write_file(output + "/.medusa-0123456789abcdef.tmp", "half an archive");
  write_file(output + "/.medusa-0123456789abcdef.lock", "");
  fs::create_directory(output + "/.medusa-capture-0123456789abcdef");
  fs::last_write_time(output + "/.medusa-capture-0123456789abcdef",
                      fs::file_time_type::clock::now() - std::chrono::hours(25));
  ASSERT_FALSE(fs::is_empty(temporary));
  expect_captured({engine});
  EXPECT_EQ(names_in(output).size(), 2U);
  EXPECT_EQ(names_in(temporary), names{});
}

}  // namespace
}  // namespace medusa::testing
