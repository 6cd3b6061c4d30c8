// The panel under each tab that shows its code.

import { $, download, el } from "../dom.js";
import { literal } from "./python.js";

const MODULES = ["base64", "json", "os", "pathlib", "threading", "time", "wave"];

/** `files`, which the code opens, are offered: a recording or a pasted picture exists only in the page. */
export function showCode(view, code, files = []) {
  const url = new URL("v1", location.href).href;
  // The key itself is never shown.
  const client = `client = OpenAI(base_url=${literal(url)}, api_key=os.environ.get("OPENAI_API_KEY", "unused"))`;
  const body = `${client}\n${code.trim()}`;
  const unquoted = body.replace(/"(\\.|[^"\\])*"/g, "");
  const used = MODULES.filter((name) => new RegExp(`\\b${name}\\.`).test(unquoted));
  const head = [...used.map((name) => `import ${name}`), "from openai import OpenAI"].join("\n");
  const saves = files.map((file) => el("button", { onclick: () => download(file) }, `Save ${file.name}`));
  $(`${view}-code`).replaceChildren(
    el("summary", {}, "Show the code"),
    el("pre", { tabIndex: 0 }, `${head}\n\n${body}`),
    files.length ? el("div", { className: "row wraps" }, el("p", { className: "hint" }, "It reads:"), ...saves) : "",
  );
  $(`${view}-code`).hidden = false;
}

export function hideCode(view) {
  $(`${view}-code`).hidden = true;
}
