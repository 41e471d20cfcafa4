// The readers and the report.
#include <fmt/core.h>

#include <algorithm>

#include "evaluation/input/trace.hpp"
#include "evaluation/json.hpp"
#include "evaluation/report/report.hpp"
#include "tests/evaluation/helpers.hpp"

namespace medusa::eval {
namespace {

using ::testing::ElementsAre;
using ::testing::Not;

class Files : public ::testing::Test {
 protected:
  std::string saved(std::string_view text) {
    testing::write_file(folder_ / "input", text);
    return folder_ / "input";
  }

  // The trace as we would write it, or the error.
  std::string trace_from(std::string_view text) {
    try {
      return trace_csv(read_trace(saved(text)));
    } catch (const std::exception& problem) {
      return problem.what();
    }
  }

  results results_from(std::string_view text) { return read_results({saved(text)}); }

  testing::temporary_folder folder_;
};

const std::string header = "arrival_s,prompt_tokens,output_tokens\n";

TEST_F(Files, TracesReadAlikeHoweverTheyAreSaved) {
  const std::string plain = header + "0.25,7,1363\n1.5,20,2\n";
  std::string wide = "\xff\xfe";
  for (const char each : plain) wide += {each, '\0'};
  for (const std::string& text : cells{
           plain,
           wide,
           "\xef\xbb\xbf" + header + "0.25,7,1363\r\n1.5,20,2",
           "Trace, \xe9t\xe9 2025\r\rArrival_S;Prompt Tokens;OUTPUT_TOKENS\r0,25;7;1.363\r;;\r1,500;20;2\r",
           "output_tokens\tnote\tarrival_s\tprompt_tokens\n2\t\"a\nb\"\t1.5\t20\n\n1,363\t\t0.25\t7.0\n",
           "sep=,\n\"arrival_s\", \"prompt_tokens\", \"output_tokens\",\n\"0.25\", 7, \"1,363\",\n" + header +
               "15e-1,20,2\n",
           "   arrival_s  prompt_tokens  output_tokens\n0  0.25  7  1363\n1  1.5  20  2\n",
           "arrival\uff08\uff53\uff09,prompt\u2013tokens,output_tokens,,\n0.25,7,1363,,odd\n1.5,20,2,,\n",
           "# " + plain + "Total,27,1365\nExported today\n",
       }) {
    EXPECT_EQ(trace_from(text), plain) << text;
  }
  EXPECT_EQ(trace_from(header + "1700000000.5,1,1\n1700000002,1,1\n"), header + "0,1,1\n1.5,1,1\n");
}

TEST_F(Files, ABadTraceNamesTheLineAndTheCause) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {header + "0,1,1\n\n1,x,1\n", "line 4: prompt_tokens is \"x\", which is not a number"},
           {header + "-1,1,1\n", "line 2: arrival_s is \"-1\", which is negative"},
           {header + "inf,1,1\n", "line 2: arrival_s is \"inf\", which is not a number"},
           {header + "0.5,1.5,1\n", "line 2: prompt_tokens is \"1.5\", and must be a whole number"},
           {header + "0,1,0\n", "line 2: output_tokens is \"0\", and must be a whole number from 1"},
           {header + "0,Not-Available,1\n", "line 2: prompt_tokens is missing"},
           {header + "0,1,1\n#DIV/0!,1,1\n", "line 3: arrival_s is \"#DIV/0!\", which is not a number"},
           {header + "ms,tokens,tokens\n0,1,1\n", "line 2: \"ms,tokens,tokens\" is not a row"},
           {header + "0,1\n", "line 2: the row ends before its output_tokens"},
           {header + "0,5,1,1\n", "line 2: the row has 4 cells"},
           {header + "\"1,234\",1,1\n", "line 2: arrival_s is \"1,234\", where the comma may mark"},
           {header + "0,1,1\noops\n1,1,1\n", "line 3: \"oops\" is not a row"},
           {header + "0,1,\"1\n", "line 2: a quotation mark is never closed"},
           {"text," + header + "\"to be,0,1,1\nsay \"hi,1,1,1\n", "line 2: a quotation mark is never closed"},
           {"arrival_s prompt_tokens output_tokens\n0.5 1 200 30\n", "line 2: the row has 4 cells"},
           {"arrival_s,prompt_tokens,output_tokens,note\n0.5,1,200,30\n1,4,5,x\n",
            "line 2: 1,200 may be one"},
           {"id," + header + "#1,0,1,1\n# 2,1,1,oops\n", "line 3: output_tokens is \"oops\""},
           {"arrival_ms,prompt_tokens,output_tokens\n0,1,1\n", "line 1: the header has no column arrival_s"},
           {"arrival_s," + header + "0,0,1,1\n", "line 1: two columns are called arrival_s"},
           {header, "line 1: no request follows"},
           {"", "no line is the header"},
           {std::string("PK\3\4\0\0", 6), "not a text file"},
       }) {
    EXPECT_THAT(trace_from(text), HasSubstr(message));
  }
}

