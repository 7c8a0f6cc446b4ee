// The error messages above the message box.

import { $, announce, make } from "./shell.js";

export function complain(error) {
  const faults = $("#faults");
  if (error.name === "AbortError") return;
  if (error.isOutage) announce("outage", error);
  if ([...faults.children].some((note) => note.firstChild.data === error.message)) return;
  const note = make("p", { className: `note error${error.isOutage ? " outage" : ""}` });
  const button = (textContent, onclick) => make("button", { type: "button", className: "link", textContent, onclick });
  note.append(error.message, " ");
  if (error.status === 401) note.append(button("Sign in", () => location.reload()));
  if (!error.isOutage) note.append(button("Dismiss", () => remove([note])));
  if (error.isOutage) clearOutage();
  faults.append(note);
  count();
}

/** All but an outage, which stands for as long as it lasts. Or only the one with `message`. */
export function clearComplaints(message) {
  const notes = [...document.querySelectorAll("#faults > :not(.outage)")];
  remove(notes.filter((note) => !message || note.firstChild.data === message));
}

export const clearOutage = () => remove(document.querySelectorAll("#faults > .outage"));

function remove(notes) {
  for (const note of notes) note.remove();
  count();
}

/** The list scrolls, and may show only one of many. */
function count() {
  const { childElementCount } = $("#faults");
  $("#fault-count").hidden = childElementCount < 2;
  $("#fault-count strong").textContent = `${childElementCount} problems`;
}

export const actions = { "dismiss-all": () => clearComplaints() };
