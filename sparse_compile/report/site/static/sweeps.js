"use strict";

// The marks that tell a variant's lines apart, where they are so few.
const MARKS = [{ suffix: "", size: 8 }, { suffix: "-open", size: 9 }, { suffix: "-open", size: 15 }];

const tflops = (row) => (row.flops && row.time ? row.flops / row.time / 1e12 : null);
const intensity = (row) => (row.flops && row.bytes ? row.flops / row.bytes : null);

// The ideal rate is the baseline's, times the ideal speed-up.
const SWEPT = [
  { name: "speedup", title: "Speed-up", unit: "times as fast", value: (row) => row.speedup, ideal: (row) => row.idealSpeedup, format: ratio, isRatio: true },
  { name: "tflops", title: "Throughput", unit: "TFLOP/s", value: tflops, format: (value) => `${digits(value)} TFLOP/s`,
    stated: (row) => row.idealSpeedup,
    ideal: (row) => row.idealSpeedup && row.speedup && tflops(row) && (tflops(row) / row.speedup) * row.idealSpeedup },
  { name: "saving", title: "Memory saving", unit: "times as small", value: (row) => row.saving, ideal: (row) => row.idealSaving, format: ratio, isRatio: true },
];

function roofShare(row) {
  const { ceilings } = catalog.machine.get(row.machine);
  const peak = ceilings?.flops[row.precision];
  return peak && tflops(row) && intensity(row) ? (1e12 * tflops(row)) / Math.min(peak, ceilings.bandwidth * intensity(row)) : null;
}

const rowTitle = (row) => axesOf(row.case).map((pair) => pair.join(" ")).join(", ");
const variantStyle = (row, { variants }) => lineStyle(variants.indexOf(row.case.variant));
const position = (row, { x, isNumeric }) => (isNumeric ? Number : plain)(valueOf(row, x));
const lineTitle = (row, { free }) => free.map((name) => `${name} ${valueOf(row, name)}`).join(", ");

/** The titles of the lines that have a mark each, the same on every machine. */
function markedLines(sweep) {
  const titles = unique(sweep.rows.map((row) => lineTitle(row, sweep))).sort(collator.compare);
  return titles.length > 1 && titles.length <= MARKS.length ? titles : [];
}

/** A null ends each line. */
function pointsOf(rows, sweep) {
  return groupsAlong(rows, sweep.free).flatMap((line) => [...line.sort((a, b) => position(a, sweep) - position(b, sweep)), null]);
}

function sweepTrace(rows, read, sweep, describe) {
  const points = pointsOf(rows, sweep);
  return {
    x: points.map((row) => row && position(row, sweep)),
    y: points.map((row) => row && read(row)),
    hovertext: points.map((row) => row && hoverLines(describe(row), rowTitle(row))),
    customdata: points.map((row) => row && [row.snapshot, row.case.key]),
  };
}

function variantTrace(name, rows, figure, sweep) {
  const style = variantStyle(rows[0], sweep);
  const marks = pointsOf(rows, sweep).map((row) => (row && MARKS[sweep.marked.indexOf(lineTitle(row, sweep))]) ?? MARKS[0]);
  return {
    ...style,
    ...sweepTrace(rows, figure.value, sweep, (row) => `${name}: ${figure.value(row) ? figure.format(figure.value(row)) : ""}`),
    marker: { ...style.marker, symbol: marks.map(({ suffix }) => style.marker.symbol + suffix), size: marks.map(({ size }) => size), opacity: 1, line: { color: style.marker.color, width: 1.25 } },
    name: plain(name),
    meta: "line",
  };
}

/** Entries of the legend alone. */
const markKeys = ({ marked }) => marked.map((title, number) => ({
  type: "scatter",
  mode: "markers",
  x: [null],
  y: [null],
  marker: { color: colour("text"), symbol: `circle${MARKS[number].suffix}`, size: MARKS[number].size },
  name: plain(title),
  meta: "key",
}));

