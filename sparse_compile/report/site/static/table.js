// Tables that sort and download. A column is {title, value, show, unit, group}: `value` is what is sorted and
// downloaded, `show` what is read. A column with a `unit` is numeric, and a `hidden` one is only downloaded.
// An `optional` one is shown only if some row has a value.
"use strict";

const FIRST_ROWS = 100;

const figureColumn = (title, value, format, unit) => ({ title, value, unit, show: (row) => format(value(row)) });
const secondsColumn = (title, value) => figureColumn(title, value, seconds, "s");
const sizeColumn = (title, value) => figureColumn(title, value, size, "bytes");
const ratioColumn = (title, value) => figureColumn(title, value, ratio, "ratio");
const optional = (column) => ({ ...column, optional: true });
const stateColumn = {
  title: "State",
  value: (row) => row.state,
  show: (row) => badge(row.state, row.state + (row.known ? " (known)" : "")),
};

function csvField(value) {
  if (typeof value !== "string") return value ?? "";
  const inert = /^[=+\-@\t\r]/.test(value) ? `'${value}` : value; // a spreadsheet would run it as a formula
  return `"${inert.replaceAll('"', '""')}"`;
}

function download(name, columns, rows) {
  const heading = ({ group, title, unit }) => present([group, title, unit && `(${unit})`]).join(" ");
  const kept = columns.filter((column) => column.value);
  const lines = [kept.map(heading), ...rows.map((row) => kept.map((column) => column.value(row)))];
  // Without the byte order mark, Excel misreads µ and →.
  const file = new Blob(["\ufeff", ...lines.map((line) => `${line.map(csvField).join(",")}\r\n`)], { type: "text/csv" });
  el("a", { href: URL.createObjectURL(file), download: `${name}.csv` }).click();
}

function sorted(rows, column, direction) {
  const read = column.rank ?? column.value;
  const keyed = rows.map((row) => [read(row), row]);
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  keyed.sort(([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : direction * compare(a, b)));
  return keyed.map(([, row]) => row);
}

/**
 * `name` is the table's in the address and as a file. `repeats` counts the leading columns that fade when they recur,
 * and `under` is a column that heads its rows instead of standing beside them.
 */
function table(name, columns, given, { first = FIRST_ROWS, repeats = 0, under } = {}) {
  const [frame, key] = [el("div.table", { id: `table-${name}` }), `sort.${name}`];
  const isEmpty = (column) => column.optional && !given.some(column.value);
  const shown = columns.filter((column) => !column.hidden && !isEmpty(column));
  const label = (column) => present([column.group, column.title]).join(" ");
  const startsGroup = (column) => column.group !== shown[shown.indexOf(column) - 1]?.group;
  const classes = (column) =>
    `${column.unit ? ".number" : ""}${column.wide ? ".wide" : ""}${column.group && startsGroup(column) ? ".edge" : ""}`;

  function heading(column, number, direction) {
    if (!column.value) return el(`th${classes(column)}`, { scope: "col" }, column.title);
    const id = `sort-${name}-${number}`;
    const onclick = () => {
      view.note({ [key]: direction < 0 ? null : (direction ? "-" : "") + label(column) });
      draw();
      byId(id).focus();
    };
    const order = { 1: "ascending", "-1": "descending" }[direction];
    const button = el("button", { type: "button", id, onclick }, column.heading ?? column.title);
    return el(`th${classes(column)}`, { scope: "col", "aria-sort": order }, button);
  }

  function groupHeadings() {
    const runs = [...groupBy(shown, (column) => column.group)];
    return el("tr.groups", {}, runs.map(([group, { length }]) => el(group ? "th.edge" : "td", { colspan: length }, group)));
  }

  function line(row, previous) {
    const read = (column) => (column.show ?? column.value)(row);
    let isSame = previous != null && under?.value(row) === under?.value(previous);
    const head = under && !isSame && el("tr.head", {}, el("th", { colspan: shown.length }, read(under)));
    return [head, el("tr", {}, shown.map((column, number) => {
      isSame &&= number < repeats && column.value(row) === column.value(previous);
      return el(`td${classes(column)}${isSame ? ".again" : ""}`, {}, read(column));
    }))];
  }

  function draw() {
    const direction = (column) => ({ [label(column)]: 1, [`-${label(column)}`]: -1 })[view.get(key)] ?? 0;
    const by = shown.find((column) => column.value && direction(column));
    const rows = by ? sorted(given, by, direction(by)) : given;
    const head = el("thead", {}, shown.some((column) => column.group) && groupHeadings(),
      el("tr", {}, shown.map((column, number) => heading(column, number, direction(column)))));
    const body = el("tbody", {}, rows.slice(0, first).map((row, number) => line(row, rows[number - 1])));
    const showMore = () => {
      first = Math.max(first * 5, FIRST_ROWS);
      draw();
      frame.querySelector(".tools button").focus({ preventScroll: true });
    };
    frame.replaceChildren(
      el("div.scroll", { tabindex: 0, role: "region", "aria-label": name }, el("table", {}, head, body)),
      el("div.tools", {},
        rows.length > first && [muted(`${first} of ${rows.length} rows`), action("Show more", showMore)],
        action("Download CSV", () => download(name, present([under, columns]), rows))),
    );
  }

  draw();
  return frame;
}
