// How a model runs, or where an endpoint leads.

import { call } from "./api.js";
import { card, facts, fill, h, table } from "./dom.js";
import { count } from "./format.js";
import { link } from "./places.js";

export function details(place) {
  const element = h("div.charts");

  async function refresh() {
    const found = await call(`${place.kind}s/${encodeURIComponent(place.name)}`);
    fill(element, place.kind === "model" && found.modelUrl ? ofModel(found) : ofEndpoint(found));
  }

  return { element, refresh };
}

function text(value) {
  if (value == null || typeof value !== "object") return value?.toString();
  if (Array.isArray(value)) return value.map(text).join(", ");
  return Object.entries(value)
    .map(([key, each]) => `${key}: ${text(each)}`)
    .join("; ");
}

function ofModel(model) {
  const section = (title, labels, ...more) =>
    card(
      title,
      facts(Object.entries(labels).map(([key, label]) => [label, text(model[key])])),
      more,
    );
  const libraries = Object.entries(model.libraries ?? {});
  const workers = (model.workerProcesses ?? []).map((e) => [
    String(e.pid),
    count(e.requests),
    count(e.memoryMb),
  ]);
  return [
    section("Contract", {
      contract: "Contract",
      contractReason: "Because",
      hooks: "Hooks",
      modelUrl: "Source",
      version: "Version",
      routePrefix: "Own route",
      warnings: "Warnings",
    }),
    section("Batching and speed", {
      batching: "Batching",
      acceleration: "Acceleration",
      precision: "Precision",
      device: "Device",
      loadSeconds: "Seconds to load",
      advice: "Advice",
    }),
    section(
      "Libraries",
      { python: "Python", librariesReason: "Because" },
      libraries.length > 0 && table("Libraries", ["Library", "Version"], libraries),
    ),
    section(
      "One replica",
      {
        maxWorkers: "Most workers",
        workerRestarts: "Workers lost",
        multiModel: "Archives",
        lastError: "Last error",
      },
      workers.length > 0 && table("Workers", ["Worker", "Requests", "MB"], workers),
    ),
  ];
}

function ofEndpoint({ models, endpointName, modelName, status, ...settings }) {
  const row = ([name, state]) => [h("a", { href: link({ kind: "model", name }) }, name), state];
  return [
    card("Models", table("Models", ["Model", "State"], Object.entries(models ?? {}).map(row))),
    card("Settings", facts(Object.entries(settings).map(([key, value]) => [key, text(value)]))),
  ];
}
