// Talking to the gateway. Every failure becomes an Error whose message can be shown as it is.

import { byId, showError } from "./dom.js";

let key = ""; // in memory only: a reload forgets it

/** The gateway is out of reach, or wants another key. Any later answer shows that this is over. */
class AccessError extends Error {
  name = "AccessError";
}

export const hasKey = () => key !== "";

export function useKey(typed) {
  key = String.fromCharCode(...new TextEncoder().encode(typed.trim())); // a header is bytes
}

export async function fetchJson(route, body, signal) {
  return (await send(route, body, signal)).json();
}

/** Yields, for each read, the JSON of the events that it completed. */
export async function* fetchEvents(route, body, signal) {
  const reader = (await send(route, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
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
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`inspector/${route}`, { headers, signal, ...post }).catch(() => {
    throw new AccessError("The gateway cannot be reached. Is it still running?");
  });
  askForKey(response.status === 401);
  if (response.status === 401) throw new AccessError(key ? "The gateway refused that API key." : "This gateway needs an API key.");
  for (const box of document.querySelectorAll(".error.access")) showError(box, null);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Error(`The request failed with status ${response.status}: ${answer?.error?.message ?? "no reason given"}`);
}

function askForKey(isNeeded) {
  const isNewlyNeeded = isNeeded && byId("key-form").hidden;
  byId("key-form").hidden = !isNeeded;
  if (isNewlyNeeded) byId("key").focus();
}
