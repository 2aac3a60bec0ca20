// The paste view.

import { byId, element, onSubmit } from "./dom.js";
import { fetchJson } from "./gateway.js";
import { MessageView } from "./message.js";
import { Picture } from "./picture.js";
import { readTools } from "./request.js";

const picture = new Picture(byId("paste-tokens"), { withPrompt: false });
let latest = 0; // a slow answer must not replace a newer one

export function startPaste() {
  onSubmit(byId("paste-form"), read);
}

async function read() {
  const attempt = ++latest;
  byId("paste-error").textContent = "";
  byId("paste-result").replaceChildren(element("p", { class: "note" }, "Reading…"));
  picture.show({});
  try {
    const reading = await fetchJson("paste", pasteRequest());
    if (attempt === latest) showReading(reading);
  } catch (error) {
    if (attempt !== latest) return;
    byId("paste-result").replaceChildren();
    byId("paste-error").textContent = error.message;
  }
}

function pasteRequest() {
  const tools = byId("pasted-tools").value.trim();
  return {
    model: byId("model").value,
    output: byId("pasted").value,
    is_ids: JSON.parse(byId("pasted-kind").value),
    tools: tools ? readTools(tools) : null,
  };
}

function showReading({ message, finish_reason: finish, tokens }) {
  const view = new MessageView();
  view.add(message);
  const json = element("pre", {}, JSON.stringify(message, null, 2));
  byId("paste-result").replaceChildren(
    element("h2", {}, "What a client would get"),
    view.element,
    element("p", { class: "note", role: "status" }, `finish: ${finish}`),
    element("details", {}, element("summary", {}, "As JSON"), json),
  );
  picture.show({ tokens });
}
