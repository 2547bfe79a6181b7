// Makes a fork, and names the sandbox that one came from.

import { get, post, route } from "./api.js";
import { dialog } from "./dialog.js";
import { field, fill, h, hint } from "./dom.js";
import { nameOf } from "./format.js";

/** With no `snapshot`, of the files as they are now. */
export function fork(id, snapshot) {
  const content = [
    hint(`A new sandbox, with the files as they ${snapshot ? "were then" : "are now"}.`),
    field("Name", { name: "name", placeholder: "optional" }),
  ];
  return dialog("Fork", content, "Fork", async ({ name }) => {
    const made = await post(route("sandboxes", id, "fork"), {
      snapshot,
      name: name.trim() || null,
    });
    location.hash = `#/${made.id}`;
  });
}

/** Shows the id until the name is known. */
export function sandboxLink(id) {
  const element = h("span", id);
  get(route("sandboxes", id)).then(
    (sandbox) => fill(element, h("a", { href: `#/${id}` }, nameOf(sandbox))),
    (error) => error.code === "sandbox_gone" && element.append(" (deleted)"),
  );
  return element;
}
