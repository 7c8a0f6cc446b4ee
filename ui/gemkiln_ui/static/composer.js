// The message that is being written, with its files. It is cleared only once the server has it.

import { settings } from "./settings.js";
import { $, announce, ask, clearComplaints, complain, fill, kept, latest, on } from "./shell.js";
import { messageAt, refresh, startReply, view } from "./transcript.js";

const TYPING_PAUSE = 250;
const STILL_WRITING = "The reply is still being written. Wait for it, or stop it with Esc.";
const FIRST_STRIP_BUDGET = 2240;
const [QUICK_BYTES, MOST_FILE_BYTES] = [20e6, 900e6];

const [tab, browser] = [kept("sessionStorage"), kept("localStorage")];
const originals = new Map();
let files = [];
let budget = browser.get("budget", 280);
let uploads = Promise.resolve();
// The message that is being edited, and what was in the box before.
let editing = null;
let sending = false;
let box;

function draft() {
  const parent = editing ? editing.message.parent : view.leaf;
  return { conversation: view.conversation, parent, text: box.value, files, settings: settings() };
}

const measure = latest(async () => {
  const asked = draft();
  try {
    const { tray, meter } = await ask("composer", asked);
    if (asked.files === files) fill($("#tray"), tray);
    fill($("#meter"), meter);
  } catch (error) {
    if (asked.files.length) complain(error);
  }
  $("#tray").ariaBusy = asked.files !== files;
});

function set(text, nextFiles = files) {
  if (box.value !== text) box.value = text;
  if (nextFiles !== files) $("#tray").ariaBusy = true;
  files = nextFiles;
  if (!files.length) fill($("#tray"), "");
  typed();
  measure();
}

function typed() {
  box.style.height = "auto";
  if (box.scrollHeight) box.style.height = `${box.scrollHeight}px`;
  const key = editing ? `edit.${editing.conversation}` : "draft";
  tab.set(key, { text: box.value, files, message: editing?.message.id });
}

export function attach(chosen) {
  clearComplaints();
  for (const file of chosen) uploads = uploads.then(() => upload(file).catch(complain));
  return uploads;
}

function store(file) {
  const how = { name: file.name, image_tokens: files[0]?.image_tokens ?? budget };
  return ask(`files?${new URLSearchParams(how)}`, file);
}

async function upload(file) {
  if (editing?.message.role === "assistant") throw new Error("A reply cannot hold a file.");
  Object.assign($("#uploading"), { hidden: false, textContent: `Reading ${file.name}` });
  try {
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error(`Cannot read '${file.name}': it is a folder, or has moved. Choose a file.`);
    });
    // The server would refuse these too, but only after a long upload.
    const [, media] = (file.size > QUICK_BYTES && /^(audio|video)\//.exec(file.type)) || [];
    if (media) {
      throw new Error(`Cannot read '${file.name}': the model takes no ${media}. Send text or pictures.`);
    }
    if (file.size > MOST_FILE_BYTES) {
      throw new Error(`Cannot read '${file.name}': it is larger than 900 MB. Scale it down.`);
    }
    const stored = await store(file);
    originals.set(stored.digest, file);
    set(box.value, [...files, stored]);
  } finally {
    $("#uploading").hidden = true;
  }
}

export async function send() {
  if (sending) return;
  if (view.running) throw new Error(STILL_WRITING);
  sending = true;
  $("#send").ariaBusy = true;
  try {
    const [faults, meantFor, meantAs] = [$("#faults").childElementCount, view.conversation, editing];
    await uploads;
    if ($("#faults").childElementCount > faults) return; // a file that was meant to go along failed
    if (view.conversation !== meantFor || editing !== meantAs) return;
    const sent = draft();
    if (!sent.text.trim() && !sent.files.length) return;
    if (editing?.message.role === "assistant") {
      await ask(`messages/${editing.message.id}/revise`, { text: sent.text });
      await refresh();
      announce("stored");
    } else {
      await startReply("send", sent).catch(async (error) => {
        const held = sent.files.map(({ digest }) => originals.get(digest)).filter(Boolean);
        if (error.status !== 404 || !held.length) throw error;
        // Another tab has removed the same file.
        for (const file of held) await store(file);
        await startReply("send", sent);
      });
    }
    sent.files.forEach(({ digest }) => originals.delete(digest));
    if (meantAs) tab.set(`edit.${meantFor}`, null);
    if (meantAs || editing) return editing === meantAs && endEdit();
    const typedSince = box.value.startsWith(sent.text) ? box.value.slice(sent.text.length) : box.value;
    set(typedSince, files.filter((file) => !sent.files.includes(file)));
  } finally {
    sending = false;
    $("#send").ariaBusy = false;
  }
}

function edit(message, typedSoFar = message) {
  const { conversation } = view;
  editing = { message, conversation, before: editing?.before ?? [box.value, files] };
  $("#editing").hidden = false;
  $("#editing span").textContent = `Editing ${message.role === "user" ? "your message" : "the reply"}. The old version is kept.`;
  set(typedSoFar.text, typedSoFar.files);
  box.focus();
}

