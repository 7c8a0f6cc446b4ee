// Starts the Chat tab. The server renders all of its HTML; these modules put that in place.

import * as composer from "./composer.js";
import * as conversations from "./conversations.js";
import * as dialogs from "./dialogs.js";
import * as faults from "./faults.js";
import { startFocus } from "./focus.js";
import { failureNote, startPulse } from "./pulse.js";
import * as replies from "./replies.js";
import { adoptSettings, noteShown, settings, takeSettings } from "./settings.js";
import { $, isTouch, kept, on } from "./shell.js";
import * as transcript from "./transcript.js";
import * as tray from "./tray.js";
import * as unsent from "./unsent.js";

const { clearComplaints, complain } = faults;
const browser = kept("localStorage");
const narrow = matchMedia("(max-width: 62rem)");
const PANELS = { list: "#search", settings: "#settings textarea" };

function showPanel(name, shown) {
  document.body.classList.toggle(`with-${name}`, shown);
  $(`#talk > header [data-action=toggle-${name}]`).ariaExpanded = shown;
}

function togglePanel(name) {
  const shown = !document.body.classList.contains(`with-${name}`);
  showPanel(name, shown);
  if (!narrow.matches) browser.set(name + "Panel", shown);
  $(shown && !isTouch() ? PANELS[name] : `#talk > header [data-action=toggle-${name}]`)?.focus();
}

function placePanels() {
  showPanel("list", !narrow.matches && browser.get("listPanel", true));
  showPanel("settings", !narrow.matches && browser.get("settingsPanel", false));
}

function escape({ target }) {
  const menu = $(".menu[open]");
  if (menu) {
    menu.open = false;
    $("summary", menu).focus();
  } else if (narrow.matches && $("body:is(.with-list, .with-settings)")) {
    placePanels();
  } else if (target.closest("#drawer, #settings")) {
    $("#message").focus();
  } else if (!composer.leaveEdit()) {
    replies.stop().catch(complain);
  }
}

function shortcut(event) {
  if (event.defaultPrevented || event.isComposing || $("dialog[open]")) return;
  if (!$("#talk").checkVisibility()) return;
  const held = (event.ctrlKey || event.metaKey) && event.key?.toLowerCase();
  if (event.key === "Escape") {
    escape(event);
  } else if (held === "k") {
    event.preventDefault();
    showPanel("list", true);
    $("#search").select();
  } else if (held === "o" && event.shiftKey) {
    event.preventDefault();
    transcript.open("").catch(complain);
  }
}

function keepAddress() {
  const { conversation, gone } = transcript.view;
  if (location.hash.slice(1) === conversation) return;
  // A deleted conversation leaves the history, or Back would never get past it.
  history[gone ? "replaceState" : "pushState"](null, "", conversation ? `#${conversation}` : location.pathname + location.search);
}

function signOut() {
  if (unsent.holdsText() && !confirm("Sign out, and discard what you have typed and not sent?")) return;
  unsent.forget();
  browser.set("settings", null);
  location.assign("logout");
}

/** `gradio` fires the events of the page's other parts. */
export async function start(gradio) {
  const refresh = () => Promise.all([transcript.refresh(), conversations.list()]).catch(complain);
  const openAddress = () => transcript.open(location.hash.slice(1)).catch(complain);
  const actions = {
    ...transcript.actions,
    ...replies.actions,
    ...tray.actions,
    ...faults.actions,
    ...composer.actions,
    ...conversations.actions,
    ...dialogs.actions,
    "toggle-list": () => togglePanel("list"),
    "toggle-settings": () => togglePanel("settings"),
    "close-panels": placePanels,
    "show-models": gradio.showModels,
    // In another tab, since a reload would empty the boxes of Gradio's tabs.
    "sign-in": () => window.open(location.href),
    "sign-out": signOut,
  };
  document.addEventListener("click", async (event) => {
    const element = event.target.closest("[data-action]");
    if (!element || (element.href && (event.ctrlKey || event.metaKey || event.shiftKey))) return;
    event.preventDefault();
    if (element.ariaBusy === "true") return; // a double click
    element.ariaBusy = true;
    try {
      await actions[element.dataset.action](element);
    } catch (error) {
      complain(error);
    }
    element.ariaBusy = null;
  });
  document.addEventListener("keydown", shortcut);
  narrow.addEventListener("change", placePanels);
  addEventListener("popstate", openAddress);
  on("news", refresh);
  on("settings-chosen", () => gradio.showSettings());

  const otherTabs = new BroadcastChannel("gemkiln");
  otherTabs.addEventListener("message", refresh);
  on("stored", () => {
    otherTabs.postMessage("changed");
    conversations.list().catch(complain);
  });
  let model;
  on("shown", () => {
    keepAddress();
    noteShown(transcript.view);
    if (model !== transcript.view.model) gradio.modelChanged();
    model = transcript.view.model;
  });
  on("opened", () => {
    adoptSettings();
    gradio.showSettings();
    clearComplaints();
    if (narrow.matches) placePanels();
    if (!isTouch()) $("#message").focus();
  });

  window.gemkiln = { settings, takeSettings, refresh, failureNote };
  placePanels();
  transcript.startTranscript();
  replies.startReplies();
  composer.startComposer();
  tray.startTray();
  conversations.startConversations();
  dialogs.startDialogs();
  startFocus();
  startPulse();
  await Promise.all([openAddress(), conversations.list().catch(complain)]);
  $("#talk").dataset.ready = "";
}
