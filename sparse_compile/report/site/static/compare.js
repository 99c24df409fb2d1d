"use strict";

const VERDICTS = ["regressed", "accepted", "inconclusive", "improved", "unchanged", "not compared"];
const FIGURES = [["Time", seconds, "s", "time"], ["Memory", size, "bytes", "memory"], ["Compile", seconds, "s", "compileTime"]];
const FIRST_CARDS = 10;

const quoted = (text) => (/^[\w.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** By their exact labels, which tell one build of a version from another. */
function storedCommand(sides) {
  const pins = (side) => catalog.stack.get(side.stack).packages.map((pair) => pair.join("=="));
  const [old, now] = sides.map((side) => quoted([side.commit.slice(0, 12), ...pins(side)].join(" ")));
  return command(`sparse-compile compare --stored ${old} ${now} --machine ${quoted(sides[0].machine)}`);
}

function chooseSides(pairs) {
  const several = [...groupBy(catalog.snapshots, (one) => one.machine)].filter(([, members]) => members.length > 1);
  if (!several.length) return [];
  const likeliest = pairs.length ? catalog.snapshot.get(pairs[0][1]).machine : null;
  const machine = view.choose("machine", "Machine", machineOptions(several.map(([name]) => name)), { usual: likeliest });
  const there = catalog.snapshots.filter((one) => one.machine === machine).reverse();
  const stacks = unique(there.map((one) => one.stack)).map((name) => stackParts(catalog.stack.get(name)));
  const title = (one) => {
    const own = stackParts(catalog.stack.get(one.stack)).filter((part) => !stacks.every((parts) => parts.includes(part)));
    return present([commitName(one.commit), own.join(", "), commitSubject(one.commit).slice(0, 50)]).join(" · ");
  };

  const judged = pairs.filter(([old]) => catalog.snapshot.get(old).machine === machine);
  const usualNew = (judged.find(([old]) => old === view.get("old")) ?? judged[0])?.[1];
  const after = view.filter("new", "New", there.map((one) => [one.name, title(one)]), { usual: usualNew });
  const partners = judged.filter(([, name]) => name === after.value).map(([old]) => old);
  const olds = there.filter((one) => one.name !== after.value)
    .map((one) => [one.name, title(one) + (partners.includes(one.name) ? "" : " (no verdicts)")]);
  const old = view.choose("old", "Old", olds, { usual: partners[0] });
  const swap = el("button", { type: "button", id: "swap", onclick: () => view.set({ old: after.value, new: old }) }, "Swap");
  byId("filters").append(after.node, swap);
  return [old, after.value].map((name) => catalog.snapshot.get(name));
}

function figureColumns([title, format, unit], number) {
  const part = (index) => (row) => row.figures[number]?.[index];
  const show = (row) => {
    if (!row.figures[number]) return "";
    const [before, after, factor, verdict, interval] = row.figures[number];
    const moved = verdict && verdict !== "unchanged" ? badge(verdict, change(factor)) : change(factor);
    return [moved, el("div.small.muted", {}, `${format(before)} → ${format(after)}`),
      interval && el("div.small.muted", { title: "the 90% interval" }, interval.map(change).join(" to "))];
  };
  return [
    { title: `${title} old`, hidden: true, unit, value: part(0) },
    { title: `${title} new`, hidden: true, unit, value: part(1) },
    { title, unit: "ratio", value: part(2), show },
  ];
}

const allFigureColumns = (rows) => FIGURES.flatMap((one, number) => (rows.some((row) => row.figures[number]) ? figureColumns(one, number) : []));
const recordsColumn = (sides) => ({ title: "Records", show: (row) => el("span.whole", {}, recordButtons(sides, row)) });
const recordButtons = ([old, now], row) => [recordButton("old", old.name, row.case), " · ", recordButton("new", now.name, row.case)];

function regressionCard(row, sides) {
  return el("article.card", {},
    el("h3", {}, badge(row.verdict), " ", row.case),
    el("ul", {}, row.told.map((line) => el("li", {}, line))),
    el("p.help", {}, row.rounds, ". Records: ", recordButtons(sides, row)),
    command(row.reproduce));
}

function verdictSections({ notes, cases }, sides) {
  const counts = VERDICTS.map((verdict) => [verdict, cases.filter((row) => row.verdict === verdict).length]).filter(([, count]) => count);
  let rows = view.narrow(cases, "suite", "Suite", (row) => row.suite, { all: "all", order: unique(cases.map((row) => row.suite)).sort() });
  rows = view.narrow(rows, "mode", "Mode", (row) => row.mode, { all: "all", order: MODES });
  rows = view.narrow(rows, "verdict", "Verdict", (row) => row.verdict, { all: "all", order: VERDICTS });
  const cards = rows.filter((row) => row.reproduce).map((row) => regressionCard(row, sides));
  const columns = [
    { title: "Verdict", value: (row) => row.verdict, rank: (row) => VERDICTS.indexOf(row.verdict), show: (row) => badge(row.verdict) },
    {
      title: "Case",
      wide: true,
      value: (row) => row.case,
      show: (row) => [row.case, el("div.small.muted.clamp", { title: row.remarks.join("\n") }, row.remarks.join("; "))],
    },
    ...allFigureColumns(rows),
    { title: "Rounds", hidden: true, value: (row) => row.rounds },
    { title: "Findings", hidden: true, value: (row) => row.told.join("\n") },
    recordsColumn(sides),
  ];
  return [
    el("p.summary", {}, joined(counts.map(([verdict, count]) => badge(verdict, `${count} ${verdict}`)), " ")),
    notes.length > 0 && el("p.help", {}, notes.join(" ")),
    cases.some((row) => row.verdict === "inconclusive") &&
      [el("p.help", {}, "A verdict on time takes several rounds. This measures until it has one:"),
        command(`sparse-compile compare ${sides.map(({ side }) => quoted(side)).join(" ")}`)],
    cards.length > 0 && el("section", {}, el("h2", {}, "Regressions, and why"), cards.slice(0, FIRST_CARDS),
      cards.length > FIRST_CARDS && el("details", {}, el("summary", {}, `${cards.length - FIRST_CARDS} more`), cards.slice(FIRST_CARDS))),
    el("section", {}, el("h2", {}, "All cases"), table("verdicts", columns, rows)),
  ];
}

async function unjudgedSections(sides) {
  const [olds, news] = await Promise.all(sides.map(async ({ name }) => (await load(`records-${name}`)).cases));
  const rows = Object.keys(news).filter((key) => Object.hasOwn(olds, key)).map((key) => {
    const [before, after] = [olds, news].map((side) => toReading(side[key].reading));
    const figures = FIGURES.map(([, , , name]) => before[name] && after[name] && [before[name], after[name], after[name] / before[name]]);
    return { case: key, figures, state: before.state === after.state ? after.state : `${before.state} → ${after.state}` };
  });
  if (!rows.length) return notice("These two have no case in common.");
  const columns = [
    { title: "Case", wide: true, value: (row) => row.case },
    { title: "State", value: (row) => row.state },
    ...allFigureColumns(rows),
    recordsColumn(sides),
  ];
  return [
    notice("A long history has too many pairs to judge them all, and this one was left out. Below are its plain medians; the command above gives the verdicts."),
    table("figures", columns, rows),
  ];
}

view.start(async () => {
  const pairs = await load("compare");
  const sides = chooseSides(pairs);
  if (!sides.length) return fill("verdicts", notice(paragraph("No machine has two commits or stacks to compare."), secondCommitHint()));
  const [old, now] = sides;
  const described = (title, side) => el("div.card", {}, el("h3", {}, title), facts(sideFacts(side)));
  fill("sides", el("div.panels", {}, described("Old", old), described("New", now)),
    storedCommand(sides));
  const isJudged = pairs.some(([a, b]) => a === old.name && b === now.name);
  fill("verdicts", isJudged ? verdictSections(await load(`compare-${old.name}-${now.name}`), sides) : await unjudgedSections(sides));
});
