// What all charts share. Plotly is large, so only a page that draws loads it.
"use strict";

const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "star", "hexagon", "bowtie", "triangle-down"];
const COLOURS = 8;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads some HTML in any text, links included. */
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const hoverLines = (...lines) => present(lines).map((line) => plain(line.length > 70 ? `${line.slice(0, 69)}…` : line)).join("<br>");

/** The look of line `number`. Its marker tells it from the others too. */
function lineStyle(number) {
  const color = colour(`series-${number % COLOURS}`);
  const symbol = SYMBOLS[(number + Math.floor(number / COLOURS)) % SYMBOLS.length];
  return { type: "scatter", mode: "lines+markers", hoverinfo: "text", line: { color, width: 1.75 }, marker: { color, symbol, size: 8 } };
}

function extent(values) {
  const known = values.filter((value) => value != null);
  return [known.reduce((a, b) => Math.min(a, b), Infinity), known.reduce((a, b) => Math.max(a, b), -Infinity)];
}

function axis(title, settings) {
  const lines = { gridcolor: colour("grid"), linecolor: colour("rule"), zeroline: false, automargin: true };
  return { title: { text: plain(title), standoff: 6 }, ...lines, ...settings };
}

/** Plotly's own ticks crowd a logarithmic axis. */
function logAxis(title, values) {
  const [low, high] = extent(values.filter((value) => value > 0)).map((end, side) => Math.log10(end) + (side ? 0.15 : -0.15));
  const steps = high - low > 3 ? [1] : high - low > 0.8 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const decades = Array.from({ length: Math.ceil(high) - Math.floor(low) + 1 }, (_, number) => Math.floor(low) + number);
  const tickvals = decades.flatMap((decade) => steps.map((step) => Number(`${step}e${decade}`)));
  return axis(title, { type: "log", range: [low, high], tickvals, ticktext: tickvals.map(String) });
}

/** Whether the values span too much for a linear axis. */
function isWide(values) {
  const [low, high] = extent(values);
  return low > 0 && high / low > 20;
}

/** A figure, and the call that draws it once it is on the page. A point's `customdata` goes to `onPoint`. */
function chart(name, title, traces, layout, onPoint) {
  const area = el("div.chart", { "data-chart": name, role: "group", "aria-label": `${title}. The table below has the figures.` });
  async function draw() {
    await loadScript("plotly.min.js");
    const theme = {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: colour("text"), family: getComputedStyle(document.body).fontFamily, size: 12 },
      hoverlabel: { align: "left", bgcolor: colour("panel"), font: { color: colour("text") } },
      hovermode: "closest",
      modebar: { bgcolor: "transparent", color: colour("muted"), activecolor: colour("text") },
      margin: { l: 56, r: 16, t: 24, b: 40 },
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
    };
    const tools = { displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]], responsive: true };
    await Plotly.newPlot(area, traces, { ...theme, ...layout }, tools);
    area.on("plotly_click", ({ points: [point] }) => point.customdata && onPoint(...point.customdata));
  }
  return { node: el("figure", {}, el("figcaption", {}, title), area), draw };
}

/** Replaces what `id` holds, and draws the charts among it. */
async function fillWithCharts(id, content, charts) {
  for (const old of byId(id).querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  fill(id, content);
  for (const one of charts) await one.draw();
}
