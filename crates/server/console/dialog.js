// Questions that stop the page until they are answered.

import { button, fill, h, problem, tellFailure } from "./dom.js";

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
        // Closing it does not call the request back.
        if (box.open) fill(error, problem(failure));
        else tellFailure(failure);
      }
      accept.disabled = false;
    };
  });
}

/** Resolves to the value of the chosen option, or to undefined. */
export function choose(title, content, options) {
  const option = ([value, label, detail], index) =>
    h(
      "label.choice",
      h("input", { type: "radio", name: "choice", value, checked: index === 0 }),
      h("span", label, h("small", detail)),
    );
  return dialog(title, [content, options.map(option)], "Continue", ({ choice }) => choice);
}
