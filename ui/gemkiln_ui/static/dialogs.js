// The inspector, which replays a reply's steps, and the viewer of a file as the model gets it.

import { complain } from "./faults.js";
import { $, ask, fill, latest, make, request } from "./shell.js";
import { messageAt } from "./transcript.js";

const STEP_MILLISECONDS = 450;
let message;
let player = null;

const showStep = latest(async () => {
  const { html, count } = await ask(`messages/${message}/steps?index=${$("#slider").value}`);
  $("#slider").max = count - 1;
  fill($("#step"), html);
  $("#slider").ariaValueText = $("#step strong").textContent;
});

function pause() {
  clearInterval(player);
  player = null;
  $("#play").textContent = "Play";
}

function play() {
  const slider = $("#slider");
  const go = (index) => {
    slider.value = index;
    showStep().catch(complain);
    if (slider.value === slider.max) pause();
  };
  if (player) return pause();
  $("#play").textContent = "Pause";
  player = setInterval(() => go(slider.valueAsNumber + 1), STEP_MILLISECONDS);
  if (slider.value === slider.max) go(0);
}

function showFile(title, content) {
  $("#viewer-title").textContent = title;
  $("#viewer .exact").replaceChildren(content);
  $("#viewer").showModal();
}

export function startDialogs() {
  $("#slider").addEventListener("input", () => {
    pause();
    showStep().catch(complain);
  });
  $("#inspector").addEventListener("close", pause);
  for (const dialog of [$("#inspector"), $("#viewer")]) {
    dialog.addEventListener("mousedown", ({ target }) => target === dialog && dialog.close());
  }
}

export const actions = {
  play,
  inspect: async (button) => {
    message = messageAt(button).id;
    $("#slider").value = 0;
    await showStep();
    $("#inspector").showModal();
  },
  enlarge: ({ title, dataset }) =>
    showFile(title, Object.assign(new Image(), { src: dataset.address, alt: title })),
  "read-file": async ({ title, dataset }) => {
    const textContent = await (await request(dataset.address)).text();
    showFile(title, make("pre", { textContent }));
  },
  "close-dialog": (button) => button.closest("dialog").close(),
};
