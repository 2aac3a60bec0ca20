// The frame of the page: its views, the model picker and the API key.

import { startChat } from "./chat.js";
import { byId, element, onSubmit, showError } from "./dom.js";
import { askForKey, fetchJson, onKeyChange, useKey } from "./gateway.js";
import { startPaste } from "./paste.js";
import { listRecent, startRecent } from "./recent.js";
import { forgetStatus, showStatus, showStatusIsOld } from "./status.js";

const VIEWS = ["chat", "paste", "recent", "status"];
const REFRESH_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 5000;
let models = [];
let timer;

function showView() {
  const current = VIEWS.find((view) => location.hash === `#${view}`) ?? VIEWS[0];
  for (const view of VIEWS) {
    byId(`${view}-view`).hidden = view !== current;
    document.querySelector(`nav a[href="#${view}"]`).ariaCurrent = view === current ? "page" : null;
  }
  if (current === "recent") listRecent();
  refresh();
}

async function refresh() {
  try {
    const status = await fetchJson("status", null, AbortSignal.timeout(PATIENCE_MILLISECONDS));
    models = status.models;
    listModels();
    showStatus(status);
    showError(byId("page-error"), whyNothingIsServed(status));
  } catch (error) {
    showStatusIsOld();
    showError(byId("page-error"), error);
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MILLISECONDS);
}

function whyNothingIsServed(status) {
  if (!status.is_started) return new Error("The gateway is still loading its models.");
  return status.models.length ? null : new Error("No model server has answered yet. The gateway's log says why.");
}

function listModels() {
  const picker = byId("model");
  const picked = picker.value;
  const names = models.map((model) => model.name);
  const listed = [...picker.options].map((option) => option.value);
  // To replace the options closes a picker that is open.
  if (JSON.stringify(names) !== JSON.stringify(listed)) {
    picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
    if (names.includes(picked)) picker.value = picked;
  }
  offerImages();
}

function offerImages() {
  const takesImages = models.find((model) => model.name === byId("model").value)?.takes_images;
  byId("attach").hidden = !(takesImages || byId("images").files.length);
}

onSubmit(byId("key-form"), () => {
  useKey(byId("key").value);
  byId("key").value = "";
  showView();
});
onKeyChange(() => {
  for (const form of document.forms) form.reset();
  models = [];
  listModels();
  forgetStatus();
});
byId("change-key").addEventListener("click", () => {
  if (byId("key-form").hidden) askForKey();
  else byId("key-form").hidden = true;
});
byId("model").addEventListener("change", offerImages);
window.addEventListener("hashchange", showView);
startChat();
startPaste();
startRecent();
showView();
