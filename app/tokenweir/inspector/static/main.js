// The frame of the page: its views, the model picker and the API key.

import { startChat } from "./chat.js";
import { byId, element, onSubmit } from "./dom.js";
import { fetchJson, useKey } from "./gateway.js";
import { startPaste } from "./paste.js";
import { showStatus } from "./status.js";

const VIEWS = ["chat", "paste", "status"];
const RETRY_MILLISECONDS = 2000;
let retry;

function showView() {
  const current = VIEWS.find((view) => location.hash === `#${view}`) ?? VIEWS[0];
  for (const view of VIEWS) {
    byId(`${view}-view`).hidden = view !== current;
    document.querySelector(`nav a[href="#${view}"]`).ariaCurrent = view === current ? "page" : null;
  }
  refresh();
}

async function refresh() {
  clearTimeout(retry);
  try {
    const status = await fetchJson("status");
    byId("key-form").hidden = true;
    listModels(status.models.map((model) => model.name));
    showStatus(status.models);
    const problem = whyNothingIsServed(status);
    byId("page-error").textContent = problem;
    if (problem) retry = setTimeout(refresh, RETRY_MILLISECONDS);
  } catch (error) {
    byId("page-error").textContent = error.message;
  }
}

function whyNothingIsServed(status) {
  if (!status.is_started) return "The gateway is still loading its models.";
  return status.models.length ? "" : "No model server has answered yet. The gateway's log says why.";
}

function listModels(names) {
  const picker = byId("model");
  const picked = picker.value;
  picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  if (names.includes(picked)) picker.value = picked;
}

onSubmit(byId("key-form"), () => {
  useKey(byId("key").value);
  byId("key").value = "";
  refresh();
});
byId("refresh").addEventListener("click", refresh);
window.addEventListener("hashchange", showView);
startChat();
startPaste();
showView();
