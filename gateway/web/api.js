// Requests to the server. Paths are relative, so the page also works under a proxy's prefix.

const KEY = "omni-gateway.key";

export const UNREACHABLE = "The server cannot be reached.";
export const CUT_OFF = "The connection was lost before the reply ended.";

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

export const setKey = (key) => sessionStorage.setItem(KEY, key);

export const forgetKey = () => sessionStorage.removeItem(KEY);

/** Throws the server's own message, with its `status` and `param`. */
export async function request(path, { json, body, method = json || body ? "POST" : "GET", signal } = {}) {
  const headers = {};
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  if (json) headers["content-type"] = "application/json";
  if (json) body = JSON.stringify(json);
  const reply = await fetch(path, { method, headers, body, signal }).catch(explaining(UNREACHABLE));
  if (reply.ok) return reply;
  const envelope = await reply.json().catch(() => null);
  const message = envelope?.error?.message ?? `The server answered with status ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status, param: envelope?.error?.param });
}

export function form(fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value !== undefined) data.set(name, value);
  return data;
}

/** A browser cannot give a WebSocket a header, so the key goes as a subprotocol. */
export function openSocket(path, query) {
  const url = new URL(`${path}?${new URLSearchParams(query)}`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const key = encodeURIComponent(sessionStorage.getItem(KEY) ?? "").replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, ["realtime", `percent-encoded-api-key.${key}`]);
}

export const requestJson = async (path, options) => (await request(path, options)).json();

/** The server-sent events of a reply, as objects. */
export async function* requestEvents(path, options) {
  const reader = (await request(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(explaining(CUT_OFF));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      options.signal.throwIfAborted();
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw Object.assign(new Error(event.error.message), { param: event.error.param });
      yield event;
    }
  }
}

/** A browser's own words for a network failure say nothing. */
const explaining = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};
