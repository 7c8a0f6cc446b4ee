// The conversation that is shown. Of a long one, the tab holds a window that moves as it scrolls.

import { complain } from "./faults.js";
import { $, announce, ask, copy, fill, latest, make } from "./shell.js";

const NEAR_THE_END = 60;
const WINDOW_STRIDE = 16;
const PATIENCE = 30_000;

export let view = { conversation: "", leaf: null, running: false, start: 0, end: 0, total: 0, messages: [] };
// Counts the conversations opened, so that an answer which comes too late moves nothing.
export let visits = 0;
let wanted = { conversation: "" };
let isOpening = false;
let follows = true;
// The reply that a feed is playing: its conversation, its id and its newest parts.
let playing = null;
// What a search found: a message, and the spellings of the words in it.
let match = null;

export const isAtEnd = () => view.end === view.total;

export const refresh = latest(async () => {
  const asked = wanted;
  const next = await fetchView({ ...asked, playing: playing?.conversation === asked.conversation ? playing.message : null });
  if (asked !== wanted) return;
  wanted = { conversation: next.conversation, start: next.start, end: next.end < next.total ? next.end : null };
  show(next);
  if (isOpening) {
    isOpening = false;
    announce("opened");
    if (match) ($(".found mark") ?? $(".found"))?.scrollIntoView({ block: "center" });
  }
});

function want(place) {
  wanted = place;
  return refresh();
}

export function open(conversation, found = null) {
  visits++;
  [isOpening, match, follows] = [true, found, !found];
  return want({ conversation, around: found?.message });
}

export function showLatest(conversation = view.conversation) {
  follows = true;
  return want({ conversation });
}

async function fetchView(asked) {
  const query = new URLSearchParams(Object.entries(asked).filter(([, value]) => (value ?? null) !== null));
  try {
    return await ask(`view?${query}`, null, { signal: AbortSignal.timeout(PATIENCE) });
  } catch (error) {
    if (error.status !== 404) throw error;
    return { ...(await ask("view")), gone: asked.conversation };
  }
}

function show(next) {
  const [list, wasRunning] = [$("#messages"), view.running && view.conversation === next.conversation];
  const ids = new Set(next.messages.map(({ id }) => `${id}`));
  const holders = new Map([...list.children].map((holder) => [holder.dataset.id, holder]));
  const restoreScroll = anchorScroll([...list.children].filter((holder) => ids.has(holder.dataset.id)));
  view = next;
  for (const [id, holder] of holders) if (!ids.has(id)) holder.remove();
  next.messages.forEach(({ id, html }, at) => {
    const holder = holders.get(`${id}`) ?? make("div");
    const wasUnfolded = $(".thinking", holder)?.open;
    holder.dataset.id = id;
    // A holder that shows the same is left alone, with its selection and its pictures.
    if (list.children[at] !== holder) list.insertBefore(holder, list.children[at] ?? null);
    fill(holder, html);
    if (wasUnfolded) $(".thinking", holder).open = true;
  });
  showParts();
  markMatch();
  list.classList.remove("lost");
  $("#earlier").hidden = !next.start;
  $("#later").hidden = $("#latest").hidden = isAtEnd();
  fill($("#banner"), next.banner);
  $("#title").textContent = next.title;
  document.title = next.conversation ? `${next.title} · gemkiln` : "gemkiln";
  $("#model").textContent = next.model || "No model";
  if (wasRunning && !next.running && isAtEnd()) $("#spoken").textContent = next.messages.at(-1).text;
  announce("shown");
  restoreScroll();
  watchEdges();
}

/** Returns what keeps the first of `staying` that is in sight where it is, or the end in sight. */
function anchorScroll(staying) {
  const scroller = $("#scroller");
  const anchor = staying.find((holder) => holder.getBoundingClientRect().bottom > scroller.getBoundingClientRect().top);
  const top = anchor?.getBoundingClientRect().top;
  return () => {
    follows &&= isAtEnd();
    if (follows) scroller.scrollTop = scroller.scrollHeight;
    else if (anchor) scroller.scrollTop += anchor.getBoundingClientRect().top - top;
  };
}

export function play(reply) {
  playing = reply;
}

export function showParts() {
  const live = playing && $(`#messages .live[data-message="${playing.message}"]`);
  for (const [name, html] of Object.entries(live ? playing.parts : {})) {
    fill($(`[data-part=${name}]`, live), html);
  }
}

/** The connection broke. The reply stays as it was last seen, until the server is heard again. */
export function markLost() {
  $("#messages").classList.add("lost");
  view.running = false;
  announce("shown");
}

function markMatch() {
  const article = match && $(`#messages [data-message="${match.message}"]`);
  for (const other of document.querySelectorAll("#messages .found")) {
    if (other === article) return;
    other.classList.remove("found");
    for (const mark of other.querySelectorAll("mark")) mark.replaceWith(mark.textContent);
    other.normalize();
  }
  const text = article && $(".typed, .answer", article);
  if (!text) return;
  article.classList.add("found");
  const spellings = new RegExp(`(${match.spellings.map((word) => word.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")).join("|")})`);
  const walker = document.createTreeWalker(text, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes.filter(({ data, parentElement }) => spellings.test(data) && !parentElement.closest("math, header"))) {
    node.replaceWith(...node.data.split(spellings).map((part, at) => (at % 2 ? make("mark", { textContent: part }) : part)));
  }
}

const showEarlier = () =>
  want({ conversation: view.conversation, start: Math.max(0, view.start - WINDOW_STRIDE), end: wanted.end, keeps: "start" });
const showLater = () => want({ conversation: view.conversation, start: view.start, end: view.end + WINDOW_STRIDE });

let edges;

/** Observing anew reports an edge that is still in sight after the window has moved. */
function watchEdges() {
  edges.disconnect();
  for (const edge of [$("#earlier"), $("#later")]) edges.observe(edge);
}

function nearEdge(entries) {
  const near = entries.filter((entry) => entry.isIntersecting);
  if (near.length !== 1 || isOpening || wanted.conversation !== view.conversation) return;
  (near[0].target.id === "earlier" ? showEarlier : showLater)().catch(complain);
}

export const messageAt = (element) =>
  view.messages.find(({ id }) => `${id}` === element.closest("[data-message]").dataset.message);

export function startTranscript() {
  const scroller = $("#scroller");
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    if (!isOpening) follows = isAtEnd() && (below < NEAR_THE_END || (follows && scroller.scrollTop >= lastTop));
    lastTop = scroller.scrollTop;
  });
  const keepUp = new ResizeObserver(() => follows && !isOpening && scroller.scrollTo(0, scroller.scrollHeight));
  [scroller, $("#messages")].forEach((element) => keepUp.observe(element));
  edges = new IntersectionObserver(nearEdge, { root: scroller, rootMargin: "300px 0px" });
}

export const actions = {
  "show-earlier": showEarlier,
  "show-later": showLater,
  "show-latest": () => showLatest(),
  "show-version": async (button) => {
    const [{ version }, visit] = [button.dataset, visits];
    await ask(`messages/${version}/show`, {});
    if (visit !== visits) return;
    follows = false;
    await want({ ...wanted, around: version });
    const switches = $(`[data-message="${version}"] .versions`);
    if (switches) ($(`[aria-label="${button.ariaLabel}"]:enabled`, switches) ?? $(":enabled", switches)).focus();
  },
  copy: (button) => copy(messageAt(button).text, button),
  "copy-code": (button) => copy($("code", button.closest(".code")).textContent, button),
};
