// What the server offers now. Views read `server`, and are told when to look again.

import { requestJson } from "./api.js";
import { $ } from "./dom.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10_000;
// Checking reads every custom voice's audio, so it is done seldom, and only while the list is shown.
const CHECK_VOICES_MS = 10_000;

export const server = {
  models: [],
  defaults: {},
  workers: [],
  queues: {},
  customVoices: [],
  unreadableVoices: [],
  damagedVoices: {},
  limited: false,
  error: null,
};

const listeners = [];
let latest = 0;
let voicesCheckedAt = -Infinity;

export const onOverview = (listener) => listeners.push(listener);

export const isLocked = () => server.error?.status === 401;

/** The views are hidden while a key is asked for, so whatever listens or plays in them has to stop. */
export const onLocked = (listener) => onOverview(() => isLocked() && listener());

/** The speech model that has an ability, "clones" or "designs". A ready one comes first. */
export function speechModelThat(ability) {
  const able = server.models.filter((model) => model.task === "speech" && model[ability]);
  return able.find((model) => !model.awaited.length) ?? able[0];
}

/** Models that no worker has described yet. */
export const unknownModels = () => server.models.filter((model) => !model.task).map((model) => model.name);

/** Returns the name trimmed. The API would take one that is in use, and the older voice would lose it. */
export function checkVoiceName(typed) {
  const name = typed.trim();
  if (!name) throw new Error("Give the voice a name.");
  const taken = server.customVoices.find((voice) => voice.name.toLowerCase() === name.toLowerCase());
  if (taken) throw new Error(`You already have a voice named ${taken.name}. Choose another name.`);
  return name;
}

export async function watchServer() {
  if (!document.hidden && !isLocked()) await refresh();
  setTimeout(watchServer, POLL_MS);
}

/** Looks now, rather than at the next poll. */
export async function refresh() {
  const mine = ++latest;
  const news = await read().catch((error) => ({ error }));
  if (mine !== latest) return;
  Object.assign(server, news);
  for (const listener of listeners) listener();
}

async function read() {
  const checks = !$("voices").hidden && performance.now() - voicesCheckedAt > CHECK_VOICES_MS;
  if (checks) voicesCheckedAt = performance.now();
  const signal = AbortSignal.timeout(PATIENCE_MS);
  return { ...(await requestJson(`playground/overview?check_voices=${checks}`, { signal })), error: null };
}
