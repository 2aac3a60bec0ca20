// A run of tokens to point at or step through. Only the last ones are drawn until more are asked for.

import { button, counted, element, keepingEnd } from "./dom.js";
import { drawToken } from "./token.js";

const PAGE = 2000;

export class Strip {
  #tokens = [];
  #first = 0; // the position of the first token drawn
  #limit = PAGE;
  #picked = -1;
  #parting; // the position of the first token that the last prompt did not have
  #count = element("span", { class: "note grow" });
  #earlier = button("Show earlier tokens", () => this.#showFrom(this.#first - 1));
  #toParting = button("Show where it parts", () => this.#showFrom(this.#parting));
  #box;
  #onPick;

  constructor(title, onPick) {
    this.#onPick = onPick;
    this.#box = element("div", { class: "strip", tabindex: 0, role: "group", "aria-label": `${title} tokens` });
    const heading = element("div", { class: "row" }, element("h3", { class: "label" }, title), this.#count, this.#toParting, this.#earlier);
    this.element = element("div", { class: `run ${title.toLowerCase()}` }, heading, this.#box);
    this.#box.addEventListener("pointerover", ({ target }) => this.#point(target.closest(".token")));
    this.#box.addEventListener("keydown", (event) => this.#step(event));
    this.#box.addEventListener("focus", () => this.#pick(this.#picked < 0 ? this.#tokens.length - 1 : this.#picked));
  }

  show(tokens, parting) {
    if (tokens === this.#tokens) return;
    [this.#tokens, this.#limit, this.#picked] = [tokens, PAGE, -1];
    this.#parting = parting;
    this.#toParting.hidden = !(parting < tokens.length);
    this.#box.replaceChildren();
    this.redraw(0);
  }

  /** The tokens from this position on are new, or have changed. */
  redraw(changedFrom) {
    const [box, total] = [this.#box, this.#tokens.length];
    const first = Math.max(total - this.#limit, 0);
    const start = Math.max(changedFrom, first);
    keepingEnd(box, () => {
      for (let count = box.children.length - (changedFrom - this.#first); count > 0; count--) box.lastChild?.remove();
      for (let count = first - this.#first; count > 0 && box.firstChild; count--) box.firstChild.remove();
      for (const token of this.#tokens.slice(start)) box.append(drawToken(token));
    });
    this.#first = first;
    box.children[this.#parting - first]?.classList.add("parts-here");
    this.#count.textContent = (first ? `the last ${this.#limit.toLocaleString("en")} of ` : "") + counted(total, "token");
    this.#earlier.hidden = first === 0;
  }

  pickAgain() {
    this.#pick(this.#picked);
  }

  /** Draw as many more pages as it takes, and go to this token. */
  #showFrom(position) {
    this.#limit = Math.max(this.#limit, Math.ceil((this.#tokens.length - position) / PAGE) * PAGE);
    this.#box.replaceChildren();
    this.redraw(0);
    this.#box.focus();
    this.#reveal(position);
  }

  #point(drawn) {
    if (drawn) this.#pick(this.#first + Array.prototype.indexOf.call(this.#box.children, drawn));
  }

  #step(event) {
    const last = this.#tokens.length - 1;
    const wanted = { ArrowLeft: this.#picked - 1, ArrowRight: this.#picked + 1, Home: 0, End: last }[event.key];
    if (wanted === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#reveal(Math.min(Math.max(wanted, this.#first), last));
  }

  #reveal(position) {
    this.#box.children[position - this.#first]?.scrollIntoView({ block: "nearest" });
    this.#pick(position);
  }

  #pick(position) {
    const drawn = this.#box.children[position - this.#first];
    if (drawn) this.#onPick(this.#tokens, (this.#picked = position), drawn);
  }
}
