// Sends a model or an endpoint one request, and shows the reply as text.

import { send } from "./api.js";
import { badge, card, empty, facts, field, fill, h, problem } from "./dom.js";
import { count, duration } from "./format.js";
import { link } from "./places.js";

const SHOWN_BYTES = 200_000;

export function trial(place) {
  const type = h("input", { value: "application/json", required: true });
  const accept = h("input", { placeholder: "The model's default" });
  const target = h("input", { placeholder: "For a multi-model" });
  const body = h("textarea", { rows: 9, spellcheck: "false", placeholder: '{"inputs": "…"}' });
  const file = h("input", {
    type: "file",
    onchange: () => (body.disabled = file.files.length > 0),
  });
  const submit = h("button.primary", null, "Send");
  const [reply, refusal] = [
    h("div", { "aria-live": "polite" }, empty("Nothing is sent yet.")),
    h("div"),
  ];
  let isWaiting = false;

  async function onsubmit(event) {
    event.preventDefault();
    if (isWaiting) return;
    isWaiting = true;
    fill(reply, h("p.empty.loading", null, "Waiting for the reply…"));
    const headers = { "content-type": type.value, accept: accept.value || "*/*" };
    if (target.value) headers["x-amzn-sagemaker-target-model"] = target.value;
    const began = performance.now();
    try {
      const path = `models/${encodeURIComponent(place.name)}/invoke`;
      const found = await send(path, {
        method: "POST",
        headers,
        body: file.files[0] ?? body.value,
      });
      const bytes = await found.arrayBuffer();
      fill(reply, shown(place, found, bytes, performance.now() - began));
    } catch (error) {
      fill(reply, problem(error.message));
    } finally {
      isWaiting = false;
    }
  }

  function refresh(entry, caller) {
    submit.disabled = !caller.may.includes("invoke");
    fill(
      refusal,
      submit.disabled && problem(`The key ${caller.key} may not invoke.`),
      entry.isBehindEndpoint &&
        h("p.notice.warn", null, "An endpoint has this name too, and decides which model answers."),
    );
  }

  const form = h(
    "form.stack",
    { onsubmit },
    refusal,
    h("div.pair", null, field("Content type", type), field("Accept", accept)),
    field("Body", body),
    h("div.pair", null, field("Or a file", file), field("Target model", target)),
    h(
      "div.actions",
      null,
      submit,
      h("span.aside", null, "It is a real request, and is counted as one."),
    ),
  );
  return { element: h("div.charts", null, card("Request", form), card("Reply", reply)), refresh };
}

function shown(place, reply, bytes, ms) {
  if (reply.type === "opaqueredirect") return problem("The model answered with a redirect.");
  const id = reply.headers.get("x-amzn-requestid");
  const inLogs = h("a", { href: link({ ...place, tab: "logs", id }) }, id);
  return [
    facts([
      ["Status", badge(String(reply.status), reply.ok ? "good" : "bad")],
      ["Time", duration(ms)],
      ["Stages, ms", reply.headers.get("server-timing")?.replaceAll(";dur=", " ")],
      ["Type", reply.headers.get("content-type")],
      ["Bytes", count(bytes.byteLength)],
      ["Request id", reply.ok ? id : inLogs],
    ]),
    h("pre.reply", { tabindex: 0 }, new TextDecoder().decode(bytes.slice(0, SHOWN_BYTES))),
    bytes.byteLength > SHOWN_BYTES &&
      empty(`Only the first ${count(SHOWN_BYTES)} bytes are shown.`),
  ];
}
