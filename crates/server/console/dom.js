// Building blocks. Strings only ever become text nodes.

import { pause } from "./api.js";

/** `h("a.name", { href }, ...children)`. Children that are null or false are left out. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const sentence = (text) => text[0].toUpperCase() + text.slice(1);

/** An error stays until it is dismissed, by the user or by its `topic`. */
export function toast(text, { isError = false, action, topic } = {}) {
  const close = h("button.quiet", { ariaLabel: "Dismiss", onclick: () => note.remove() }, "×");
  const properties = { topic, role: isError ? "alert" : null };
  const content = [h("span", sentence(text)), action, close];
  const note = h(isError ? ".toast.bad" : ".toast", properties, content);
  if (action) action.addEventListener("click", () => note.remove());
  document.querySelector("#toasts").append(note);
  if (!isError) setTimeout(() => note.remove(), 10_000);
}

/** With no `topic`, it takes away the failure of the last action. */
export function dismiss(topic = "action") {
  for (const note of document.querySelectorAll(".toast")) if (note.topic === topic) note.remove();
}

export function tellFailure(error) {
  dismiss();
  toast(error.message, { isError: true, topic: "action" });
}

/** A button that is off while `action` runs, and shows its failure. */
export function button(label, action, style = "") {
  const element = h(`button${style}`, { type: "button" }, label);
  element.onclick = async (event) => {
    event.preventDefault();
    element.disabled = true;
    dismiss();
    try {
      await action();
    } catch (error) {
      tellFailure(error);
    }
    element.disabled = false;
  };
  return element;
}

export const problem = (error) => h("p.problem", { role: "alert" }, sentence(error.message));
export const hint = (text) => h("p.hint", text);
export const empty = (title, ...rest) => h(".empty", h("strong", title), rest);

/** A card with a list of `lines`, or else with `otherwise`. */
export function section(title, lines, otherwise) {
  const items = lines.map((line) => h("li", line));
  return h(".card.section", h("h2", title), items.length ? h("ul.lines", items) : otherwise);
}

/** An element that shows what `load` gives, or why it failed. */
export function later(load) {
  const element = h("", hint("Loading…"));
  load().then(
    (content) => fill(element, content),
    (error) => fill(element, problem(error)),
  );
  return element;
}

/**
 * Resolves to what `submit` gives for the form's fields, or to undefined if it is dismissed.
 * `verb` can be a list, whose last is the main one. `submit` then also gets the one pressed.
 */
export function dialog(title, content, verb, submit, style = ".primary") {
  const error = h("");
  const verbs = [verb].flat();
  const accept = h(`button${style}`, verbs.pop());
  const others = verbs.map((one) => h("button", one));
  const cancel = button("Cancel", () => box.close());
  const form = h("form", h("h2", title), content, error, h(".actions", cancel, others, accept));
  const box = h("dialog", form);
  form.oninput = () => fill(error);
  document.body.append(box);
  box.showModal();
  return new Promise((resolve) => {
    box.onclose = () => resolve(box.remove());
    form.onsubmit = async (event) => {
      event.preventDefault();
      accept.disabled = true;
      fill(error);
      try {
        resolve(await submit(Object.fromEntries(new FormData(form)), event.submitter?.textContent));
        box.close();
      } catch (failure) {
        fill(error, problem(failure));
      }
      accept.disabled = false;
    };
  });
}

export const field = (label, properties) => h("label", label, h("input", properties));

/**
 * Calls `show` whenever what `load` gives has changed, until `signal` aborts. `banner` tells of a
 * failure for as long as it lasts. `refresh` looks again at once.
 */
export function follow(signal, load, show, everyMs = 2000) {
  const banner = h("");
  let [shown, latest] = [undefined, 0];
  async function refresh() {
    const turn = ++latest;
    try {
      const value = await load();
      if (turn !== latest || signal.aborted) return;
      const text = JSON.stringify(value);
      // What kept this from loading has most likely been that action's trouble too.
      if (banner.firstChild) dismiss();
      fill(banner);
      if (text !== shown) show(value);
      shown = text;
    } catch (error) {
      if (turn === latest && !signal.aborted) fill(banner, problem(error));
    }
  }
  (async () => {
    for (; !signal.aborted; await pause(banner.firstChild ? 2000 : everyMs, signal)) {
      if (!document.hidden || !latest) await refresh();
    }
  })();
  return { banner, refresh };
}

/** Makes `items` the children of `parent`, and builds only those whose version has changed. */
export function reconcile(parent, items, version, build) {
  const old = new Map([...parent.children].map((child) => [child.version, child]));
  const wanted = items.map((item) => {
    const own = version(item);
    return old.get(own) ?? Object.assign(build(item), { version: own });
  });
  const kept = new Set(wanted);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}
