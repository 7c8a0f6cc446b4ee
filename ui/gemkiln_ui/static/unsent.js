// What has been typed and not sent. It stays with its conversation, through a reload or a closed tab.
//
// A tab prefers its own copy, so that two tabs on one conversation do not overwrite each other's.

import { kept } from "./shell.js";

const PREFIX = "unsent.";
const [tab, browser, memory] = [kept("sessionStorage"), kept("localStorage"), new Map()];

/** `part` is "message", "settings", "editing", or "edit" or "results" with a message's id. */
export const slotOf = (conversation, part) => `${PREFIX}${conversation}.${part}`;

export function read(slot) {
  if (!memory.get(slot)) memory.set(slot, tab.get(slot, null) ?? browser.get(slot, null));
  return memory.get(slot);
}

export function write(slot, value) {
  const isOthers = JSON.stringify(browser.get(slot, null)) !== JSON.stringify(memory.get(slot));
  if (value || !isOthers) browser.set(slot, value);
  tab.set(slot, value);
  memory.set(slot, value);
}

const slotsIn = (prefix) => [...memory.keys(), ...tab.keys(), ...browser.keys()].filter((key) => key.startsWith(prefix));

export const holdsText = () => slotsIn(PREFIX).some((slot) => read(slot)?.text || read(slot)?.results);
export const holdsFile = (hash) => slotsIn(PREFIX).some((slot) => read(slot)?.files?.some(({ digest }) => digest === hash));

/** Without a conversation, all. */
export function forget(conversation) {
  for (const slot of slotsIn(conversation ? slotOf(conversation, "") : PREFIX)) {
    memory.delete(slot);
    for (const storage of [tab, browser]) storage.set(slot, null);
  }
}
