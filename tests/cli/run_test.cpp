// The command line, and `medusa run`.
#include <unistd.h>

#include <csignal>

#include "tests/cli/fixture.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;

using command_line = command_test;

TEST_F(command_line, has_help_and_a_version) {
  EXPECT_EQ(medusa({"--version"}).out, "medusa " MEDUSA_VERSION "\n");
  EXPECT_TRUE(succeeds(medusa({"--help"}), {"capture", "run", "verify", "inspect", "doctor"}));
  EXPECT_TRUE(succeeds(medusa({"capture", "--help"}), {"-- COMMAND...", "runs twice", "MEDUSA_READY_URL"}));
  EXPECT_TRUE(succeeds(medusa({"run", "-h"}), {"MEDUSA_STRICT", "MEDUSA_REPORT", "MEDUSA_EMULATE"}));
}

TEST_F(command_line, a_mistake_is_named) {
  const auto capture_with = [](const char* flag, const char* value) {
    return command{"capture", "-o", "a", flag, value, "--", "x"};
  };
  const std::pair<command, const char*> cases[] = {
      {{}, "name a command"},
      {{"captur"}, "\"captur\" is not a command"},
      {{"capture", "--", "x"}, "needs -o ARCHIVE"},
      {{"capture", "-o", "a"}, "needs a command after --"},
      {{"capture", "-o"}, "--output"},
      {{"capture", "a", "--", "x"}, "put -o before the archive"},
      {{"run", "a", "engine"}, "put -- before the command"},
      {{"run", "a", "--fast", "--", "x"}, "does not take \"--fast\""},
      {{"run", "--", "x"}, "needs an ARCHIVE"},
      {{"run", "", "--", "x"}, "needs an ARCHIVE"},
      {{"verify", "a", "--"}, "needs a command after --"},
      {{"inspect", "a", "--", "x"}, "takes no command"},
      {{"inspect", "a", "--json", "--dot", "k"}, "exclude each other"},
      {{"inspect", "a", "--rank", "one"}, "must be a whole number"},
      {capture_with("--timeout", "0"), "seconds above 0"},
      {capture_with("--timeout", "nan"), "seconds above 0"},
      {capture_with("--timeout", "5m"), "seconds above 0"},
      {capture_with("--ready-url", "localhost:1"), "must begin with http://"},
      {capture_with("--ready-url", "http://:1/"), "must name a host"},
      {capture_with("--ready-url", "http://localhost:65536"), "from 1 to 65535"},
      {capture_with("--ready-url", "http://localhost:1/a b"), "%-escapes"}};
  for (const auto& [arguments, words] : cases) EXPECT_TRUE(fails(medusa(arguments), {words, "--help"}, 2));
  EXPECT_TRUE(
      fails(medusa({"verify", "a"}, {{"MEDUSA_TIMEOUT", "soon"}}), {"MEDUSA_TIMEOUT", "\"soon\""}, 2));
}

TEST_F(command_line, a_url_is_no_archive) {
  for (const std::string url :
       {"s3://bucket/a", "gs://bucket/", "https://user:hunter2@host/a", "git+ssh://a"}) {
    for (const command& words :
         {command{"capture", "-o", url}, {"run", url}, {"fits", url}, {"verify", url}}) {
      const outcome result =
          run(command{"env", "--chdir", output, program} + words + scripted({"say=started"}), usual);
      EXPECT_TRUE(fails(result, {"Mount the bucket"}, 2));
      EXPECT_EQ(result.out, "");
      EXPECT_EQ(occurrences(result.err, "hunter2"), 0U);
    }
    EXPECT_TRUE(fails(medusa({"inspect", url}), {"Mount the bucket"}, 2));
  }
  EXPECT_TRUE(fs::is_empty(output));
  EXPECT_TRUE(
      fails(medusa({"capture", "--", "x"}, {{"MEDUSA_OUTPUT", "file:///a"}}), {"without file://"}, 2));
  EXPECT_TRUE(fails(medusa({"inspect", output + "/s3://a"}), {"No such file"}));
}

class run_command : public command_test {
 protected:
  // Copies what `run` needs to another folder, and uses that.
  void install_in(const std::string& root) {
    fs::create_directories(root + "/bin");
    fs::create_directories(root + "/lib/medusa/emulator");
    fs::copy(built("lib/medusa/python"), root + "/lib/medusa/python", fs::copy_options::recursive);
    for (const char* name : {"bin/medusa", "lib/libmedusa.so", "lib/medusa/libmedusa-files.so",
                             "lib/medusa/emulator/libcuda.so.1"}) {
      fs::copy_file(built(name), root + '/' + name);
    }
    program = root + "/bin/medusa";
  }
};

TEST_F(run_command, becomes_the_command) {
  process running(command{program, "run", path} + scripted({"pid", "exit=7"}), usual);
  const outcome result = running.wait();
  EXPECT_EQ(result.status, 7);
  EXPECT_EQ(result.out, "pid " + std::to_string(running.id()) + "\n");
  EXPECT_EQ(medusa(command{"run", path} + scripted({"signal=15"})).status, 128 + SIGTERM);
  EXPECT_EQ(medusa(command{"run", path} + scripted({"say=--help", "say=--", "say="})).out, "--help\n--\n\n");
  EXPECT_TRUE(fails(medusa({"run", path, "--", folder / "none"}), {"cannot run"}, 127));
  EXPECT_TRUE(fails(medusa({"run", path, "--", output}), {"cannot run"}, 126));
}

