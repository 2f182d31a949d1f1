// Calls the routes that the command line calls, with the key that was typed in.

const ROOT = new URL("../", import.meta.url);
const STORED_AS = "rehost.key"; // for this tab only
const TIMEOUT_MS = 20_000;

export class Failure extends Error {
  constructor(status, message) {
    super(message);
    this.status = status; // 0 if no reply came
  }
}

export const hasKey = () => sessionStorage.getItem(STORED_AS) !== null;
export const setKey = (key) => sessionStorage.setItem(STORED_AS, key);
export const forgetKey = () => sessionStorage.removeItem(STORED_AS);

export async function send(path, { headers, ...options } = {}) {
  // A header holds bytes, and the server compares those of the key in UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(STORED_AS));
  const key = hasKey() ? { authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
  const request = new Request(new URL(path, ROOT), {
    cache: "no-store",
    redirect: "manual",
    headers: { ...headers, ...key },
    ...options,
  });
  try {
    return await fetch(request);
  } catch {
    throw new Failure(0, "The server does not answer.");
  }
}

export async function call(path, query = {}, body = undefined) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const posted = body && {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  };
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const reply = await send(`${path}?${new URLSearchParams(given)}`, { signal, ...posted });
  const found = await reply.json().catch(() => null);
  if (reply.ok && found) return found;
  const message = found?.message?.replace(/ \(request [^ ]+\)$/, "");
  throw new Failure(reply.status, message ?? `The server answered ${reply.status}.`);
}

// Calls a route below /control/names/NAME, for a model or an endpoint.
export function control({ kind, name }, action = "", query = {}, body = undefined) {
  const path = `control/names/${encodeURIComponent(name)}${action && "/"}${action}`;
  return call(path, { kind, ...query }, body);
}
