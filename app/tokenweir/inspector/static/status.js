// The status view.

import { badge, byId, counted, element } from "./dom.js";

const HEALTH = {
  healthy: ["good", "✓ Healthy"],
  suspect: ["doubt", "! A request failed since its last check"],
  unhealthy: ["bad", "✕ It fails its health check"],
  down: ["bad", "✕ Down"],
  failed: ["bad", "✕ Its model cannot be loaded"],
  loading: ["idle", "○ Loading"],
  dormant: ["idle", "○ Dormant until asked"],
};

let shown = ""; // as JSON
let heardAt = null;

export function showStatus(status) {
  heardAt = new Date();
  byId("status-age").textContent = `As of ${heardAt.toLocaleTimeString()}`;
  byId("models").classList.remove("old");
  if (JSON.stringify(status) === shown) return;
  shown = JSON.stringify(status);
  const folds = () => [...byId("models").querySelectorAll("details")];
  const wereOpen = folds().map((fold) => fold.open);
  byId("models").replaceChildren(...status.models.map(modelCard), namelessCard(status.nameless_replicas));
  folds().forEach((fold, number) => (fold.open = wereOpen[number]));
}

export function showStatusIsOld() {
  if (!heardAt) return;
  byId("status-age").textContent = `Out of date: the gateway last answered at ${heardAt.toLocaleTimeString()}`;
  byId("models").classList.add("old");
  for (const health of byId("models").querySelectorAll(".replica .badge")) health.replaceWith(badge("idle", "? Not known"));
  shown = "";
}

export function forgetStatus() {
  [shown, heardAt] = ["", null];
  byId("status-age").textContent = "";
  byId("models").replaceChildren();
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

function namelessCard(replicas) {
  if (!replicas.length) return "";
  return element("section", { class: "card" }, element("h3", {}, "Servers whose models are not known yet"), ...replicas.map(replicaFacts));
}

const fact = (title, children) => element("div", { class: "stack" }, element("h4", { class: "label" }, title), ...children);
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const folded = (summary, content) => element("details", {}, element("summary", {}, summary), content);

function formatFacts({ name, reason, yaml }) {
  const sentence = `${capitalised(reason)}.`;
  return [element("b", {}, name), element("p", { class: "note" }, sentence), folded("Its markers", element("pre", {}, yaml))];
}

function checkFacts({ is_fully_served: isFullyServed, probes, doubts }) {
  const passed = probes.filter((probe) => !probe.problem);
  const failures = probes.filter((probe) => probe.problem).map(({ name, problem }) => `✕ ${name}: ${problem}`);
  const list = element("ul", {}, ...passed.map(({ name }) => element("li", {}, `✓ ${name}`)));
  return [
    isFullyServed ? badge("good", "✓ Fully served") : badge("doubt", "! Not fully served"),
    ...failures.map((failure) => element("p", {}, failure)),
    ...doubts.map((doubt) => element("p", {}, `? ${doubt}`)),
    folded(`${passed.length} of ${counted(probes.length, "probe")} came back intact`, list),
  ];
}

function replicaFacts({ label, kind, health, streams, is_silent: isSilent, prompt_difference: difference }) {
  const load = kind ? `${kind} · ${counted(streams, "open stream")}` : "";
  return element(
    "div",
    { class: "replica" },
    element("div", { class: "row" }, element("code", {}, label), badge(...HEALTH[health])),
    element("p", { class: "note" }, isSilent && health === "down" ? "It has never answered. The gateway's log says why." : load),
    difference ? element("p", { class: "remarks" }, `! ${capitalised(difference)}`) : "",
  );
}
