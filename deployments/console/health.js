// How a name of the overview is doing, in a word and a sentence.

import { h } from "./dom.js";
import { share, time } from "./format.js";
import { WINDOWS, here, link } from "./places.js";

// The worst first: the word, its tone, when it holds, and why.
const CONDITIONS = [
  ["failed", "bad", (e) => e.status === "failed", (e) => e.error ?? "It has no worker."],
  [
    "errors",
    "bad",
    (e) => e.lastMinute.errors > 0,
    (e) =>
      `${share(e.lastMinute.errors, e.lastMinute.requests)} of the last minute's requests failed.` +
      (e.failingSince ? ` Errors began at ${time(e.failingSince)}.` : ""),
  ],
  [
    "release failed",
    "warn",
    (e) => e.update === "failed",
    (e) => `Revision ${e.revision} serves on. ${e.error ?? ""}`,
  ],
  ["waiting", "warn", (e) => e.waitingFor, (e) => `It is waiting for ${e.waitingFor}.`],
  [
    "had errors",
    "warn",
    (e) => e.failingSince,
    (e) => `Errors began at ${time(e.failingSince)}. There were none in the last minute.`,
  ],
  ["warning", "warn", (e) => e.error, (e) => e.error],
  ["loading", "busy", (e) => e.status === "loading"],
  ["releasing", "busy", (e) => e.update],
  ["canary", "busy", (e) => e.canary],
  ["ready", "good", (e) => e.status === "ready"],
  ["idle", "", () => true],
];

export function healthOf(entry) {
  const rank = CONDITIONS.findIndex(([, , holds]) => holds(entry));
  const [word, tone, , reason] = CONDITIONS[rank];
  return { rank, word, tone, reason: reason?.(entry), needsAttention: Boolean(reason) };
}

export function windowPicker() {
  const place = here();
  const choice = ([label, window]) => {
    const current = window === place.window && "true";
    return h("a", { href: link({ ...place, window }), "aria-current": current }, label);
  };
  return h("nav.segments", { "aria-label": "Time window" }, Object.entries(WINDOWS).map(choice));
}