function sweepAxis({ rows, x, isNumeric }) {
  if (!isNumeric) return axis(x, { type: "category" });
  const values = unique(rows.map((row) => Number(valueOf(row, x))));
  const [low, high] = extent(values);
  const margin = (high - low) / 20 || 1;
  const whole = isWide(values) ? logAxis(x, values) : axis(x, { range: [low - margin, high + margin] });
  // The ticks are the values that were measured, as many as there is room for.
  const along = (value) => ((isWide(values) ? Math.log10(value) : value) - whole.range[0]) / (whole.range[1] - whole.range[0]);
  const tickvals = values.sort((a, b) => a - b)
    .reduce((kept, value) => (kept.length && along(value) - along(kept.at(-1)) < 0.11 ? kept : [...kept, value]), []);
  return { ...whole, tickvals, ticktext: tickvals.map(String) };
}

/** Variants whose ideals agree wherever both were measured share one line. */
function sharedIdeals(variants, { ideal, stated = ideal }) {
  const groups = [];
  for (const [name, members] of variants) {
    const own = new Map(members.filter(ideal).map((row) => [rowTitle(row), row]));
    const agrees = ({ rows }) => [...own].every(([at, row]) => !rows.has(at) || stated(rows.get(at)) === stated(row));
    if (!own.size) continue;
    if (!groups.some(agrees)) groups.push({ names: [], rows: new Map() });
    const group = groups.find(agrees);
    group.names.push(name);
    group.rows = new Map([...own, ...group.rows]);
  }
  return groups;
}

function sweepChart(rows, figure, sweep) {
  const isDrawn = (row) => !(figure.isRatio && row.case.variant === row.case.baseline);
  if (!rows.some((row) => isDrawn(row) && figure.value(row))) return null;
  const variants = [...groupBy(rows.filter(isDrawn), (row) => row.case.variant)];
  const lines = variants.filter(([, members]) => members.some(figure.value)).map(([name, members]) => variantTrace(name, members, figure, sweep));

  const ideals = sharedIdeals(variants, figure);
  const idealLines = ideals.map(({ names, rows: stating }) => ({
    type: "scatter",
    mode: "lines+markers",
    hoverinfo: "text",
    line: { color: colour("muted"), dash: "dash", width: 1.25 },
    marker: { symbol: "line-ew-open", size: 12, color: colour("muted") },
    ...sweepTrace([...stating.values()], figure.ideal, sweep, (row) => `ideal: ${figure.format(figure.ideal(row))}`),
    name: plain(ideals.length > 1 ? `ideal of ${names.join(", ")}` : "ideal"),
    meta: "ideal",
  }));

  const broken = rows.filter((row) => !["ok", "unsupported"].includes(row.state));
  const faults = broken.length > 0 && {
    type: "scatter",
    mode: "markers",
    hoverinfo: "text",
    cliponaxis: false,
    marker: { symbol: "x", size: 10, color: colour("bad") },
    ...sweepTrace(broken, () => 0, sweep, (row) => `${row.case.variant}: ${row.state}`),
    name: "not ok",
    meta: "fault",
  };

  const layout = { height: 320, xaxis: sweepAxis(sweep), yaxis: axis(figure.unit, { rangemode: "tozero" }) };
  const heights = [...lines, ...idealLines].flatMap((trace) => trace.y);
  if (!figure.isRatio && !faults && isWide(heights)) layout.yaxis = logAxis(figure.unit, heights);
  if (figure.isRatio) {
    const top = extent(sweep.rows.flatMap((row) => [1, figure.value(row), figure.ideal(row)]))[1];
    layout.yaxis.range = [0, 1.08 * top]; // the same on every machine
    layout.shapes = [{ type: "line", layer: "between", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: { color: colour("text"), width: 1 } }];
  }
  const title = figure.isRatio ? `${figure.title} over ${rows[0].case.baseline}` : figure.title;
  return chart(figure.name, title, present([lines, idealLines, faults, markKeys(sweep)]), layout, openRecord);
}

