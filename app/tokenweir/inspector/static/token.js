// One token: how it is drawn, and what is said of it.

import { counted, element } from "./dom.js";

const ROLES = {
  prompt: "prompt",
  reused: "reused from an earlier reply",
  image: "an image's slot",
  reasoning: "reasoning",
  content: "content",
  name: "call name",
  arguments: "arguments",
  structure: "structure",
  trimmed: "trimmed by a stop",
  dropped: "dropped",
  held: "still held back",
};
const PROMPT_ROLES = ["prompt", "reused", "image"];
const KINDS = { text: "ordinary token", control: "control token", unknown: "not in the vocabulary" };

export function drawToken(token) {
  const { kind = "text", spans } = token;
  const drawn = element("span", { class: `token ${kind}` }, ...spans.map((span) => drawSpan(token, span)));
  drawn.classList.toggle("was-held", "held_until" in token);
  drawn.classList.toggle("by-gateway", "by_gateway" in token);
  return drawn;
}

function drawSpan(token, [role, text]) {
  const shown = token.kind === "unknown" ? `id ${token.id}` : text.replaceAll("\n", "↵\n") || "◌";
  return element("span", { "data-role": role }, shown);
}

export function drawLegend(withPrompt) {
  const sample = (label, role, more) => element("li", {}, drawToken({ spans: [[role, label]], ...more }));
  const roles = Object.keys(ROLES).filter((role) => role !== "prompt" && (withPrompt || !PROMPT_ROLES.includes(role)));
  return element(
    "ul",
    { class: "legend", "aria-label": "Legend" },
    ...roles.map((role) => sample(ROLES[role], role)),
    sample("control token", "prompt", { kind: "control" }),
    sample("was held back", "prompt", { held_until: 0 }),
    sample("written by the gateway", "prompt", { by_gateway: true }),
  );
}

export function describeToken(tokens, position) {
  const token = tokens[position];
  const origin = token.by_gateway ? ", written by the gateway" : "";
  const facts = {
    Token: `${position + 1} of ${tokens.length} · id ${token.id} · ${KINDS[token.kind ?? "text"]}${origin}`,
    Bytes: token.bytes || "none",
  };
  const [firstRole, firstText] = token.spans[0];
  if (PROMPT_ROLES.includes(firstRole)) {
    facts.Text = quoted(firstText) + (firstRole === "prompt" ? "" : `, ${ROLES[firstRole]}`);
  } else {
    facts.Became = token.spans.map(([role, text]) => `${ROLES[role]} ${quoted(text)}`).join(", then ");
    facts.Held = holding(tokens, position);
  }
  const rows = Object.entries(facts).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  return element("dl", {}, ...rows);
}

const quoted = (text) => (text ? `“${text.replaceAll("\n", "↵")}”` : "(no whole character)");

function holding(tokens, position) {
  const { held_until: until, spans } = tokens[position];
  if (spans.some(([role]) => role === "held")) return "still";
  if (until === undefined) return "not at all";
  if (until === tokens.length) return "until the reply ended";
  const text = tokens[until].spans.map((span) => span[1]).join("");
  return `for ${counted(until - position, "token")}, until token ${until + 1} ${quoted(text)}`;
}
