// Draws the results. Names come from users' files, so they go only into textContent and onto canvases.
"use strict";

const results = JSON.parse(document.getElementById("results").textContent);
const modes = ["sync", "async", "without_cuda_graph", "with_cuda_graph"];
const palette = ["#d55e00", "#e69f00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#7f7f7f", "#6a3d9a",
                 "#8c6d31", "#222222"];

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  if (text !== undefined) element.textContent = text;
  if (className) element.className = className;
  return element;
}

function groups(items, keyOf) {
  const found = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!found.has(key)) found.set(key, []);
    found.get(key).push(item);
  }
  return [...found];
}

const distinct = (values) => [...new Set(values)];
const kindOf = (row) => row.origin.split(" ")[0];
const shortNumber = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));

// A mode or a stage has one colour in every plot.
const stages = distinct((results.sheets.stages?.rows ?? []).map((row) => row.stage));
const colourOf = (name, all) => palette[[modes, stages, all].find((list) => list.includes(name)).indexOf(name) % palette.length];

function section(title, text) {
  const part = add(document.querySelector("main"), "section");
  part.id = "part-" + document.querySelectorAll("section").length;
  add(document.querySelector("nav"), "a", title).href = "#" + part.id;
  add(part, "h2", title);
  if (text) add(part, "p", text);
  add(part, "div", undefined, "figures");
  return part;
}

function table(part, rows) {
  const holder = add(part, "details");
  holder.open = rows.length <= 32;
  add(holder, "summary", `Table, ${rows.length} rows`);
  const grid = add(add(holder, "div", undefined, "rows"), "table");
  const columns = Object.keys(rows[0]).filter((name) => rows.some((row) => row[name] !== null && row[name] !== ""));
  const head = add(grid, "tr");
  for (const name of columns) add(head, "th", name);
  for (const row of rows) {
    const line = add(grid, "tr");
    for (const value of columns.map((name) => row[name])) {
      if (value === null || typeof value === "number") add(line, "td", value === null ? "–" : shortNumber(value), "number");
      else add(line, "td", String(value));
    }
  }
}

function axis(title, type, more = {}) {
  const scale = {type, title: {display: Boolean(title), text: title}, ticks: {}, ...more};
  if (type === "linear") scale.beginAtZero = true;
  if (type === "category") scale.ticks.autoSkip = false;
  if (type === "logarithmic") {
    // Over a wide range only powers of ten have room.
    scale.ticks = {maxRotation: 0, autoSkip: false, callback: (value, _, all) => {
      const ends = [all[0], all[all.length - 1]].map((tick) => tick.value ?? tick);
      const wanted = Math.abs(Math.log10(ends[1] / ends[0])) > 3 ? /^1\.0e/ : /^[125]\.0e/;
      if (!wanted.test(value.toExponential(1))) return null;
      return value >= 1e4 ? value.toExponential(0).replace("+", "") : shortNumber(value);
    }};
  }
  return scale;
}

// Older distributions ship Chart.js 2, which has other names for these options.
function forVersion2(config) {
  const old = (scale) => [{type: scale.type, stacked: scale.stacked, scaleLabel: {display: true, labelString: scale.title.text},
                           ticks: {...scale.ticks, beginAtZero: scale.beginAtZero, min: scale.min, max: scale.max,
                                   suggestedMax: scale.suggestedMax}}];
  const {scales, plugins} = config.options;
  return {type: config.type === "bar" ? "horizontalBar" : config.type, data: config.data,
          options: {maintainAspectRatio: false, animation: {duration: 0}, legend: plugins.legend,
                    scales: {xAxes: old(scales.x), yAxes: old(scales.y)}}};
}

function figure(part, title, rows, height, type, data, x, y) {
  const frame = add(part.querySelector(".figures"), "figure");
  add(frame, "h3", title);
  const plot = add(frame, "div", undefined, "plot");
  plot.style.height = height + "px";
  const canvas = add(plot, "canvas");
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", title);
  add(frame, "figcaption", distinct(rows.map((row) => row.origin)).join("\n"));
  const config = {type, data, options: {
    animation: false, maintainAspectRatio: false, indexAxis: type === "bar" ? "y" : "x", scales: {x, y},
    plugins: {legend: {position: "bottom", labels: {boxWidth: 22, boxHeight: type === "bar" ? 10 : 1}}}}};
  // A chart takes its size from the page, so it waits until the page is laid out.
  setTimeout(() => new Chart(canvas, Chart.version ? config : forVersion2(config)));
}

