// The chosen file, beside its folder's list.

import { route } from "./api.js";
import { button, fill, h, hint, problem } from "./dom.js";
import { downloadFile } from "./downloads.js";
import { shown, size } from "./format.js";
import { preview } from "./preview.js";

/** `update` takes the file's latest entry, and keeps the reader's place in it. */
export function filePane(id, { name, path }) {
  const [owner, facts] = [route("sandboxes", id), hint()];
  let content = h("", hint("Loading…"));
  let [latest, isLoading] = [undefined, false];

  function replace(next) {
    if (next.isEqualNode(content)) return;
    const { scrollLeft = 0, scrollTop = 0 } = content.querySelector("pre") ?? {};
    content.replaceWith(next);
    content = next;
    content.querySelector("pre")?.scrollTo(scrollLeft, scrollTop);
  }

  async function update(entry) {
    latest = entry;
    fill(facts, `${size(entry.size)} · ${shown(entry.owner)} · ${entry.mode.toString(8)}`);
    if (isLoading) return;
    isLoading = true;
    replace(h("", await preview(owner, path).catch(problem)));
    isLoading = false;
    if (latest !== entry) update(latest);
  }

  const actions = h(
    ".actions",
    h("a", { href: `#/${id}/timeline?${new URLSearchParams({ path })}` }, "History"),
    button("Download", () => downloadFile(owner, path)),
  );
  return h("", { update }, h(".bar", h("", h("h2", shown(name)), facts), actions), content);
}
