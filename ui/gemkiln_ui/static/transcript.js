// The conversation that is shown, and the replies that are being written.

import { settings } from "./settings.js";
import { $, announce, ask, clearComplaints, complain, copy, fill, linesOf, request } from "./shell.js";

// A browser opens six connections to a server, and each reply holds one.
const MOST_OWNED = 3;
const NEAR_THE_END = 60;

export let view = { conversation: "", leaf: null, running: false, messages: [] };
// The conversations whose replies this tab started. Closing the tab stops those.
const owned = new Map();
let watching = null;
// Each counts up, so that an answer which was overtaken is dropped.
let visits = 0;
let showings = 0;
let follows = true;

export async function open(conversation) {
  const visit = ++visits;
  const next = await fetchView(conversation);
  if (visit !== visits) return;
  watching?.abort();
  watching = null;
  follows = true;
  show(next);
  announce("opened");
  watch();
}

export async function refresh() {
  const [visit, showing, { conversation }] = [visits, showings, view];
  const next = await fetchView(conversation);
  if (visit !== visits || showing !== showings) return;
  show(next);
  watch();
}

async function fetchView(conversation) {
  try {
    return await ask(`view?${new URLSearchParams({ conversation })}`);
  } catch (error) {
    if (error.status !== 404) throw error;
    return { ...(await ask("view")), isGone: true };
  }
}

/** Resolves once the server has taken the request, and follows the reply from then on. */
export async function startReply(route, body = {}) {
  if (owned.size >= MOST_OWNED) {
    throw new Error(`This tab has ${MOST_OWNED} replies running. Wait for one, or stop one.`);
  }
  clearComplaints();
  const [visit, connection] = [visits, new AbortController()];
  const lines = linesOf(await request(route, { settings: settings(), ...body }, connection.signal));
  const { value: first } = await lines.next();
  if (!first?.view) throw new Error(first?.error ?? "The server went away. Try again.");
  const { conversation } = first.view;
  const reply = { connection, parts: {} };
  owned.set(conversation, reply);
  follows = true;
  if (visit === visits) show(first.view);
  announce("stored");
  follow(lines, conversation, reply).finally(() => {
    if (owned.get(conversation) === reply) owned.delete(conversation);
    announce("stored");
  });
}

/** Follows a reply that another tab started. */
async function watch() {
  const { conversation, running } = view;
  if (!running || watching || owned.has(conversation)) return;
  const connection = (watching = new AbortController());
  try {
    const response = await request(`conversations/${conversation}/live`, null, connection.signal);
    await follow(linesOf(response), conversation, { parts: {} });
  } catch (error) {
    complain(error);
  } finally {
    if (watching === connection) watching = null;
  }
}

async function follow(lines, conversation, reply) {
  try {
    for await (const line of lines) {
      Object.assign(reply.parts, line.parts);
      if (view.conversation !== conversation) continue;
      if (line.parts) showParts(line.parts);
      if (line.view) show(line.view);
      if (line.error && !$("#messages").textContent.includes(line.error)) complain(new Error(line.error));
    }
  } catch (error) {
    complain(error);
    if (error.name === "AbortError" || view.conversation !== conversation) return;
    $("#messages .live")?.classList.add("lost");
    view.running = false;
    announce("shown");
  }
}

function show(next) {
  const [list, wasRunning] = [$("#messages"), view.running && view.conversation === next.conversation];
  const holders = new Map([...list.children].map((holder) => [holder.dataset.id, holder]));
  view = next;
  showings++;
  next.messages.forEach(({ id, html }, at) => {
    const holder = holders.get(`${id}`) ?? document.createElement("div");
    const wasUnfolded = $(".thinking", holder)?.open;
    holder.dataset.id = id;
    // A holder that shows the same is left alone, with its selection and its pictures.
    if (list.children[at] !== holder) list.insertBefore(holder, list.children[at] ?? null);
    fill(holder, html);
    if (wasUnfolded) $(".thinking", holder).open = true;
  });
  while (list.children.length > next.messages.length) list.lastChild.remove();
  showParts(owned.get(next.conversation)?.parts ?? {});
  fill($("#banner"), next.banner);
  $("#title").textContent = next.title;
  $("#model").textContent = next.model || "No model";
  if (wasRunning && !next.running) $("#spoken").textContent = next.messages.at(-1).text;
  announce("shown");
}

function showParts(parts) {
  const live = $("#messages .live");
  for (const [name, html] of Object.entries(live ? parts : {})) {
    fill($(`[data-part=${name}]`, live), html);
  }
}

export const messageAt = (element) =>
  view.messages.find(({ id }) => `${id}` === element.closest("[data-message]").dataset.message);

const routeOf = (element, action) => `messages/${messageAt(element).id}/${action}`;

export async function stop() {
  const { conversation, running } = view;
  if (!running) return;
  // A server that is shutting down takes no request, but heeds a closed connection.
  await ask(`conversations/${conversation}/stop`, {}).catch(() => {
    owned.get(conversation)?.connection.abort();
    setTimeout(() => refresh().catch(complain), 300);
  });
}

export function startTranscript() {
  const scroller = $("#scroller");
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    follows = below < NEAR_THE_END || (follows && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  const keepUp = new ResizeObserver(() => follows && scroller.scrollTo(0, scroller.scrollHeight));
  [scroller, $("#messages")].forEach((element) => keepUp.observe(element));
}

export const actions = {
  stop,
  retry: (button) => startReply(routeOf(button, "retry")),
  continue: (button) => startReply(routeOf(button, "continue")),
  "give-results": (button) => {
    const results = [...button.form.querySelectorAll("textarea")].map((box) => box.value);
    return startReply(routeOf(button, "results"), { results });
  },
  "show-version": async (button) => {
    const { version } = button.dataset;
    await ask(`messages/${version}/show`, {});
    await refresh();
    const switches = $(`[data-message="${version}"] .versions`);
    const same = $(`[aria-label="${button.ariaLabel}"]:enabled`, switches);
    (same ?? $(":enabled", switches)).focus();
  },
  copy: (button) => copy(messageAt(button).text, button),
  "copy-code": (button) => copy($("code", button.closest(".code")).textContent, button),
};
