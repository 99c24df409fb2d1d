"use strict";

const MOST_LINES = 12;
const METRICS = [
  { aspect: "time", title: "Time", kind: "seconds", value: (one) => one.time, spread: (one) => one.quartiles },
  { aspect: "peak_memory", title: "Peak memory", kind: "size", value: (one) => one.memory, spread: (one) => extent(one.memories) },
  { aspect: "compile_time", title: "Compile time", kind: "seconds", value: (one) => one.compileTime, spread: (one) => extent(one.compileTimes) },
];

function chooseTimeline() {
  const along = view.narrow(catalog.timelines, "along", "Along", (one) => one.package ?? "commits");
  const machine = view.choose("machine", "Machine", machineOptions(along.map((one) => one.machine)), { usual: along[0].machine });
  const there = along.filter((one) => one.machine === machine);
  const hasBranches = unique(there.map((one) => one.branch)).length > 1;
  const title = (one) => `${hasBranches ? `${one.branch}: ` : ""}${stackTitle(one.stack)} (${counted(one.points.length, "point")})`;
  const timeline = catalog.timeline.get(view.choose("series", "Stack", there.map((one) => [one.name, title(one)])));
  const reaches = [["100", "the last 100 points"], ["25", "the last 25 points"]];
  const reach = timeline.points.length > 25 ? view.choose("within", "Show", reaches, { all: "all history", usual: "100" }) : ALL;
  return { ...timeline, first: reach === ALL ? 0 : Math.max(0, timeline.points.length - Number(reach)) };
}

function chooseCases(timeline) {
  let cases = Object.values(timeline.files).flat().map((number) => catalog.cases[number]);
  const [fullest] = best([...groupBy(cases, (one) => one.suite)], ([, members]) => members.length);
  cases = view.narrow(cases, "suite", "Suite", (one) => one.suite, { usual: fullest });
  cases = view.narrow(cases, "shape", "Shape", (one) => one.shape, { all: "all" });
  cases[0].parameters.forEach(([name], number) => {
    cases = view.narrow(cases, `p.${name}`, name, (one) => one.parameters[number][1], { all: "all" });
  });
  cases = view.narrow(cases, "variant", "Variant", (one) => one.variant, { all: "all" });
  return view.narrow(cases, "mode", "Mode", (one) => one.mode, { all: "all", order: MODES });
}

/** Each case's points and change points. A track is named by what sets it apart from the others. */
async function loadTracks(timeline, cases) {
  const isShown = (one) => one.place >= timeline.first;
  const wanted = new Set(cases);
  const files = Object.entries(timeline.files).filter(([, numbers]) => numbers.some((number) => wanted.has(catalog.cases[number])));
  const stored = new Map((await Promise.all(files.map(([name]) => load(name)))).flatMap(Object.entries));
  const varies = caseParts(cases[0]).map((part, number) => cases.some((one) => caseParts(one)[number] !== part));
  return cases.map((one) => {
    const { places, readings, changes } = stored.get(one.key);
    return {
      case: one,
      name: caseParts(one).filter((_, number) => varies[number]).join(", ") || one.variant,
      points: places.map((place, number) => ({ place, case: one, ...toReading(readings[number]) })).filter(isShown),
      changes: changes.map(([aspect, before, place, worse, text]) => ({ case: one, aspect, before, place, worse, text })).filter(isShown),
    };
  });
}

function caseLine(track, metric) {
  const point = (one) => ({ place: one.place, key: track.case.key, value: metric.value(one), spread: metric.value(one) && metric.spread(one) });
  return { name: track.name, points: track.points.map(point), changes: track.changes.filter((one) => one.aspect === metric.aspect) };
}

/** Each step is the mean change of the cases that both of its ends have, so a case that comes or goes moves nothing. */
function meanLine(name, tracks, metric) {
  const measured = tracks.flatMap((track) => track.points).filter(metric.value);
  let [level, before] = [1, new Map()];
  const points = [...groupBy(measured, (one) => one.place)].sort(([a], [b]) => a - b).map(([place, there]) => {
    const steps = there.filter((one) => before.has(one.case)).map((one) => Math.log(metric.value(one) / before.get(one.case)));
    level *= Math.exp(steps.reduce((sum, step) => sum + step, 0) / (steps.length || 1));
    before = new Map(there.map((one) => [one.case, metric.value(one)]));
    return { place, value: level, count: there.length };
  });
  return { name, points, changes: tracks.flatMap((track) => track.changes).filter((one) => one.aspect === metric.aspect) };
}

function meanLines(tracks, metric) {
  const fine = groupBy([...tracks].sort((a, b) => byVariant(a.case, b.case)), (track) => `${track.case.variant}, ${track.case.mode}`);
  const groups = fine.size <= MOST_LINES ? fine : groupBy(tracks, (track) => track.case.mode);
  return [...groups].map(([name, members]) => meanLine(name, members, metric));
}

function placeLines(timeline, place) {
  const [at] = timeline.points[place];
  return timeline.package ? [`${timeline.package} ${at}`] : [commitName(at), commitSubject(at)];
}

