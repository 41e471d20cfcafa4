#include "cli/eval/options.hpp"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "evaluation/input/trace.hpp"
#include "evaluation/live/stock_engines.hpp"
#include "evaluation/modes.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

using words = std::vector<std::string>;

// Adds options to one titled group of a subcommand's help. CLI11 hands over every value as text, and this
// class converts it. That instantiates few of CLI11's templates, which are slow to compile, and words the
// errors as the `medusa` command does.
class option_group {
 public:
  option_group(CLI::App* parser, const char* title) : parser_(parser), title_(title) {}

  CLI::Option* each(const std::string& name, const char* type, const std::string& help,
                    const std::function<void(const std::string&)>& take) const {
    const CLI::callback_t callback = [take](const words& values) {
      std::ranges::for_each(values, take);
      return true;
    };
    return parser_->add_option(name, callback, help)->type_name(type)->group(title_);
  }

  void text(const char* name, const char* type, std::string& value, const char* help) const {
    each(name, type, help, [&value](const std::string& given) { value = given; });
  }

  CLI::Option* texts(const char* name, const char* type, words& values, const char* help) const {
    return each(name, type, help, [&values](const std::string& given) { values.push_back(given); })
        ->take_all();
  }

  void choices(const char* name, words& values, const words& allowed, const char* help) const {
    std::string list;
    for (const std::string& word : allowed) list += (list.empty() ? "" : ", ") + word;
    each(name, "NAME,...", fmt::format("{}: {}", help, list),
         [=, &values](const std::string& given) {
           if (std::ranges::count(allowed, given) == 0)
             fail("{} is {}, and must be one of {}", name, in_quotes(given), list);
           if (std::ranges::count(values, given) == 0) values.push_back(given);
         })
        ->delimiter(',')
        ->take_all();
  }

  template <typename Number>
  void number(const char* name, Number& value, Number least, Number most, const char* help) const {
    each(name, "N", help, [=, &value](const std::string& given) { value = read(name, given, least, most); });
  }

  template <typename Number>
  void numbers(const char* name, std::vector<Number>& values, Number least, Number most,
               const char* help) const {
    each(name, "N,...", help,
         [=, &values](const std::string& given) {
           const Number value = read(name, given, least, most);
           if (std::ranges::count(values, value) == 0) values.push_back(value);
         })
        ->delimiter(',')
        ->take_all();
  }

  void flag(const char* name, bool& value, const char* help) const {
    parser_->add_flag_callback(name, [&value] { value = true; }, help)->group(title_);
  }

 private:
  template <typename Number>
  static Number read(const char* name, const std::string& given, Number least, Number most) {
    Number value{};
    const auto [end, status] = std::from_chars(given.data(), given.data() + given.size(), value);
    if (status == std::errc() && end == given.data() + given.size() && value >= least && value <= most)
      return value;
    fail("{} is {}, and must be a {}number from {} to {}", name, in_quotes(given),
         std::is_integral_v<Number> ? "whole " : "", least, most);
  }

  CLI::App* parser_;
  const char* title_;
};

words mode_names() { return {eval::all_modes.begin(), eval::all_modes.end()}; }

void add_output(CLI::App* parser, eval_options& chosen, bool has_json) {
  const option_group add(parser, "Output");
  add.text("-o,--output", "DIR", chosen.folder, "The folder for results (medusa-eval; none for simulate)");
  if (has_json) add.flag("--json", chosen.json, "Print JSON in place of the table");
}

