// Every model and endpoint, the unhealthy first. Only one page of rows is drawn.

import { draw, erase } from "./charts.js";
import { arrange, badge, card, empty, fill, h, loading, table, tile } from "./dom.js";
import { count, duration, number, share, sum, time } from "./format.js";
import { healthOf, windowPicker } from "./health.js";
import { link } from "./places.js";

const PAGE = 20;
const COLUMNS = ["Name", "State", "Requests", "Req/s", "Errors", "Median", "p99", "Replicas"];

export function overview() {
  const [tiles, pager, unknown, none] = ["div.tiles", "div.pager", "div", "div"].map((t) => h(t));
  const chart = h("div.chart", { role: "img", "aria-label": "Requests to all models" });
  const body = h("tbody");
  const head = h(
    "thead",
    null,
    h(
      "tr",
      null,
      COLUMNS.map((e) => h("th", { scope: "col" }, e)),
    ),
  );
  const search = h("input", {
    type: "search",
    placeholder: "Filter by name",
    "aria-label": "Filter by name",
    oninput: () => showRows(0),
  });
  const content = h(
    "div.stack",
    null,
    tiles,
    h(
      "section.card",
      null,
      h("div.heading", null, h("h2", null, "Models and endpoints"), search),
      h("table.names", null, head, body),
      none,
      pager,
    ),
    card("Requests a second, to all models", chart),
    unknown,
  );
  const holder = h("div", null, loading());
  const title = h("div.heading", null, h("h1", null, "Overview"), windowPicker());
  let [figures, page, rows] = [null, 0, new Map()];

  function showRows(wanted) {
    const text = search.value.trim().toLowerCase();
    const entries = figures.names
      .filter((each) => each.name.toLowerCase().includes(text))
      .map((each) => ({ ...each, health: healthOf(each) }))
      .sort((a, b) => a.health.rank - b.health.rank || a.name.localeCompare(b.name));
    const pages = Math.ceil(entries.length / PAGE);
    page = Math.max(Math.min(wanted, pages - 1), 0);
    const shown = entries.slice(page * PAGE, (page + 1) * PAGE);
    const earlier = rows;
    rows = new Map(shown.map((e) => [keyOf(e), earlier.get(keyOf(e)) ?? emptyRow()]));
    for (const [key, row] of earlier) if (!rows.has(key)) erase(row);
    arrange(body, [...rows.values()]);
    for (const entry of shown) fillRow(rows.get(keyOf(entry)), entry, figures);
    fill(none, !entries.length && empty("No name matches."));
    const turn = (label, to) => {
      // A button that is really disabled would lose the focus.
      const isOff = String(to < 0 || to >= pages);
      return h("button", { "aria-disabled": isOff, onclick: () => showRows(to) }, label);
    };
    const place = h("span", null, `Page ${page + 1} of ${pages}`);
    fill(pager, pages > 1 && [turn("Previous", page - 1), place, turn("Next", page + 1)]);
  }

  function refresh(found) {
    figures = found;
    fill(unknown, unknownNames(found.unknownNames));
    if (!found.names.length) return arrange(holder, [nothingYet(found.caller), unknown]);
    content.append(...(unknown.parentNode === content ? [] : [unknown]));
    arrange(holder, [content]);
    const models = found.names.filter((each) => each.kind === "model");
    fill(tiles, summary(found.names, models));
    showRows(page);
    const total = (key) => found.names[0][key].map((_, i) => sum(models.map((e) => e[key][i])));
    draw(chart, traffic({ requests: total("requests"), errors: total("errors") }, found));
  }

  return { title: "Overview", element: h("div.stack", null, title, holder), refresh };
}

const keyOf = (entry) => `${entry.kind} ${entry.name}`;

function emptyRow() {
  const row = h(
    "tr",
    null,
    COLUMNS.map(() => h("td")),
  );
  row.cells[2].append(h("div.spark", { "aria-hidden": "true" }));
  return row;
}

function fillRow(row, entry, figures) {
  const { health, lastMinute } = entry;
  const about = entry.kind === "endpoint" ? "endpoint" : entry.contract;
  const revision = entry.revision && `revision ${entry.revision}`;
  const cells = {
    0: [
      h("a", { href: link(entry), "aria-label": `${entry.name}, ${entry.kind}` }, entry.name),
      h("span.aside", null, [about, revision].filter(Boolean).join(" · ")),
      health.reason && h("p.reason", { title: health.reason }, health.reason),
    ],
    1: badge(health.word, health.tone),
    3: number(lastMinute.requestsPerSecond),
    4: h(
      lastMinute.errors ? "strong.bad" : "span",
      null,
      share(lastMinute.errors, lastMinute.requests),
    ),
    5: duration(lastMinute.medianMs),
    6: duration(lastMinute.p99Ms),
    7: entry.kind === "model" ? `${entry.replicas} of ${entry.wantedReplicas}` : "–",
  };
  for (const [column, content] of Object.entries(cells)) fill(row.cells[column], content);
  const spark = row.querySelector(".spark");
  if (spark.drawn || entry.requests.some(Boolean)) {
    draw(spark, { ...traffic(entry, figures), small: true });
  }
}

function traffic({ requests, errors }, { start, stepS, now }) {
  const times = requests.map((_, i) => start + i * stepS);
  // The last step has not ended.
  const rate = (value, i) => value / Math.max(Math.min(stepS, now - times[i]), 1);
  const series = [
    { name: "Errors", y: errors.map(rate), color: "--red", bars: true },
    {
      name: "Others",
      y: requests.map((all, i) => rate(all - errors[i], i)),
      color: "--soft",
      bars: true,
    },
  ];
  return { times, series, stepS };
}

function summary(entries, models) {
  const unwell = entries.filter((each) => healthOf(each).needsAttention).length;
  const total = (key) => sum(models.map((each) => each.lastMinute[key]));
  const serving = models.filter((each) => ["ready", "idle"].includes(each.status)).length;
  return [
    tile("Need attention", count(unwell), unwell ? "bad" : "good"),
    tile("Models that can serve", `${count(serving)} of ${count(models.length)}`),
    tile("Requests a second, last minute", number(total("requestsPerSecond"))),
    tile("Errors, last minute", count(total("errors")), total("errors") ? "bad" : ""),
  ];
}

function unknownNames(names) {
  if (!names.length) return null;
  const row = (e) => [e.name, count(e.requests), time(e.lastAt), e.lastKey, e.lastAddress];
  const headings = ["Name", "Requests", "Last asked", "Key", "From"];
  return card(
    "Unknown names that callers asked for",
    table("Unknown names", headings, names.slice(0, PAGE).map(row)),
    names.length > PAGE && empty(`rehost status --json has ${names.length - PAGE} more.`),
  );
}

function nothingYet(caller) {
  return card(
    caller.key ? `No model for the key ${caller.key}` : "No model yet",
    empty("Add one to the Serve config, or run ", h("code", null, "rehost deploy"), "."),
  );
}
