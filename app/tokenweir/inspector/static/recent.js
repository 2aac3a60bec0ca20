// The view of recent replies to real clients.

import { badge, byId, element, onSubmit, showError } from "./dom.js";
import { fetchJson, onKeyChange } from "./gateway.js";
import { drawReading } from "./message.js";
import { Picture } from "./picture.js";

const picture = new Picture(byId("recent-tokens"), { withPrompt: true });
let latest = 0; // a slow answer must not replace a newer one
let openName = null; // of the reply that is shown

export function startRecent() {
  onSubmit(byId("recent-form"), listRecent);
  byId("recent-faults").addEventListener("change", listRecent);
  onKeyChange(forget);
}

export function listRecent() {
  const query = { id: byId("recent-id").value.trim(), faults: byId("recent-faults").checked };
  ask("recent", query, ({ replies }) => {
    const none = query.id || query.faults ? "No reply that is kept matches." : "No reply has been kept yet.";
    const rows = replies.length ? replies.map(drawRow) : [element("li", { class: "note" }, none)];
    byId("recent-list").replaceChildren(...rows);
    if (replies.some((reply) => reply.name === openName)) return markOpenRow();
    closeReply();
    if (query.id && replies.length === 1) openReply(replies[0].name);
  });
}

function forget() {
  latest++;
  byId("recent-list").replaceChildren();
  closeReply();
}

async function ask(route, query, show) {
  const attempt = ++latest;
  showError(byId("recent-error"), null);
  try {
    const answer = await fetchJson(`${route}?${new URLSearchParams(query)}`);
    if (attempt === latest) show(answer);
  } catch (error) {
    if (attempt !== latest) return;
    if (route === "recent") byId("recent-list").replaceChildren();
    closeReply();
    showError(byId("recent-error"), error);
  }
}

function drawRow({ name, id, choice, time, model, key, has_fault: hasFault, client_left: hasLeft }) {
  const facts = [new Date(time * 1000).toLocaleTimeString(), model, key, choice && `choice ${choice}`].filter(Boolean);
  const row = element(
    "button",
    { type: "button", class: "row", "data-name": name },
    element("code", {}, id),
    element("span", { class: "note" }, facts.join(" · ")),
    hasFault ? badge("doubt", "! Fault") : "",
    hasLeft ? badge("idle", "Client left") : "",
  );
  row.addEventListener("click", () => openReply(name));
  return element("li", {}, row);
}

function openReply(name) {
  ask("reply", { name }, (reading) => {
    openName = name;
    markOpenRow();
    byId("recent-result").replaceChildren(element("h2", {}, "What the client got"), ...drawReading(reading, reading.response_id));
    picture.show(reading);
    byId("recent-result").scrollIntoView({ block: "nearest" }); // on a phone, it is below the window
  });
}

function closeReply() {
  openName = null;
  markOpenRow();
  byId("recent-result").replaceChildren();
  picture.show({});
}

function markOpenRow() {
  for (const row of byId("recent-list").querySelectorAll("button")) row.ariaCurrent = row.dataset.name === openName ? "true" : null;
}
