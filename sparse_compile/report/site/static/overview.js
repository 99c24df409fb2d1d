"use strict";

const WAYS = ["worse", "undone", "better"];
const way = (row) => (!row.worse ? "better" : row.stands ? "worse" : "undone");

function changeTable(changes) {
  const step = ({ timeline, before, after }) => `${placeName(timeline, before)} → ${placeName(timeline, after)}`;
  const commit = ({ timeline, after }) => (timeline.package ? "" : commitSubject(timeline.points[after][0]));
  const where = ({ timeline }) => `${machineTitle(timeline.machine)}; ${stackTitle(timeline.stack)}`;
  const columns = [
    { title: "Change", value: way, rank: (row) => changes.indexOf(row), show: (row) => badge(way(row)) },
    {
      title: "Case",
      wide: true,
      value: (row) => row.case.key,
      show: (row) => [
        el("a", { href: historyAddress(row.timeline, row.case, row.before) }, el("strong", {}, row.case.suite), " ", caseParts(row.case).join(", ")),
        row.others > 0 && muted(` and ${row.others} more`),
      ],
    },
    { title: "Other cases", hidden: true, value: (row) => row.others },
    {
      title: "What",
      wide: true,
      value: changeText,
      show: (row) => el("div.clamp", { title: row.text }, changeText(row)),
    },
    {
      title: "At",
      value: (row) => present([row.timeline.package, step(row), commit(row)]).join(" "),
      show: (row) => [
        el("span.whole", {}, row.timeline.package && el("strong", {}, row.timeline.package, " "), step(row)),
        el("div.small.muted.clamp", {}, commit(row)),
      ],
    },
    {
      title: "On",
      value: where,
      show: ({ timeline }) => el("div.small.place", {}, machineTitle(timeline.machine), el("div.muted", {}, stackTitle(timeline.stack))),
    },
    {
      title: "Verdict",
      value: (row) => row.verdict,
      show: (row) => el("a.whole", { href: compareAddress(row.timeline, row.before, row.after) }, row.verdict ?? "not judged"),
    },
  ];
  return table("changes", columns, changes, { first: 8 });
}

function changesSection(all, machine, suite) {
  const timelines = catalog.timelines.filter((one) => one.points.length > 1 && [ALL, one.machine].includes(machine));
  if (!timelines.length) return notice(paragraph("One commit and one stack have been measured, so nothing can have changed yet."), secondCommitHint());
  const reach = view.choose("within", "Changes within", [["10", "the last 10 points"], ["50", "the last 50 points"]], { all: "all history", usual: "10" });
  const changes = all
    .map((one) => ({ ...one, timeline: catalog.timeline.get(one.timeline), case: catalog.case.get(one.case) }))
    .filter((one) => timelines.includes(one.timeline) && [ALL, one.case.suite].includes(suite));
  const recent = changes.filter((one) => reach === ALL || one.timeline.points.length - one.after <= Number(reach));
  const earlier = changes.length - recent.length;
  const rest = earlier > 0 && el("p.help", {}, action(`${counted(earlier, "earlier change")}`, () => view.set({ within: ALL })));
  if (!recent.length) return [paragraph(badge("ok", "No change point"), ` in ${timelines.length} series.`), rest];
  const counts = [...groupBy(recent, way)].map(([word, { length }]) => badge(word, `${length} ${word}`));
  return [paragraph(joined(counts, " ")), changeTable(view.narrow(recent, "way", "Change", way, { all: "any", order: WAYS })), rest];
}

function modeColumns(mode, rows) {
  const figure = (name) => (row) => row.modes[mode]?.[name];
  const relative = (title, name) => ({
    ...ratioColumn(title, figure(name)),
    show: (row) => {
      const [value, over] = [figure(name)(row), figure("compared")(row)];
      const tone = row.case.variant === row.case.baseline ? ".muted" : value >= 1.05 ? ".gain" : "";
      return value && el(`span${tone}`, { title: `over ${counted(over, "case")}` }, ratio(value));
    },
  });
  const passed = {
    title: "Pass",
    unit: "share",
    value: ({ modes }) => (modes[mode]?.tried ? modes[mode].passed / modes[mode].tried : null),
    show: ({ modes: { [mode]: one } }) =>
      one && (!one.tried ? muted("n/a") : one.passed < one.tried ? badge("failed", `${one.passed}/${one.tried}`) : `${one.passed}/${one.tried}`),
  };
  const compiles = optional(secondsColumn("Compile", figure("compileTime")));
  const columns = [relative("Speed-up", "speedup"), relative("Memory saving", "saving"), compiles, passed];
  return rows.some(figure("tried")) ? columns.map((column) => ({ ...column, group: mode })) : [];
}

function machineSection(machine, hosts, suite) {
  const usual = best([...hosts].reverse(), (host) => host.cases).stack;
  const stack = view.filter(`stack.${machine}`, "Stack", stackOptions(hosts.map((host) => host.stack)), { usual });
  const host = hosts.find((one) => one.stack === stack.value);
  const every = host.suites.map((row) => ({ ...row, case: catalog.cases[row.case] })).filter((row) => [ALL, row.case.suite].includes(suite));
  const rows = every.filter((row) => Object.values(row.modes).some((one) => one.tried)).sort((a, b) => byVariant(a.case, b.case));
  const commits = catalog.snapshots.filter(({ name }) => host.snapshots.includes(name)).map(({ commit }) => commit);
  const under = { title: "Suite", value: (row) => row.case.suite, show: (row) => el("a", { href: address("sweeps", { suite: row.case.suite }) }, row.case.suite) };
  const columns = [
    { title: "Variant", value: (row) => row.case.variant, show: (row) => el("span.whole", {}, variantTitle(row.case)) },
    ...MODES.flatMap((mode) => modeColumns(mode, rows)),
  ];
  const unsupported = every.length > rows.length &&
    ["; ", el("a", { href: address("support", { machine }) }, `${counted(every.length - rows.length, "variant")} unsupported`)];
  return el("section", {},
    el("div.bar", {}, el("h2", {}, machineTitle(machine)), stack.node),
    el("p.help", {}, stackTitle(catalog.stack.get(host.stack)), "; at ", commitLink(commits.at(-1)),
      commits.length > 1 && ` and ${counted(commits.length - 1, "earlier commit")}`, unsupported),
    rows.length ? table(machine, columns, rows, { under }) : paragraph("No such case ran on this stack."));
}

// asv's pages had this address, and links to them name a benchmark after the #.
if (byId("asv") && /^#(?!content$)./.test(location.hash)) location.replace(byId("asv").href + location.hash);

view.start(async () => {
  const { changes, hosts } = await load("overview");
  const machines = machineOptions(hosts.map((host) => host.machine));
  const machine = view.choose("machine", "Machine", machines, { all: "all" });
  const suite = view.choose("suite", "Suite", unique(catalog.cases.map((one) => one.suite)), { all: "all" });
  fill("changes", changesSection(changes, machine, suite));
  fill("machines", machines.filter(([name]) => [ALL, name].includes(machine))
    .map(([name]) => machineSection(name, hosts.filter((host) => host.machine === name), suite)));
});
