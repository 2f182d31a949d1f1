// A name's log, which follows new lines as `rehost logs --follow` does.

import { control } from "./api.js";
import { empty, fill, h } from "./dom.js";

const KEPT_LINES = 2000;

export function logs(place) {
  const output = h("pre.log", {
    tabindex: 0,
    role: "log",
    "aria-label": "Log",
    "aria-live": "off",
  });
  const none = h("div");
  const id = h("input", {
    type: "search",
    value: place.id,
    placeholder: "Request or inference id",
    "aria-label": "Request or inference id",
  });
  const errors = h("input", { type: "checkbox", onchange: search });
  const form = h(
    "form.actions",
    { onsubmit: search },
    id,
    h("button", null, "Find"),
    h("label", null, errors, "Only errors"),
  );
  let reading = { id: place.id };

  function search(event) {
    event.preventDefault();
    reading = { id: id.value.trim(), errors: errors.checked || null };
    dispatchEvent(new Event("changed"));
  }

  async function refresh(entry, caller, show) {
    const asked = reading;
    const found = await control(place, "logs", asked);
    if (asked !== reading) return;
    const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
    if (!asked.after) output.replaceChildren();
    output.append(...inOrder(found.logs));
    while (output.childElementCount > KEPT_LINES) output.firstChild.remove();
    output.hidden = !output.childElementCount;
    const isFiltered = asked.id || asked.errors;
    fill(none, output.hidden && empty(isFiltered ? "No line matches." : "Nothing is logged yet."));
    show();
    if (isAtEnd || !asked.after) output.scrollTop = output.scrollHeight;
    reading = { ...asked, after: found.next };
  }

  const heading = h("div.heading", null, h("h2", null, "Logs"), form);
  return { element: h("section.card", null, heading, output, none), refresh };
}

// Merges the replicas' lines by their times. A line with no time stays below the one before it.
function inOrder(replicas) {
  const lines = replicas.flatMap(({ replica, canary, lines }) => {
    let [at, level] = ["", ""];
    return lines.map((text) => {
      [, level, at] = /^([A-Z]+) (\d{4}-[\d-]+ [\d:,]+)/.exec(text) ?? [text, level, at];
      return { at, level, text, source: canary ? `${replica} (canary)` : replica };
    });
  });
  const tones = { ERROR: "bad", CRITICAL: "bad", WARNING: "warn" };
  return lines
    .sort((a, b) => (a.at > b.at) - (a.at < b.at))
    .map((e) =>
      h(`div.${tones[e.level] ?? ""}`, null, h("span.aside", null, `${e.source} `), e.text),
    );
}
