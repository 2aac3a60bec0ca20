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

  constructor(panel, { withPrompt }) {
    const strips = withPrompt ? [this.#prompt, this.#output] : [this.#output];
    const heading = element("div", { class: "heading" }, element("h2", {}, "Tokens"));
    panel.append(heading, ...strips.map((strip) => strip.element), drawLegend(), this.#detail);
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

  #describe(tokens, position, drawn) {
    this.#picked?.classList.remove("picked");
    this.#picked = drawn;
    drawn.classList.add("picked");
    this.#detail.replaceChildren(describeToken(tokens, position));
  }
}
