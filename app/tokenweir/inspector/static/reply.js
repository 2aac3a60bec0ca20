// One reply in the conversation: its message, its tokens and its figures.

import { button, counted, element } from "./dom.js";
import { MessageView } from "./message.js";

export class Reply {
  prompt = [];
  tokens = [];
  #view = new MessageView();
  #figures = element("span", { class: "figures grow", role: "status" }, "Waiting for the first token…");
  #sentAt = performance.now();
  #first = null; // the first read that brought tokens: its time, and how many
  #lastAt = 0;
  #ending = "";

  constructor(showTokens) {
    const footer = element("div", { class: "row note" }, this.#figures, button("Show tokens", () => showTokens(this)));
    this.element = element("article", { class: "reply" }, this.#view.element, footer);
    this.#figures.ariaBusy = "true"; // a screen reader is told the figures once, at the end
  }

  get message() {
    return this.#view.message;
  }

  /** Take the events of one read. Returns the position of the first token that they changed. */
  take(events) {
    let changedFrom = this.tokens.length;
    for (const event of events) {
      if (event.prompt) this.prompt = event.prompt;
      if (event.tokens) {
        event.tokens.forEach((token, offset) => (this.tokens[event.start + offset] = token));
        changedFrom = Math.min(changedFrom, event.start);
        this.#lastAt = performance.now();
      }
      for (const choice of event.choices ?? []) {
        this.#view.add(choice.delta);
        if (choice.finish_reason) this.#ending = ending(choice);
      }
    }
    if (this.tokens.length) {
      this.#first ??= { at: this.#lastAt, count: this.tokens.length };
      this.#showFigures();
    }
    return changedFrom;
  }

  end(remark = this.#ending) {
    this.#ending = remark;
    this.#showFigures();
    this.#figures.ariaBusy = "false";
  }

  #showFigures() {
    const figures = [counted(this.tokens.length, "token")];
    if (this.#first) {
      const [later, seconds] = [this.tokens.length - this.#first.count, (this.#lastAt - this.#first.at) / 1000];
      figures.push(`first after ${Math.round(this.#first.at - this.#sentAt)} ms`);
      if (later && seconds) figures.push(`${(later / seconds).toFixed(1)} tokens/s`);
    }
    this.#figures.textContent = [...figures, this.#ending].filter(Boolean).join(" · ");
  }
}

function ending({ finish_reason: reason, stop_reason: stop }) {
  return stop == null ? `finish: ${reason}` : `finish: ${reason} at ${JSON.stringify(stop)}`;
}
