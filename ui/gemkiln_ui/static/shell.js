// What the other modules share: the server, the page's own events, and its error messages.

export const $ = (selector, within = document) => within.querySelector(selector);

const bus = new EventTarget();
export const announce = (name, detail) => bus.dispatchEvent(new CustomEvent(name, { detail }));
export const on = (name, listener) => bus.addEventListener(name, (event) => listener(event.detail));

const UNREACHABLE = "The server does not answer. Start gemkiln again; nothing typed is lost.";

/** A GET without a `body`, and a POST with one. Throws the server's own words for a refusal. */
export async function request(route, body, signal) {
  const isFile = body instanceof Blob;
  const post = body && {
    method: "POST",
    body: isFile ? body : JSON.stringify(body, wellFormed),
    headers: { "Content-Type": isFile ? "application/octet-stream" : "application/json" },
  };
  const response = await fetch(route.replace(/^(page\/)?/, "page/"), { ...post, signal }).catch(lost);
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const reason = answer.detail ?? answer.error?.message ?? `The server failed (${response.status}).`;
  throw Object.assign(new Error(reason), { status: response.status });
}

export const ask = async (...parts) => (await request(...parts)).json();

export async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(lost);
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function lost(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

const wellFormed = (_, value) => value?.toWellFormed?.() ?? value;

/** Runs `work` one at a time, and once more if it was asked for meanwhile. */
export function latest(work) {
  let running = null;
  let again = false;
  return () => {
    again = true;
    return (running ??= (async () => {
      try {
        while (again) {
          again = false;
          await work();
        }
      } finally {
        running = null;
      }
    })());
  };
}

const shownHtml = new WeakMap();

/** Replaces what `element` holds, unless that is the same, and keeps the keyboard's place. */
export function fill(element, html) {
  if (shownHtml.get(element) === html) return;
  const controls = () => [...element.querySelectorAll("a, button, input, select, summary")];
  const { activeElement: focused } = document;
  const key = (control) => `${control.tagName} ${control.dataset.action} ${control.dataset.setting}`;
  const alike = () => controls().filter((control) => key(control) === key(focused));
  const place = element.contains(focused) ? alike().indexOf(focused) : -1;
  element.innerHTML = html;
  shownHtml.set(element, html);
  if (place >= 0) (alike()[place] ?? alike().at(-1))?.focus({ preventScroll: true });
}

export function complain(error) {
  const faults = $("#faults");
  if (error.name === "AbortError" || faults.textContent.includes(error.message)) return;
  const note = Object.assign(document.createElement("p"), { className: "note error" });
  const close = Object.assign(document.createElement("button"), { type: "button", className: "link" });
  close.append("Dismiss");
  close.addEventListener("click", () => note.remove());
  note.append(error.message, " ", close);
  faults.append(note);
}

export const clearComplaints = () => $("#faults").replaceChildren();

/** A browser may refuse storage, or have none left. */
export const kept = (storage) => ({
  get(key, otherwise) {
    try {
      return JSON.parse(window[storage].getItem(`gemkiln.${key}`)) ?? otherwise;
    } catch {
      return otherwise;
    }
  },
  set(key, value) {
    try {
      window[storage].setItem(`gemkiln.${key}`, JSON.stringify(value));
    } catch {
      // It then lasts as long as the page.
    }
  },
});

export async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Over plain HTTP to another machine there is only the old way.
    const holder = Object.assign(document.createElement("textarea"), { value: text });
    button.after(holder);
    holder.select();
    document.execCommand("copy");
    holder.remove();
    button.focus();
  }
  button.classList.add("copied");
  $("#spoken").textContent = "Copied";
  setTimeout(() => button.classList.remove("copied"), 1200);
}