function roofTraces(ceilings, rows, [left, right]) {
  const isUsed = (precision) => rows.some((row) => row.precision === precision || row.case.variant.includes(precision));
  const measured = Object.entries(ceilings.flops);
  const roofs = rows.every((row) => row.precision) ? measured.filter(([precision]) => isUsed(precision)) : measured;
  return roofs.map(([precision, peak], number) => {
    const x = [left, Math.min(Math.max(peak / ceilings.bandwidth, left), right), right];
    return {
      type: "scatter",
      mode: "lines",
      hoverinfo: "skip",
      line: { color: colour("muted"), width: 1.5, dash: ["solid", "dash", "dot", "dashdot", "longdash"][number] },
      name: `${plain(precision)} roof, ${digits(peak / 1e12)} TFLOP/s`,
      meta: "roof",
      x,
      y: x.map((one) => Math.min(peak, one * ceilings.bandwidth) / 1e12),
    };
  });
}

function roofline(machine, all, sweep) {
  const rows = all.filter((row) => intensity(row) && tflops(row));
  if (!rows.length) return null;
  const { ceilings } = catalog.machine.get(machine);
  const [low, high] = extent(rows.map(intensity));
  const points = [...groupBy(rows, (row) => row.case.variant)].map(([name, members]) => ({
    ...variantStyle(members[0], sweep),
    mode: "markers",
    name: plain(name),
    meta: "line",
    x: members.map(intensity),
    y: members.map(tflops),
    hovertext: members.map((row) =>
      hoverLines(`${name}: ${digits(tflops(row))} TFLOP/s`, roofShare(row) && `${percent(roofShare(row))} of the ${row.precision} roof`, rowTitle(row))),
    customdata: members.map((row) => [row.snapshot, row.case.key]),
  }));
  const roofs = ceilings ? roofTraces(ceilings, rows, [Math.min(low / 2, 5), high * 2]) : [];
  const title = ceilings ? `Roofline, with memory at ${digits(ceilings.bandwidth / 1e9)} GB/s` : "Roofline, without roofs: “sparse-compile run” measures them";
  const traces = [...points, ...roofs];
  const [xs, ys] = ["x", "y"].map((side) => traces.flatMap((trace) => trace[side]));
  return chart("roofline", title, traces, { height: 340, xaxis: logAxis("FLOPs a byte", xs), yaxis: logAxis("TFLOP/s", ys) }, openRecord);
}

/** Each machine has a stack and a mode of its own: a CPU has no CUDA graphs. */
function chooseHost(machine, there) {
  const stacks = stackOptions(there.map((row) => row.stack));
  const stack = view.filter(`stack.${machine}`, "Stack", stacks, { usual: fullest([...there].reverse(), (row) => row.stack) });
  const onStack = there.filter((row) => row.stack === stack.value);
  const modes = MODES.filter((mode) => onStack.some((row) => row.case.mode === mode));
  const mode = view.filter(`mode.${machine}`, "Mode", modes, { usual: fullest(onStack, (row) => row.case.mode) });
  const rows = onStack.filter((row) => row.case.mode === mode.value);
  return { machine, rows, controls: [stack.node, mode.node], about: `${mode.value}; ${stackTitle(catalog.stack.get(stack.value))}` };
}

/** A pixel for each cell. The cells come in base64, eight to a byte. */
function maskPicture({ rows, columns, cells }, title) {
  const canvas = el("canvas", { width: columns, height: rows, role: "img", "aria-label": `The mask of ${title}` });
  const [pen, bytes] = [canvas.getContext("2d"), atob(cells)];
  pen.fillStyle = "#3fa0d8"; // stands out in either scheme
  for (let cell = 0; cell < rows * columns; cell++) {
    if (bytes.charCodeAt(cell >> 3) & (128 >> cell % 8)) pen.fillRect(cell % columns, Math.floor(cell / columns), 1, 1);
  }
  return canvas;
}

