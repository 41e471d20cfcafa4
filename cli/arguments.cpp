// CLI11 is slow to compile, so only this file and eval/options.cpp include it.
#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/plan/parts.hpp"
#include "cli/ready_url.hpp"
#include "serialization/archive_folder.hpp"
#include "support/error.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

enum class takes_command { never, maybe, always };

struct subcommand {
  CLI::App* parser;
  int (*action)(const options&);
  takes_command command;
};

// Options that are kept as text until they have been checked, and only then converted into `options`.
struct unchecked_options {
  std::string timeout;
  std::string dot;
  std::string rank;
  std::string only;
};

// Environment variables are read here rather than by CLI11, so that the command and libmedusa.so agree on
// which values mean "on".
void add_flag(CLI::App* parser, const char* name, const char* variable, bool& value, const char* help) {
  value = settings::is_on(variable);
  parser->add_flag(name, value, fmt::format("{} [{}]", help, variable));
}

void add_text(CLI::App* parser, const char* name, const char* type, const char* variable, std::string& value,
              const char* help) {
  value = settings::text(variable);
  parser->add_option(name, value, fmt::format("{} [{}]", help, variable))->type_name(type);
}

void add_emulate(CLI::App* parser, options& chosen) {
  add_flag(parser, "--emulate", "MEDUSA_EMULATE", chosen.emulate, "Use the CUDA emulator, not a GPU");
}

void add_start_options(CLI::App* parser, options& chosen, unchecked_options& text) {
  add_text(parser, "--ready-url", "URL", "MEDUSA_READY_URL", chosen.ready_url,
           "Stop COMMAND when this http:// URL answers 2xx");
  add_text(parser, "--timeout", "SECONDS", "MEDUSA_TIMEOUT", text.timeout, "Fail if a start takes longer");
  add_emulate(parser, chosen);
}

// Prints a usage line of our own, since CLI11 never sees the command after "--" and would leave it out.
class usage_formatter : public CLI::Formatter {
 public:
  explicit usage_formatter(std::string usage) : usage_(std::move(usage)) { column_width(24); }
  std::string make_usage(const CLI::App*, std::string) const override {
    return "\nUsage: medusa " + usage_ + "\n";
  }

 private:
  std::string usage_;
};

