// Which of a suite's cases a sweep draws, against what, and which of them share a line.
"use strict";

const TIED = "same";

const axesOf = (one) => [...one.dimensions, ...one.parameters];
const valueOf = (row, name) => axesOf(row.case).find(([axisName]) => axisName === name)?.[1] ?? "";
const isNumber = (text) => text !== "" && Number.isFinite(Number(text));
const fullest = (rows, read) => best([...groupBy(rows, read)], ([, members]) => members.filter((row) => row.time).length)[0];
const groupsAlong = (rows, names) => [...groupBy(rows, (row) => JSON.stringify(names.map((name) => valueOf(row, name)))).values()];
const valuesOf = (rows, name) => unique(rows.map((row) => valueOf(row, name)));
const without = (names, ...left) => names.filter((name) => !left.includes(name));
const most = (numbers) => extent([0, ...numbers])[1];

/**
 * The axes that go one to one with `x`, as a triangle's sparsity does with its block. Unrelated shapes do so too,
 * by chance, so most pairings must be seen in several cases. Not all: a run may have left a gap.
 */
function followers(rows, x, names) {
  const steps = groupsAlong(rows, [x]);
  const repeated = steps.filter((step) => groupsAlong(step, names).length > 1);
  if (steps.length < 2 || 2 * repeated.length <= steps.length) return [];
  const isPaired = (name) => valuesOf(rows, name).length === steps.length && steps.every((step) => valuesOf(step, name).length === 1);
  return without(names, x).filter(isPaired);
}

/** The most points of a line along a number. For a category, the most values that one chart has. */
function longestSweep(rows, x, { names, categories }) {
  const charts = groupsAlong(rows, without(categories, x));
  const linesOf = (chart) => (categories.includes(x) ? [chart] : groupsAlong(chart, without(names, x, ...followers(chart, x, names))));
  return most(charts.flatMap(linesOf).map((line) => valuesOf(line, x).length));
}

/** The rows with the values that the address gives for these axes, as far as there are any. */
function inAddress(all, names) {
  return names.reduce((kept, name) => {
    const asked = kept.filter((row) => valueOf(row, name) === view.get(`p.${name}`));
    return asked.length ? asked : kept;
  }, all);
}

/** The longest sweep among the categories in the address. Of equals, a number that spans more comes first. */
function usualAxis(all, axes) {
  const { names, categories } = axes;
  const rows = inAddress(all, categories);
  const narrowness = (name) => {
    const [low, high] = extent(valuesOf(rows, name).map(Number));
    return categories.includes(name) ? 1 : low > 0 ? low / high : 0;
  };
  const ofShape = categories.filter((name) => rows[0].case.dimensions.some(([other]) => other === name));
  const scored = [...without(names, ...categories), ...ofShape].map((name) => [name, longestSweep(rows, name, axes) - narrowness(name)]);
  return best(scored, ([, score]) => score)?.[0];
}

/** The category with the longest sweep of times, and of those the fullest. */
function usualCategory(rows, name, x, axes) {
  const groups = groupsAlong(rows, [name]);
  const lengths = groups.map((group) => longestSweep(group.filter((row) => row.time), x, axes));
  return fullest(groups.filter((_, number) => lengths[number] === most(lengths)).flat(), (row) => valueOf(row, name));
}

/** Of too many lines to tell apart, those are kept that have all the values of `x`. */
function usualNumber(all, name, x, { names, categories }, mostLines) {
  const rows = inAddress(all, without(names, x));
  const telling = without(names, x, ...categories, ...followers(rows, x, names));
  if (groupsAlong(rows, telling).length <= mostLines) return ALL;
  const hasAll = (value) => valuesOf(rows.filter((row) => valueOf(row, name) === value), x).length === valuesOf(rows, x).length;
  return valuesOf(rows, name).sort(collator.compare).find(hasAll);
}

/**
 * Narrows the rows by every axis but the swept one. `free` axes still tell lines apart, and `following` ones do not.
 * `mostLines` of one variant can be told apart.
 */
function chooseSlice(all, mostLines) {
  const names = unique(all.flatMap((row) => axesOf(row.case).map(([name]) => name)));
  const categories = names.filter((name) => !valuesOf(all, name).every(isNumber));
  const axes = { names, categories };
  const x = view.choose("x", "Against", names, { usual: usualAxis(all, axes) });
  let rows = all;
  const open = [];
  for (const name of without(names, x)) {
    const options = valuesOf(rows, name).sort(collator.compare);
    if (categories.includes(name)) {
      rows = view.narrow(rows, `p.${name}`, name, (row) => valueOf(row, name), { usual: usualCategory(rows, name, x, axes), order: options });
      continue;
    }
    const tied = rows.filter((row) => valueOf(row, name) === valueOf(row, x));
    const choices = valuesOf(tied, x).length > 1 ? [[TIED, `= ${x}`], ...options] : options;
    const value = view.choose(`p.${name}`, name, choices, { all: "any", usual: usualNumber(rows, name, x, axes, mostLines) });
    if (value === ALL) open.push(name);
    else rows = value === TIED ? tied : rows.filter((row) => valueOf(row, name) === value);
  }
  const alike = groupsAlong(all, without(categories, x)).find((group) => group.includes(rows[0]));
  const following = followers(alike, x, names).filter((name) => open.includes(name));
  const free = without(open, ...following).filter((name) => valuesOf(rows, name).length > 1);
  return { rows, x, free, following, isNumeric: !categories.includes(x) };
}
