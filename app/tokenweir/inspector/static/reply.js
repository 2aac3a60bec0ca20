// One reply in the conversation: its message, its tokens and its figures.

import { button, counted, element } from "./dom.js";
import { MessageView } from "./message.js";

export class Reply {
  prompt = [];
  tokens = [];
  parting = null;
  lastTurn = null; // what the gateway compares the next prompt with
  #view = new MessageView();
  #figures = element("span", { class: "figures grow", role: "status" }, "Waiting for the first token…");
  #sentAt = performance.now();
  #first = null; // the first read that brought tokens: its time, and how many
  #lastAt = 0;
  #ending = "";
  #calls = [];
  #footer;

  constructor(showTokens) {
    this.#footer = element("div", { class: "row note" }, this.#figures, button("Show tokens", () => showTokens(this)));
    this.element = element("article", { class: "reply" }, this.#view.element, this.#footer);
    this.#figures.ariaBusy = "true"; // a screen reader is told the figures once, at the end
  }

  /** As it joins the conversation: a call that was cut off cannot be run, so it is left out. */
  get message() {
    const { tool_calls: calls = [], ...message } = this.#view.message;
    const ended = calls.filter((_, number) => this.#calls[number].outcome !== "unfinished");
    return ended.length ? { ...message, tool_calls: ended } : message;
  }

  /** Take the events of one read. Returns the position of the first token that they changed. */
  take(events) {
    let changedFrom = this.tokens.length;
    for (const event of events) {
      if (event.prompt) [this.prompt, this.parting] = [event.prompt, event.parting];
      if (event.tokens) {
        this.tokens.length = event.start; // any after it have changed, or were taken back
        for (const token of event.tokens) this.tokens.push(token);
        changedFrom = Math.min(changedFrom, event.start);
        this.#lastAt = performance.now();
      }
      for (const choice of event.choices ?? []) {
        this.#view.add(choice.delta);
        if (choice.finish_reason) this.#ending = ending(choice);
      }
      if (event.calls) [this.#calls, this.lastTurn] = [event.calls, event.last_turn];
      this.#view.take(event);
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

  offer(action) {
    this.#footer.append(action);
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
