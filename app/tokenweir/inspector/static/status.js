// The status view.

import { byId, counted, element } from "./dom.js";

const HEALTH = {
  healthy: ["good", "✓ Healthy"],
  suspect: ["doubt", "! A request failed since its last check"],
  down: ["bad", "✕ Down"],
  dormant: ["idle", "○ Dormant until asked"],
};

export function showStatus(models) {
  byId("models").replaceChildren(...models.map(modelCard));
}

function modelCard({ name, context_length: context, format, replicas }) {
  const length = element("span", { class: "note" }, context ? `Context of ${counted(context, "token")}` : "");
  const unknown = element("p", { class: "note" }, "Not known until the model has been loaded.");
  return element(
    "section",
    { class: "card" },
    element("div", { class: "heading" }, element("h3", {}, name), length),
    element(
      "div",
      { class: "facts" },
      fact("Format", format ? formatFacts(format) : [unknown]),
      fact("Self-check", format ? checkFacts(format) : [unknown.cloneNode(true)]),
      fact("Replicas", replicas.length ? replicas.map(replicaFacts) : [badge("bad", "✕ None has answered")]),
    ),
  );
}

const fact = (title, children) => element("div", { class: "stack" }, element("h4", { class: "label" }, title), ...children);
const badge = (mood, text) => element("span", { class: `badge ${mood}` }, text);
const folded = (summary, content) => element("details", {}, element("summary", {}, summary), content);

function formatFacts({ name, reason, yaml }) {
  const sentence = `${reason[0].toUpperCase()}${reason.slice(1)}.`;
  return [element("b", {}, name), element("p", { class: "note" }, sentence), folded("Its markers", element("pre", {}, yaml))];
}

function checkFacts({ is_fully_served: isFullyServed, probes }) {
  const passed = probes.filter((probe) => !probe.problem);
  const failures = probes.filter((probe) => probe.problem).map(({ name, problem }) => `✕ ${name}: ${problem}`);
  const list = element("ul", {}, ...passed.map(({ name }) => element("li", {}, `✓ ${name}`)));
  return [
    isFullyServed ? badge("good", "✓ Fully served") : badge("doubt", "! Not fully served"),
    ...failures.map((failure) => element("p", {}, failure)),
    folded(`${passed.length} of ${counted(probes.length, "probe")} came back intact`, list),
  ];
}

function replicaFacts({ label, kind, health, streams }) {
  const load = element("p", { class: "note" }, kind ? `${kind} · ${counted(streams, "open stream")}` : "");
  return element("div", {}, element("div", { class: "row" }, element("code", {}, label), badge(...HEALTH[health])), load);
}
