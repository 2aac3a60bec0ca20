// Talking to the gateway. Every failure becomes an Error whose message can be shown as it is.

import { byId, showError } from "./dom.js";

let key = ""; // in memory only: a reload forgets it
let acceptedKey = null; // the last one that the gateway took
let isKeyInDoubt = false; // it has been refused, or is yet to be tried

/** The gateway is out of reach, or wants another key. Any later answer shows that this is over. */
class AccessError extends Error {
  name = "AccessError";
}

export const hasKey = () => key !== "";

/** Another key may be another person's, so the views are told to forget all that they hold. */
export function useKey(typed) {
  key = String.fromCharCode(...new TextEncoder().encode(typed.trim())); // a header is bytes
  isKeyInDoubt = true;
  if (acceptedKey && acceptedKey !== key) {
    acceptedKey = null;
    document.dispatchEvent(new Event("keychange"));
  }
}

export const onKeyChange = (forget) => document.addEventListener("keychange", forget);

export function askForKey() {
  if (!byId("key-form").hidden) return;
  byId("key-form").hidden = false;
  byId("key").focus();
}

export async function fetchJson(route, body, signal) {
  return (await send(route, body, signal)).json();
}

/** Yields, for each read, the JSON of the events that it completed. What the headers tell comes first, as one more. */
export async function* fetchEvents(route, body, signal) {
  const response = await send(route, body, signal);
  yield [{ ignored: response.headers.get("x-tokenweir-ignored")?.split(", ") }];
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the gateway broke before the reply was complete.");
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length));
    yield data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    if (data.includes("[DONE]")) return;
  }
}

async function send(route, body, signal) {
  const sentKey = key;
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`inspector/${route}`, { headers, signal, ...post }).catch(() => {
    throw new AccessError("The gateway cannot be reached. Is it still running?");
  });
  const error = response.ok ? null : (await response.json().catch(() => null))?.error;
  if (sentKey !== key) throw new AccessError("The API key was changed before the answer came.");
  if (response.status === 401 || error?.code === "route_not_allowed") {
    isKeyInDoubt = true;
    askForKey();
    throw new AccessError(whyRefused(response.status, error));
  }
  if (isKeyInDoubt) closeKeyForm(); // otherwise it is open because the user asked for that
  isKeyInDoubt = false;
  acceptedKey = key;
  byId("change-key").hidden = !key;
  for (const box of document.querySelectorAll(".error.access")) showError(box, null);
  if (response.ok) return response;
  throw new Error(`The request failed with status ${response.status}: ${error?.message ?? "no reason given"}`);
}

/** The cursor goes on to the first field of the view. */
function closeKeyForm() {
  const hadFocus = byId("key-form").contains(document.activeElement);
  byId("key-form").hidden = true;
  if (hadFocus) document.querySelector(".columns:not([hidden]) :is(#message, #pasted, #recent-id)")?.focus();
}

function whyRefused(status, error) {
  if (status !== 401) return `The gateway refused that API key: ${error.message}.`;
  return key ? "The gateway refused that API key." : "This gateway needs an API key.";
}