/** Each different mask once, under what its cases share and the others do not. */
function maskGallery(all) {
  const rows = all.filter((row) => row.mask);
  const figures = [...groupBy(rows, (row) => JSON.stringify(row.mask)).values()].map((members) => {
    const isShared = (among, [name, value]) => among.every((row) => valueOf(row, name) === value);
    const shared = axesOf(members[0].case).filter((pair) => isShared(members, pair));
    const telling = shared.filter((pair) => !isShared(rows, pair));
    const lines = (telling.length ? telling : shared).map((pair) => pair.join(": "));
    return el("figure", {}, maskPicture(members[0].mask, lines.join(", ")), el("figcaption.help", {}, lines.join("\n")));
  });
  return rows.length > 0 && [el("h2", {}, "Masks"), el("div.masks", {}, figures)];
}

function pointTable(rows) {
  const names = unique(rows.flatMap((row) => axesOf(row.case).map(([name]) => name)));
  const axisColumn = (name) => {
    const isNumeric = rows.every((row) => isNumber(valueOf(row, name)));
    return { title: name, value: (row) => (isNumeric ? Number : String)(valueOf(row, name)) };
  };
  const figures = [
    secondsColumn("Time", (row) => row.time),
    ratioColumn("Speed-up", (row) => row.speedup),
    ratioColumn("Ideal", (row) => row.idealSpeedup),
    figureColumn("TFLOP/s", tflops, digits, "1e12"),
    figureColumn("Of the roof", roofShare, percent, "share"),
    ratioColumn("Memory saving", (row) => row.saving),
    ratioColumn("Ideal saving", (row) => row.idealSaving),
  ];
  const columns = [
    { title: "Machine", value: (row) => machineTitle(row.machine) },
    { title: "Stack", hidden: true, value: (row) => row.stack },
    { title: "Mode", hidden: true, value: (row) => row.case.mode },
    ...names.map(axisColumn),
    { title: "Variant", value: (row) => row.case.variant, show: (row) => recordButton(row.case.variant, row.snapshot, row.case.key) },
    stateColumn,
    ...figures.map(optional),
  ];
  return table("sweep", columns, rows, { first: 30, repeats: 1 });
}

view.start(async () => {
  const everything = (await loadCurrent()).flatMap(({ machine, stack, rows }) => rows.map((row) => ({ ...row, machine, stack })));
  const suites = unique(catalog.cases.map((one) => one.suite));
  const widest = best(suites, (suite) => unique(catalog.cases.filter((one) => one.suite === suite).map((one) => one.shape)).length);
  const ofSuite = view.narrow(everything, "suite", "Suite", (row) => row.case.suite, { usual: widest, order: suites });
  const slice = chooseSlice(ofSuite, MARKS.length);
  const machines = groupBy(slice.rows, (row) => row.machine);
  const hosts = machineOptions([...machines.keys()]).map(([name]) => chooseHost(name, machines.get(name)));
  const variants = unique(catalog.cases.filter((one) => one.suite === ofSuite[0].case.suite).sort(byVariant).map((one) => one.variant));
  const sweep = { ...slice, rows: hosts.flatMap((host) => host.rows), variants };
  sweep.marked = markedLines(sweep);

  const charts = [];
  const panels = hosts.map(({ machine, rows, controls, about }) => {
    const own = [...SWEPT.map((figure) => sweepChart(rows, figure, sweep)), roofline(machine, rows, sweep)];
    charts.push(...present(own));
    const lacking = ["No variant was ok in one run with its baseline.", "No ok case states its flops.", null, "No ok case states its flops and bytes, which a roofline needs."];
    return el("section.card", { "data-machine": machine },
      el("h2", {}, machineTitle(machine)), el("p.help", {}, about), el("form", {}, controls),
      own.map((one, number) => one?.node ?? (lacking[number] && el("p.help", {}, lacking[number]))));
  });
  fill("following", slice.following.length > 0 && `With ${slice.x}, these change too: ${slice.following.join(", ")}.`);
  fill("masks", maskGallery(sweep.rows));
  fill("points", el("h2", {}, "Points"), pointTable(sweep.rows));
  await fillWithCharts("machines", panels, charts);
});