void add_load(CLI::App* parser, eval_options& chosen) {
  const option_group add(parser, "Load");
  add.texts("--trace", "FILE", chosen.traces,
            "CSV with arrival_s, prompt_tokens and output_tokens; may be repeated");
  add.numbers("--qps", chosen.rates, 0.001, 1e6,
              "Or Poisson arrivals at these rates, with ShareGPT-like lengths");
  add.number("--duration", chosen.seconds, 0.001, 1e7, "Seconds of arrivals (60)");
  add.number("--requests", chosen.requests, 1, 20'000'000, "Or this many arrivals");
  add.number<std::uint64_t>("--seed", chosen.seed, 0, UINT64_MAX,
                            "The seed of arrivals, lengths and prompts (1)");
  add.number("--max-prompt", chosen.longest_prompt, 1, eval::most_tokens,
             "Shorten prompts to this many tokens");
  add.number("--max-output", chosen.longest_output, 1, eval::most_tokens,
             "Shorten outputs to this many tokens");
  const option_group policy(parser, "Scheduling");
  policy.number("--slots", chosen.policy.slots, 1, 100'000,
                "The most workers at once (4, or in a live run the GPUs if fewer)");
  policy.number("--in-flight", chosen.policy.in_flight_limit, 1, 1'000'000,
                "Requests on a worker before another starts (16)");
  policy.number("--poll", chosen.policy.poll_seconds, 0.001, 86400.0,
                "Seconds between the scheduler's polls (1)");
}

void add_command(eval::engine_settings& engine, const std::string& given) {
  const std::string mode = given.substr(0, given.find('='));
  if (mode == given || std::ranges::count(eval::all_modes, mode) == 0) {
    fail("--command is {}, and must begin with sync=, async=, without_cuda_graph= or with_cuda_graph=",
         in_quotes(given));
  }
  if (given.find("{port}") == std::string::npos)
    fail("the command for {} must take its port from {{port}}", mode);
  if (!engine.commands.emplace(mode, given.substr(mode.size() + 1)).second) fail("{} has two commands", mode);
}

void add_live(CLI::App* parser, eval_options& chosen, const char* repeats_help) {
  const option_group add(parser, "Running");
  add.flag("--emulate", chosen.emulate, "Use the CUDA emulator, not a GPU [MEDUSA_EMULATE]");
  add.number("--repeats", chosen.repeats, 1, 10000, repeats_help);
  add.number("--timeout", chosen.engine.timeout, 0.001, 1e6,
             "Seconds that a start or a request may take (600)");
}

void add_engine(CLI::App* parser, eval_options& chosen) {
  eval::engine_settings& engine = chosen.engine;
  const option_group add(parser, "Engine");
  add.choices("--mode", engine.modes, mode_names(), "Run only these");
  add.each("--engine", "NAME", "Run all modes on this stock engine, with --model: vllm or sglang",
           [&engine](const std::string& given) {
             if (std::ranges::count(eval::stock_engine_names(), given) == 0)
               fail("--engine is {}, and must be vllm or sglang", in_quotes(given));
             engine.stock_engine = given;
           });
  add.each("--command", "MODE=COMMAND",
           "Your server, as a shell command with {port} and {gpu}; once for each mode",
           [&engine](const std::string& given) { add_command(engine, given); })
      ->take_all();
  add.text("--capture-command", "COMMAND", engine.capture_command,
           "Makes your archive; runs first, and is timed");
  add.text("--archive", "ARCHIVE", engine.archive, "Your archive, for its size and node count");
  add.text("--model", "MODEL", engine.model,
           "The model in requests; for the sample engine, a Hugging Face folder");
  add.text("--name", "NAME", engine.name, "The model's name in results");
  add.text("--engine-version", "TEXT", engine.version, "Kept with the results");
  add.text("--ready-path", "PATH", engine.ready_path, "Answers 2xx once a server is ready (/health)");
  add.texts("--gpu", "ID", engine.gpus,
            "What {gpu} stands for; may be repeated, and slots take them in turn");
  add.flag("--text-prompts", engine.text_prompts, "Send words, for a server that takes no token ids");
  parser->footer(
      "Without --engine or --command this runs the sample engine. The arguments after -- go to "
      "the sample engine or the stock one.");
}

