// The console's addresses: #/, or #/KIND/NAME/TAB, each with an optional query.

export const WINDOWS = { "15 min": 900, "1 h": 3600, "6 h": 21600, "24 h": 86400 };

export function here() {
  const [path, query] = location.hash.slice(1).split("?");
  const [, kind, name, tab] = path.split("/");
  const given = new URLSearchParams(query);
  const window = Object.values(WINDOWS).find((each) => each === Number(given.get("window")));
  const isName = ["model", "endpoint"].includes(kind) && /^\w[\w.-]*$/.test(name ?? "");
  const named = isName ? { kind, name, tab: tab || "graphs" } : {};
  return { ...named, window: window ?? WINDOWS["15 min"], id: given.get("id") };
}

// The chosen window goes along, unless another is given.
export function link({ kind, name, tab = "graphs", window = here().window, id }) {
  const query = new URLSearchParams({ window, ...(id ? { id } : {}) });
  return `#/${name ? `${kind}/${encodeURIComponent(name)}/${tab}` : ""}?${query}`;
}