TEST_F(Files, PercentilesComeFromTheCdfAndACutIsFlagged) {
  const results found = results_from(
      "Copy path\n1\n2\n"
      "   TTFT  TTFT-CDF\na 1 0.25\na 2 0.625\na 2 0.625\na 4 1.0\n"
      "TTFT TTFT-CDF\ngap 1 0.25\ngap 3 0.75\ngap 4 1\n"
      "TTFT TTFT-CDF\ncut 1 0.2\ncut 2 0.4\ncut 3 0.6\ncut 4");
  ASSERT_EQ(found.series.size(), 3U);
  EXPECT_TRUE(found.series[0].complete);
  EXPECT_EQ(found.series[0].p50, 2);
  EXPECT_DOUBLE_EQ(*found.series[0].p99, 3.94);
  EXPECT_FALSE(found.series[1].complete);
  EXPECT_EQ(found.series[1].p50, std::nullopt);
  EXPECT_EQ(
      series_json(found.series[2]),
      R"({"name": "cut", "count": 3, "complete": false, "ttft_p50": 3, "ttft_p99": null, "throughput": null, )"
      R"("failed": 0, "origin": "quoted from input"})");
}

TEST_F(Files, AStatedPercentileIsCheckedAndFigure11NeedsNoCdf) {
  const results found =
      results_from("TTFT TTFT-CDF\na 1 0.5\na 2 1\n  TTFT_99  throughput\nmode\na 5 7\nb 3 NaN\n");
  EXPECT_THAT(found.notes, ElementsAre(HasSubstr("states a p99 of 5 s, but its CDF gives 1.99 s")));
  EXPECT_EQ(found.series.at(0).throughput, 7);
  EXPECT_EQ(found.series.at(1).p99, 3);
  EXPECT_EQ(found.series.at(1).throughput, std::nullopt);
}

TEST_F(Files, APandasTableSurvivesASpreadsheet) {
  for (const char separator : {'\t', ';', ','}) {
    std::string text = "|TTFT_99|throughput\nmode||\na|5|7\n";
    std::ranges::replace(text, '|', separator);
    const results found = results_from(text);
    ASSERT_EQ(found.series.size(), 1U);
    EXPECT_EQ(found.series[0].name, "a");
    EXPECT_EQ(found.series[0].p99, 5);
  }
  EXPECT_THAT(trace_from("arrival_s,prompt_tokens,output_tokens\noops,,\n0,1,1\n"), HasSubstr("line 2"));
}

