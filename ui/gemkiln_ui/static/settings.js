// The values of the settings panel, whose controls are Gradio's.

import { announce, kept } from "./shell.js";
import * as unsent from "./unsent.js";

const browser = kept("localStorage");
let values = browser.get("settings", {});
let shown = { conversation: "", settings: null };

export const settings = () => values;

const slot = () => unsent.slotOf(shown.conversation, "settings");
const isStored = (given) => Object.keys(given).every((name) => given[name] === shown.settings[name]);

/** The server stores settings with a message. Until one is sent, the browser keeps any changes. */
export function changeSettings(changes) {
  values = { ...values, ...changes };
  browser.set("settings", values);
  if (shown.settings) unsent.write(slot(), isStored(values) ? null : values);
  announce("settings");
}

export const takeSettings = (names, given) =>
  changeSettings(Object.fromEntries(names.map((name, at) => [name, given[at] ?? ""])));

export function noteShown(view) {
  shown = view;
  if (view.settings && isStored(unsent.read(slot()) ?? {})) unsent.write(slot(), null);
}

export function adoptSettings() {
  values = unsent.read(slot()) ?? shown.settings ?? values;
  announce("settings");
}
