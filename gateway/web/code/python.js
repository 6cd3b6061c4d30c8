// Writes values and SDK calls as Python.

/** Python that is written as it stands. */
export class Raw {
  constructor(text) {
    this.text = text;
  }
}

export function literal(value) {
  if (value instanceof Raw) return value.text;
  if (value instanceof File) return `open(${literal(value.name)}, "rb")`;
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${given(value).map(([name, each]) => `${literal(name)}: ${literal(each)}`).join(", ")}}`;
}

/** `extras` are this server's own fields, which the SDK has no arguments for. */
export function invocation(method, fields, extras = {}) {
  const all = { ...fields, extra_body: given(extras).length ? extras : undefined };
  const lines = given(all).map(([name, value]) => `    ${name}=${literal(value)},`);
  return [`client.${method}(`, ...lines, ")"].join("\n");
}

const given = (fields) => Object.entries(fields).filter(([, value]) => value !== undefined);