void declare_live(CLI::App& app, eval_options& chosen) {
  const char* const prespawn_help =
      "Spawn servers beforehand, as the paper does, so that a start is loading only";
  CLI::App* parser = app.add_subcommand("ttft", "Measure time to first token under load (Figures 10 and 11)");
  add_output(parser, chosen, true);
  add_load(parser, chosen);
  add_live(parser, chosen, "Runs of each series, which are pooled (1)");
  option_group(parser, "Running").flag("--prespawn", chosen.prespawn, prespawn_help);
  option_group(parser, "Running")
      .number("--spares", chosen.spares, 1, 64, "Pre-spawned servers for each slot (2)");
  add_engine(parser, chosen);

  parser =
      app.add_subcommand("startup", "Measure start-up, and compare answers (Figures 2, 7, 8, 9; Table 1)");
  add_output(parser, chosen, false);
  add_live(parser, chosen, "Starts in each mode; the median is kept (3)");
  option_group(parser, "Running").flag("--prespawn", chosen.prespawn, prespawn_help);
  add_engine(parser, chosen);

  parser = app.add_subcommand("decode", "Measure decoding with and without graphs (Figure 3)");
  add_output(parser, chosen, false);
  const option_group lengths(parser, "Load");
  lengths.numbers("--batch-sizes", chosen.batches, 1, 4096, "Requests at once (1,8,16)");
  lengths.numbers("--prompt-lengths", chosen.prompt_lengths, 1, eval::most_tokens,
                  "In tokens (20,161,1000; emulated 8,32)");
  lengths.numbers("--output-lengths", chosen.output_lengths, 2, eval::most_tokens,
                  "In tokens (100,338; emulated 16)");
  add_live(parser, chosen, "Runs of each case; the median is kept (3)");
  add_engine(parser, chosen);

  parser = app.add_subcommand("allreduce", "Measure all-reduce: eager, captured and restored");
  add_output(parser, chosen, false);
  const option_group sizes(parser, "Load");
  sizes.numbers("--ranks", chosen.ranks, 2, 8, "Processes (2, and 4 and 8 if there are as many GPUs)");
  sizes.numbers("--sizes", chosen.sizes, 8, 1 << 29,
                "fp16 elements, a multiple of 8 (128 to 8M; emulated to 8K)");
  sizes.choices("--backend", chosen.backends, {"custom", "nccl"}, "The first by default");
  add_live(parser, chosen, "Timed rounds of ten calls; the median is kept (20; emulated 3)");
}

void declare_offline(CLI::App& app, eval_options& chosen) {
  const char* const profile_help = "qwen-4b, llama-7b, or a profile.json; may be repeated";
  CLI::App* parser = app.add_subcommand("simulate", "Simulate the TTFT experiment from a profile");
  add_output(parser, chosen, true);
  const option_group model(parser, "Model");
  model.texts("--profile", "NAME|FILE", chosen.profiles, profile_help);
  model.choices("--mode", chosen.engine.modes, mode_names(), "Simulate only these");
  model.flag("--with-process-start", chosen.with_process_start, "Workers are not spawned beforehand");
  model.texts("--against", "FILE", chosen.files, "Show errors against these results, not the paper's");
  add_load(parser, chosen);

  parser = app.add_subcommand("fit", "Fit a profile's prefill time to measured CDFs, and print the profile");
  const option_group fitted(parser, "Model");
  fitted.texts("--profile", "NAME|FILE", chosen.profiles, "qwen-4b, llama-7b, or a profile.json")->required();
  fitted.texts("--against", "FILE", chosen.files, "Results with the CDFs of this model and load")->required();
  add_load(parser, chosen);

  parser = app.add_subcommand("report", "Turn results, ours or published, into CSV and one HTML page");
  option_group(parser, "Input")
      .texts("FILE", "", chosen.files, "Result files, or folders of them")
      ->expected(1, -1)
      ->allow_extra_args()
      ->required();
  add_output(parser, chosen, true);
}