TEST_F(Files, EachPublishedLayoutGivesItsRows) {
  const auto row = [&](const sheet& kind, std::size_t index, std::string_view text) {
    cells values = results_from(text).rows.at(&kind).at(index);
    EXPECT_THAT(values.back(), ::testing::StartsWith("quoted from input"));
    values.pop_back();
    return csv_line(values);
  };
  EXPECT_EQ(row(stages_sheet, 1,
                "  load_weights  capture_model  total_load_time  runtime_time\nModel\nM-1B 25 75 4 1\n"),
            "M-1B,sync,capture_model,3\n");
  EXPECT_EQ(row(stages_sheet, 0,
                "load_weights capture_model warm-up total_load_time runtime_time\nMedusa 1 2 3 6 1\n"),
            "Qwen-4B,with_cuda_graph,load_weights,1\n");
  const std::string loading = "Model overall_async_load overall_with_load_graph overall_sync\n";
  EXPECT_EQ(
      row(loading_sheet, 2, "only load time\n" + loading + "M 2 1 3\nand more\n" + loading + "M 5 4 6\n"),
      "M,with_cuda_graph,1,4,,\n");
  EXPECT_EQ(row(decode_sheet, 0, "Model bs8_o100_w/o_graph_(ms) bs8_o100_with_graph_(ms)\nM 250 100\n"),
            "M,no,8,,100,250,2.5\n");
  EXPECT_EQ(row(offline_sheet, 0, "Model total_time analysis_stage capture_stage\n9 M 10 7 3\n"),
            "M,10,3,7,\n");
  EXPECT_EQ(
      row(graphs_sheet, 1, "mode A-7B B-4B\ncuda_graph_nodes 1.0 22.0\ntotal_size(GB) 3 4.5\nNodes: 23\n"),
      "B-4B,22,4.5,\n");
  EXPECT_EQ(row(latency_sheet, 0, header_line(latency_sheet, 8) + "97,Not-Available,1.5,82,100,20,L,M\n"),
            "97,,1.5,82,100,20,L,M\n");
  EXPECT_EQ(row(allreduce_sheet, 0, header_line(allreduce_sheet, 10) + "F,0.10,D,op,k,float16,2,128,0.5,b\n"),
            "F,0.10,D,op,k,float16,2,128,0.5,b\n");
  EXPECT_EQ(row(loading_sheet, 1,
                "Starts\n"
                R"({"run": 1, "mode": "hf", "secondes": 9, "reponses": ["a", "b"]})"
                "\n\n"
                R"({"run": 2, "mode": "x", "secondes": 3.5, "reponses": ["a", "?"]})"),
            "run 2,x,,3.5,,1 of 2 equal those of hf\n");
}

TEST_F(Files, NamesStayTextAndOurFilesReadBack) {
  const std::string name = "=1+1 \"</script><img src=x>\",\n{}";
  ttft_series series{.name = name, .origin = "measured on <b>", .count = 4, .failed = 1, .throughput = 2};
  set_samples(series, {0.3, 0.1, 0.2}, 4);
  const results written{.series = {series},
                        .rows = {{&stages_sheet, {{name, "sync", "@s", "1.5", "measured on X"}}}}};
  const std::string page = testing::read_file(write_report(written, {}, folder_ / "out"));
  EXPECT_THAT(page, Not(HasSubstr("<img")));
  EXPECT_THAT(page, Not(HasSubstr("<script src")));
  EXPECT_THAT(page, HasSubstr("Chart.js v"));
  EXPECT_THAT(testing::read_file(folder_ / "out/stages-table.csv"), HasSubstr("\n\"'=1+1 \"\"</script>"));

  const results read = read_results({folder_ / "out/ttft-cdf.csv", folder_ / "out/ttft-summary.csv",
                                     folder_ / "out/stages-table.csv", folder_ / "out/report.html"});
  ASSERT_EQ(read.series.size(), 1U);
  EXPECT_EQ(series_json(read.series[0]), series_json(series));
  EXPECT_EQ(read.series[0].samples, series.samples);
  EXPECT_EQ(read.rows, written.rows);
  const ttft_series from_figure = read_results({folder_ / "out/figure10.txt"}).series.at(0);
  EXPECT_EQ(from_figure.origin, series.origin);
  EXPECT_EQ(from_figure.p50, 0.25);
}