function line(name, colour, row, points, pointRadius) {
  const quoted = kindOf(row) === "quoted";
  return {label: `${name} (${kindOf(row)})`, data: points, showLine: true, fill: false, lineTension: 0, pointRadius,
          pointHitRadius: 4, borderColor: colour, backgroundColor: quoted ? "#ffffff" : colour, borderWidth: 1.8,
          borderDash: quoted ? [6, 4] : kindOf(row) === "simulated" && hasLive ? [2, 2] : []};
}

// A bar for each label, with a part or a neighbour for each name.
function bars(part, title, rows, labelOf, nameOf, valueOf, unit, stacked) {
  const known = rows.filter((row) => valueOf(row) !== null);
  if (known.length === 0) return;
  const keyOf = (row) => JSON.stringify([labelOf(row), row.origin]);
  const places = groups(known, keyOf);
  const names = distinct(known.map(nameOf)).sort((first, second) => modes.indexOf(first) - modes.indexOf(second));
  const datasets = names.map((name) => ({
    label: name, backgroundColor: colourOf(name, names), maxBarThickness: 26,
    data: places.map(([, here]) => {
      const row = here.find((each) => nameOf(each) === name);
      return row ? valueOf(row) : null;
    })}));
  const labels = places.map(([, [row]]) => `${labelOf(row)} (${kindOf(row)})`);
  const height = 130 + places.length * (stacked ? 28 : 14 + 7 * names.length);
  figure(part, title, known, height, "bar", {labels, datasets}, axis(unit, "linear", {stacked}),
         axis("", "category", {stacked}));
}

const series = results.series.map((each) => ({...each, ...each.summary}));
const hasLive = series.some((each) => ["measured", "emulated"].includes(kindOf(each)));
const byMode = (first, second) => modes.indexOf(first.mode) - modes.indexOf(second.mode);

// Of a simulated sweep over many rates, only those of Figure 10 get a plot. The CSV has them all.
function seriesByPlot() {
  let drawn = series.filter((each) => each.points.length > 0);
  const rates = distinct(drawn.map((each) => each.rate));
  if (rates.length > 6 && rates.includes("2") && rates.includes("10")) {
    drawn = drawn.filter((each) => ["2", "10", ""].includes(each.rate) || kindOf(each) !== "simulated");
  }
  const titleOf = (each) => (each.mode ? `${each.model}, ${each.rate} requests a second` : "Other series");
  return groups(drawn, titleOf).map(([title, members]) => [title, members.sort(byMode)]);
}

function seriesLine(each, members, points) {
  const name = each.mode || each.name;
  return line(name + (each.complete ? "" : ", cut short"), colourOf(name, distinct(members.map((one) => one.name))), each,
              points.filter(({x}) => x > 0), points.length === 1 ? 3 : 0);
}

// The share of requests that took at least each time. Unlike the share that took longer, it never reaches 0,
// which a logarithmic axis cannot show. The first request's fraction is the share of a single request.
const tailOf = (each) => each.points.map(([x, y]) => ({x, y: Math.min(1, 1 - y + each.points[0][1])})).filter(({y}) => y > 0);

// Later lines are thinner and lie on top, so that lines which coincide all stay visible.
const tailStyles = [{borderWidth: 5, borderDash: []}, {borderWidth: 3.5, borderDash: [9, 5]},
                    {borderWidth: 2.5, borderDash: [2, 3]}, {borderWidth: 1.8, borderDash: []}];
const percentiles = {1: "100%", 0.1: "10% (p90)", 0.01: "1% (p99)", 0.001: "0.1% (p99.9)"};

