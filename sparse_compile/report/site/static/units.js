// Figures for people, as report/units.py writes them.
"use strict";

const SCALES = {
  seconds: [[1e-6, "µs"], [1e-3, "ms"], [1, "s"]],
  size: [[2 ** 10, "KiB"], [2 ** 20, "MiB"], [2 ** 30, "GiB"]],
};

const scaleFor = (kind, value) => SCALES[kind].find(([unit]) => value / unit < 999.5) ?? SCALES[kind].at(-1);

function digits(value) {
  if (value == null) return "";
  const rounded = Number(value.toPrecision(3));
  return rounded.toFixed(rounded ? Math.max(0, 2 - Math.floor(Math.log10(Math.abs(rounded)))) : 0);
}

function scaled(kind, value) {
  if (value == null) return "";
  const [unit, name] = scaleFor(kind, value);
  return `${digits(value / unit)} ${name}`;
}

const seconds = (value) => scaled("seconds", value);
const size = (value) => scaled("size", value);
const ratio = (value) => (value == null ? "" : `${value.toFixed(2)}x`);
const percent = (value) => (value == null ? "" : `${Math.round(100 * value)}%`);
const change = (value) => (value < 3 ? `${value < 1 ? "" : "+"}${(100 * (value - 1)).toFixed(1)}%` : `${digits(value)}x`);
const day = (unixSeconds) => new Date(1000 * unixSeconds).toISOString().slice(0, 10);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function median(values) {
  const sorted = [...values].sort((a, b) => a - b);
  return sorted.length ? (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2 : null;
}
