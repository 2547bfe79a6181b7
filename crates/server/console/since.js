// All that has changed since a chosen point, in one list.

import { get, route } from "./api.js";
import { changes } from "./changes.js";
import { IMAGE, compared, mountsOf, present } from "./compared.js";
import { button, fill, h } from "./dom.js";
import { shown, when } from "./format.js";
import { later } from "./loading.js";
import { restore } from "./undo.js";
import { title, uncovered } from "./words.js";

const MOST_STEPS = 200;
const LABEL_LENGTH = 80;

/** Each point that can be chosen, as a snapshot and a label, by group. */
async function points(id, signal) {
  const [sandbox, snapshots, log] = await Promise.all([
    get(route("sandboxes", id), { signal }),
    get("snapshots", { signal, query: { sandbox: id } }),
    get(route("sandboxes", id, "log"), { signal, query: { limit: MOST_STEPS, max_changes: 0 } }),
  ]);
  const steps = log.filter((step) => step.after && step.change_count).reverse();
  const label = (step) => h("", title(step, steps)).textContent.slice(0, LABEL_LENGTH);
  return {
    Start: [[sandbox.snapshot ?? IMAGE, sandbox.forked_from ? "it was forked" : "it was created"]],
    Snapshots: snapshots
      .map((one) => [one.id, `the snapshot ${shown(one.name ?? one.id)}`])
      .reverse(),
    Steps: steps.map((step) => [step.after, `${when(step.at_ms)}, after: ${label(step)}`]),
  };
}

export function changesTab(id, signal, query) {
  const list = h("");

  function show(from) {
    const again = () => show(from);
    const actions = from !== IMAGE && { Restore: (path) => restore(id, from, path).then(again) };
    const content = later(async () => {
      const now = await present(id);
      const [load, none] = [compared(from, now.id), "No file has changed since then."];
      return [changes({ id, from, to: now.id, load, actions, none }), uncovered(mountsOf(now))];
    });
    fill(list, content);
  }

  return later(async () => {
    const groups = await points(id, signal);
    const from = query.get("from") ?? groups.Start[0][0];
    const isListed = Object.values(groups)
      .flat()
      .some(([snapshot]) => snapshot === from);
    if (!isListed) groups.Steps.push([from, `the chosen point (${shown(from)})`]);
    const group = ([label, options]) =>
      options.length > 0 &&
      h(
        "optgroup",
        { label },
        options.map(([value, text]) => h("option", { value }, text)),
      );
    const select = h("select", { ariaLabel: "Since" }, Object.entries(groups).map(group));
    select.value = from;
    select.onchange = () => (location.hash = `#/${id}/changes?from=${select.value}`);
    show(from);
    const bar = h(
      ".toolbar",
      h(".since", "All changes since", select),
      button("Refresh", () => show(from)),
    );
    return [bar, list];
  });
}