std::vector<subcommand> declare_commands(CLI::App& app, options& chosen, unchecked_options& text) {
  std::vector<subcommand> all;
  const auto declare = [&](const std::string& name, const char* usage, int (*action)(const options&),
                           takes_command command, const char* help) {
    CLI::App* parser = app.add_subcommand(name, help);
    parser->formatter(std::make_shared<usage_formatter>(name + usage));
    all.push_back({parser, action, command});
    return parser;
  };
  const auto add_archive = [&](CLI::App* parser) {
    parser->add_option("ARCHIVE", chosen.archive, "An archive, or a folder of archives")->type_name("");
  };

  CLI::App* parser = declare("capture", " -o ARCHIVE [OPTIONS] -- COMMAND...", capture, takes_command::always,
                             "Record a program's start-up, and check that it restores");
  add_text(parser, "-o,--output", "ARCHIVE", "MEDUSA_OUTPUT", chosen.archive,
           "The file to write, or a folder to add it to");
  add_flag(parser, "--if-missing", "MEDUSA_IF_MISSING", chosen.if_missing,
           "Do nothing if an archive there fits, and wait for another such capture");
  add_flag(parser, "--no-check", "MEDUSA_NO_CHECK", chosen.no_check, "Start once, and compare nothing");
  add_flag(parser, "--no-ranks", "MEDUSA_NO_RANKS", chosen.no_ranks,
           "All ranks are on other hosts: start COMMAND whenever they do");
  add_text(parser, "--probe", "COMMAND", "MEDUSA_PROBE", chosen.probe,
           "Run this shell command when each start is ready, and compare its output");
  add_start_options(parser, chosen, text);
  parser->footer(
      "COMMAND runs twice: once to record, and once to check that a restored start computes the same. It\n"
      "runs up to four more times if it fills a cache or the starts differ. A start ends when COMMAND exits\n"
      "with 0, or when every rank has called medusa_ready. A failed capture leaves ARCHIVE as it was.");

  parser = declare("run", " ARCHIVE [OPTIONS] -- COMMAND...", run, takes_command::always,
                   "Start a program from an archive");
  add_archive(parser);
  add_flag(parser, "--strict", settings::strict, chosen.strict, "End the program if a stage misses");
  add_text(parser, "--report", "FILE", settings::report, chosen.report, "Write each stage's outcome as JSON");
  add_text(parser, "--timeline", "FILE", settings::timeline, chosen.timeline,
           "Write a Chrome trace of the start");
  add_emulate(parser, chosen);

  parser = declare("fits", " ARCHIVE [OPTIONS] -- COMMAND...", fits, takes_command::always,
                   "Tell whether an archive was made for this machine and command");
  add_archive(parser);
  add_emulate(parser, chosen);
  parser->footer(
      "The status is 0 if one was, and 1 if none was. COMMAND is not started, so this is a forecast:\n"
      "the checks of a real start still decide what is restored.");

  parser = declare("verify", " ARCHIVE [OPTIONS] [-- COMMAND...]", verify, takes_command::maybe,
                   "Check an archive, and compare its graphs with those that a program makes now");
  add_archive(parser);
  add_start_options(parser, chosen, text);

  parser = declare("inspect", " ARCHIVE [--all | --json | --dot KEY]", inspect, takes_command::never,
                   "Show what an archive holds, or list a folder's archives");
  add_archive(parser);
  add_flag(parser, "--all", "MEDUSA_INSPECT_ALL", chosen.all,
           "Show every stage, and a folder's archives in full");
  add_flag(parser, "--json", "MEDUSA_JSON", chosen.json, "Print JSON");
  add_text(parser, "--dot", "KEY", "MEDUSA_DOT", text.dot, "Print one graph for Graphviz");
  add_text(parser, "--rank", "N", "MEDUSA_INSPECT_RANK", text.rank, "Show this rank only");

  parser = declare("doctor", " [OPTIONS]", doctor, takes_command::never, "Check that Medusa can work here");
  add_flag(parser, "--self-test", "MEDUSA_SELF_TEST", chosen.self_test,
           "Also test the driver, and capture and restore graphs of each kind");
  add_text(parser, "-o,--output", "FILE", "MEDUSA_SELF_TEST_OUTPUT", chosen.self_test_output,
           "The self-test's file for bug reports; by default medusa-self-test.json");
  add_text(parser, "--only", "CHECK,...", "MEDUSA_SELF_TEST_ONLY", text.only, "Run only these of its checks");
  add_text(parser, "--timeout", "SECONDS", "MEDUSA_TIMEOUT", text.timeout,
           "Fail a check if one of its steps takes longer; by default 20");
  add_emulate(parser, chosen);

  // This only lists `eval` in the help. main() hands that command to the evaluation program.
  app.add_subcommand("eval", "Run, simulate and report on the cold-start experiments");
  return all;
}

template <typename Number>
bool read_number(const std::string& text, Number& value) {
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  return status == std::errc() && end == text.data() + text.size();
}

void check_start_options(options& chosen, const unchecked_options& text) {
  constexpr double longest = 1e9;
  const bool is_time =
      read_number(text.timeout, chosen.timeout) && chosen.timeout > 0 && chosen.timeout <= longest;
  if (!text.timeout.empty() && !is_time) {
    fail("--timeout (MEDUSA_TIMEOUT) is {}, and must be a number of seconds above 0",
         in_quotes(text.timeout));
  }
  if (!chosen.ready_url.empty()) (void)parse_url(chosen.ready_url);
}

void check_inspect_options(const CLI::App& parser, options& chosen, const unchecked_options& text) {
  const bool json_given = parser.count("--json") != 0 && chosen.json;
  const bool dot_given = parser.count("--dot") != 0;
  if (dot_given || (!text.dot.empty() && !json_given)) chosen.dot = text.dot;
  if (dot_given && !json_given) chosen.json = false;
  if (chosen.json && chosen.dot) fail("--json and --dot exclude each other");
  if (!text.rank.empty() && !read_number(text.rank, chosen.rank.emplace())) {
    fail("--rank (MEDUSA_INSPECT_RANK) is {}, and must be a whole number", in_quotes(text.rank));
  }
}

void check_doctor_options(const CLI::App& parser, options& chosen, const unchecked_options& text) {
  for (const char* flag : {"--output", "--only", "--timeout"}) {
    if (!chosen.self_test && parser.count(flag) != 0) fail("{} needs --self-test", flag);
  }
  if (!chosen.self_test) return;
  chosen.ready_url.clear();
  check_start_options(chosen, text);
  if (chosen.self_test_output.empty()) chosen.self_test_output = "medusa-self-test.json";
  if (!text.only.empty()) chosen.only = CLI::detail::split(text.only, ',');
}

