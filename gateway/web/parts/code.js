// The Python that does what a tab just did.

import { $, el } from "../dom.js";

/** Python that is written as it stands. */
export class Raw {
  constructor(text) {
    this.text = text;
  }
}

export function literal(value) {
  if (value instanceof Raw) return value.text;
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${given(value).map(([name, each]) => `${literal(name)}: ${literal(each)}`).join(", ")}}`;
}

export function invocation(method, fields) {
  const lines = given(fields).map(([name, value]) => `    ${name}=${literal(value)},`);
  return [`client.${method}(`, ...lines, ")"].join("\n");
}

export const opened = (file) => new Raw(`open(${literal(file.name)}, "rb")`);

/** The key itself is never shown. */
export function showCode(view, lines, imports = []) {
  const url = new URL("v1", location.href).href;
  const client = `client = OpenAI(base_url=${literal(url)}, api_key=os.environ.get("OPENAI_API_KEY", "unused"))`;
  const head = [...imports, "os"].map((name) => `import ${name}`);
  const code = [...head, "from openai import OpenAI", "", client, ...lines].join("\n");
  $(`${view}-code`).replaceChildren(el("summary", {}, "Show the code"), el("pre", { tabIndex: 0 }, code));
  $(`${view}-code`).hidden = false;
}

const given = (fields) => Object.entries(fields).filter(([, value]) => value !== undefined);
