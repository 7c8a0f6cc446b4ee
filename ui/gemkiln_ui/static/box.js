// What the message box holds: a text and files, for a new message or for an edit.

import { complain } from "./faults.js";
import { settings } from "./settings.js";
import { $, ask, fill, latest } from "./shell.js";
import { view } from "./transcript.js";
import * as unsent from "./unsent.js";

const EMPTY = { text: "", files: [] };

export let files = [];
// Where the box's content is kept.
export let slot = null;
// The message that is being edited: its id, role and parent.
export let editing = null;

export const content = () => ({ text: $("#message").value, files });

export function outgoing() {
  const parent = editing ? editing.parent : view.leaf;
  return { conversation: view.conversation, parent, ...content(), settings: settings() };
}

export const measure = latest(async () => {
  const asked = outgoing();
  try {
    const { tray, meter } = await ask("composer", asked);
    if (asked.files === files) fill($("#tray"), tray);
    fill($("#meter"), meter);
  } catch (error) {
    if (asked.files.length) complain(error);
  }
  $("#tray").ariaBusy = asked.files !== files;
});

function show(next) {
  if ($("#message").value !== next.text) $("#message").value = next.text;
  if (next.files !== files) $("#tray").ariaBusy = true;
  files = next.files;
  if (!files.length) fill($("#tray"), "");
  resize();
  measure();
}

function resize() {
  const box = $("#message");
  box.style.height = "auto";
  if (box.scrollHeight) box.style.height = `${box.scrollHeight}px`;
}

const keep = (where, next) => unsent.write(where, next.text || next.files.length ? next : null);

export function typed() {
  resize();
  if (slot) keep(slot, content());
}

/** Changes what a slot holds, whether the box shows it or not. */
export function change(where, changed) {
  const next = changed(where === slot ? content() : (unsent.read(where) ?? EMPTY));
  keep(where, next);
  if (where === slot) show(next);
}

export const editSlot = (conversation, message) => unsent.slotOf(conversation, `edit.${message.id}`);

/** Shows the shown conversation's unsent message, or the edit of `message`. */
export function switchTo(message) {
  editing = message && { id: message.id, role: message.role, parent: message.parent };
  slot = message ? editSlot(view.conversation, message) : unsent.slotOf(view.conversation, "message");
  const next = unsent.read(slot) ?? { text: message?.text ?? "", files: message?.files ?? [] };
  unsent.write(unsent.slotOf(view.conversation, "editing"), message && { ...editing, text: message.text, files: message.files });
  $("#editing").hidden = !message;
  $("#editing span").textContent = `Editing ${message?.role === "user" ? "your message" : "the reply"}. The old version is kept.`;
  show(next);
}
