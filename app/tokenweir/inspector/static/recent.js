// The view of recent replies to real clients.

import { badge, byId, element, onSubmit, showError } from "./dom.js";
import { fetchJson } from "./gateway.js";
import { drawReading } from "./message.js";
import { Picture } from "./picture.js";

const picture = new Picture(byId("recent-tokens"), { withPrompt: true });
let latest = 0; // a slow answer must not replace a newer one

export function startRecent() {
  onSubmit(byId("recent-form"), listRecent);
  byId("recent-faults").addEventListener("change", listRecent);
}

export function listRecent() {
  const query = { id: byId("recent-id").value.trim(), faults: byId("recent-faults").checked };
  ask("recent", query, ({ replies }) => {
    const rows = replies.length ? replies.map(drawRow) : [element("li", { class: "note" }, "No reply that is kept matches.")];
    byId("recent-list").replaceChildren(...rows);
  });
}

async function ask(route, query, show) {
  const attempt = ++latest;
  showError(byId("recent-error"), null);
  try {
    const answer = await fetchJson(`${route}?${new URLSearchParams(query)}`);
    if (attempt === latest) show(answer);
  } catch (error) {
    if (attempt === latest) showError(byId("recent-error"), error);
  }
}

function drawRow({ id, choice, time, model, key, has_fault: hasFault }) {
  const facts = [new Date(time * 1000).toLocaleTimeString(), model, key, choice && `choice ${choice}`].filter(Boolean);
  const row = element(
    "button",
    { type: "button", class: "row" },
    element("code", {}, id),
    element("span", { class: "note" }, facts.join(" · ")),
    hasFault ? badge("doubt", "! Fault") : "",
  );
  row.addEventListener("click", () => ask("reply", { id, choice }, (reading) => showReply(reading, row)));
  return element("li", {}, row);
}

function showReply(reading, row) {
  byId("recent-list").querySelector("[aria-current]")?.removeAttribute("aria-current");
  row.ariaCurrent = "true";
  byId("recent-result").replaceChildren(element("h2", {}, "What the client got"), ...drawReading(reading));
  picture.show(reading);
}
