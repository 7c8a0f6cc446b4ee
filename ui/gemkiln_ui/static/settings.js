// The values of the settings panel, whose controls are Gradio's.

import { announce, kept } from "./shell.js";

const stored = kept("localStorage");
let values = stored.get("settings", {});

export const settings = () => values;

export function takeSettings(names, given) {
  adopt(Object.fromEntries(names.map((name, at) => [name, given[at] ?? ""])));
  stored.set("settings", values);
}

export function adopt(next) {
  values = next;
  announce("settings");
}
