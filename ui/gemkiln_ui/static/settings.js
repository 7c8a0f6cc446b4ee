// The values of the settings panel, whose controls are Gradio's.

import { announce, kept } from "./shell.js";

const [browser, tab] = [kept("localStorage"), kept("sessionStorage")];
let values = browser.get("settings", {});
let shown = { conversation: "", settings: null };

export const settings = () => values;

export function takeSettings(names, given) {
  values = Object.fromEntries(names.map((name, at) => [name, given[at] ?? ""]));
  browser.set("settings", values);
  keepUnsent(shown);
  announce("settings");
}

/** The server stores settings with a message. Until one is sent, the tab keeps any changes. */
export function keepUnsent(view) {
  if (view.conversation === shown.conversation && view.settings) {
    const differs = Object.keys(values).some((name) => values[name] !== view.settings[name]);
    tab.set(`settings.${view.conversation}`, differs ? values : null);
  }
  shown = view;
}

export function adoptSettings(view) {
  values = tab.get(`settings.${view.conversation}`, view.settings ?? values);
  announce("settings");
}
