// The list of conversations.

import * as box from "./box.js";
import { complain } from "./faults.js";
import { $, announce, ask, fill, latest, make, on, request } from "./shell.js";
import { open, refresh, view } from "./transcript.js";
import * as unsent from "./unsent.js";

const PAGE = 100;
let limit = PAGE;

export const list = latest(async () => {
  const query = new URLSearchParams({ search: $("#search").value, limit });
  const { html } = await ask(`conversations?${query}`);
  if (!$("#conversations input")) fill($("#conversations"), html);
  mark();
});

function mark() {
  for (const link of document.querySelectorAll("#conversations a")) {
    link.ariaCurrent = idOf(link) === view.conversation ? "page" : null;
  }
}

const idOf = (element) => element.closest("[data-conversation]").dataset.conversation;
const nameOf = (element) => $(".name", element.closest("li")).textContent;

function rename(button) {
  const [id, link] = [idOf(button), $("a", button.closest("li"))];
  const input = make("input", {
    value: nameOf(button),
    maxLength: 200,
    ariaLabel: "Name",
  });
  let keep = true;
  input.addEventListener("keydown", (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    keep = event.key === "Enter";
    link.hidden = false;
    link.focus();
  });
  input.addEventListener("blur", async () => {
    link.hidden = false;
    input.remove();
    if (!keep || !input.value.trim()) return;
    await ask(`conversations/${id}/rename`, { text: input.value }).then(refresh).catch(complain);
    announce("stored");
  });
  link.hidden = true;
  link.after(input);
  input.select();
}

async function download(button) {
  const response = await request(`conversations/${idOf(button)}/export/${button.dataset.form}`);
  const name = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
  const href = URL.createObjectURL(await response.blob());
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function startConversations() {
  $("#search").addEventListener("input", () => list().catch(complain));
  document.addEventListener("click", ({ target }) => {
    if (!target.closest(".menu summary")) $(".menu[open]")?.removeAttribute("open");
  });
  on("shown", mark);
}

export const actions = {
  open: async (link) => {
    const [id, match] = [idOf(link), JSON.parse(link.dataset.match ?? null)];
    if (match) await ask(`messages/${match.message}/show`, {}); // it may be in another version
    await open(id, match);
  },
  new: () => open(""),
  rename,
  export: download,
  delete: async (button) => {
    if (!confirm(`Delete "${nameOf(button)}" and its files? This cannot be undone.`)) return;
    const id = idOf(button);
    await ask(`conversations/${id}/delete`, {});
    if (id === view.conversation) box.change(box.slot, () => ({ text: "", files: [] }));
    unsent.forget(id);
    await refresh();
    announce("stored");
  },
  "list-more": () => {
    limit += PAGE;
    return list();
  },
};
