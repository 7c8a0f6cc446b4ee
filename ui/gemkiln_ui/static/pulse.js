// Tells the server that a tab is open, and notices when the server changes, goes or comes back.

import { clearOutage, complain } from "./faults.js";
import { announce, ask, latest, make, on } from "./shell.js";

const PATIENCE = 10_000;
let revision = null;
let outage = null;

const pulse = latest(async () => {
  try {
    const answer = await ask("pulse", null, { signal: AbortSignal.timeout(PATIENCE) });
    const isNews = answer.revision !== revision;
    [revision, outage] = [answer.revision, null];
    clearOutage();
    if (isNews) announce("news");
  } catch (error) {
    complain(Object.assign(error, { isOutage: true }));
  }
});

/** The HTML that takes a result's place when one of Gradio's events has failed. */
export async function failureNote() {
  await pulse();
  const note = make("p", { className: "note error", role: "alert" });
  note.append(outage?.message ?? "The server could not do that. Try again.", " ");
  if (outage?.status === 401) {
    note.insertAdjacentHTML("beforeend", '<button type="button" class="link" data-action="sign-in">Sign in</button>');
  }
  return `<div class="ours">${note.outerHTML}</div>`;
}

export function startPulse() {
  on("outage", (error) => ([revision, outage] = [null, error]));
  new Worker(new URL("metronome.js", import.meta.url)).addEventListener("message", pulse);
  addEventListener("online", pulse);
  addEventListener("focus", pulse);
}
