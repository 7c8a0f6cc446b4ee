// The list of conversations.

import { $, announce, ask, complain, fill, latest, on, request } from "./shell.js";
import { open, refresh, view } from "./transcript.js";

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
  const input = Object.assign(document.createElement("input"), {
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
  Object.assign(document.createElement("a"), { href, download: name }).click();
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
  open: (link) => open(idOf(link)),
  new: () => open(""),
  rename,
  export: download,
  delete: async (button) => {
    if (!confirm(`Delete "${nameOf(button)}" and its files? This cannot be undone.`)) return;
    await ask(`conversations/${idOf(button)}/delete`, {});
    await refresh();
    announce("stored");
  },
  "list-more": () => {
    limit += PAGE;
    return list();
  },
};
