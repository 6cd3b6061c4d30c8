// One message in a call's transcript or a chat.

import { el } from "../dom.js";

export class Message {
  #words = el("span");
  #unheard = el("del", { title: "Interrupted before this was heard" });
  #footer = el("div", { className: "footer" });

  /** Screen readers wait for `finish`, rather than read each word as it comes. */
  constructor(log, role, media = []) {
    this.role = role;
    this.element = el(
      "div",
      { className: `message ${role}`, ariaBusy: "true" },
      el("span", { className: "unseen" }, role === "user" ? "You:" : "Model:"),
      ...media,
      el("p", { className: "bubble", dir: "auto" }, this.#words, this.#unheard),
      this.#footer,
    );
    log.append(this.element);
  }

  get text() {
    return this.#words.textContent;
  }

  add(text) {
    this.#words.append(this.text ? text : text.trimStart());
  }

  finish(text = this.text) {
    this.#words.replaceChildren(text.trim());
    this.element.ariaBusy = "false";
  }

  /** Strikes out what follows `heard`. */
  cut(heard) {
    const whole = this.text + this.#unheard.textContent;
    this.finish(heard);
    this.#unheard.textContent = whole.slice(this.text.length).trimStart();
    this.#words.append(whole.slice(this.text.length, whole.length - this.#unheard.textContent.length));
  }

  note(...content) {
    this.#footer.append(el("span", {}, ...content));
  }
}