TEST_F(Files, APointOrCommaBeforeThreeDigitsIsDecidedByTheOtherCells) {
  const auto rows_from = [&](char separator, std::string rows) {
    rows.insert(0, "arrival_s|prompt_tokens|output_tokens\n");
    std::ranges::replace(rows, '|', separator);
    return trace_from(rows);
  };
  for (const char separator : {';', '\t', ','}) {
    SCOPED_TRACE(separator);
    EXPECT_EQ(rows_from(separator, "0|2.000|10\n1|30|+1.000\n"), header + "0,2000,10\n1,30,1000\n");
    EXPECT_EQ(rows_from(separator, "0|1.363|1.000.000\n"), header + "0,1363,1000000\n");
    EXPECT_EQ(rows_from(separator, "0.000|2.000|10.000\n1.500|30.000|7.000\n"),
              header + "0,2,10\n1.5,30,7\n");
    EXPECT_THAT(
        rows_from(separator, "0|2.000|10\n"),
        HasSubstr("line 2: prompt_tokens is \"2.000\", where the point may mark decimals or thousands: "
                  "write 2.0000 or 2000"));
    EXPECT_THAT(rows_from(separator, "0.5|30|10\n1|2.000|10\n"),
                HasSubstr("line 3: prompt_tokens is \"2.000\""));
  }
  EXPECT_EQ(rows_from(';', "0|2,000|10\n1|30|5\n"), header + "0,2000,10\n1,30,5\n");
  EXPECT_EQ(rows_from(';', "0,5|2.000|10\n1.500|3.000|5\n"), header + "0.5,2000,10\n1500,3000,5\n");
  EXPECT_THAT(rows_from(';', "0|2,000|10\n"), HasSubstr("where the comma may mark"));
  EXPECT_THAT(rows_from(';', "0|1|1\n1.500|1|1\n"), HasSubstr("line 3: arrival_s is \"1.500\", where"));
  EXPECT_THAT(rows_from('\t', "0|1|1\n1.500|1|1\n"), HasSubstr("line 3: arrival_s is \"1.500\", where"));
  EXPECT_THAT(rows_from(';', "0.5|1|1\n0.7|1|1\n0,9|1|1\n1,500|1|1\n"), HasSubstr("line 5: arrival_s"));
}

TEST_F(Files, AVersionDoesNotDecideHowOtherColumnsAreRead) {
  std::string text = header_line(allreduce_sheet, 10);
  std::ranges::replace(text, ',', ';');
  text += "F;0.12;D;op;k;float16;2;1.024;0,5;b\nF;0.12;D;op;k;float16;2;2.048;1,250;b\n";
  const std::string last_row = "F;0.12;D;op;k;float16;2;512;0,25;b\n";
  const std::vector<cells> rows = results_from(text + last_row + last_row).rows.at(&allreduce_sheet);
  EXPECT_EQ(rows.at(1).at(7), "2048");
  EXPECT_EQ(rows.at(1).at(8), "1.25");
}

TEST_F(Files, RulesAndRowsWithNoValuesAreNotData) {
  const std::string names = header_line(latency_sheet, 8);
  const std::string row = "101,0.045,2.27,44.4,100,100,vLLM,Phi-3\n";
  const auto plain = results_from(names + row + row).rows;
  for (const char* line :
       {"-,-,-,-,-,-,,\n", "---,---,---,---,---,---,---,---\n", "=====\n", "\u2014,\u2014,\n",
        "\u2500\u2500\u253c\u2500\n", "n/a,NaN,-,n/a,n/a,n/a,n/a,\n"}) {
    EXPECT_EQ(results_from(fmt::format("{0}{1}{2}{1}{2}{1}", names, line, row)).rows, plain) << line;
  }
  EXPECT_EQ(results_from("TTFT_99 throughput\n- - -\na 5 7\n").series.size(), 1U);
}

