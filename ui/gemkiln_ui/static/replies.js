// Starts, follows and stops replies. They are the server's: a tab only watches the one it shows.

import { clearComplaints, complain } from "./faults.js";
import { changeSettings, settings } from "./settings.js";
import { $, announce, linesOf, on, request } from "./shell.js";
import { markLost, messageAt, play, refresh, showLatest, showParts, view, visits } from "./transcript.js";
import * as unsent from "./unsent.js";

let feed = null;

function leave() {
  feed?.connection.abort();
  feed = null;
  play(null);
}

/** Resolves to its conversation once the server has taken the request. */
export async function startReply(route, body = {}) {
  clearComplaints();
  const [visit, connection] = [visits, new AbortController()];
  const lines = linesOf(await request(route, { settings: settings(), ...body }, { signal: connection.signal }));
  const { value: first } = await lines.next();
  if (!first) throw new Error("The server went away. Try again.");
  if (visit === visits) {
    leave();
    play((feed = { connection, ...first }));
    const own = feed;
    await showLatest(first.conversation).catch(complain);
    follow(lines, own);
  } else {
    connection.abort();
  }
  announce("stored");
  return first.conversation;
}

/** A browser opens only six connections to a server, so a hidden tab gives its own up. */
async function join() {
  const { conversation, running } = view;
  if (feed && (feed.conversation !== conversation || document.hidden)) leave();
  if (feed || !running || document.hidden) return;
  const own = (feed = { connection: new AbortController(), conversation, parts: {} });
  async function* lines() {
    const response = await request(`conversations/${conversation}/reply`, null, { signal: own.connection.signal });
    if (response.status === 200) yield* linesOf(response);
  }
  await follow(lines(), own);
}

async function follow(lines, own) {
  try {
    for await (const line of lines) {
      if (feed !== own) return;
      Object.assign(own, line, { parts: { ...own.parts, ...line.parts } });
      play(own);
      showParts();
    }
    if (feed !== own) return;
    leave();
    await refresh();
    announce("stored");
    // A fault of the disk cannot be stored with the reply.
    if (own.error && !$("#messages").textContent.includes(own.error)) complain(new Error(own.error));
  } catch (error) {
    if (error.name === "AbortError" || (feed && feed !== own)) return;
    leave();
    markLost();
    complain(error);
  }
}

export async function stop() {
  if (!view.running) return;
  await request(`conversations/${view.conversation}/reply`, null, { method: "DELETE" });
  leave();
  await refresh();
  announce("stored");
}

/** A reply that has ended, and whose steps are still being played, holds up no message. */
export async function skipPlayback() {
  if (!feed?.isPlayback && !feed?.ended) return;
  leave();
  await refresh();
}

const routeOf = (element, action) => `messages/${messageAt(element).id}/${action}`;
const resultsSlot = (form) => unsent.slotOf(view.conversation, `results.${messageAt(form).id}`);
const resultsIn = (form) => [...form.querySelectorAll("textarea")].map((box) => box.value);

function restoreResults() {
  for (const form of document.querySelectorAll("#messages .calls")) {
    const { results } = unsent.read(resultsSlot(form)) ?? {};
    form.querySelectorAll("textarea").forEach((box, at) => (box.value = results?.[at] ?? box.value));
  }
}

export function startReplies() {
  on("shown", join);
  on("shown", restoreResults);
  on("outage", () => {
    if (!view.running) return;
    leave();
    markLost();
  });
  document.addEventListener("visibilitychange", join);
  $("#messages").addEventListener("input", ({ target: { form } }) => {
    if (form) unsent.write(resultsSlot(form), { results: resultsIn(form) });
  });
}

export const actions = {
  stop,
  retry: (button) => startReply(routeOf(button, "retry")),
  continue: (button) => startReply(routeOf(button, "continue")),
  "give-results": async (button) => {
    const slot = resultsSlot(button);
    await startReply(routeOf(button, "results"), { results: resultsIn(button.form) });
    unsent.write(slot, null);
  },
  "go-faster": async (button) => {
    const [route, visit] = [routeOf(button, "continue"), visits];
    changeSettings(JSON.parse(button.dataset.settings));
    announce("settings-chosen");
    await stop();
    // The reply may have finished just before the stop.
    if (visit === visits && $("#messages [data-action=continue]")) await startReply(route);
  },
};
