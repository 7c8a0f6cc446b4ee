// Sending and editing. A message leaves the box only once the server has it.

import * as box from "./box.js";
import { clearComplaints, complain } from "./faults.js";
import { skipPlayback, startReply } from "./replies.js";
import { $, announce, ask, isTouch, make, on } from "./shell.js";
import { isAtEnd, messageAt, showLatest, view } from "./transcript.js";
import { originals, store, uploadsSucceed } from "./tray.js";
import * as unsent from "./unsent.js";

const TYPING_PAUSE = 250;
const STILL_WRITING = "The reply is still being written. Wait for it, or press Stop.";

let sending = false;
let shownConversation = null;

const messageSlot = (conversation) => unsent.slotOf(conversation, "message");
const joined = (first, second, between = "") => ({
  text: [first.text, second.text].filter(Boolean).join(between),
  files: [...first.files, ...second.files],
});

async function send() {
  if (sending) return;
  sending = true;
  $("#send").ariaBusy = true;
  try {
    const { slot, editing } = box;
    await skipPlayback();
    if (view.running) throw new Error(STILL_WRITING);
    if (!(await uploadsSucceed()) || box.slot !== slot) return;
    const sent = box.outgoing();
    if (!sent.text.trim() && !sent.files.length) return;
    const conversation = editing?.role === "assistant" ? await revise(editing, sent) : await answer(sent);
    sent.files.forEach(({ digest }) => originals.delete(digest));
    if (editing) return endEdit(sent.conversation, slot);
    let since;
    box.change(slot, ({ text, files }) => {
      const rest = text.startsWith(sent.text) ? text.slice(sent.text.length) : text;
      since = { text: rest, files: files.filter((file) => !sent.files.includes(file)) };
      return { text: "", files: [] };
    });
    box.change(messageSlot(conversation), (held) => joined(since, held));
  } finally {
    sending = false;
    $("#send").ariaBusy = false;
  }
}

async function answer(sent) {
  try {
    return await startReply("send", sent);
  } catch (error) {
    const held = sent.files.map(({ digest }) => originals.get(digest)).filter(Boolean);
    if (error.status !== 404 || !held.length) throw error;
    // Another tab has removed the same file.
    for (const file of held) await store(file);
    return startReply("send", sent);
  }
}

async function revise(reply, sent) {
  await ask(`messages/${reply.id}/revise`, { text: sent.text });
  if (view.conversation === sent.conversation) await showLatest();
  announce("stored");
}

function edit(message) {
  leaveEdit();
  box.switchTo(message);
  markKeptEdits();
  $("#message").focus();
}

/** What was typed waits under its message. */
export function leaveEdit() {
  if (!box.editing) return false;
  const [{ text, files }, original] = [box.content(), view.messages.find(({ id }) => id === box.editing.id)];
  if (text === original?.text && JSON.stringify(files) === JSON.stringify(original.files)) unsent.write(box.slot, null);
  box.switchTo(null);
  markKeptEdits();
  return true;
}

function endEdit(conversation, slot) {
  unsent.write(slot, null);
  if (box.slot === slot) box.switchTo(null);
  else if (conversation !== view.conversation) unsent.write(unsent.slotOf(conversation, "editing"), null);
  markKeptEdits();
}

function markKeptEdits() {
  for (const holder of $("#messages").children) {
    const slot = box.editSlot(view.conversation, holder.dataset);
    holder.classList.toggle("edited", slot !== box.slot && Boolean(unsent.read(slot)));
  }
}

function showOwnUnsent() {
  if (shownConversation === view.conversation && !view.gone) return;
  // What was typed before the page had loaded, or into a conversation that was deleted elsewhere.
  const isHomeless = shownConversation === null || shownConversation === view.gone;
  const homeless = isHomeless ? box.content() : null;
  if (view.gone) unsent.forget(view.gone);
  shownConversation = view.conversation;
  box.switchTo(unsent.read(unsent.slotOf(view.conversation, "editing")));
  if (homeless?.text || homeless?.files.length) box.change(box.slot, (held) => joined(held, homeless, "\n\n"));
}

function pressed(event) {
  if (event.isComposing || event.keyCode === 229) return;
  // A phone's keyboard has no Shift+Enter, so there Enter makes a new line.
  if (event.key === "Enter" && !event.shiftKey && (!isTouch() || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    send().catch(complain);
  }
  const last = isAtEnd() && view.messages.findLast(({ role }) => role === "user");
  if (event.key === "ArrowUp" && last && !event.target.value && !box.files.length && !view.running) {
    event.preventDefault();
    edit(last);
  }
}

export function startComposer() {
  let pause;
  $("#message").addEventListener("input", () => {
    box.typed();
    clearTimeout(pause);
    pause = setTimeout(box.measure, TYPING_PAUSE);
  });
  $("#message").addEventListener("keydown", pressed);
  $("#composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send().catch(complain);
  });
  on("settings", box.measure);
  on("shown", () => {
    showOwnUnsent();
    markKeptEdits();
    $("#send").hidden = view.running;
    $("#stop").hidden = !view.running;
    if (!view.running) clearComplaints(STILL_WRITING);
    box.measure();
  });
}

function swatch(colour) {
  const canvas = make("canvas", { width: 320, height: 240 });
  Object.assign(canvas.getContext("2d"), { fillStyle: colour }).fillRect(0, 0, 320, 240);
  return new Promise((done) => canvas.toBlob((blob) => done(new File([blob], "swatch.png"))));
}

export const actions = {
  edit: (button) => edit(messageAt(button)),
  "leave-edit": leaveEdit,
  "discard-edit": () => endEdit(view.conversation, box.slot),
  example: async (button) => {
    const { colour } = button.dataset;
    const parts = { ...box.outgoing(), text: button.textContent, files: [] };
    if (colour) parts.files = [await ask("files?name=swatch.png", await swatch(colour))];
    await startReply("send", parts);
  },
};
