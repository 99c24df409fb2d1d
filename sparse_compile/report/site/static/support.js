"use strict";

const STATUSES = ["wrong", "failed", "unsupported", "slower", "ok"];

const statusText = (cell) => (cell.status === "slower" ? `slower than ${cell.case.baseline}` : cell.status);

async function openCell(cell) {
  const host = (await loadCurrent()).find((one) => one.machine === cell.machine && one.stack === cell.stack);
  const members = new Set(cell.cases.map((number) => catalog.cases[number]));
  const columns = [
    { title: "Case", value: (row) => row.case.key, show: (row) => recordButton(caseParts(row.case).slice(0, -2).join(", "), row.snapshot, row.case.key) },
    stateColumn,
    secondsColumn("Time", (row) => row.time),
    ratioColumn("Speed-up", (row) => row.speedup),
    { title: "Reason", wide: true, value: (row) => row.reason },
  ];
  openDialog(
    `${cell.case.suite}: ${cell.case.variant}, ${cell.case.mode}`,
    paragraph(badge(cell.status, statusText(cell)), ` on ${machineTitle(cell.machine)}; ${stackTitle(catalog.stack.get(cell.stack))}`),
    table("cases", columns, host.rows.filter((row) => members.has(row.case))),
  );
}

function stackColumn(stack, shared, reasons) {
  const own = stackParts(stack).filter((part) => !shared.includes(part));
  const parts = own.length ? own : ["Status"];
  const cell = (row) => row.cells.find((one) => one.stack === stack.name);
  return {
    title: stackTitle(stack),
    heading: parts.map((part) => el("div.version", {}, part.split(" ").map((word) => el("span", {}, word)))),
    rank: (row) => cell(row) && STATUSES.indexOf(cell(row).status),
    value: (row) => cell(row) && present([statusText(cell(row)), ratio(cell(row).speedup), cell(row).reasons]).join("; "),
    show: (row) => {
      const one = cell(row);
      if (!one) return el("span.muted", { title: "not measured" }, "·");
      const title = [statusText(one), ...one.reasons].join("\n");
      return el("button.cell", { type: "button", title, "aria-haspopup": "dialog", onclick: () => openCell(one) },
        badge(one.status),
        el("sup", {}, one.reasons.map((reason) => reasons.indexOf(reason) + 1).join(",")),
        el("span.small.muted", {}, one.isUnrated ? "unrated" : ratio(one.speedup)));
    },
  };
}

/** A mode that runs nothing on a machine, for one reason, needs a sentence rather than a row for each variant. */
function withoutDeadModes(all) {
  const isDead = (cells) => cells.length > 1 && cells.every((cell) => cell.status === "unsupported" && `${cell.reasons}` === `${cells[0].reasons}`);
  const dead = [...groupBy(all, (cell) => cell.case.mode).values()].filter((cells) => cells.length < all.length && isDead(cells));
  const folded = new Set(dead.flat());
  const cells = all.filter((cell) => !folded.has(cell));
  return cells.length ? [cells, dead.map(([cell]) => `All of ${cell.case.mode} is ${cell.reasons}.`)] : [all, []];
}

function matrix(machine, all) {
  const [cells, sentences] = withoutDeadModes(all);
  const stacks = catalog.stacks.filter(({ name }) => cells.some((cell) => cell.stack === name));
  const shared = stackParts(stacks[0]).filter((part) => stacks.every((stack) => stackParts(stack).includes(part)));
  const rows = [...groupBy(cells, ({ case: one }) => JSON.stringify([one.suite, one.variant, one.mode])).values()]
    .map((members) => ({ case: members[0].case, cells: members }));
  rows.sort((a, b) => byVariant(a.case, b.case));
  const reasons = unique(rows.flatMap((row) => row.cells.flatMap((cell) => cell.reasons)));
  const columns = [
    { title: "Variant", value: (row) => row.case.variant, show: (row) => el("span.whole", {}, variantTitle(row.case)) },
    { title: "Mode", value: (row) => row.case.mode, show: (row) => el("span.whole", {}, row.case.mode) },
    ...stacks.map((stack) => stackColumn(stack, shared, reasons)),
  ];
  return el(`section.matrix${stacks.length * 180 + 300 > innerWidth ? ".crowded" : ""}`, {},
    el("h2", {}, machineTitle(machine)),
    el("p.help", {}, joined([shared.join(", "), sentences], ". ")),
    table(`support-${machine}`, columns, rows, { repeats: 1, under: { title: "Suite", value: (row) => row.case.suite } }),
    el("ol.reasons", {}, reasons.map((reason) => el("li", {}, reason))));
}

view.start(async () => {
  let cells = (await load("support")).map((cell) => ({ ...cell, case: catalog.cases[cell.cases[0]] }));
  const machine = view.choose("machine", "Machine", machineOptions(cells.map((cell) => cell.machine)), { all: "all" });
  cells = cells.filter((cell) => [ALL, cell.machine].includes(machine));
  cells = view.narrow(cells, "suite", "Suite", (cell) => cell.case.suite, { all: "all", order: unique(catalog.cases.map((one) => one.suite)) });
  cells = view.narrow(cells, "variant", "Variant", (cell) => cell.case.variant, { all: "all" });
  cells = view.narrow(cells, "mode", "Mode", (cell) => cell.case.mode, { all: "all", order: MODES });
  const machines = groupBy(cells, (cell) => cell.machine);
  fill("matrices", machineOptions([...machines.keys()]).map(([name]) => matrix(name, machines.get(name))));
});
