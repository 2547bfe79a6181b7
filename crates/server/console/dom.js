// Building blocks. Strings only ever become text nodes.

import { legible } from "./format.js";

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

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** An error stays until it is dismissed, by the user or by its `topic`. */
export function toast(text, { isError = false, action, topic } = {}) {
  const close = h("button.quiet", { ariaLabel: "Dismiss", onclick: () => note.remove() }, "×");
  const properties = { topic, role: isError ? "alert" : null };
  const content = [h("span", sentence(legible(text))), action, close];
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

export const problem = (error) =>
  h("p.problem", { role: "alert" }, sentence(legible(error.message)));
export const hint = (text) => h("p.hint", text);
export const empty = (title, ...rest) => h(".empty", h("strong", title), rest);

/** A card with a list of `lines`, or else with `otherwise`. */
export function section(title, lines, otherwise) {
  const items = lines.map((line) => h("li", line));
  return h(".card.section", h("h2", title), items.length ? h("ul.lines", items) : otherwise);
}

export const field = (label, properties) => h("label", label, h("input", properties));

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