function shareAxis(bottom) {
  const scale = axis("requests at least this slow", "logarithmic", {min: bottom, max: 1});
  scale.ticks.callback = (value) => {
    if (!/^1\.0e/.test(value.toExponential(1))) return null;
    return percentiles[shortNumber(value)] ?? shortNumber(value * 100) + "%";
  };
  return scale;
}

function drawTails() {
  const part = section("The tail of the time to first token",
                       "The share of requests that waited at least as long as the time on the horizontal axis. Cold starts " +
                       "make the shoulder on the right: the further left and the lower it is, the better. " +
                       "A failed request counts as slower than all others, so its line ends above the bottom.");
  for (const each of series) {
    if (!each.complete) add(part, "p", `${each.name} (${each.origin}) is cut short: only ${each.count} requests are at hand.`, "note");
    if (each.failed > 0) add(part, "p", `${each.name}: ${each.failed} of ${each.count} requests failed.`, "note");
  }
  for (const [title, members] of seriesByPlot()) {
    // Each origin has a plot of its own, and they share their axes.
    const all = members.flatMap(tailOf);
    const longest = all.reduce((most, {x}) => Math.max(most, x), 0);
    const bottom = all.reduce((lowest, {y}) => Math.min(lowest, y), 0.1) / 2;
    for (const [kind, own] of groups(members, kindOf)) {
      const datasets = own.map((each, place) => {
        const [slowest, fraction] = each.points[each.points.length - 1];
        const drawn = seriesLine(each, members, [...tailOf(each), ...(fraction >= 1 ? [{x: slowest, y: bottom}] : [])]);
        const style = tailStyles[each.mode && modes.includes(each.mode) ? modes.indexOf(each.mode) : place % tailStyles.length];
        return {...drawn, ...style, label: drawn.label.replace(` (${kind})`, ""), backgroundColor: "#ffffff",
                stepped: "after", steppedLine: "after", order: -place};
      });
      figure(part, `${title} (${kind})`, own, 360, "scatter", {datasets}, axis("TTFT (s)", "linear", {suggestedMax: longest}),
             shareAxis(bottom));
    }
  }
}

function drawCdfs() {
  const part = section("Time to first token", "As in Figure 10. Most requests meet no cold start, so the modes differ only at the top.");
  for (const [title, members] of seriesByPlot()) {
    const datasets = members.map((each) => seriesLine(each, members, each.points.map(([x, y]) => ({x, y}))));
    figure(part, title, members, 360, "scatter", {datasets}, axis("TTFT (s)", "logarithmic"),
           axis("fraction of requests", "linear", {max: 1}));
  }
  table(part, results.series.map((each) => each.summary));
}

function drawThroughput() {
  const known = series.filter((each) => each.ttft_p99 !== null && each.throughput !== null);
  if (known.length === 0) return;
  const part = section("p99 against throughput", "As in Figure 11. Each point is one request rate.");
  for (const [model, members] of groups(known, (each) => (each.mode ? each.model : "Other series"))) {
    const names = distinct(members.map((each) => each.name));
    const datasets = groups(members.sort(byMode), (each) => JSON.stringify([each.mode || each.name, kindOf(each)])).map(([, own]) => {
      const name = own[0].mode || own[0].name;
      own.sort((first, second) => first.rate - second.rate);
      return line(name, colourOf(name, names), own[0], own.map((each) => ({x: each.throughput, y: each.ttft_p99})), 4);
    });
    figure(part, model, members, 380, "scatter", {datasets}, axis("throughput (requests a second)", "linear"),
           axis("p99 TTFT (s)", "linear"));
  }
}

function drawComparison({rows, p50, p99}) {
  const percent = (value) => (value === null ? "unknown" : value.toFixed(1) + "%");
  table(section("Ours beside the reference",
                `Median error over ${rows.length} rows: ${percent(p50)} for p50, ${percent(p99)} for p99.`), rows);
}

