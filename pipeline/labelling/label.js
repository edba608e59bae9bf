// The annotator's page. It moves on only once the server has stored the answer.

import { Refusal, byId, element, notify, post } from "./page.js";

const SETTLE_MS = 350; // a new pair takes no answer this soon, or a double click would answer it unseen
const RETRY_MS = 1500;

const tab = (sessionStorage.tab ??= crypto.getRandomValues(new Uint32Array(2)).join("-"));
const choices = [...document.querySelectorAll("[data-choice]")];
let state = null;
let timer = null;
let latest = 0;

function showTurns(id, turns) {
  const nodes = turns.map(({ role, blocks }) => {
    const parts = blocks.map(({ kind, text }) => element("div", kind, text));
    if (!blocks.some(({ text }) => text.trim())) parts.push(element("div", "empty"));
    if (role === "tools") return element("details", "turn", element("summary", "role", role), ...parts);
    return element("div", "turn", ...(role ? [element("div", "role", role)] : []), ...parts);
  });
  byId(id).replaceChildren(...nodes);
}

function show(next) {
  const { task, done, total } = next;
  if (task && task.ticket !== state?.task?.ticket) {
    for (const id of ["prompt", "a", "b"]) showTurns(id, task[id]);
    scrollTo(0, 0);
  }
  state = next;
  byId("annotator").textContent = next.annotator;
  byId("answers").textContent = `· ${next.answers} answered`;
  byId("guidelines").textContent = next.guidelines;
  byId("guide").hidden = !next.guidelines;
  byId("progress").value = total ? done / total : 0;
  byId("count").textContent = `${done} of ${total} pairs`;
  byId("task").hidden = !task;
  byId("idle").hidden = Boolean(task);
  byId("idle").textContent = next.full
    ? "This round is complete. Thank you! Leave the page open, and the next round will appear here."
    : "The pairs that are left are with other people. If one comes free, it will appear here.";
  byId("undo").disabled = !next.undo;
  timer = task
    ? setTimeout(() => choices.forEach((button) => (button.disabled = false)), SETTLE_MS)
    : setTimeout(() => send("next"), RETRY_MS);
}

// Requests are safe to repeat, so one that gets no reply is sent again until it does.
async function send(path, body = {}) {
  const request = ++latest;
  clearTimeout(timer);
  if (path !== "next") for (const button of [...choices, byId("undo")]) button.disabled = true;
  const reply = await post(path, { tab, ...body }).catch((error) => error);
  if (request !== latest) return;
  if (reply instanceof Refusal) {
    notify(reply.message);
  } else if (reply instanceof Error) {
    if (path !== "next") notify("Not saved yet: the server is away. Keep this page open, and it will be sent again.");
    else if (!state?.full) notify("The server is away. This page will carry on when it is back.");
    timer = setTimeout(() => send(path, body), RETRY_MS);
  } else {
    notify("");
    show(reply);
  }
}

for (const button of choices) {
  button.onclick = () => {
    button.blur(); // or the space bar, meant to scroll, would press it again
    send("answer", { ticket: state.task.ticket, choice: button.dataset.choice });
  };
}
byId("undo").onclick = () => {
  byId("undo").blur();
  send("undo", { ticket: state.undo });
};

addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  // Where a layout types no Latin letter or digit on a key, its place on the keyboard decides.
  const typed = /^[a-z0-9]$/i.test(event.key) ? event.key : /^(?:Key|Digit)(.)$/.exec(event.code)?.[1];
  document.querySelector(`[data-key="${typed?.toLowerCase()}"]`)?.click();
});

send("next");
