// A name's revisions: side by side during a canary, and their history.

import { control } from "./api.js";
import { badge, card, empty, fill, h, problem, table } from "./dom.js";
import { count, duration, errorsOf, number, time } from "./format.js";

const TONES = { released: "good", failed: "bad", "rolled back": "warn", cancelled: "" };

// The record is null for a model that control does not manage.
export async function readReleases(place) {
  const unmanaged = (error) => (error.status === 404 ? null : Promise.reject(error));
  const [figures, record] = await Promise.all([
    control(place, "figures", { window: place.window }),
    control(place).catch(unmanaged),
  ]);
  return { figures, record };
}

export function releases(place) {
  const element = h("div.stack");

  async function refresh(entry, caller) {
    const { figures, record } = await readReleases(place);
    if (!record)
      return fill(element, card("No history", empty("rehost did not deploy this model.")));
    fill(
      element,
      record.progress && h("p.notice.busy", null, record.progress),
      record.canary && comparison(place, record, figures, caller),
      history(place, record, caller),
    );
  }

  return { element, refresh };
}

export function comparison(place, record, figures, caller) {
  const sides = [record.serving, record.canary].map((wanted) => ({
    ...record.revisions.find((each) => each.number === wanted),
    summary: figures.revisions.find((each) => each.number === wanted)?.summary ?? {},
  }));
  const percent = sides[1].percent ?? 0;
  const row = (label, read) => [h("span.aside", null, label), ...sides.map(read)];
  const errors = ({ summary }) =>
    h(summary.errors ? "strong.bad" : "span", null, errorsOf(summary));
  const rows = [
    row("Share", (_, i) => `${number(i ? percent : 100 - percent)}%`),
    row("Requests in this window", (e) => count(e.summary.requests ?? 0)),
    row("Errors", errors),
    row("Median · p99", (e) => `${duration(e.summary.medianMs)} · ${duration(e.summary.p99Ms)}`),
    row("Version", (e) => e.version?.slice(0, 8)),
  ];
  const headings = ["", `Revision ${record.serving}, serving`, `Revision ${record.canary}, canary`];
  const act = (...given) => button(place, record, ...given);
  const actions =
    mayDeploy(caller) &&
    h(
      "div.actions",
      null,
      act(
        "Roll back",
        "rollback",
        {},
        `Revision ${record.canary} stops, and revision ${record.serving} gets all requests.`,
      ),
      act(
        "Promote",
        "promote",
        {},
        `Revision ${record.canary} replaces revision ${record.serving}, and gets all requests.`,
      ),
    );
  return h(
    "section.card",
    null,
    h("div.heading", null, h("h2", null, "A canary is running"), actions),
    table("Revisions side by side", headings, rows),
  );
}

const mayDeploy = (caller) => caller.may.includes("deploy") && !caller.anonymous;

function history(place, record, caller) {
  const isCalm = !record.canary && !record.revisions.some((e) => e.outcome === "loading");
  const action = (revision) => {
    if (!mayDeploy(caller)) return "";
    const { number: to, outcome } = revision;
    if (outcome === "loading" && record.serving) {
      return button(place, record, "Cancel", "rollback", {}, `Revision ${to} stops loading.`);
    }
    if (!isCalm || outcome !== "released" || to === record.serving) return "";
    const effect = `Revision ${to} is released again, in the place of revision ${record.serving}.`;
    return button(place, record, `Roll back to ${to}`, "rollback", { to }, effect);
  };
  const row = (each) => [
    String(each.number),
    time(each.createdAt),
    [
      each.number === record.serving
        ? badge("serving", "good")
        : badge(each.outcome, each.outcome === "released" ? "" : (TONES[each.outcome] ?? "busy")),
      each.error && h("p.reason.whole", null, each.error),
    ],
    each.via + (each.restores ? ` to ${each.restores}` : ""),
    each.key,
    each.version?.slice(0, 8),
    each.source,
    action(each),
  ];
  const headings = ["Revision", "Time", "Outcome", "Via", "Key", "Version", "Source", ""];
  return card("History", table("History", headings, record.revisions.toReversed().map(row)));
}

const stateOf = (record) =>
  JSON.stringify([record.serving, record.canary, record.revisions.at(-1)?.number]);

function button(place, record, label, action, body, effect) {
  const tone = action === "promote" ? "primary" : "";
  const onclick = () => confirmChange(place, record, { label, action, body, effect });
  // The state is an attribute, so that `fill` replaces the button once that has changed.
  return h(`button.${tone}`, { onclick, "data-state": stateOf(record) }, label);
}

function confirmChange(place, record, { label, action, body, effect }) {
  const outcome = h("div");
  const close = h("button", { autofocus: true, onclick: () => dialog.close() }, "Leave as it is");
  const confirm = h("button.primary", { onclick: change }, label);
  const dialog = h(
    "dialog",
    { "aria-labelledby": "question", onclose: leave },
    h("h2", { id: "question" }, `${label}: ${place.name}`),
    h("p", null, effect),
    outcome,
    h("div.actions", null, close, confirm),
  );

  // A refresh may have replaced the button that opened the dialog.
  function leave() {
    dialog.remove();
    const opener = [...document.querySelectorAll("main button")].find(
      (e) => e.textContent === label,
    );
    (opener ?? document.querySelector("main")).focus({ preventScroll: true });
  }

  async function change() {
    confirm.disabled = true;
    try {
      if (stateOf(await control(place)) !== stateOf(record)) {
        throw new Error(`${place.name} has changed since you chose this, so nothing was done.`);
      }
      await control(place, action, {}, body);
      dialog.close();
      dispatchEvent(new Event("changed"));
    } catch (error) {
      fill(outcome, problem(error.message));
      close.textContent = "Close";
      close.focus();
    }
  }

  document.body.append(dialog);
  dialog.showModal();
}
