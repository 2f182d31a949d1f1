// Draws time series with Plotly. It reads markup in labels, so it gets only the console's own words.

import { fill, h } from "./dom.js";

const SCRIPT = new URL("plotly.min.js", import.meta.url);
const PALETTE = ["--accent", "--teal", "--amber", "--violet", "--muted", "--red"];
let loaded;

// The script is large, so a page shows its figures without waiting for it.
function library() {
  loaded ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loaded = null;
      reject(new Error("The chart library did not load."));
    };
    document.head.append(
      h("script", { src: SCRIPT, onload: () => resolve(window.Plotly), onerror }),
    );
  });
  return loaded;
}

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// A series has a `name` and `y`, and may have a `color`, `bars`, `dash`, `steps` or `isLogarithmic`.
// A mark has `at` and `text`. A `small` chart has no axes.
export async function draw(element, { times, series, stepS, marks = [], small = false }) {
  let Plotly;
  try {
    Plotly = await library();
  } catch (error) {
    return fill(element, small ? "" : h("p.empty", null, error.message));
  }
  await new Promise((resolve) => setTimeout(resolve)); // Input is handled between two charts.
  const drawn = JSON.stringify([times, series, marks, element.clientWidth, color("--text")]);
  if (!element.isConnected || !element.clientWidth || element.drawn === drawn) return;
  element.drawn = drawn;
  element.querySelector(".empty")?.remove();
  const x = times.map((each) => new Date(each * 1000));
  const range = [times[0] - stepS / 2, times.at(-1) + stepS / 2].map((at) => new Date(at * 1000));
  const traces = series.map((each, i) => trace(x, each, color(each.color ?? PALETTE[i]), stepS));
  const options = { displayModeBar: false, staticPlot: small };
  const size = { width: element.clientWidth, height: element.clientHeight };
  await Plotly.react(element, traces, { ...layout(range, marks, small, series), ...size }, options);
}

export function erase(within) {
  for (const each of within.querySelectorAll(".js-plotly-plot")) window.Plotly.purge(each);
}

function trace(x, { name, y, bars, dash, steps }, tint, stepS) {
  const common = { name, x, y, hovertemplate: "%{y:,.3~r}" };
  if (bars)
    return {
      ...common,
      type: "bar",
      width: stepS * 1000,
      marker: { color: tint, line: { width: 0 } },
    };
  // A point with no neighbour would draw no line.
  const size = y.map((_, i) => (y[i - 1] == null && y[i + 1] == null ? 5 : 0));
  const line = { color: tint, width: 1.75, dash, shape: steps ? "hv" : "linear" };
  const marker = { size, color: tint, opacity: 1, line: { width: 0 } };
  return { ...common, type: "scatter", mode: "lines+markers", line, marker };
}

function layout(range, marks, small, series) {
  // On a linear axis, one slow request would flatten all else.
  const scale = series.some((each) => each.isLogarithmic)
    ? { type: "log", dtick: "D2", tickformat: "~r" }
    : { nticks: 5 };
  const axis = { visible: !small, fixedrange: true, gridcolor: color("--line"), zeroline: false };
  const onTop = ({ at }) => ({ x: new Date(at * 1000), y: 1, yref: "paper" });
  const line = { color: color("--muted"), width: 1, dash: "dot" };
  return {
    margin: small
      ? { l: 0, r: 0, t: 1, b: 0 }
      : { l: 44, r: 12, t: 18, b: series.length > 3 ? 70 : 52 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: color("--muted") },
    barmode: "stack",
    hovermode: "x unified",
    hoverlabel: { bgcolor: color("--card"), font: { color: color("--text") } },
    showlegend: !small,
    legend: {
      orientation: "h",
      traceorder: "normal",
      x: 0,
      y: 0,
      yref: "container",
      yanchor: "bottom",
    },
    uirevision: "kept",
    xaxis: {
      ...axis,
      type: "date",
      range,
      showgrid: false,
      tickformat: "%H:%M",
      hoverformat: "%b %d, %H:%M:%S",
    },
    yaxis: { ...axis, rangemode: "tozero", ...scale },
    shapes: marks
      .map(onTop)
      .map(({ x }) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line })),
    annotations: marks.map((each) => ({
      ...onTop(each),
      text: each.text,
      showarrow: false,
      yanchor: "bottom",
    })),
  };
}
