// The lead's page: figures that refresh themselves, and the controls over annotators and the round.

import { Refusal, byId, element, notify, post } from "./page.js";

const REFRESH_MS = 10000;

const number = (value) => Math.round(value).toLocaleString("en");
const share = (part, whole) => (whole ? `${number((100 * part) / whole)}% of ${number(whole)}` : "–");
const duration = (hours) => (hours < 1.5 ? `${Math.ceil(hours * 60)} min` : `${number(hours)} h`);

async function refresh(path, body) {
  try {
    if (path) await post(path, body);
    show(await post("overview"));
    notify("");
  } catch (error) {
    notify(error instanceof Refusal ? error.message : "The server is away, as it is while the models train.");
  }
}

function button(label, action) {
  return Object.assign(element("button", "", label), { onclick: action });
}

function linkControls({ name, token }, base) {
  const link = new URL(`${token}/`, base).href;
  const copy = button("Copy link", async () => {
    try {
      await navigator.clipboard.writeText(link);
      copy.textContent = "Copied";
    } catch {
      prompt(`The link for ${name}`, link); // browsers keep the clipboard from pages without TLS
    }
  });
  const renew = () => confirm(`The old link of ${name} will stop working.`) && refresh("invite", { name, renew: true });
  return [copy, button("New link", renew)];
}

function row(person, base) {
  const { name, excluded } = person;
  const controls = person.token && !excluded ? linkControls(person, base) : [];
  controls.push(button(excluded ? "Count again" : "Exclude", () => refresh("exclude", { name, excluded: !excluded })));
  return element(
    "tr",
    excluded ? "excluded" : "",
    element("td", "", element("bdi", "", name)),
    element("td", "", number(person.votes)),
    element("td", "", number(person.skips)),
    element("td", "", person.seconds ? person.seconds.toFixed(1) : "–"),
    element("td", person.leans ? "warning" : "", share(person.first, person.decided), person.leans ? " (biased)" : ""),
    element("td", "", share(person.gold_right, person.gold)),
    element("td", "controls", ...controls),
  );
}

function show({ round, title, done, total, closed, missing, per_hour, alpha, shared, annotators, public_url }) {
  byId("title").textContent = closed ? `${title}, closed` : title;
  byId("progress").value = total ? done / total : 0;
  byId("done").textContent = `${number(done)} of ${number(total)}`;
  byId("missing").textContent = `${number(missing)} votes to go`;
  byId("pace").textContent = per_hour ? number(per_hour) : "–";
  byId("left").textContent = per_hour && missing && !closed ? `about ${duration(missing / per_hour)} left` : "";
  byId("alpha").textContent = alpha === null ? "–" : alpha.toFixed(2);
  byId("shared").textContent = `Krippendorff’s α on ${number(shared)} seen twice; 0 is chance`;
  const base = public_url ? `${public_url}/` : new URL("..", location.href);
  byId("people").replaceChildren(...annotators.map((person) => row(person, base)));
  byId("close").hidden = round === null || (done === total && !closed);
  byId("close").textContent = closed ? "Reopen the round" : "Close the round";
  byId("close").onclick = () => {
    const question = `Go on to training with ${done} of ${total} pairs?`;
    if (closed || confirm(question)) refresh("close", { round, closed: !closed });
  };
}

byId("invite").onsubmit = (event) => {
  event.preventDefault();
  refresh("invite", { name: byId("name").value });
  event.target.reset();
};

refresh();
setInterval(() => document.hidden || refresh(), REFRESH_MS);
