// The chat view. A turn joins the conversation only once its reply is complete, so a failed one can be sent again.

import { byId, element, keepingEnd, onSubmit } from "./dom.js";
import { fetchEvents } from "./gateway.js";
import { Picture } from "./picture.js";
import { Reply } from "./reply.js";
import { chatRequest, curlCommand } from "./request.js";

const picture = new Picture(byId("chat-tokens"), { withPrompt: true });
let history = [];
let lastRequest = null;
let failedTurn = null;
let shownReply = null;
let running = null; // the AbortController of the reply that is streaming

export function startChat() {
  onSubmit(byId("composer"), () => (running ? running.abort() : send().catch(showError)));
  byId("composer").noValidate = true; // the browser cannot point at a field in the folded settings
  byId("composer").addEventListener("keydown", (event) => {
    const isDraft = event.target.matches("#message, #results textarea");
    if (!isDraft || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) byId("composer").requestSubmit();
  });
  for (const id of ["tools", "tool-choice"]) byId(id).addEventListener("input", () => (byId("use-tools").checked = true));
  byId("copy-curl").addEventListener("click", () => copyCurl().catch(showError));
  byId("clear").addEventListener("click", startAgain);
}

function showError(error) {
  byId("chat-error").textContent = error?.message ?? "";
}

/** The messages that wait in the form: a result for each open call, and whatever was typed. */
function draft() {
  const results = [...byId("results").querySelectorAll("textarea")];
  const messages = results.map((field) => ({ role: "tool", tool_call_id: field.dataset.call, content: field.value }));
  const typed = byId("message").value;
  return typed.trim() ? [...messages, { role: "user", content: typed }] : messages;
}

async function send() {
  const messages = draft();
  if (!messages.length) throw new Error("Type a message first.");
  lastRequest = chatRequest([...history, ...messages]);
  const reply = new Reply(showTokens);
  const turn = openTurn(messages, reply);
  const restoreDraft = clearDraft();
  const { signal } = setRunning(new AbortController());
  try {
    await stream(reply, signal);
    reply.end();
    history.push(...messages, reply.message);
    askForResults(reply.message.tool_calls ?? []);
  } catch (error) {
    if (!turn.isConnected) return;
    reply.end(`${signal.aborted ? "stopped" : "failed"}, and left out of the conversation`);
    failedTurn = turn;
    restoreDraft();
    if (!signal.aborted) throw error;
  } finally {
    setRunning(null);
  }
}

function openTurn(messages, reply) {
  const said = messages.map(({ role, content }) => {
    const label = element("span", { class: "label" }, role === "tool" ? "Tool result" : "You");
    return element("div", { class: "said" }, label, element("p", {}, content));
  });
  const turn = element("div", { class: "stack" }, ...said, reply.element);
  showError(null);
  failedTurn?.remove();
  byId("turns").append(turn);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  showTokens(reply);
  return turn;
}

/** Returns a function that puts the draft back. */
function clearDraft() {
  const [typed, results] = [byId("message").value, [...byId("results").children]];
  if (byId("results").contains(document.activeElement)) byId("message").focus();
  byId("message").value = "";
  byId("results").replaceChildren();
  return () => {
    byId("message").value ||= typed;
    byId("results").replaceChildren(...results);
  };
}

async function stream(reply, signal) {
  for await (const events of fetchEvents("chat", lastRequest, signal)) {
    keepingEnd(byId("turns"), () => {
      const changedFrom = reply.take(events);
      if (reply === shownReply) picture.update(reply, changedFrom);
    });
    const failure = events.find((event) => event.error);
    if (failure) throw new Error(`The reply broke off: ${failure.error.message}`);
  }
}

function setRunning(controller) {
  byId("send").textContent = controller ? "Stop" : "Send";
  return (running = controller);
}

function showTokens(reply) {
  shownReply?.element.classList.remove("shown");
  shownReply = reply;
  reply?.element.classList.add("shown");
  picture.show(reply ?? {});
}

function askForResults(calls) {
  const fields = calls.map((call) => {
    const field = element("textarea", { class: "code", rows: 1, "data-call": call.id, placeholder: "What the tool returned" });
    return element("label", {}, `Result of ${call.function.name}`, field);
  });
  byId("results").replaceChildren(...fields);
  if (document.activeElement === byId("message") && !byId("message").value) fields[0]?.control.focus();
}

function startAgain() {
  running?.abort();
  [history, lastRequest] = [[], null];
  byId("turns").replaceChildren();
  byId("results").replaceChildren();
  showError(null);
  showTokens(null);
  byId("message").focus();
}

/** The request that Send would make, or with nothing typed, the last one made. */
async function copyCurl() {
  const messages = draft();
  const request = messages.some((message) => message.content) ? chatRequest([...history, ...messages]) : lastRequest;
  if (!request) throw new Error("Type a message first.");
  byId("curl").value = curlCommand(request);
  byId("curl-dialog").showModal();
  try {
    await navigator.clipboard.writeText(byId("curl").value);
    byId("curl-note").textContent = "Copied.";
  } catch {
    byId("curl").select(); // only a page on HTTPS or on localhost has a clipboard
    byId("curl-note").textContent = "This browser lets only you copy it. It is selected.";
  }
}
