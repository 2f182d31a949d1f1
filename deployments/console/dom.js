// Builds elements. A string always becomes a text node, so nobody's text is read as markup.

export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(key.slice(2), value);
    else if (value === true) element.setAttribute(key, "");
    else if (value !== false && value != null) element.setAttribute(key, value);
  }
  element.append(...present(children));
  return element;
}

// Replaces an element's content, unless that would change nothing. The focus stays with the
// link or button of the same name, so that a refresh does not throw a keyboard user out.
export function fill(element, ...children) {
  const fresh = h("div", null, children);
  const [old, next] = [[...element.childNodes], [...fresh.childNodes]];
  if (old.length === next.length && old.every((node, i) => node.isEqualNode(next[i]))) return;
  keepingFocus(element, () => element.replaceChildren(...next));
}

// Shows elements that are reused, and moves none that is in its place.
export function arrange(element, children) {
  keepingFocus(element, () => {
    for (const old of [...element.children]) if (!children.includes(old)) old.remove();
    children.forEach((child, i) => {
      if (element.children[i] !== child) element.insertBefore(child, element.children[i] ?? null);
    });
  });
}

export function table(label, headings, rows) {
  const head = h(
    "tr",
    null,
    headings.map((each) => h("th", { scope: "col" }, each)),
  );
  const cells = (row) => row.map((cell) => h("td", null, cell ?? "–"));
  const body = h(
    "tbody",
    null,
    rows.map((row) => h("tr", null, cells(row))),
  );
  const region = { role: "region", "aria-label": label, tabindex: 0 };
  return h("div.scrolls", region, h("table", null, h("thead", null, head), body));
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "");
  const pair = ([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value));
  return h("dl.facts", null, known.map(pair));
}

export function tile(label, value, tone = "") {
  return h(`div.tile.${tone}`, null, h("span", null, label), h("strong", null, value));
}

export const card = (title, ...content) => h("section.card", null, h("h2", null, title), content);
export const badge = (text, tone = "") => h(`span.badge.${tone}`, null, text);
export const empty = (...content) => h("p.empty", null, content);
export const loading = () => h("p.empty.loading", { role: "status" }, "Loading…");
export const problem = (...content) => h("p.notice.bad", { role: "alert" }, content);
export const field = (label, input) => h("label.field", null, h("span", null, label), input);

function present(children) {
  return children.flat(Infinity).filter((each) => each != null && each !== false && each !== "");
}

function keepingFocus(element, change) {
  const focused = element.contains(document.activeElement) && document.activeElement;
  change();
  if (!focused || focused === document.activeElement) return;
  const name = (node) => node.getAttribute("aria-label") ?? node.textContent;
  const twins = [...element.querySelectorAll(focused.tagName)];
  twins.find((each) => name(each) === name(focused))?.focus({ preventScroll: true });
}