TEST_F(run_command, sets_variables_with_absolute_paths_and_writes_nothing) {
  fs::permissions(output, static_cast<fs::perms>(0555));
  const std::string here = fs::canonical(folder.path());
  const command show =
      scripted({"env=MEDUSA_ARCHIVE", "env=MEDUSA_REPORT", "env=MEDUSA_STRICT", "env=MEDUSA_JOURNAL"});
  const command there{"env", "--chdir", here, program, "run", "out"};
  const std::string expected = "MEDUSA_ARCHIVE=" + here + "/out\nMEDUSA_REPORT=" + here +
                               "/r.json\nMEDUSA_STRICT=1\nMEDUSA_JOURNAL is not set\n";
  EXPECT_EQ(run(there + command{"--strict", "--report", "r.json"} + show, usual).out, expected);
  EXPECT_EQ(run(there + show,
                {{"MEDUSA_STRICT", "yes"}, {"MEDUSA_REPORT", "r.json"}, {"MEDUSA_JOURNAL", temporary}})
                .out,
            expected);
  EXPECT_TRUE(fs::is_empty(output) && fs::is_empty(temporary));
}

TEST_F(run_command, adds_to_the_loaders_lists) {
  install_in(fs::canonical(folder.path()) / "plain");
  const std::string lib = fs::canonical(folder.path()) / "plain/lib";
  const command show =
      command{"run", path, "--emulate"} + scripted({"env=LD_PRELOAD", "env=LD_LIBRARY_PATH"});
  EXPECT_EQ(medusa(show, {{"LD_PRELOAD", "libm.so.6 " + lib + "/libmedusa.so:libdl.so.2"},
                          {"LD_LIBRARY_PATH", output}})
                .out,
            "LD_PRELOAD=libm.so.6:libdl.so.2:" + lib + "/libmedusa.so\nLD_LIBRARY_PATH=" + lib +
                "/medusa/emulator:" + output + "\n");
  EXPECT_EQ(medusa(show, {{"LD_PRELOAD", ""}, {"LD_LIBRARY_PATH", ""}}).out,
            "LD_PRELOAD=" + lib + "/libmedusa.so\nLD_LIBRARY_PATH=" + lib + "/medusa/emulator\n");
}

TEST_F(run_command, preloads_nothing_when_disabled) {
  EXPECT_EQ(medusa(command{"run", path} + scripted({"env=LD_PRELOAD"}),
                   {{"MEDUSA_DISABLE", "1"}, {"LD_PRELOAD", std::nullopt}})
                .out,
            "LD_PRELOAD is not set\n");
}

TEST_F(run_command, works_from_a_folder_whose_name_the_loader_would_split) {
  for (const char* name : {"with space", "with:colon", "with$LIB;more"}) {
    install_in(folder / name);
    const std::string library = std::string(name) + "/lib/libmedusa.so";
    for (int again = 0; again < 2; ++again) {
      const outcome result = medusa(command{"run", path} + scripted({"maps"}));
      EXPECT_TRUE(succeeds(result, {library}));
      EXPECT_EQ(result.err, "");
    }
    EXPECT_TRUE(succeeds(medusa(command{"capture", "-o", path} + scripted({"maps", "stage=s"})), {library}));
    EXPECT_TRUE(succeeds(medusa({"doctor", "--emulate"}, {{"LD_LIBRARY_PATH", std::nullopt}})));
  }
}

TEST_F(run_command, finds_its_files_through_a_link_and_names_those_that_are_missing) {
  install_in(folder / "root");
  fs::create_symlink(program, folder / "link");
  program = folder / "link";
  EXPECT_TRUE(succeeds(medusa(command{"run", path} + scripted({"maps"})), {"root/lib/libmedusa.so"}));
  fs::remove_all(folder / "root/lib/medusa");
  EXPECT_TRUE(fails(medusa(command{"run", path, "--emulate"} + scripted({})),
                    {"libcuda.so.1, which this installation leaves out", "install medusa-cuda"}));
  fs::remove_all(folder / "root/lib");
  EXPECT_TRUE(fails(medusa(command{"run", path} + scripted({})), {"incomplete", "libmedusa.so"}));
}

using doctor = command_test;

TEST_F(doctor, succeeds_only_if_all_its_findings_are_good) {
  const outcome good = medusa({"doctor"}, {{"MEDUSA_EMULATE", "1"}, {"LD_LIBRARY_PATH", std::nullopt}});
  EXPECT_TRUE(succeeds(good, {"library", "driver", "GPU 0", "address range"}));
  EXPECT_EQ(occurrences(good.out, "FAILED"), 0U);

  write_file(folder / "libcuda.so.1", "not a library");
  EXPECT_TRUE(fails(medusa({"doctor"}, {{"LD_LIBRARY_PATH", folder.path()}}), {"FAILED driver"}));
}

}  // namespace
}  // namespace medusa::testing
