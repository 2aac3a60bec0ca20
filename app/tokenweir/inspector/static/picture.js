// The token panel: the prompt, the output, a legend, and the facts of the token that is pointed at.

import { element } from "./dom.js";
import { Strip } from "./strip.js";
import { describeToken, drawLegend } from "./token.js";

const HINT = "Point at a token, or step through them with ← and →, to see its id, its bytes and how long it was held back.";

export class Picture {
  #prompt = new Strip("Prompt", (...picked) => this.#describe(...picked));
  #output = new Strip("Output", (...picked) => this.#describe(...picked));
  #detail = element("div", { class: "detail", "aria-live": "polite" });
  #picked = null;
  #panel;

  constructor(panel, { withPrompt }) {
    this.#panel = panel;
    const strips = withPrompt ? [this.#prompt, this.#output] : [this.#output];
    const heading = element("div", { class: "heading" }, element("h2", {}, "Tokens"));
    panel.append(heading, ...strips.map((strip) => strip.element), drawLegend(withPrompt), this.#detail);
    this.show({});
  }

  show({ prompt = [], tokens = [] }) {
    this.#prompt.show(prompt);
    this.#output.show(tokens);
    this.#picked?.classList.remove("picked");
    this.#detail.replaceChildren(element("p", { class: "note" }, HINT));
  }

  /** The reply that is shown has grown. */
  update({ prompt }, changedFrom) {
    this.#prompt.show(prompt);
    this.#output.redraw(changedFrom);
  }

  scrollIntoView() {
    this.#panel.scrollIntoView({ block: "nearest" });
  }

  #describe(tokens, position, drawn) {
    this.#picked?.classList.remove("picked");
    this.#picked = drawn;
    drawn.classList.add("picked");
    this.#detail.replaceChildren(describeToken(tokens, position));
    // The facts stick to the window's foot. If the token is there, they go to its head.
    this.#detail.classList.remove("out-of-the-way");
    const wouldCover = drawn.getBoundingClientRect().bottom > this.#detail.getBoundingClientRect().top;
    this.#detail.classList.toggle("out-of-the-way", wouldCover && drawn.getBoundingClientRect().top > innerHeight / 2);
  }
}
