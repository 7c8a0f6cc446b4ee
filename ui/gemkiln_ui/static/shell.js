// What the other modules share: the server, the page's own events, and the browser's storage.

export const $ = (selector, within = document) => within.querySelector(selector);
export const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

const bus = new EventTarget();
export const announce = (name, detail) => bus.dispatchEvent(new CustomEvent(name, { detail }));
export const on = (name, listener) => bus.addEventListener(name, (event) => listener(event.detail));

const UNREACHABLE = "The server does not answer. This tab keeps trying, and nothing typed is lost.";

/** A GET without a `body`, and a POST with one. Throws the server's own words for a refusal. */
export async function request(route, body, options) {
  const isFile = body instanceof Blob;
  const post = body && {
    method: "POST",
    body: isFile ? body : JSON.stringify(body, wellFormed),
    headers: { "Content-Type": isFile ? "application/octet-stream" : "application/json" },
  };
  const response = await fetch(route.replace(/^(page\/)?/, "page/"), { ...post, ...options }).catch(lost);
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const reason = answer.detail ?? answer.error?.message ?? `The server failed (${response.status}).`;
  throw Object.assign(new Error(reason), { status: response.status, isOutage: response.status === 401 });
}

export const ask = async (...parts) => (await request(...parts)).json().catch(lost);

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
  throw error.name === "AbortError" ? error : Object.assign(new Error(UNREACHABLE), { isOutage: true });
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
  const controls = () => [...element.querySelectorAll("a, button, input, select, summary, textarea")];
  const { activeElement: focused } = document;
  const key = (control) => `${control.tagName} ${control.dataset.action} ${control.dataset.setting}`;
  const alike = () => controls().filter((control) => key(control) === key(focused));
  const place = element.contains(focused) ? alike().indexOf(focused) : -1;
  element.innerHTML = html;
  shownHtml.set(element, html);
  if (place >= 0) (alike()[place] ?? alike().at(-1))?.focus({ preventScroll: true });
}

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
      if (value === null) window[storage].removeItem(`gemkiln.${key}`);
      else window[storage].setItem(`gemkiln.${key}`, JSON.stringify(value));
    } catch {
      // It then lasts as long as the page.
    }
  },
  keys() {
    try {
      return Object.keys(window[storage]).flatMap((key) => /^gemkiln\.(.*)/.exec(key)?.[1] ?? []);
    } catch {
      return [];
    }
  },
});

export async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Over plain HTTP to another machine there is only the old way.
    const holder = make("textarea", { value: text });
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