void check_together(const eval_options& chosen, bool has_dashes) {
  const auto require = [](bool holds, const char* otherwise) {
    if (!holds) fail("{}", otherwise);
  };
  const eval::engine_settings& engine = chosen.engine;
  const std::string& name = chosen.experiment;
  const bool has_engine = name == "ttft" || name == "startup" || name == "decode";
  require(!has_dashes || (has_engine && engine.commands.empty()),
          "arguments after -- are for the sample engine or --engine only");
  if (!engine.stock_engine.empty()) {
    require(engine.commands.empty(), "--engine and --command exclude each other");
    require(!engine.model.empty(), "--engine needs --model");
    require(!chosen.prespawn, "a stock engine cannot be pre-spawned");
  }
  require(chosen.traces.empty() || (chosen.rates.empty() && chosen.seconds == 0 && chosen.requests == 0),
          "--trace excludes --qps, --duration and --requests");
  require(chosen.seconds == 0 || chosen.requests == 0, "--duration and --requests exclude each other");
  require(!engine.commands.empty() || (engine.capture_command.empty() && engine.archive.empty()),
          "--capture-command and --archive go with --command");
  require(
      engine.commands.empty() || engine.modes.empty() ||
          std::ranges::any_of(engine.modes, [&](const auto& mode) { return engine.commands.contains(mode); }),
      "no mode that --mode names has a --command");
  require(engine.ready_path.starts_with('/') &&
              std::ranges::all_of(engine.ready_path, [](char each) { return each > ' '; }),
          "--ready-path must begin with / and have no spaces");
  require(std::ranges::all_of(chosen.sizes, [](int size) { return size % 8 == 0; }),
          "--sizes must be multiples of 8");
  require(name != "fit" || (chosen.profiles.size() == 1 && chosen.traces.size() + chosen.rates.size() == 1),
          "fit takes one --profile, and one --trace or --qps");
}

}  // namespace

std::optional<eval_options> parse_eval_arguments(std::vector<std::string> arguments, int& status) {
  eval_options chosen{.emulate = settings::is_on("MEDUSA_EMULATE")};
  const auto dashes = std::ranges::find(arguments, "--");
  const bool has_dashes = dashes != arguments.end();
  if (has_dashes) chosen.engine.arguments.assign(dashes + 1, arguments.end());
  arguments.erase(dashes, arguments.end());
  const auto is_engine = [](const std::string& word) {
    return word == "--engine" || word.starts_with("--engine=");
  };
  if (std::ranges::any_of(arguments, is_engine) && arguments.front().starts_with('-'))
    arguments.insert(arguments.begin(), "startup");

  CLI::App app(
      "Runs the cold-start experiments, simulates them, and reports on them.\n"
      "With no subcommand it simulates the paper's Figures 10 and 11, which needs no GPU and no files.\n"
      "With no subcommand and --engine, it runs `startup` on stock vLLM or SGLang.",
      "medusa eval");
  app.require_subcommand(0, 1);
  declare_live(app, chosen);
  declare_offline(app, chosen);
  add_output(&app, chosen, true);
  option_group(&app, "Load")
      .number<std::uint64_t>("--seed", chosen.seed, 0, UINT64_MAX, "The seed of the trace (1)");
  const auto used = [&] {
    return app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name();
  };
  try {
    std::ranges::reverse(arguments);  // CLI11 takes the arguments from the back
    app.parse(arguments);
    chosen.experiment = used();
    chosen.slots_given = chosen.experiment == "ttft" && app.get_subcommands().front()->count("--slots") != 0;
    check_together(chosen, has_dashes);
    return chosen;
  } catch (const CLI::Success&) {
    print(app.help());
    status = 0;
  } catch (const std::runtime_error& problem) {
    log_line(
        fmt::format("{}. See `medusa eval {}--help`.", problem.what(), used().empty() ? "" : used() + " "));
    status = usage_status;
  }
  return std::nullopt;
}

}  // namespace medusa::cli