TEST_F(Files, AnEmptyFirstColumnDoesNotHoldTheNames) {
  for (const char* text : {"|   | TTFT_99 | throughput |\n|:--|--:|--:|\n| a | 5 | 7 |\n| b | 3 | 1 |\n",
                           ",,TTFT_99,throughput\n,mode,,\n,a,5,7\n,b,3,1\n,Mean,4,4\n"}) {
    const results found = results_from(text);
    ASSERT_EQ(found.series.size(), 2U) << text;
    EXPECT_EQ(found.series[1].name, "b");
    EXPECT_EQ(found.series[1].p99, 3);
  }
}

TEST_F(Files, ATableThatCouldBeMisreadIsRefusedWithTheCause) {
  const std::string figure_7 = "Model overall_async_load overall_with_load_graph overall_sync";
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {figure_7 + "\nQwen 4B 2 1 3\n", "line 2: the row has 5 cells, and the header on line 1 has 4"},
           {figure_7 + " unused\nA 2 1 3 9\nB 2 3 9\n", "line 3: the row has 4 cells"},
           {figure_7 + "\nA 2 1 3\nA 2 1 4\n", "line 3: \"A\" is listed twice"},
           {figure_7 + "\nA 2 1 3\nB 2 1 slow\n", "line 3: overall_sync is \"slow\""},
           {",TTFT,TTFT-CDF\na,1,0.5\n,2,1\n", "line 3: the row has no name"},
           {",TTFT,TTFT-CDF\n0,1,0.5\n1,2,1\n", "line 2: the row has a number in place of a name"},
           {"name,TTFT,TTFT-CDF,\na,0,1,1\n", "line 2: the number \"1\" has no heading above it"},
           {",TTFT,TTFT-CDF\n,ms,\na,1,1\n", "line 2: \",ms,\" is not a row"},
           {"name,ttft_p99,complete\na,1,partly\n", "line 2: complete is \"partly\", and must be yes or no"},
           {header_line(allreduce_sheet, 10) + "F,1,D,op,k,f,2,8,1,b\nSource: a blog,May,,,,,,,,\n",
            "line 3: the row has no number and no backend"},
           {"mode A-7B B-4B\nlayers 1 2\n", "line 1: no row is called cuda_graph_nodes"},
           {R"([{"mode": "a", "secondes": 1}])", "must have one object on each line"},
       }) {
    const auto read = [this, input = text] { results_from(input); };
    EXPECT_THAT(read, ::testing::ThrowsMessage<std::exception>(HasSubstr(message)));
  }
  EXPECT_THAT(trace_from("arrival (\u00b5s),prompt_tokens,output_tokens\n5,1,1\n"),
              HasSubstr("no column arrival_s"));
}

TEST_F(Files, KeywordsAndRepeatedHeadersAreReadAsMeant) {
  EXPECT_FALSE(results_from("name;ttft_p99;complete\na;1;FALSCH\n").series.at(0).complete);
  EXPECT_EQ(
      results_from(header_line(decode_sheet, 6) + "M,TRUE,1,2,3,4\n").rows.at(&decode_sheet).at(0).at(1),
      "yes");
  const std::string loading = "Model overall_async_load overall_with_load_graph overall_sync\n";
  const results paged = results_from(loading + "A 2 1 3\n" + loading + "B 5 4 6\n");
  EXPECT_EQ(csv_line(paged.rows.at(&loading_sheet).at(3)), "B,sync,6,,,,quoted from input\n");
  EXPECT_EQ(
      results_from("mode,A-7B,Phi-3,note,Total\ncuda_graph_nodes,1,2,old,3\n").rows.at(&graphs_sheet).size(),
      2U);
}