/** An edit waits in its conversation while the tab shows another, or reloads. */
function resumeEdit() {
  leaveEdit();
  const waiting = tab.get(`edit.${view.conversation}`, {});
  const message = view.messages.find(({ id }) => id === waiting.message);
  if (message) edit(message, waiting);
}

export function endEdit() {
  if (editing) tab.set(`edit.${editing.conversation}`, null);
  return leaveEdit();
}

function leaveEdit() {
  if (!editing) return false;
  const { before } = editing;
  editing = null;
  $("#editing").hidden = true;
  set(...before);
  return true;
}

function choose({ target }) {
  const value = Number(target.value) || null;
  if (target.dataset.setting === "image_tokens") {
    browser.set("budget", (budget = value));
    const least = (file) => file.strip_tokens && Math.max(file.strip_tokens, 2 * value);
    set(box.value, files.map((file) => ({ ...file, image_tokens: value, strip_tokens: least(file) })));
  } else {
    change(target, () => ({ strip_tokens: value }));
  }
}

const fileAt = (element) => files[element.closest("[data-index]").dataset.index];

function change(element, changes) {
  const chosen = fileAt(element);
  set(box.value, files.map((file) => (file === chosen ? { ...file, ...changes(file) } : file)));
}

function pressed(event) {
  if (event.isComposing || event.keyCode === 229) return;
  // A phone's keyboard has no Shift+Enter, so there Enter makes a new line.
  const sends = !matchMedia("(pointer: coarse)").matches || event.ctrlKey || event.metaKey;
  if (event.key === "Enter" && !event.shiftKey && sends) {
    event.preventDefault();
    send().catch(complain);
  }
  const last = view.messages.findLast(({ role }) => role === "user");
  if (event.key === "ArrowUp" && last && !box.value && !files.length && !view.running) {
    event.preventDefault();
    edit(last);
  }
}

function takeFiles(event, transfer) {
  if (!transfer?.files.length || !box.checkVisibility()) return;
  // A word processor copies a picture of its text along with the text.
  if (event.type === "paste" && transfer.types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...transfer.files]);
}

export function startComposer() {
  box = $("#message");
  let pause;
  box.addEventListener("input", () => {
    typed();
    clearTimeout(pause);
    pause = setTimeout(measure, TYPING_PAUSE);
  });
  box.addEventListener("keydown", pressed);
  $("#composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send().catch(complain);
  });
  $("#tray").addEventListener("change", choose);
  $("#chooser").addEventListener("change", ({ target }) => {
    attach([...target.files]);
    target.value = "";
  });
  document.addEventListener("paste", (event) => takeFiles(event, event.clipboardData));
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      const isOurs = event.dataTransfer?.types.includes("Files") && box.checkVisibility();
      $("#talk").classList.toggle("dropping", isOurs && type === "dragover");
      if (isOurs) event.preventDefault();
      if (type === "drop") takeFiles(event, event.dataTransfer);
    });
  }
  on("settings", measure);
  on("opened", resumeEdit);
  on("shown", () => {
    const hadFocus = document.activeElement === $(view.running ? "#send" : "#stop");
    $("#send").hidden = view.running;
    $("#stop").hidden = !view.running;
    if (hadFocus) box.focus();
    if (!view.running && $("#faults").textContent.includes(STILL_WRITING)) clearComplaints();
    measure();
  });
  const saved = tab.get("draft", { text: "", files: [] });
  set(box.value || saved.text, saved.files);
}

function swatch(colour) {
  const canvas = Object.assign(document.createElement("canvas"), { width: 320, height: 240 });
  Object.assign(canvas.getContext("2d"), { fillStyle: colour }).fillRect(0, 0, 320, 240);
  return new Promise((done) => canvas.toBlob((blob) => done(new File([blob], "swatch.png"))));
}

export const actions = {
  edit: (button) => edit(messageAt(button)),
  "cancel-edit": () => endEdit() && box.focus(),
  "choose-files": () => $("#chooser").click(),
  cut: (button) =>
    change(button, (file) => ({ strip_tokens: Math.max(FIRST_STRIP_BUDGET, 4 * file.image_tokens) })),
  unstage: async (button) => {
    const gone = fileAt(button);
    set(box.value, files.filter((file) => file !== gone));
    box.focus();
    const held = [...files, ...(editing?.before[1] ?? [])];
    if (!held.some(({ digest }) => digest === gone.digest)) await ask(`files/${gone.digest}/discard`, {});
  },
  example: async (button) => {
    const { colour } = button.dataset;
    const parts = { ...draft(), text: button.textContent, files: [] };
    if (colour) parts.files = [await ask("files?name=swatch.png", await swatch(colour))];
    await startReply("send", parts);
  },
};
