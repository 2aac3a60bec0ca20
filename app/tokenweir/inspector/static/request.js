// The chat request that the form describes, and the same as a curl command.

import { byId } from "./dom.js";
import { hasKey } from "./gateway.js";

const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };

export function chatRequest(messages) {
  const system = byId("system").value;
  const request = {
    model: byId("model").value,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
  };
  if (byId("use-tools").checked) {
    request.tools = readTools(byId("tools").value);
    if (byId("tool-choice").value !== "auto") request.tool_choice = byId("tool-choice").value;
  }
  const stops = byId("stops").value.split("\n").filter(Boolean);
  if (stops.length) request.stop = stops.map((stop) => stop.replace(/\\([nt\\])/g, (_, sign) => ESCAPES[sign]));
  for (const input of byId("settings").querySelectorAll("input[type=number]")) {
    if (!input.validity.valid) throw new Error(`${input.labels[0].textContent.trim()}: ${input.validationMessage}`);
    if (input.value) request[input.name] = input.valueAsNumber;
  }
  return request;
}

export function readTools(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

/** The key is left to the shell, so that the command can be passed around. */
export function curlCommand(request) {
  return [
    `curl -N ${quoted(new URL("v1/chat/completions", location.origin + location.pathname).href)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(request, null, 2))}`,
  ].join(" \\\n  ");
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
