// The chat view. A turn joins the conversation only once its reply is complete, so a failed one can be sent again.

import { button, byId, element, keepingEnd, onSubmit, showError } from "./dom.js";
import { fetchEvents, onKeyChange } from "./gateway.js";
import { Picture } from "./picture.js";
import { Reply } from "./reply.js";
import { chatRequest, curlCommand } from "./request.js";

const picture = new Picture(byId("chat-tokens"), { withPrompt: true });
let history = [];
let images = []; // those attached to the draft, as content parts
let lastRequest = null;
let lastTurn = null; // as the gateway described it, to find where the next prompt parts from it
let failedTurn = null;
let shownReply = null;
let running = null; // the AbortController of the reply that is streaming

export function startChat() {
  onSubmit(byId("composer"), () => {}); // Enter in a setting sends nothing
  byId("composer").noValidate = true; // the browser cannot point at a field in the folded settings
  byId("composer").addEventListener("keydown", takeEnter);
  onPress(byId("send"), sendDraft);
  onPress(byId("stop"), () => running?.abort());
  for (const id of ["tools", "tool-choice"]) byId(id).addEventListener("input", () => (byId("use-tools").checked = true));
  byId("copy-curl").addEventListener("click", () => copyCurl().catch(report));
  byId("images").addEventListener("change", () => attachImages().catch(report));
  byId("clear").addEventListener("click", () => {
    startAgain();
    byId("message").focus();
  });
  byId("model").addEventListener("change", () => (lastTurn = null)); // another model has cached none of it
  onKeyChange(startAgain);
  onKeyChange(() => (images = []));
}

/** A double click counts once, and leaves the cursor in the message. A disabled button would swallow the cursor. */
function onPress(control, action) {
  control.addEventListener("click", (event) => {
    byId("message").focus({ preventScroll: true });
    if (event.detail <= 1) action();
  });
}

/** Enter sends only from a field that has text, and first goes to any result that has none. */
function takeEnter(event) {
  const field = event.target;
  if (!field.matches("#message, #results textarea") || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (event.repeat || !(field.value.trim() || images.length)) return;
  if (field !== byId("message") && missingResult()) missingResult().focus();
  else sendDraft();
}

const resultFields = () => [...byId("results").querySelectorAll("textarea")];
const missingResult = () => !byId("empty-results")?.checked && resultFields().find((field) => !field.value.trim());
const sendDraft = () => running || send().catch(report);

function report(error) {
  showError(byId("chat-error"), error);
  if (!error) return;
  // Of an error that is longer than the box, the start is shown.
  const [box, place] = [byId("conversation"), byId("chat-error").getBoundingClientRect()];
  box.scrollTop += place.top - box.getBoundingClientRect().top - Math.max(box.clientHeight - place.height, 0);
}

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
  const messages = resultFields().map((field) => ({ role: "tool", tool_call_id: field.dataset.call, content: field.value }));
  const typed = byId("message").value;
  if (images.length) return [...messages, { role: "user", content: [...images, { type: "text", text: typed }] }];
  return typed.trim() ? [...messages, { role: "user", content: typed }] : messages;
}

async function send() {
  const missing = missingResult();
  if (missing) {
    report(new Error("Each call needs its result first."));
    return missing.focus();
  }
  const messages = draft();
  if (!messages.length) throw new Error("Type a message first.");
  lastRequest = chatRequest([...history, ...messages]);
  const reply = new Reply(revealTokens);
  const taken = takeDraft();
  const turn = openTurn(messages, reply);
  const { signal } = setRunning(new AbortController());
  try {
    await stream(reply, signal);
    history.push(...messages, reply.message);
    lastTurn = reply.lastTurn;
    keepingEnd(byId("conversation"), () => reply.end());
    askForResults(reply.message.tool_calls ?? []);
  } catch (error) {
    if (!turn.isConnected) return;
    failedTurn = turn;
    keepingEnd(byId("conversation"), () => leaveOut(reply, taken, signal.aborted));
    if (!signal.aborted) throw error;
  } finally {
    setRunning(null);
  }
}

/** The calls are open again. The message comes back unasked only after a failure, and only into an empty field. */
function leaveOut(reply, taken, wasStopped) {
  reply.end(`${wasStopped ? "stopped" : "failed"}, and left out of the conversation`);
  byId("results").replaceChildren(...taken.results);
  if (!(taken.typed || taken.files.length)) return;
  if (!(wasStopped || byId("message").value)) return restoreMessage(taken);
  const offer = button("Edit the message", () => {
    restoreMessage(taken);
    byId("message").focus();
    offer.remove();
  });
  reply.offer(offer);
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
  byId("conversation").scrollTop = byId("conversation").scrollHeight;
  showTokens(reply);
  return turn;
}

const inWords = (content) => (Array.isArray(content) ? content.map((part) => part.text ?? "[image]").join(" ") : content);

/** Empty the form, and return what it held. */
function takeDraft() {
  const taken = { typed: byId("message").value, files: [...byId("images").files], results: [...byId("results").children] };
  if (byId("results").contains(document.activeElement)) byId("message").focus();
  byId("message").value = byId("images").value = "";
  images = [];
  byId("results").replaceChildren();
  return taken;
}

/** It goes before whatever has been typed or attached since. */
function restoreMessage({ typed, files }) {
  byId("message").value = [typed, byId("message").value].filter(Boolean).join("\n\n");
  const all = new DataTransfer();
  for (const file of [...files, ...byId("images").files]) all.items.add(file);
  byId("images").files = all.files;
  attachImages().catch(report);
}

async function stream(reply, signal) {
  for await (const events of fetchEvents("chat", { ...lastRequest, last_turn: lastTurn }, signal)) {
    keepingEnd(byId("conversation"), () => {
      const changedFrom = reply.take(events);
      if (reply === shownReply) picture.update(reply, changedFrom);
    });
    const failure = events.find((event) => event.error);
    if (failure) throw new Error(`The reply broke off: ${failure.error.message}`);
  }
}

function setRunning(controller) {
  byId("send").ariaDisabled = String(Boolean(controller));
  byId("stop").ariaDisabled = String(!controller);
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

/** The fields follow the reply. The view moves only as far as the first, so that what was said of the calls stays in it. */
function askForResults(calls) {
  if (!calls.length) return;
  const fields = calls.map((call, number) => {
    const field = element("textarea", { class: "code", rows: 1, "data-call": call.id, placeholder: "What the tool returned" });
    const which = calls.length > 1 ? ` (call ${number + 1} of ${calls.length})` : "";
    return element("label", {}, `Result of ${call.function.name}${which}`, field);
  });
  const allowEmpty = element("input", { id: "empty-results", type: "checkbox" });
  byId("results").replaceChildren(...fields, element("label", { class: "check" }, allowEmpty, "Allow empty results"));
  const box = byId("conversation");
  const overhang = fields[0].getBoundingClientRect().bottom + 4 - box.getBoundingClientRect().bottom;
  if (overhang < box.clientHeight) box.scrollTop += Math.max(overhang, 0); // unless the reader has scrolled away
  if (document.activeElement === byId("message") && !byId("message").value) fields[0].control.focus();
}

function startAgain() {
  running?.abort();
  [history, lastRequest, lastTurn] = [[], null, null];
  byId("turns").replaceChildren();
  byId("results").replaceChildren();
  report(null);
  showTokens(null);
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
