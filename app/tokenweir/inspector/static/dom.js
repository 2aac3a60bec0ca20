// The one way in which the page makes elements. A string child is always text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function button(label, action) {
  const made = element("button", { type: "button", class: "quiet" }, label);
  made.addEventListener("click", action);
  return made;
}

export const badge = (mood, text) => element("span", { class: `badge ${mood}` }, text);

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Make a change, and follow it down unless the reader has scrolled away from the end. */
export function keepingEnd(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

/** Show an error in a box, or with none, empty the box. */
export function showError(box, error) {
  box.textContent = error?.message ?? "";
  box.classList.toggle("access", error?.name === "AccessError");
}
