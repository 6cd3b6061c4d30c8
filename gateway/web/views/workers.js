// The Workers tab.

import { showModelsSample } from "../code/samples.js";
import { $, drawList, el } from "../dom.js";
import { onOverview, server } from "../overview.js";

const TASKS = { speech: "Speech", transcription: "Transcription", chat: "Chat", duplex: "Full-duplex calls" };
const RESTING = { asleep: "Asleep", loading: "Loading" };

onOverview(() => {
  drawList($("workers-list"), server.error ? [] : server.workers, workerCard);
  $("workers-none").hidden = Boolean(server.error) || server.models.some((model) => model.problem);
  const models = server.models.map((model) => ({ ...model, queue: server.queues[model.name], state: stateOf(model) }));
  drawList($("workers-models"), models, modelRow);
});

showModelsSample();

function workerCard({ id, device, models }) {
  const loads = models.map(({ name, jobs, max_jobs, state }) =>
    el(
      "label",
      { className: "load" },
      el("span", {}, name),
      el("span", { className: "hint" }, RESTING[state] ?? `${jobs} of ${max_jobs} jobs`),
      el("progress", { max: max_jobs, value: jobs }),
    ),
  );
  const heading = el("div", { className: "row" }, el("h2", { className: "grow" }, id), tag(device));
  return el("div", { className: "card fields" }, heading, el("div", { className: "loads" }, ...loads));
}

function stateOf({ awaited, problem, asleep, loading, parts }) {
  if (server.error) return { tone: "bad", text: "Offline" };
  if (problem) return { tone: "bad", text: "Down" };
  if (awaited.length) return { tone: "warn", text: "No worker yet" };
  if (loading.length) return { tone: "warn", text: RESTING.loading };
  if (!asleep.length) return { tone: "good", text: "Ready" };
  return { tone: "idle", text: asleep.length < parts.length ? "Partly asleep" : RESTING.asleep };
}

function modelRow(model) {
  const { name, problem, queue } = model;
  const state = el("span", { className: "state" }, model.state.text);
  state.dataset.tone = model.state.tone;
  const heading = el("h3", {}, name, model.random_weights && tag("Random weights", "warn"));
  return el(
    "li",
    {},
    el("div", { className: "grow" }, heading, el("p", { className: "hint" }, problem || abilities(model))),
    queue && el("span", { className: "hint" }, queued(queue)),
    state,
  );
}

function abilities({ task, parts, takes, voices, clones, designs }) {
  if (parts.length) return `Cascade of ${parts.join(", ")}`;
  const notes = [
    TASKS[task],
    task === "chat" && takes.length && `takes ${takes.join(", ")}`,
    task === "chat" && voices.length && "speaks",
    clones && "clones voices",
    designs && "designs voices",
  ];
  return notes.filter(Boolean).join(" · ");
}

const queued = ({ live, ongoing, standard }) =>
  `${live + ongoing + standard} queued${live ? ` (${live} for calls)` : ""}`;

const tag = (text, tone = "") => el("span", { className: `tag ${tone}` }, text);
