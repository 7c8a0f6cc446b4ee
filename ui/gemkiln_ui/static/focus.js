// Gives the focus a new place when its element goes, so that it never drops to the body.

import { $, isTouch } from "./shell.js";

// The first region that held the lost element and is still shown takes the focus, at its place.
// On a phone, a text box would call up the keyboard.
const REGIONS = [
  ["dialog[open]", () => "button"],
  ["#drawer", () => (isTouch() ? "[data-action=new]" : "#search")],
  ["#settings", () => "header button"],
  ["#chat-tab", () => (isTouch() ? "#scroller" : "#message")],
  [".sheet", () => null],
];
let last = null;
let regions = [];

const isUsable = (element) => element.isConnected && !element.disabled && element.checkVisibility();

function rescue() {
  if (!last || isUsable(last) || ![document.body, last].includes(document.activeElement)) return;
  const shown = [...document.querySelectorAll("#chat-tab, .sheet")].map((tab) => [tab, () => null]);
  const [region, place] = [...regions, ...shown].find(([element]) => element && isUsable(element)) ?? [];
  if (!region) return;
  const target = place() ? $(place(), region) : Object.assign(region, { tabIndex: -1 });
  target.focus({ preventScroll: true });
}

export function startFocus() {
  document.addEventListener("focusin", ({ target }) => {
    last = target;
    regions = REGIONS.map(([selector, place]) => [target.closest(selector), place]);
  });
  // A click on plain text leaves the focus on purpose, perhaps to select some.
  document.addEventListener("pointerdown", ({ target }) => {
    if (!last?.contains(target)) last = null;
  });
  let frame;
  const soon = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(rescue);
  };
  const changes = { subtree: true, childList: true, attributeFilter: ["class", "disabled", "hidden", "open", "style"] };
  new MutationObserver(soon).observe(document.body, changes);
}
