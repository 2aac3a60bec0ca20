// An assistant's message: folded from deltas as a client would, and drawn as it grows.

import { badge, element } from "./dom.js";

const PROSE = { reasoning_content: "reasoning", reasoning: "reasoning", content: "content" };
const LABELS = { reasoning: "Reasoning", content: "Answer", arguments: "Call" };
const OUTCOMES = {
  complete: ["good", "✓ A whole call"],
  malformed: ["bad", "✕ Malformed: its arguments are not valid JSON"],
  unfinished: ["bad", "✕ Cut off before its end"],
};

/** What a reading that is already whole shows. */
export function drawReading(reading, ...notes) {
  const view = new MessageView();
  view.add(reading.message);
  for (const mend of reading.mends ?? []) view.addMend(mend);
  view.conclude(reading);
  const json = element("pre", {}, JSON.stringify(reading.message, null, 2));
  const ending = reading.error ? `error: ${reading.error}` : `finish: ${reading.finish_reason}`;
  return [
    view.element,
    element("p", { class: "note", role: "status" }, [...notes, ending].join(" · ")),
    element("details", {}, element("summary", {}, "As JSON"), json),
  ];
}

export class MessageView {
  #remarks = element("ul", { class: "remarks" });
  element = element("div", { class: "message" }, this.#remarks);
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

  addMend({ reason, position, taken_back: takenBack }) {
    const text = takenBack.map((token) => token.spans[0][1]).join("");
    const loss = text ? ["; it took back ", element("del", { class: "code" }, text)] : [];
    this.#remarks.append(element("li", {}, `At token ${position + 1}, the gateway mended the reply: ${reason}`, ...loss, "."));
  }

  /** Say what became of each call, and where the model departed from its format. */
  conclude({ call_outcomes: outcomes, slips }) {
    this.message.tool_calls?.forEach((call, number) => {
      const outcome = outcomes[number] ?? "unfinished";
      this.#texts.get(call).parentElement.after(badge(...OUTCOMES[outcome]));
    });
    for (const { position, what } of slips) this.#remarks.append(element("li", {}, `At token ${position + 1}, ${what}.`));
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
