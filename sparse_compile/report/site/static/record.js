// The dialog, and the record that a point opens in it.
"use strict";

function openDialog(title, ...content) {
  const dialog = byId("dialog");
  const close = el("button", { type: "button", onclick: () => dialog.close() }, "Close");
  dialog.replaceChildren(el("div.sheet", {}, el("div.bar", {}, el("h2", { id: "dialog-title" }, title), close), content));
  dialog.onclick = (event) => event.target === dialog && dialog.close();
  dialog.onclose = () => dialog.open || view.note({ record: null, case: null });
  dialog.open ? close.focus() : dialog.showModal();
}

const facts = (pairs) =>
  el("dl", {}, pairs.filter(([, value]) => present([value]).length).map(([term, value]) => [el("dt", {}, term), el("dd", {}, value)]));

function sideFacts(snapshot, driver) {
  const branch = !snapshot.onBranch && "; not on the branch";
  return [
    ["Commit", [commitLink(snapshot.commit), " ", commitSubject(snapshot.commit), " ", muted(day(snapshot.date), branch)]],
    ["Machine", [machineTitle(snapshot.machine), driver && `, driver ${driver}`]],
    ["Stack", stackTitle(catalog.stack.get(snapshot.stack))],
  ];
}

function compilerFacts(compiled) {
  if (!compiled) return [];
  const list = (lines) => lines.length > 0 && el("ul", {}, lines.map((line) => el("li", {}, line)));
  return [
    ["Compiler", `${compiled.backend}; ${counted(compiled.graph_breaks, "graph break")}, ${counted(compiled.recompiles, "recompile")}`],
    ["Graph breaks", list(compiled.breaks.map((at) => `${at.file}:${at.line}, ${at.code}: ${at.reason}`))],
    ["Recompiles", list(compiled.recompile_reasons)],
    ["CUDA graphs skipped", list(compiled.cudagraph_skips)],
  ];
}

function kernelTable(record, names) {
  const columns = [
    secondsColumn("Time", ([, , time]) => time),
    { title: "Launches", unit: "count", value: ([, launches]) => launches },
    { title: "Kernel", wide: true, value: ([name]) => names[name], show: ([name]) => el("code", {}, names[name]) },
  ];
  const more = record.moreKernels > 0 && el("p.help", {}, `The stored record has ${record.moreKernels} shorter ones.`);
  return [el("h3", {}, "Kernels in a step"), table("kernels", columns, record.kernels), more];
}

async function openRecord(name, key) {
  const snapshot = catalog.snapshot.get(name);
  const file = snapshot && (await load(`records-${name}`));
  if (!file || !Object.hasOwn(file.cases, key)) {
    byId("notices").append(notice(`The address asks for a record of ${key} that is not here.`));
    return;
  }
  const record = file.cases[key];
  const reading = toReading(record.reading);
  const baseline = catalog.case.get(key)?.baseline ?? "the baseline";
  const error = record.error == null ? "not finite" : record.error.toExponential(1);
  view.note({ record: name, case: key });
  openDialog(
    key,
    paragraph(stateColumn.show(reading), " ", reading.reason),
    facts([
      ["Time", reading.time && [seconds(reading.time), muted(` (middle half ${reading.quartiles.map(seconds).join(" to ")})`)]],
      ["Speed-up", reading.speedup && `${ratio(reading.speedup)} over ${baseline}`],
      ["Host time", seconds(reading.hostTime)],
      ["Peak memory", size(reading.memory)],
      ["Compile time", seconds(reading.compileTime)],
      ["Error", record.tolerance != null && [error, muted(` (tolerance ${record.tolerance.toExponential(1)})`)]],
      ...compilerFacts(record.compilation),
      ["Notes", record.notes.join("; ")],
      ...sideFacts(snapshot, record.driver),
      ["Imported", Object.entries(record.versions).map((pair) => pair.join(" ")).join(", ")],
      ["Measured", `${counted(record.rounds, "round")} in run ${record.run}`],
    ]),
    el("h3", {}, "Reproduce"),
    command(record.reproduce),
    record.traceback && [el("h3", {}, "Traceback"), el("pre", {}, record.traceback)],
    record.kernels?.length > 0 && kernelTable(record, file.kernels),
  );
}

async function showRecordInAddress() {
  if (view.get("record")) await openRecord(view.get("record"), view.get("case"));
  else if (byId("dialog").open) byId("dialog").close();
}

const recordButton = (label, snapshot, key) => action(label, () => openRecord(snapshot, key), { "aria-haspopup": "dialog" });
