// Builds elements. Strings only ever become text nodes.

const NEAR_END_PX = 48;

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
    action();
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

export async function whileBusy(button, label, action) {
  const idle = button.textContent;
  Object.assign(button, { textContent: label, disabled: true });
  try {
    await action();
  } finally {
    Object.assign(button, { textContent: idle, disabled: false });
  }
}

/** Gives an <audio> element a new file, or none, and frees the old one. */
export function setAudio(audio, blob) {
  URL.revokeObjectURL(audio.src);
  if (blob) audio.src = URL.createObjectURL(blob);
  else audio.removeAttribute("src");
  audio.load();
}

/** Gives a link a new file to download, or none, and frees the old one. */
export function setDownload(link, file) {
  URL.revokeObjectURL(link.href);
  if (file) Object.assign(link, { href: URL.createObjectURL(file), download: file.name });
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