function lineTrace(timeline, line, number, unit, format) {
  const style = lineStyle(number);
  const bar = (end) => line.points.map((one) => (one.spread ? Math.abs(one.spread[end] - one.value) / unit : 0));
  const isDense = line.points.length > 60;
  return {
    ...style,
    marker: { ...style.marker, size: isDense ? 4 : 8 },
    name: plain(line.name),
    meta: "line",
    x: line.points.map((one) => one.place),
    y: line.points.map((one) => one.value && one.value / unit),
    error_y: { array: bar(1), arrayminus: bar(0), symmetric: false, color: style.line.color, thickness: isDense ? 0.5 : 1, width: isDense ? 0 : 4 },
    hovertext: line.points.map((one) =>
      hoverLines(`${line.name}: ${format(one.value)}`, one.count && counted(one.count, "case"), placeLines(timeline, one.place))),
    customdata: line.points.map((one) => [one.place, one.key]),
  };
}

function changeTrace(lines, worse, unit) {
  const marks = lines.flatMap((line) =>
    [...groupBy(line.changes.filter((one) => one.worse === worse), (one) => one.place)].map(([place, changes]) => ({
      ...line.points.find((one) => one.place === place),
      text: changes.length > 1 ? `${changes.length} cases changed` : changes[0].text,
    })));
  return marks.length > 0 && {
    type: "scatter",
    mode: "markers",
    name: worse ? "got worse" : "got better",
    meta: "change",
    marker: { symbol: `triangle-${worse ? "up" : "down"}-open`, size: marks.length > 12 ? 13 : 22, color: colour(worse ? "bad" : "good"), line: { width: 1.5 } },
    x: marks.map((one) => one.place),
    y: marks.map((one) => one.value / unit),
    hoverinfo: "text",
    hovertext: marks.map((one) => hoverLines(one.text)),
    customdata: marks.map((one) => [one.place, one.key]),
  };
}

/** A lane under the chart for each case, or state, that has no figure at some point. */
function faultLanes(timeline, tracks, isMean) {
  const faulty = tracks.filter((track) => track.points.some((one) => one.state !== "unsupported"))
    .flatMap((track) => track.points.filter((one) => one.state !== "ok").map((one) => ({ ...one, lane: isMean ? one.state : track.name })));
  const lanes = unique(faulty.map((one) => one.lane));
  const traces = [...groupBy(faulty, (one) => one.state)].map(([state, members]) => {
    const marks = [...groupBy(members, (one) => `${one.place} ${one.lane}`).values()];
    const symbol = { unsupported: "circle-open", wrong: "x" }[state] ?? "square-x-open";
    return {
      type: "scatter",
      mode: "markers",
      name: state,
      meta: "fault",
      yaxis: "y2",
      marker: { symbol, size: 11, color: colour(state === "unsupported" ? "muted" : "bad") },
      x: marks.map(([one]) => one.place),
      y: marks.map(([one]) => lanes.indexOf(one.lane)),
      hoverinfo: "text",
      hovertext: marks.map(([one, ...more]) =>
        hoverLines(`${state}: ${more.length ? `${more.length + 1} cases` : caseParts(one.case).join(", ")}`, one.reason, placeLines(timeline, one.place))),
      customdata: marks.map(([one, ...more]) => [one.place, more.length ? null : one.case.key]),
    };
  });
  return { lanes, traces };
}

function placeAxis(timeline) {
  const count = timeline.points.length;
  const every = Math.ceil((count - timeline.first) / Math.max(3, Math.floor(byId("charts").offsetWidth / 110)));
  const tickvals = [...timeline.points.keys()].filter((place) => place >= timeline.first && (count - 1 - place) % every === 0);
  const ticktext = tickvals.map((place) => plain(placeName(timeline, place)));
  const margin = Math.max(0.3, (count - timeline.first) / 100);
  return axis(timeline.package ?? "commit", { tickvals, ticktext, range: [timeline.first - margin, count - 1 + margin], showgrid: false, showline: true, ticklabeloverflow: "allow" });
}

/** Never so tight that a percent of noise fills the chart. */
function valueAxis(title, values) {
  const [low, high] = extent(values);
  if (!(low > 0)) return axis(title, { visible: low < Infinity });
  if (isWide(values)) return logAxis(title, values);
  const margin = Math.max(0.1 * (high - low), 0.05 * high);
  return axis(title, { range: [Math.max(0, low - margin), high + margin] });
}

