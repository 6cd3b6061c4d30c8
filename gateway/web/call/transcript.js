// A call's messages, kept in step with its events.

import { Message } from "../parts/message.js";

const HEARD = "conversation.item.input_audio_transcription";

export class Transcript {
  #log;
  #messages = new Map();

  constructor(log) {
    this.#log = log;
  }

  /** What the caller has said or typed. */
  get turns() {
    return [...this.#messages.values()].filter(({ role, text }) => role === "user" && text).map(({ text }) => text);
  }

  note(itemId, content) {
    this.#messages.get(itemId)?.note(content);
  }

  handle(event) {
    const { item } = event;
    const id = event.item_id ?? item?.id;
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        return this.#message(id, "user");
      case "conversation.item.added": {
        const message = this.#message(id, item.role);
        if (item.content[0]?.type === "input_text") message.finish(item.content[0].text);
        return;
      }
      case `${HEARD}.delta`:
        return this.#message(id, "user").add(event.delta);
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        return this.#messages.get(id).add(event.delta);
      case `${HEARD}.completed`:
        this.#messages.get(id).finish(event.transcript);
        return event.transcript.trim() || this.note(id, "No words heard");
      case `${HEARD}.failed`:
        this.#messages.get(id).finish();
        return this.note(id, event.error.message);
      case "response.output_item.done":
        return this.#messages.get(id).finish();
      case "conversation.item.retrieved":
        return this.#messages.get(id).cut(item.content[0].transcript);
    }
  }

  /** Nothing more will come for the messages that are still open. */
  close() {
    for (const { element } of this.#messages.values()) element.ariaBusy = "false";
  }

  #message(id, role) {
    if (!this.#messages.has(id)) this.#messages.set(id, new Message(this.#log, role));
    return this.#messages.get(id);
  }
}
