// A name's latest errors, slow requests and refusals. An endpoint shows its models' too.

import { control } from "./api.js";
import { arrange, badge, card, empty, facts, h } from "./dom.js";
import { count, duration, time } from "./format.js";
import { link } from "./places.js";

const SHOWN = 10;
const LISTS = [
  ["Errors", (e) => e.status >= 500, "No request has failed in the last 24 hours."],
  ["Slow requests", (e) => e.status < 400, "None took over a second and ten times the median."],
  ["Refused or abandoned", (e) => e.status >= 400 && e.status < 500, "None in the last 24 hours."],
];

export function requests(place) {
  const lists = LISTS.map(() => h("div"));
  const blanks = LISTS.map(([, , text]) => empty(text));
  const limits = LISTS.map(() => SHOWN);
  const mores = LISTS.map((_, i) => h("button", { onclick: () => showAll(i) }, "Show all"));
  let [events, rows] = [[], new Map()]; // A row is kept, so that an open one stays open.

  function showAll(list) {
    limits[list] = Infinity;
    show();
  }

  function show() {
    // A row that is being read stays, also after a flood has pushed it out.
    const open = [...rows.values()].filter((each) => each.open);
    rows = new Map([
      ...open.map((each) => [each.event.number, each]),
      ...events.map((each) => [each.number, rows.get(each.number) ?? row(each)]),
    ]);
    const all = [...rows.values()].sort((a, b) => b.event.time - a.event.time);
    LISTS.forEach(([, belongs], i) => {
      const own = all.filter((each) => belongs(each.event));
      const shown = own.filter((each, n) => n < limits[i] || each.open);
      const more = shown.length < own.length ? [mores[i]] : [];
      arrange(lists[i], own.length ? [...shown, ...more] : [blanks[i]]);
    });
  }

  async function refresh(entry) {
    const members = (entry.models ?? []).map((name) => ({ kind: "model", name }));
    const read = async (of) => (await control(of, "requests")).requests.map((e) => ({ ...e, of }));
    const ofMember = (of) => read(of).catch((e) => (e.status === 404 ? [] : Promise.reject(e)));
    events = (await Promise.all([read(place), ...members.map(ofMember)])).flat();
    show();
  }

  const element = h(
    "div.stack",
    null,
    LISTS.map(([title], i) => card(title, lists[i])),
  );
  return { element, refresh };
}

function row(event) {
  const tone = event.status >= 500 ? "bad" : "warn";
  const head = [h("time", null, time(event.time)), badge(String(event.status), tone)];
  const element =
    event.event === "thinned"
      ? h(
          "p.request",
          null,
          head,
          h("span.aside", null, `${count(event.leftOut)} more were counted, and not logged.`),
        )
      : h("details", null, h("summary.request", null, head, gist(event)), body(event));
  return Object.assign(element, { event });
}

function gist(event) {
  const [stage, ms] = Object.entries(event.stageMs).sort((a, b) => b[1] - a[1])[0] ?? [];
  const wait = stage && `${duration(ms)} of it in ${stage}`;
  const what = event.status === 499 ? "The caller left." : (event.error ?? wait);
  return [h("span.took", null, duration(event.ms)), h("span.gist", null, what)];
}

function body(event) {
  const stages = Object.entries(event.stageMs).map(([name, ms]) => `${name} ${duration(ms)}`);
  const inLogs = link({ ...event.of, tab: "logs", id: event.requestId });
  return h(
    "div.opened",
    null,
    facts([
      ["Request id", h("a", { href: inLogs, title: "Find it in the logs" }, event.requestId)],
      ["Inference id", event.inferenceId],
      ["Key", event.key],
      ["Called as", event.called],
      ["Target model", event.targetModel],
      [
        "Answered by",
        `${event.of.name}, ${event.replica ? `replica ${event.replica}` : "in the ingress"}`,
      ],
      ["Revision", event.revision],
      ["Stages", stages.join(" · ")],
      ["Trace", event.traceparent],
      ["Error", event.error],
    ]),
    event.traceback && h("pre", { tabindex: 0 }, event.traceback),
  );
}
