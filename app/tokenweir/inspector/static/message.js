// An assistant's message: folded from deltas as a client would, and drawn as it grows.

import { badge, counted, element } from "./dom.js";

const PROSE = { reasoning_content: "reasoning", reasoning: "reasoning", content: "content" };
const LABELS = { reasoning: "Reasoning", content: "Answer", arguments: "Call" };

/** What a reading that is already whole shows. */
export function drawReading(reading, ...notes) {
  const view = new MessageView();
  view.add(reading.message);
  view.take(reading);
  const json = element("pre", {}, JSON.stringify(reading.message, null, 2));
  const cause = reading.error ? element("p", { class: "error" }, `The reply failed: ${reading.error_message}`) : "";
  return [
    view.element,
    cause,
    element("p", { class: "note", role: "status" }, [...notes, endingOf(reading)].join(" · ")),
    element("details", {}, element("summary", {}, "As JSON"), json),
  ];
}

function endingOf({ error, client_left: hasLeft, finish_reason: reason }) {
  if (error) return `error: ${error}`;
  if (!hasLeft) return `finish: ${reason}`;
  return reason ? `finish: ${reason}, but the client had left` : "the client left before the reply ended";
}

export class MessageView {
  #remarks = element("ul", { class: "remarks" });
  #onRequest = element("ul", { class: "remarks" });
  element = element("div", { class: "message" }, this.#remarks, this.#onRequest);
  message = { role: "assistant", content: "" };
  #texts = new Map();

  /** A whole message is one delta. */
  add(delta) {
    for (const [field, role] of Object.entries(PROSE)) {
      if (!delta[field]) continue;
      this.message[field] = (this.message[field] ?? "") + delta[field];
      this.#text(field, role).appendData(delta[field]);
    }
    for (const { id, function: part } of delta.tool_calls ?? []) {
      const calls = (this.message.tool_calls ??= []);
      if (id) calls.push({ id, type: "function", function: { name: part.name, arguments: "" } });
      const call = calls.at(-1);
      call.function.arguments += part.arguments;
      this.#text(call, "arguments", element("b", {}, call.function.name), " ").appendData(part.arguments);
    }
  }

  /** Show whichever of these the gateway has told: they come all at once, or in several events of a stream. */
  take({ ignored, parting, remarks, calls }) {
    if (ignored?.length) this.#onRequest.append(drawIgnored(ignored));
    if (parting) this.#onRequest.append(drawParting(parting));
    if (remarks) this.#remarks.replaceChildren(...remarks.map(drawRemark));
    calls?.forEach(({ fault }, number) => {
      const verdict = fault ? badge("bad", `✕ ${fault}`) : badge("good", "✓ A whole call");
      this.#texts.get(this.message.tool_calls[number]).parentElement.after(verdict);
    });
  }

  #text(key, role, ...lead) {
    if (!this.#texts.has(key)) {
      const text = new Text();
      const label = element("span", { class: "label" }, LABELS[role]);
      this.#remarks.before(element("div", { class: "block", "data-role": role }, label, element("p", {}, ...lead, text)));
      this.#texts.set(key, text);
    }
    return this.#texts.get(key);
  }
}

function drawRemark({ kind, text, taken_back: takenBack }) {
  const loss = takenBack ? ["; it took back ", element("del", { class: "code" }, takenBack)] : [];
  return element("li", { class: kind }, text, ...loss, ".");
}

function drawIgnored(places) {
  return element("li", {}, "The request held what nothing acted on: ", element("code", {}, places.join(", ")), ".");
}

function drawParting({ position, lost, was, now, reason }) {
  const side = (name, text) => [element("dt", {}, name), element("dd", { class: "code" }, text.replaceAll("\n", "↵") || "(its end)")];
  return element(
    "li",
    { class: "parting" },
    `The prompt parts from the last one at token ${position + 1}, so a cache loses ${counted(lost, "token")}. ${reason}`,
    element("dl", {}, ...side("Was", was), ...side("Now", now)),
  );
}