void check_options(const subcommand& used, bool has_dashes, options& chosen, const unchecked_options& text) {
  const std::string& name = used.parser->get_name();
  if (const std::vector<std::string> extras = used.parser->remaining(); !extras.empty()) {
    const bool is_option = extras.front().starts_with('-');
    const char* advice = "";
    if (!is_option && used.command != takes_command::never && !has_dashes)
      advice = ": put -- before the command";
    if (!is_option && used.action == capture && has_dashes) advice = ": put -o before the archive";
    fail("`medusa {}` does not take {}{}", name, in_quotes(extras.front()), advice);
  }
  // MEDUSA_OUTPUT also fills `archive`, but only `capture` may take its archive from that variable.
  const bool is_positional = used.action != capture && used.action != doctor;
  if (is_positional && (used.parser->count("ARCHIVE") == 0 || chosen.archive.empty())) {
    fail("`medusa {}` needs an ARCHIVE", name);
  }
  if (used.action == capture && chosen.archive.empty()) fail("`medusa capture` needs -o ARCHIVE");
  const bool is_turned_off = used.action == run && settings::is_on(settings::disable);
  if (used.action != doctor && !is_turned_off) require_no_url(chosen.archive);
  if (used.command == takes_command::never && has_dashes) fail("`medusa {}` takes no command", name);
  if (chosen.command.empty() && (used.command == takes_command::always || has_dashes)) {
    fail("`medusa {}` needs a command after --", name);
  }
  if (used.action != capture) chosen.probe.clear();
  chosen.no_ranks &= used.action == capture;
  if (chosen.no_ranks && !chosen.probe.empty())
    fail("--probe (MEDUSA_PROBE) and --no-ranks exclude each other: give the probe to a host with ranks");
  if (chosen.no_ranks && chosen.if_missing) {
    fail(
        "--if-missing (MEDUSA_IF_MISSING) and --no-ranks exclude each other, since this host has no archive. "
        "Ask `medusa fits` on a host with ranks whether to capture");
  }
  if (chosen.no_check && !chosen.probe.empty())
    fail("--probe (MEDUSA_PROBE) and --no-check exclude each other");
  if (used.action == capture || used.action == verify) check_start_options(chosen, text);
  if (!chosen.command.empty()) (void)is_plan_on();
  if (used.action == inspect) check_inspect_options(*used.parser, chosen, text);
  if (used.action == doctor) check_doctor_options(*used.parser, chosen, text);
}

}  // namespace

invocation parse_arguments(std::vector<std::string> arguments) {
  invocation call;
  const auto dashes = std::ranges::find(arguments, "--");
  const bool has_dashes = dashes != arguments.end();
  if (has_dashes) call.chosen.command.assign(dashes + 1, arguments.end());
  arguments.erase(dashes, arguments.end());

  CLI::App app("Saves a program's CUDA graphs once, and restores them on later starts.", "medusa");
  app.set_version_flag("--version", "medusa " MEDUSA_VERSION);
  app.allow_extras();
  app.require_subcommand(0, 1);
  unchecked_options text;
  const std::vector<subcommand> commands = declare_commands(app, call.chosen, text);
  const auto used = [&] {
    return std::ranges::find_if(commands, [](const auto& each) { return each.parser->parsed(); });
  };
  try {
    std::ranges::reverse(arguments);  // CLI11 takes the arguments from the back
    app.parse(arguments);
    if (!app.remaining().empty()) fail("{} is not a command or option", in_quotes(app.remaining().front()));
    if (used() == commands.end()) fail("name a command: capture, run, fits, verify, inspect, doctor or eval");
    check_options(*used(), has_dashes, call.chosen, text);
    call.action = used()->action;
  } catch (const CLI::CallForVersion&) {
    print(app.version() + "\n");
  } catch (const CLI::Success&) {
    print(app.help());
  } catch (const std::runtime_error& problem) {
    log_line(fmt::format("{}. See `medusa {}--help`.", problem.what(),
                         used() == commands.end() ? "" : used()->parser->get_name() + " "));
    call.status = usage_status;
  }
  return call;
}

}  // namespace medusa::cli
