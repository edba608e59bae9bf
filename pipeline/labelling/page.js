// What both pages share. Text only ever enters a page as a text node, so markup in it stays text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function notify(message) {
  byId("notice").textContent = message;
  byId("notice").hidden = !message;
}

// The server understood and said no, so sending the same again cannot help.
export class Refusal extends Error {}

export async function post(path, body = {}) {
  const response = await fetch(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(15000),
  });
  if (!response.ok) throw new (response.status < 500 ? Refusal : Error)(await response.text());
  return response.status === 204 ? null : response.json();
}
