// Builds elements. Strings only ever become text nodes.

const NEAR_END_PX = 48;
// A browser may ask where to save a file before it reads it.
const DOWNLOAD_MS = 600_000;

export const $ = (id) => document.getElementById(id);

export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Leaves the same text alone, so that a screen reader does not say it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const drawnFrom = new WeakMap();

/** Redraws only if `items` changed, so that polling takes away no focus and closes no menu. */
export function drawList(parent, items, draw) {
  const source = JSON.stringify(items);
  if (drawnFrom.get(parent) === source) return;
  drawnFrom.set(parent, source);
  parent.replaceChildren(...items.map(draw));
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!isBusy(event.submitter)) action();
  });
}

/** Runs `action`, and shows why it failed in `notice`. Being stopped is no failure. */
export async function reporting(notice, action) {
  notice.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") notice.textContent = error.message;
  }
}

const isBusy = (button) => button?.ariaDisabled === "true";

/** The button is not really disabled meanwhile, or it would lose the focus. */
export async function whileBusy(button, label, action) {
  if (isBusy(button)) return;
  const idle = button.textContent;
  Object.assign(button, { textContent: label, ariaDisabled: "true" });
  try {
    await action();
  } finally {
    Object.assign(button, { textContent: idle, ariaDisabled: null });
  }
}

/** Runs `redraw`. If that hides or disables the control that has the focus, the first of `heirs` that can takes it. */
export function keepingFocus(heirs, redraw) {
  const focused = document.activeElement;
  const isUsable = (control) => control.checkVisibility() && !control.matches(":disabled");
  redraw();
  if (focused && !isUsable(focused)) heirs.find(isUsable)?.focus({ preventScroll: true });
}

/** Gives an <audio> element a new file, or none, and frees the old one. */
export function setAudio(audio, blob) {
  URL.revokeObjectURL(audio.src);
  if (blob) audio.src = URL.createObjectURL(blob);
  else audio.removeAttribute("src");
  audio.load();
}

/** Saves a file among the user's downloads. */
export function download(blob, name = blob.name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/** Keeps the end of a log in view, whatever makes it grow, until the reader scrolls up. */
export function followEnd(log) {
  let [following, top] = [true, 0];
  const follow = () => {
    if (log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX) following = true;
    else if (log.scrollTop < top) following = false;
    if (following) log.scrollTop = log.scrollHeight;
    top = log.scrollTop;
  };
  new MutationObserver(follow).observe(log, { childList: true, subtree: true });
  new ResizeObserver(follow).observe(log);
}

export const duration = (ms) => (ms < 999.5 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