function metricChart(timeline, tracks, metric) {
  const isMean = tracks.length > MOST_LINES;
  const all = isMean ? meanLines(tracks, metric) : tracks.map((track) => caseLine(track, metric));
  const lines = all.filter((line) => line.points.some((one) => one.value));
  const faults = faultLanes(timeline, metric.aspect === "time" ? tracks : tracks.filter((track) => track.points.some(metric.value)), isMean);
  if (!lines.length && !faults.lanes.length) return null;

  const values = lines.flatMap((line) => line.points.flatMap((one) => one.spread ?? [one.value]));
  const [unit, unitName] = isMean ? [1, "relative to the first point"] : scaleFor(metric.kind, extent(values)[1]);
  const format = isMean ? ratio : (value) => scaled(metric.kind, value);
  const traces = present([
    lines.map((line) => lineTrace(timeline, line, all.indexOf(line), unit, format)),
    [true, false].map((worse) => changeTrace(lines, worse, unit)),
    faults.traces,
  ]);
  const [plotHeight, laneHeight] = [lines.length ? 260 : 1, 22 * faults.lanes.length];
  const share = laneHeight / (plotHeight + laneHeight);
  const laneName = (lane) => plain(lane.length > 22 ? `…${lane.slice(-21)}` : lane);
  const layout = {
    height: plotHeight + laneHeight + 90 + 20 * Math.ceil((traces.length * 170) / byId("charts").offsetWidth),
    xaxis: { ...placeAxis(timeline), anchor: share ? "y2" : "y" },
    yaxis: { ...valueAxis(unitName, values.map((value) => value && value / unit)), domain: [Math.min(share && share + 0.02, 0.99), 1] },
    yaxis2: axis("", { domain: [0, share], range: [faults.lanes.length - 0.5, -0.5], fixedrange: true, tickvals: [...faults.lanes.keys()], ticktext: faults.lanes.map(laneName) }),
  };
  return chart(metric.aspect, metric.title, traces, layout, (place, key) => {
    if (key) return openRecord(timeline.points[place][1], key);
    view.set({ at: timeline.points[place][0] });
    view.queue.then(() => byId("points").scrollIntoView());
  });
}

const caseColumn = (timeline) => ({
  title: "Case",
  value: (row) => row.case.key,
  show: (row) => recordButton(caseParts(row.case).join(", "), timeline.points[row.place][1], row.case.key),
});

function placeColumn(timeline) {
  const at = (row) => timeline.points[row.place][0];
  const show = (row) => (timeline.package ? at(row) : [commitLink(at(row)), " ", el("span.muted.brief", {}, commitSubject(at(row)))]);
  return { title: timeline.package ?? "Commit", value: at, rank: (row) => row.place, show };
}

function changeSection(timeline, tracks) {
  const changes = tracks.flatMap((track) => track.changes).sort((a, b) => b.place - a.place);
  const way = (row) => (row.worse ? "worse" : "better");
  const columns = [
    { title: "Change", value: way, show: (row) => badge(way(row)) },
    placeColumn(timeline),
    caseColumn(timeline),
    { title: "What", wide: true, value: changeText },
    { title: "Cause", show: (row) => el("a", { href: compareAddress(timeline, row.before, row.place) }, "why") },
  ];
  return changes.length > 0 && [el("h2", {}, "Change points"), table("change-points", columns, changes, { first: 10 })];
}

function pointSection(timeline, tracks) {
  const places = timeline.points.map(([at], place) => [at, placeName(timeline, place)]).slice(timeline.first).reverse();
  const at = view.filter("at", "At", places, { all: "every point" });
  const rows = tracks.flatMap((track) => track.points).filter((one) => [ALL, timeline.points[one.place][0]].includes(at.value));
  const columns = [
    placeColumn(timeline),
    caseColumn(timeline),
    stateColumn,
    secondsColumn("Time", (row) => row.time),
    ratioColumn("Speed-up", (row) => row.speedup),
    sizeColumn("Memory", (row) => row.memory),
    optional(secondsColumn("Compile", (row) => row.compileTime)),
    { title: "Reason", hidden: true, value: (row) => row.reason },
  ];
  return [el("div.bar", {}, el("h2", {}, "Points"), at.node),
    table("points", columns, rows.sort((a, b) => b.place - a.place), { first: 20, repeats: 1 })];
}

view.start(async () => {
  if (!catalog.timelines.length) {
    return fill("about", notice(paragraph("No measured commit is on the branch; a shallow clone needs “git fetch --unshallow”."), secondCommitHint()));
  }
  const timeline = chooseTimeline();
  const tracks = await loadTracks(timeline, chooseCases(timeline));
  const fixed = timeline.package && ["; at ", commitLink(catalog.snapshot.get(timeline.points[0][1]).commit)];
  const method = tracks.length > MOST_LINES
    ? `These ${tracks.length} cases are drawn as geometric means. Choose ${MOST_LINES} or fewer to see each, with its spread.`
    : "A bar spans the middle half of the time's samples, and all rounds of the others. A point opens its record.";
  fill("about",
    paragraph(el("strong", {}, tracks[0].case.suite), ` on ${machineTitle(timeline.machine)}; ${stackTitle(timeline.stack)}`, fixed),
    timeline.points.length < 2 && notice(paragraph("This series has one commit."), secondCommitHint()),
    el("p.help", {}, tracks.some((track) => track.points.some((one) => one.state !== "unsupported")) ? method : "None of these cases ran at these points."));
  fill("changes", changeSection(timeline, tracks));
  fill("points", pointSection(timeline, tracks));
  const charts = present(METRICS.map((metric) => metricChart(timeline, tracks, metric)));
  await fillWithCharts("charts", charts.map((one) => one.node), charts);
});
