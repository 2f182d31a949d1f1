// The page of one model or endpoint: its state, and its tabs.

import { badge, fill, h, loading, problem } from "./dom.js";
import { details } from "./details.js";
import { graphs } from "./graphs.js";
import { healthOf, windowPicker } from "./health.js";
import { logs } from "./logs.js";
import { link } from "./places.js";
import { releases } from "./releases.js";
import { requests } from "./requests.js";
import { trial } from "./trial.js";

// Each tab gives an `element`, and perhaps a `refresh` that takes the name's entry and the caller.
const TABS = {
  graphs: ["Graphs", graphs],
  requests: ["Errors and slow requests", requests],
  logs: ["Logs", logs],
  releases: ["Releases", releases],
  details: ["Details", details],
  trial: ["Try it", trial],
};

export function namePage(place) {
  const current = Object.hasOwn(TABS, place.tab) ? place.tab : "graphs";
  const tab = TABS[current][1](place);
  const [state, notice, holder] = [h("span"), h("div"), h("div", null, loading())];
  const tabLink = ([key, [label]]) => {
    const href = link({ ...place, tab: key, id: null });
    return h("a", { href, "aria-current": key === current && "page" }, label);
  };
  const element = h(
    "div.stack",
    null,
    h(
      "div.heading",
      null,
      h(
        "div.title",
        null,
        h("a", { href: link({}) }, "Overview"),
        h("span", { "aria-hidden": "true" }, "/"),
        h("h1", null, place.name),
        state,
      ),
      ["graphs", "releases"].includes(current) && windowPicker(),
    ),
    notice,
    h("nav.tabs", { "aria-label": "Sections" }, Object.entries(TABS).map(tabLink)),
    holder,
  );

  async function refresh({ names, caller }) {
    const entry = names.find((each) => each.kind === place.kind && each.name === place.name);
    if (!entry) {
      const whose = caller.key ? ` that the key ${caller.key} may see` : "";
      fill(state);
      fill(notice);
      return fill(holder, problem(`There is no ${place.kind} named ${place.name}${whose}.`));
    }
    const health = healthOf(entry);
    fill(state, badge(health.word, health.tone), place.kind === "endpoint" && badge("endpoint"));
    fill(notice, health.reason && h(`p.notice.${health.tone}`, null, health.reason));
    const show = () => tab.element.isConnected || holder.replaceChildren(tab.element);
    try {
      const isBehindEndpoint = names.some((e) => e !== entry && e.name === entry.name);
      await tab.refresh?.(
        { ...entry, isBehindEndpoint: isBehindEndpoint && entry.kind === "model" },
        caller,
        show,
      );
      show();
    } catch (error) {
      // A refusal is the tab's whole content. After an outage, what was shown stays.
      if (error.status !== 403 && error.status !== 404 && tab.element.isConnected) throw error;
      fill(holder, problem(error.message));
    }
  }

  return { title: place.name, element, refresh };
}
