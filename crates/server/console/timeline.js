// What was done in a sandbox, newest first. With a path, it is that file's own history.

import { request, route } from "./api.js";
import { button, empty, fill, h, hint, reconcile } from "./dom.js";
import { entryItem } from "./entry.js";
import { shown } from "./format.js";
import { follow } from "./loading.js";
import { openLog } from "./log.js";
import { toolbar } from "./toolbar.js";

const OPEN_AT_FIRST = 5;

/** The ids of the steps that an undo has wholly taken back, and that are still so. */
function undoneAmong(entries) {
  const undone = new Set();
  for (const { id, kind, step, paths } of entries) {
    if (kind === "undo" && !paths && !undone.has(id)) undone.add(step);
  }
  return undone;
}

export function timelineTab(id, signal, query) {
  const path = query.get("path");
  const log = openLog(id, path, signal);
  const [notice, list, rest] = [h(""), h("ol.timeline"), h("")];
  const page = { id, path, signal, opened: new Map(), entries: [], refresh: () => refresh() };

  function untracked() {
    const track = () => request("PATCH", route("sandboxes", id), { json: { track: true } });
    return h(
      ".notice",
      h("span", "This sandbox is not tracked, so its changes are not told apart by command."),
      button("Turn on tracking", () => track().then(refresh)),
    );
  }

  function show({ entries, hasOlder, isTracked }) {
    Object.assign(page, { entries, isTracked });
    const busy = entries.filter(
      (one) => one.change_count || (one.kind === "untracked" && one.after),
    );
    const first = [...busy.slice(0, OPEN_AT_FIRST), ...entries.filter((one) => one.running)];
    for (const { id } of first) if (!page.opened.has(id)) page.opened.set(id, true);
    const undone = undoneAmong(entries);
    const version = ({ id, running, kind, after }) => {
      const untrackedSince = kind === "untracked" && !after && entries[1]?.id;
      return [id, running, undone.has(id), untrackedSince].join();
    };
    reconcile(list, entries, version, (entry) => entryItem(entry, undone.has(entry.id), page));
    entries.forEach((entry, index) => entry.running && list.children[index].update(entry));
    fill(notice, !isTracked && untracked());
    const none = path
      ? empty("No recorded step changed it")
      : empty("Nothing has happened yet", hint("Run a command, and what it changes shows here."));
    const older = button("Show older", () => log.readOlder().then(refresh));
    fill(rest, hasOlder && h(".more", older), entries.length === (path ? 0 : 1) && none);
  }

  const { banner, refresh } = follow(signal, log.load, show);
  const top = path
    ? h(
        ".toolbar",
        h("h2", "History of ", h("code", shown(path))),
        h("a", { href: `#/${id}` }, "All steps"),
      )
    : toolbar(page);
  return [top, banner, notice, list, rest];
}
