// An assistant's message: folded from deltas as a client would, and drawn as it grows.

import { element } from "./dom.js";

const PROSE = { reasoning_content: "reasoning", reasoning: "reasoning", content: "content" };
const LABELS = { reasoning: "Reasoning", content: "Answer", arguments: "Call" };

export class MessageView {
  element = element("div", { class: "message" });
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

  #text(key, role, ...lead) {
    if (!this.#texts.has(key)) {
      const text = new Text();
      const label = element("span", { class: "label" }, LABELS[role]);
      this.element.append(element("div", { class: "block", "data-role": role }, label, element("p", {}, ...lead, text)));
      this.#texts.set(key, text);
    }
    return this.#texts.get(key);
  }
}
