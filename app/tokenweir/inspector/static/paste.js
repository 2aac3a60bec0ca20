// The paste view.

import { byId, counted, element, onSubmit, showError } from "./dom.js";
import { fetchJson, onKeyChange } from "./gateway.js";
import { drawReading } from "./message.js";
import { Picture } from "./picture.js";
import { readTools } from "./request.js";

const picture = new Picture(byId("paste-tokens"), { withPrompt: false });
let latest = 0; // a slow answer must not replace a newer one

export function startPaste() {
  onSubmit(byId("paste-form"), read);
  onKeyChange(forget);
}

function forget() {
  latest++;
  showError(byId("paste-error"), null);
  byId("paste-result").replaceChildren();
  picture.show({});
}

async function read() {
  forget();
  const attempt = latest;
  byId("paste-result").append(element("p", { class: "note" }, "Reading…"));
  try {
    const reading = await fetchJson("paste", pasteRequest());
    if (attempt === latest) showReading(reading);
  } catch (error) {
    if (attempt !== latest) return;
    byId("paste-result").replaceChildren();
    showError(byId("paste-error"), error);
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

function showReading(reading) {
  const how = reading.read_as === "ids" ? `read as ${counted(reading.tokens.length, "id")}` : "read as text";
  const warnings = reading.bad_entries.map((entry) => element("li", {}, `“${entry}” is not an id of this model.`));
  byId("paste-result").replaceChildren(
    element("ul", { class: "remarks" }, ...warnings),
    element("h2", {}, "What a client would get"),
    ...drawReading(reading, how),
  );
  picture.show(reading);
}
