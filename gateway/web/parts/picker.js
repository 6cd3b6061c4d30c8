// A view's model and voice menus, and the note that says what is amiss with the chosen model.

import { $, drawList, el, setText } from "../dom.js";
import { onOverview, server, unknownModels } from "../overview.js";

export class Picker {
  #view;
  #tasks;
  #onChange;
  #chosen = { model: null, voice: null };

  /** Drives the elements `VIEW-model`, `VIEW-note` and any `VIEW-voice`. `onChange` is given the model, if any. */
  constructor(view, tasks, onChange) {
    this.#view = view;
    this.#tasks = tasks;
    this.#onChange = onChange;
    for (const menu of ["model", "voice"]) {
      this.#menu(menu)?.addEventListener("change", (event) => {
        this.#chosen[menu] = event.target.value;
        this.#draw();
      });
    }
    onOverview(() => this.#draw());
  }

  get model() {
    return server.models.find((model) => model.name === this.#menu("model").value);
  }

  get voice() {
    return this.#menu("voice").value || undefined;
  }

  #menu(name) {
    return $(`${this.#view}-${name}`);
  }

  #draw() {
    const models = server.models.filter((model) => this.#tasks.includes(model.task));
    const names = models.map(({ name }) => [name, name]);
    fill(this.#menu("model"), names, this.#chosen.model ?? server.defaults[this.#view]);
    const { model } = this;
    const stock = (model?.voices ?? []).map((name) => [name, name]);
    const custom = model?.clones ? server.customVoices.map(({ id, label }) => [id, `${label} (custom)`]) : [];
    if (this.#menu("voice")) fill(this.#menu("voice"), [...stock, ...custom], this.#chosen.voice);
    setText($(`${this.#view}-note`), model ? noteOn(model) : this.#whyNone());
    this.#onChange(model);
  }

  #whyNone() {
    const unknown = unknownModels();
    if (unknown.length) return waitingFor(unknown);
    const task = this.#tasks[0];
    return server.limited ? `This API key may not use any ${task} model.` : `No ${task} model is served here.`;
  }
}

export function noteOn(model) {
  if (model.problem) return model.problem;
  if (model.awaited.length) return waitingFor(model.awaited);
  const notes = [
    model.loading.length && `Loading ${model.loading.join(", ")}.`,
    model.asleep.length && `Asleep: ${model.asleep.join(", ")}. A request that wakes a model takes longer.`,
    model.random_weights && `${model.name} runs on random weights, so its output is meaningless.`,
  ];
  return notes.filter(Boolean).join(" ");
}

const waitingFor = (names) => `Waiting for a worker to load ${names.join(", ")}.`;

function fill(select, options, wanted) {
  drawList(select, options, ([value, label]) => el("option", { value }, label));
  if (select.value !== wanted && options.some(([value]) => value === wanted)) select.value = wanted;
  select.disabled = !options.length;
}
