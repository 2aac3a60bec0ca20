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
    addEventListener("scroll", () => this.#placeFacts(), { capture: true, passive: true });
    addEventListener("resize", () => this.#placeFacts());
    this.show({});
  }

  show({ prompt = [], tokens = [], parting = null }) {
    this.#prompt.show(prompt, parting?.position);
    this.#output.show(tokens);
    this.#forgetToken();
  }

  /** The reply that is shown has grown. The token that is picked may have changed, or have been taken back. */
  update({ prompt, parting }, changedFrom) {
    const isInOutput = this.#output.element.contains(this.#picked);
    this.#prompt.show(prompt, parting?.position);
    this.#output.redraw(changedFrom);
    if (!isInOutput) return;
    this.#output.pickAgain();
    if (!this.#picked.isConnected) this.#forgetToken();
  }

  scrollIntoView() {
    this.#panel.scrollIntoView({ block: "nearest" });
  }

  #describe(tokens, position, drawn) {
    this.#picked?.classList.remove("picked");
    this.#picked = drawn;
    drawn.classList.add("picked");
    const facts = describeToken(tokens, position);
    if (!facts.isEqualNode(this.#detail.firstChild)) this.#detail.replaceChildren(facts); // a screen reader tells each change
    this.#placeFacts();
  }

  #forgetToken() {
    this.#picked?.classList.remove("picked");
    this.#picked = null;
    this.#detail.classList.remove("out-of-the-way");
    this.#detail.replaceChildren(element("p", { class: "note" }, HINT));
  }

  /** The facts stick to the window's foot. If the token is there, they stand just above it. */
  #placeFacts() {
    if (!this.#picked) return;
    this.#detail.classList.remove("out-of-the-way");
    const token = this.#picked.getBoundingClientRect();
    const strip = this.#picked.parentElement.getBoundingClientRect();
    const isInView = token.top < Math.min(innerHeight, strip.bottom);
    if (!isInView || Math.min(token.bottom, strip.bottom) <= this.#detail.getBoundingClientRect().top) return;
    this.#detail.classList.add("out-of-the-way");
    this.#detail.style.setProperty("--token-top", `${token.top - this.#panel.getBoundingClientRect().top}px`);
  }
}