function drawAllReduce(part, rows) {
  const known = rows.filter((row) => row.latency > 0 && row.message_size > 0);
  const names = distinct([...known.map((row) => row.backend), ...known.map((row) => `${row.backend}, ${row.device}`)]);
  for (const [ranks, members] of groups(known, (row) => row.num_gpus).sort(([first], [second]) => first - second)) {
    // The caption names the devices, which is enough unless a backend ran on several.
    const isShared = (row) => members.some((other) => other.backend === row.backend && other.device !== row.device);
    const nameOf = (row) => (isShared(row) ? `${row.backend}, ${row.device}` : row.backend);
    const datasets = groups(members, (row) => JSON.stringify([nameOf(row), row.allreduce_dtype, row.origin])).map(([, own]) => line(
        nameOf(own[0]), colourOf(nameOf(own[0]), names), own[0],
        own.map((row) => ({x: row.message_size, y: row.latency})).sort((first, second) => first.x - second.x), 2));
    figure(part, `${ranks} ranks`, members, 420, "scatter", {datasets}, axis("message size (elements)", "logarithmic"),
           axis("latency (ms)", "logarithmic"));
  }
}

function drawLatency(part, rows) {
  const medians = (column) => groups(rows.filter((row) => row[column] !== null), (row) => JSON.stringify([row.Library, row.origin]))
      .map(([, own]) => {
        const values = own.map((row) => row[column]).sort((first, second) => first - second);
        const middle = (values.length - 1) / 2;
        return {...own[0], median: (values[Math.floor(middle)] + values[Math.ceil(middle)]) / 2};
      });
  for (const [column, unit] of [["TTFT", "seconds"], ["Tokens-per-Second", "tokens a second"]]) {
    bars(part, `${column}: the median over each engine's models and lengths`, medians(column), (row) => row.Library,
         () => column, (row) => row.median, unit, true);
  }
}

const byOrigin = (rows) => groups(rows, (row) => row.origin).map(([, own]) => own);
const drawSheet = {
  stages(part, rows) {
    for (const own of byOrigin(rows)) {
      bars(part, "Stages (those that overlap add up to more than the loading time)", own,
           (row) => `${row.model}, ${row.mode}`, (row) => row.stage, (row) => row.seconds, "seconds", true);
    }
  },
  loading(part, rows) {
    for (const own of byOrigin(rows)) {
      const column = own.some((row) => row.loading_s !== null) ? "loading_s" : "with_process_start_s";
      const title = column === "loading_s" ? "Loading" : "Process start and loading";
      if (own.every((row) => modes.includes(row.mode))) {
        bars(part, title, own, (row) => row.model, (row) => row.mode, (row) => row[column], "seconds", false);
      } else {
        bars(part, title, own, (row) => `${row.model}, ${row.mode.slice(0, 18)}`, (row) => `answers: ${row.answers}`,
             (row) => row[column], "seconds", true);
      }
    }
  },
  offline(part, rows) {
    const parts = rows.flatMap((row) => ["capture_s", "analysis_s", "check_s"].map((name) => ({...row, name, value: row[name]})));
    bars(part, "The offline step", parts, (row) => row.model, (row) => row.name, (row) => row.value, "seconds", true);
  },
  graphs(part, rows) {
    bars(part, "Nodes in all graphs", rows, (row) => row.model, () => "nodes", (row) => row.graph_nodes, "nodes", true);
  },
  decode(part, rows) {
    const labelOf = (row) => `${row.model}, batch ${row.batch}, ${row.prompt_tokens === null ? "" : row.prompt_tokens + " + "}${row.output_tokens}`;
    for (const own of byOrigin(rows)) {
      bars(part, "Time a token, by batch size and tokens", own, labelOf,
           (row) => (row.graphs === "yes" ? "with graphs" : "without graphs"), (row) => row.step_ms, "ms", false);
    }
  },
  "engine-latency": drawLatency,
  allreduce: drawAllReduce,
};

for (const note of results.notes) add(document.querySelector("main"), "p", note, "note");
if (series.length > 0) {
  drawTails();
  drawCdfs();
}
drawThroughput();
if (results.comparison.rows.length > 0) drawComparison(results.comparison);
for (const [name, {title, rows}] of Object.entries(results.sheets)) {
  const part = section(title);
  drawSheet[name](part, rows);
  table(part, rows);
}
add(document.body, "p", `Written by medusa ${results.version}. Plots by Chart.js (MIT licence).`);
