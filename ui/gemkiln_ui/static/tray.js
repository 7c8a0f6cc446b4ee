// The files of the message that is being written.

import * as box from "./box.js";
import { clearComplaints, complain } from "./faults.js";
import { $, ask, kept, on } from "./shell.js";
import { view } from "./transcript.js";
import * as unsent from "./unsent.js";

const FIRST_STRIP_BUDGET = 2240;
const [QUICK_BYTES, MOST_FILE_BYTES] = [20e6, 900e6];

const browser = kept("localStorage");
// The files as they were chosen, by their hash, in case the server loses one before it is sent.
export const originals = new Map();
let budget = browser.get("budget", 280);
let uploads = Promise.resolve();
let failures = 0;

/** Whether every file that is on its way arrives. */
export async function uploadsSucceed() {
  const before = failures;
  await uploads;
  return failures === before;
}

function attach(chosen) {
  clearComplaints();
  if (box.editing?.role === "assistant") return complain(new Error("A reply cannot hold a file."));
  const { slot } = box;
  for (const file of chosen) {
    uploads = uploads.then(() => upload(file, slot)).catch((error) => {
      failures++;
      complain(error.isOutage ? new Error(`'${file.name}' did not reach the server. Attach it again.`) : error);
    });
  }
}

export function store(file) {
  const how = { name: file.name, image_tokens: box.files[0]?.image_tokens ?? budget };
  return ask(`files?${new URLSearchParams(how)}`, file);
}

async function upload(file, slot) {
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
    box.change(slot, ({ text, files }) => ({ text, files: [...files, stored] }));
  } finally {
    $("#uploading").hidden = true;
  }
}

const changeFiles = (changed) => box.change(box.slot, ({ text, files }) => ({ text, files: changed(files) }));
const fileAt = (element) => box.files[element.closest("[data-index]").dataset.index];

function changeFile(element, changes) {
  const chosen = fileAt(element);
  changeFiles((files) => files.map((file) => (file === chosen ? { ...file, ...changes(file) } : file)));
}

function choose({ target }) {
  const [{ setting }, number] = [target.dataset, Number(target.value) || null];
  if (setting === "image_tokens") {
    browser.set("budget", (budget = number));
    const least = (file) => file.strip_tokens && Math.max(file.strip_tokens, 2 * number);
    changeFiles((files) => files.map((file) => ({ ...file, image_tokens: number, strip_tokens: least(file) })));
  } else {
    changeFile(target, () => ({ [setting]: setting === "encoding" ? target.value || null : number }));
  }
}

function takeFiles(event, transfer) {
  if (!transfer?.files.length || !$("#talk").checkVisibility()) return;
  // A word processor copies a picture of its text along with the text.
  if (event.type === "paste" && transfer.types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...transfer.files]);
}

export function startTray() {
  $("#tray").addEventListener("change", choose);
  $("#chooser").addEventListener("change", ({ target }) => {
    attach([...target.files]);
    target.value = "";
  });
  document.addEventListener("paste", (event) => takeFiles(event, event.clipboardData));
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      const isOurs = event.dataTransfer?.types.includes("Files") && $("#talk").checkVisibility();
      $("#talk").classList.toggle("dropping", isOurs && type === "dragover");
      if (isOurs) event.preventDefault();
      if (type === "drop") takeFiles(event, event.dataTransfer);
    });
  }
  on("shown", () => {
    $("#talk").dataset.takes = view.takes;
    $("[data-action=choose-files]").title = `Attach ${view.takes}`;
  });
}

export const actions = {
  "choose-files": () => $("#chooser").click(),
  cut: (button) =>
    changeFile(button, (file) => ({ strip_tokens: Math.max(FIRST_STRIP_BUDGET, 4 * file.image_tokens) })),
  unstage: async (button) => {
    const gone = fileAt(button);
    changeFiles((files) => files.filter((file) => file !== gone));
    $("#message").focus();
    if (!unsent.holdsFile(gone.digest)) await ask(`files/${gone.digest}/discard`, {});
  },
};