TEST_F(Files, AFolderGivesEachResultOnceWhateverItIsCalled) {
  int folders = 0;
  for (const std::string name :
       {"My Model", "#1", "=A1", "a\tb", "a: b", "a,b;c|d", "Total", "\u6a21 \u578b"}) {
    SCOPED_TRACE(name);
    results written{.rows = {{&loading_sheet,
                              {{name, "sync", "", "", "", "not compared", "measured on X"},
                               {name, "async", "1.234", "", "", "", "measured on X"}}}}};
    // Three runs of one name, of which two also have the same origin.
    for (const char* origin : {"measured on\tX", "simulated from a: b", "simulated from a: b"}) {
      ttft_series series{.name = series_name(name, "sync", 2), .origin = origin, .count = 2, .throughput = 1};
      set_samples(series, {0.25, 1.0 + static_cast<double>(written.series.size())}, 2);
      written.series.push_back(series);
    }
    const std::string folder = folder_ / std::to_string(++folders);
    write_report(written, {}, folder);
    std::filesystem::rename(folder + "/loading-table.csv", folder + "/LOADING.CSV");
    testing::write_file(folder + "/figure10.png", std::string("\x89PNG\0", 5));

    const results read = read_results({folder});
    EXPECT_EQ(ttft_json(read.series, {}), ttft_json(written.series, {}));
    EXPECT_EQ(read.rows, written.rows);
    // With the figure alone as the reference, the simulated runs still find the measured one.
    const results figure = read_results({folder + "/figure11.txt"});
    EXPECT_EQ(compare(written.series, figure.series).size(), 2U);
  }
}

TEST_F(Files, WithoutTheEvaluationProgramTheCommandSaysWhatToInstall) {
  std::filesystem::copy_file(testing::built("bin/medusa"), folder_ / "medusa");
  const testing::outcome result = testing::run({folder_ / "medusa", "eval", "--help"});
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(result.err,
              HasSubstr("medusa-evaluation, which this installation leaves out. With pip, uninstall"));
}

TEST_F(Files, UsageErrorsNameTheOption) {
  for (const auto& [arguments, message] : std::vector<std::pair<testing::command, std::string>>{
           {{"simulate", "--slots", "0"}, "--slots is \"0\", and must be a whole number from 1"},
           {{"simulate", "--qps", "nan"}, "--qps is \"nan\""},
           {{"simulate", "--mode", "fast"}, "must be one of sync, async"},
           {{"simulate", "--trace", "a", "--qps", "2"}, "--trace excludes --qps"},
           {{"ttft", "--command", "sync=serve"}, "must take its port from {port}"},
           {{"report"}, "FILE is required"},
           {{"nonsense"}, "nonsense"},
       }) {
    const testing::outcome result = testing::run(medusa_eval(arguments));
    EXPECT_EQ(result.status, 2) << result;
    EXPECT_THAT(result.err, HasSubstr(message));
  }
}

TEST_F(Files, TheReferenceDataReadsWhole) {
  if (reference_folder().empty()) GTEST_SKIP() << no_reference;
  const results figure = read_results({reference_folder() + "/published/Figure10"});
  EXPECT_THAT(figure.notes, ElementsAre());
  ASSERT_EQ(figure.series.size(), 16U);
  for (const ttft_series& shipped : published_results().series) {
    const ttft_series& read = *std::ranges::find(figure.series, shipped.name, &ttft_series::name);
    EXPECT_TRUE(read.complete) << read.name;
    EXPECT_NEAR(*read.p50, *shipped.p50, 2e-6);
    EXPECT_NEAR(*read.p99, *shipped.p99, 2e-6);
  }
  const json_document page(
      testing::run(
          medusa_eval({"report", reference_folder() + "/measurements/figure10-saved-page.txt", "--json"}))
          .out);
  ASSERT_EQ(page.list_size("/series"), 9U);
  EXPECT_EQ(page.dump("/series/7/complete"), "true");
  EXPECT_EQ(page.dump("/series/8/complete"), "false");
  EXPECT_EQ(page.number("/series/8/count"), 63);
  const results all = read_results({reference_folder()});
  EXPECT_EQ(all.rows.size(), all_sheets().size());
  EXPECT_EQ(std::ranges::count(all.rows.at(&latency_sheet), "", [](const cells& row) { return row[1]; }),
            429);
}

}  // namespace
}  // namespace medusa::eval
