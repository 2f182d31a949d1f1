// A name's graphs, with its releases marked.

import { draw } from "./charts.js";
import { arrange, card, empty, fill, h, tile } from "./dom.js";
import { count, duration, errorsOf } from "./format.js";
import { comparison, readReleases } from "./releases.js";

const STAGES = ["ingress", "queue", "decode", "model", "encode", "stream"];
const ERROR_COLORS = ["--red", "--violet", "--amber", "--teal"];

// Each takes the summary, and a function that makes a series from a point's value.
const CHARTS = {
  "Requests a second, by status": (summary, of) => {
    const statuses = Object.keys(summary.statuses).reverse();
    const failed = statuses.filter((each) => each >= 400).reverse();
    const errors = failed.filter((each) => each >= 500);
    const tint = (status) => {
      if (status < 400) return "--soft";
      return status < 500 ? "--muted" : ERROR_COLORS[errors.indexOf(status) % ERROR_COLORS.length];
    };
    const rate = (status) => (p) =>
      p.requests && (p.requestsPerSecond * (p.statuses[status] ?? 0)) / p.requests;
    return statuses.map((each) => ({ ...of(each, rate(each)), bars: true, color: tint(each) }));
  },
  "Latency, ms": (_, of) => [
    { ...of("Median", (p) => p.medianMs), isLogarithmic: true },
    of("p90", (p) => p.p90Ms),
    of("p99", (p) => p.p99Ms),
  ],
  "Mean time by stage, ms": (_, of) =>
    STAGES.map((stage, i) => ({
      ...of(stage, (p) => p.stageMs[stage]),
      bars: true,
      color: ["--muted", "--amber", "--teal", "--accent", "--violet", "--soft"][i],
    })),
  "Queue and batch size": (_, of) => [
    of("Longest queue", (p) => p.queueDepth),
    of("Batch size", (p) => p.batchSize),
  ],
  "Replicas and workers": (_, of) => [
    { ...of("Running", (p) => p.replicas), steps: true },
    { ...of("Wanted", (p) => p.wantedReplicas), steps: true, dash: "dot", color: "--amber" },
    { ...of("Workers", (p) => p.workers), steps: true, dash: "dash", color: "--teal" },
    { ...of("Restarts", (p) => p.workerRestarts || null), bars: true, color: "--red" },
    { ...of("Failed", (p) => (p.state === "failed" ? 0 : null)), color: "--red" },
  ],
  "Memory, MB": (_, of) => [
    of("Memory", (p) => p.memoryMb),
    of("GPU memory", (p) => p.gpuMemoryMb),
  ],
  "GPU use, %": (_, of) => [of("Busy", (p) => p.gpuPercent)],
};

export function graphs(place) {
  const [tiles, grid, canary] = [h("div.tiles"), h("div.charts"), h("div")];
  const cards = Object.keys(CHARTS).map((title) =>
    card(title, h("div.chart", { role: "img", "aria-label": title })),
  );
  const nothing = card("No figures yet", empty("Nothing has happened here in this window."));

  async function refresh(entry, caller, show) {
    const { figures, record } = await readReleases(place);
    const { summary, start, stepS, now } = figures;
    fill(canary, record?.canary && comparison(place, record, figures, caller));
    fill(
      tiles,
      tile("Requests", count(summary.requests)),
      tile("Errors", errorsOf(summary), summary.errors ? "bad" : ""),
      tile("Median", duration(summary.medianMs)),
      tile("p99", duration(summary.p99Ms)),
    );
    const times = Array.from({ length: (now - start) / stepS + 1 }, (_, i) => start + i * stepS);
    const points = new Map(figures.points.map((each) => [each.at, each]));
    const of = (name, read) => ({
      name,
      y: times.map((at) => (points.has(at) ? read(points.get(at)) : null) ?? null),
    });
    const marks = (record?.revisions ?? [])
      .filter((each) => each.createdAt >= start)
      .map((each) => ({ at: each.createdAt, text: `rev ${Number(each.number)}` }));
    const hasValues = ({ y }) => y.some((value) => value != null);
    const drawn = Object.values(CHARTS)
      .map((make, i) => ({ card: cards[i], series: make(summary, of).filter(hasValues) }))
      .filter(({ series }) => series.length);
    arrange(grid, drawn.length ? drawn.map((each) => each.card) : [nothing]);
    show(); // A chart needs its width.
    for (const { card, series } of drawn) draw(card.lastChild, { times, series, stepS, marks });
  }

  return { element: h("div.stack", null, canary, tiles, grid), refresh };
}
