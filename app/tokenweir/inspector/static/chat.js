// The chat view. A turn joins the conversation only once its reply is complete, so a failed one can be sent again.

import { byId, element, keepingEnd, onSubmit, showError } from "./dom.js";
import { fetchEvents } from "./gateway.js";
import { Picture } from "./picture.js";
import { Reply } from "./reply.js";
import { chatRequest, curlCommand } from "./request.js";

const picture = new Picture(byId("chat-tokens"), { withPrompt: true });
let history = [];
let images = []; // those attached to the draft, as content parts
let lastRequest = null;
let failedTurn = null;
let shownReply = null;
let running = null; // the AbortController of the reply that is streaming

export function startChat() {
  onSubmit(byId("composer"), () => running || send().catch(report));
  byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault()); // a double click
  byId("stop").addEventListener("click", () => running?.abort());
  byId("composer").noValidate = true; // the browser cannot point at a field in the folded settings
  byId("composer").addEventListener("keydown", (event) => {
    const isDraft = event.target.matches("#message, #results textarea");
    if (!isDraft || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  for (const id of ["tools", "tool-choice"]) byId(id).addEventListener("input", () => (byId("use-tools").checked = true));
  byId("copy-curl").addEventListener("click", () => copyCurl().catch(report));
  byId("images").addEventListener("change", () => attachImages().catch(report));
  byId("clear").addEventListener("click", startAgain);
}

const report = (error) => showError(byId("chat-error"), error);

async function attachImages() {
  images = await Promise.all([...byId("images").files].map(imagePart));
}

function imagePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** The messages that wait in the form: a result for each open call, and whatever was typed. */
function draft() {
  const results = [...byId("results").querySelectorAll("textarea")];
  const messages = results.map((field) => ({ role: "tool", tool_call_id: field.dataset.call, content: field.value }));
  const typed = byId("message").value;
  if (images.length) return [...messages, { role: "user", content: [...images, { type: "text", text: typed }] }];
  return typed.trim() ? [...messages, { role: "user", content: typed }] : messages;
}

async function send() {
  const messages = draft();
  if (!messages.length) throw new Error("Type a message first.");
  lastRequest = chatRequest([...history, ...messages]);
  const reply = new Reply(revealTokens);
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
    return element("div", { class: "said" }, label, element("p", {}, inWords(content)));
  });
  const turn = element("div", { class: "stack" }, ...said, reply.element);
  report(null);
  failedTurn?.remove();
  byId("turns").append(turn);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  showTokens(reply);
  return turn;
}

const inWords = (content) => (Array.isArray(content) ? content.map((part) => part.text ?? "[image]").join(" ") : content);

/** Returns a function that puts the draft back, before whatever has been typed or attached since. */
function clearDraft() {
  const [typed, results] = [byId("message").value, [...byId("results").children]];
  if (byId("results").contains(document.activeElement)) byId("message").focus();
  const files = [...byId("images").files];
  byId("message").value = byId("images").value = "";
  images = [];
  byId("results").replaceChildren();
  return () => {
    byId("message").value = [typed, byId("message").value].filter(Boolean).join("\n\n");
    const all = new DataTransfer();
    for (const file of [...files, ...byId("images").files]) all.items.add(file);
    byId("images").files = all.files;
    attachImages().catch(report);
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
  const hadFocus = document.activeElement.matches("#send, #stop");
  byId("send").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
  if (hadFocus) byId("message").focus({ preventScroll: true });
  return (running = controller);
}

function revealTokens(reply) {
  showTokens(reply);
  picture.scrollIntoView();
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
  report(null);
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
