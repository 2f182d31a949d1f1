// Shows the page of the current address, keeps it fresh, and asks for a key where one is needed.

import { call, forgetKey, hasKey, setKey } from "./api.js";
import { erase } from "./charts.js";
import { card, field, fill, h, problem } from "./dom.js";
import { time } from "./format.js";
import { namePage } from "./name.js";
import { overview } from "./overview.js";
import { here } from "./places.js";

const EVERY_MS = 5000;
const SHORTEST_WINDOW_S = 60;
const [main, connection, who] = ["page", "connection", "caller"].map((id) =>
  document.getElementById(id),
);
let [page, timer, turn, shownAt] = [null, null, 0, null];

function show(element, title) {
  // The focus stays on the tab or the window that was chosen.
  const chosen = document.activeElement.closest?.("nav a")?.textContent;
  erase(main);
  main.replaceChildren(element);
  document.title = `${title} · rehost`;
  const same = [...main.querySelectorAll("nav a")].find((each) => each.textContent === chosen);
  (same ?? main).focus({ preventScroll: Boolean(same) });
}

function open() {
  document.querySelector("dialog")?.close();
  const place = here();
  page = { place, ...(place.name ? namePage(place) : overview()) };
  shownAt = null;
  show(page.element, page.title);
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  if (!page) return;
  const [current, own] = [page, ++turn];
  try {
    // A name's page needs only the states from here, and reads its own figures.
    const window = current.place.name ? SHORTEST_WINDOW_S : current.place.window;
    const figures = await call("control/figures", { window, name: current.place.name });
    if (own !== turn) return;
    showCaller(figures.caller);
    if (!current.element.isConnected) show(current.element, current.title);
    await current.refresh(figures);
    if (own !== turn) return;
    shownAt = Date.now() / 1000;
    fill(connection);
  } catch (error) {
    if (own !== turn) return;
    if (error.status === 401) return askForKey(hasKey() && "That key is not one of this server's.");
    if (error.status === 403 && hasKey()) return askForKey(error.message);
    if (shownAt) fill(connection, problem(`${error.message} This is as of ${time(shownAt)}.`));
    else
      fill(
        main,
        card("The console cannot read the server", problem(error.message), "It keeps trying."),
      );
  }
  if (!document.hidden) timer = setTimeout(refresh, EVERY_MS);
}

function showCaller({ key }) {
  const onclick = () => askForKey();
  const leave = hasKey() && h("button", { onclick }, "Sign out");
  fill(who, key && [h("span.aside", null, "Key"), h("strong", null, key), leave]);
}

function askForKey(refusal) {
  forgetKey();
  [page, turn] = [null, turn + 1];
  fill(who);
  fill(connection);
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    setKey(input.value.trim());
    open();
  };
  const form = h(
    "form.card.stack.narrow",
    { onsubmit },
    h("h1", null, "Sign in"),
    h(
      "p.aside",
      null,
      "Use the key that you give the command line. It is kept until this tab closes.",
    ),
    refusal && problem(refusal),
    field("API key", input),
    h("button.primary", null, "Sign in"),
  );
  show(form, "Sign in");
  input.focus();
}

let resizing;
addEventListener("hashchange", open);
addEventListener("changed", refresh);
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(refresh, 200);
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
open();
