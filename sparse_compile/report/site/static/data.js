// Loads the data files, and names what is in the catalog.
"use strict";

const MODES = ["eager", "cudagraph", "max-autotune"];
const collator = new Intl.Collator("en", { numeric: true });
const scripts = new Map();
const received = new Map();
let catalog;

/** Each data file is one call of this. */
function receive(name, value) {
  received.set(name, value);
}

function loadScript(path) {
  const { assets, edition } = document.documentElement.dataset;
  if (!scripts.has(path)) {
    const arrival = new Promise((onload, reject) => {
      const onerror = () => reject(new Error(`${assets}/${path} did not load. Reload the page, or publish again.`));
      document.head.append(el("script", { src: `${assets}/${path}?${edition}`, onload, onerror }));
    });
    scripts.set(path, arrival);
  }
  return scripts.get(path);
}

async function load(name) {
  await loadScript(`data/${name}.js`);
  return received.get(name);
}

async function loadCatalog() {
  const data = await load("catalog");
  const index = (items, key = "name") => new Map(items.map((item) => [item[key], item]));
  catalog = {
    ...data,
    machine: index(data.machines),
    stack: index(data.stacks),
    snapshot: index(data.snapshots),
    timeline: index(data.timelines),
    case: index(data.cases, "key"),
  };
}

/** The fields of report/readings.py's Reading, in its order. */
function toReading([state, known, reason, time, quartiles, hostTime, times, memories, compileTimes, speedup, saving]) {
  const [memory, compileTime] = [median(memories), median(compileTimes)];
  return { state, known, reason, time, quartiles, hostTime, times, memories, memory, compileTimes, compileTime, speedup, saving };
}

/** Each machine and stack, with every case as it stands there. */
async function loadCurrent() {
  const toWork = ([flops, bytes, precision, idealSpeedup, idealSaving, mask]) => ({ flops, bytes, precision, idealSpeedup, idealSaving, mask });
  return (await load("current")).map(({ machine, stack, cases }) => ({
    machine,
    stack,
    rows: cases.map(([number, snapshot, reading, work]) => ({
      case: catalog.cases[number],
      snapshot,
      ...toReading(reading),
      ...toWork(work ?? []),
    })),
  }));
}

const machineTitle = (name) => {
  const { title } = catalog.machine.get(name);
  return catalog.machines.filter((other) => other.title === title).length > 1 ? `${title} (${name})` : title;
};
const machineOptions = (names) =>
  catalog.machines.filter(({ name }) => names.includes(name)).map(({ name }) => [name, machineTitle(name)]);

const stackParts = (stack) => [...stack.packages.map((pair) => pair.join(" ") + (pair[1].startsWith("+") ? " builds" : "")), `Python ${stack.python}`];
const stackTitle = (stack) => stackParts(stack).join(", ");
const stackOptions = (names) =>
  catalog.stacks.filter(({ name }) => names.includes(name)).map((stack) => [stack.name, stackTitle(stack)]);

const variantTitle = (one) => [one.variant, one.peer && el("span.peer", { title: `${one.peer}'s code` }, " peer")];
/** Orders cases by suite, then the baseline, the project's own variants and the peers', then by mode. */
function byVariant(a, b) {
  const rank = (one) => (one.variant === one.baseline ? 0 : one.peer ? 2 : 1);
  return collator.compare(a.suite, b.suite) || rank(a) - rank(b) || collator.compare(a.variant, b.variant) ||
    MODES.indexOf(a.mode) - MODES.indexOf(b.mode);
}

const caseParts = (one) => [one.shape, ...one.parameters.map(([, value]) => value), one.variant, one.mode];
const changeText = ({ aspect, text }) => ({ state: "", time: "time ", peak_memory: "memory ", compile_time: "compile time " })[aspect] + text;
const commitSubject = (commit) => catalog.commits[commit]?.subject ?? "";
const commitName = (commit) => [commit.slice(0, 8), ...(catalog.commits[commit]?.tags ?? [])].join(" ");
const placeName = (timeline, number) => (timeline.package ? String : commitName)(timeline.points[number][0]);

function commitLink(commit) {
  const [name, title] = [el("code", {}, commitName(commit)), commitSubject(commit)];
  return el(catalog.commitUrl ? "a" : "span", { href: catalog.commitUrl && catalog.commitUrl + commit, title }, name);
}

const address = (page, filters) =>
  `${page}.html?${new URLSearchParams(Object.entries(filters).filter(([, value]) => value != null))}`;

/** Of the history of a case, beside the other variants, reaching back to `place`. */
function historyAddress(timeline, one, place) {
  const parameters = Object.fromEntries(one.parameters.map(([name, value]) => [`p.${name}`, value]));
  const series = { along: timeline.package ?? "commits", machine: timeline.machine, series: timeline.name };
  return address("history", { ...series, suite: one.suite, shape: one.shape, ...parameters, mode: one.mode,
    within: timeline.points.length - place > 90 ? ALL : null });
}

function compareAddress(timeline, before, after) {
  return address("compare", { machine: timeline.machine, old: timeline.points[before][1], new: timeline.points[after][1] });
}

function secondCommitHint() {
  return [paragraph("Measure more commits, or another version, for a history:"),
    command("asv run HEAD~5..HEAD && asv publish"), command("sparse-compile run --stack PACKAGE==VERSION")];
}
