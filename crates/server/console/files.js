// The file browser. Only the rows in view exist, so a folder's size costs little.

import { get, route } from "./api.js";
import { button, empty, fill, h, hint, problem, reconcile } from "./dom.js";
import { downloadFolder } from "./downloads.js";
import { counted, join, shown, size, when } from "./format.js";
import { mirror, MOST_ENTRIES } from "./mirror.js";
import { filePane } from "./pane.js";
import { uploader } from "./uploads.js";

const ROW_PIXELS = 32;

export function filesTab(id, signal, query) {
  const names = (query.get("path") ?? "/workspace").split("/").filter(Boolean);
  const [owner, path] = [route("sandboxes", id), `/${names.join("/")}`];
  const link = (to) => `#/${id}/files?${new URLSearchParams({ path: to })}`;
  const entries = new Map();
  const [rows, status, banner, note] = [h(".rows"), hint("Loading…"), h(""), h("")];
  const track = h("", rows);
  const viewport = h(".viewport", { tabIndex: 0, ariaLabel: "Files" }, track, note);
  const pane = h(".card.pane", empty("No file chosen", hint("Choose one to see it here.")));
  const filter = h("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  let [sorted, chosen, failure] = [[], undefined, undefined];

  function show(entry) {
    if (entry.path !== chosen?.path) fill(pane, filePane(id, entry));
    chosen = entry;
    pane.firstChild.update(entry);
  }

  /** Follows the chosen file. It stays chosen while it is gone, as an editor may put it back. */
  function review(error) {
    const { name } = chosen;
    const current = entries.get(name);
    if (current && !error) {
      if (JSON.stringify(current) !== JSON.stringify(chosen)) show(current);
      return;
    }
    chosen = { name };
    if (!current) fill(pane, empty(`${shown(name)} is no longer here`));
  }

  async function choose(entry) {
    const query = { path: entry.path, follow_symlinks: true };
    const end = entry.symlink_target
      ? await get(`${owner}/files/stat`, { query }).catch(() => entry)
      : entry;
    if (end.kind === "directory") return location.assign(link(entry.path));
    show(entry);
    paint();
    // On a narrow screen, it lies below the list.
    if (pane.offsetTop > listing.offsetTop) pane.scrollIntoView();
  }

  /** A file that is being written must keep its row, or a click on it would be lost. */
  function row({ name, kind }) {
    const [label, bytes, time] = [h("span.name"), h("span.hint"), h("span.hint")];
    let known;
    function update(entry) {
      if (entry === known) return;
      const { symlink_target } = (known = entry);
      fill(label, shown(name), symlink_target && h("span.hint", ` → ${shown(symlink_target)}`));
      fill(bytes, kind !== "directory" && size(entry.size));
      fill(time, when(entry.modified_ns / 1e6));
    }
    const properties = { update, onclick: () => choose(known) };
    return h(
      kind === "directory" ? "button.row.folder" : "button.row",
      properties,
      label,
      bytes,
      time,
    );
  }

  function paint() {
    const first = Math.max(0, Math.floor(viewport.scrollTop / ROW_PIXELS) - 10);
    const inView = sorted.slice(first, first + Math.ceil(innerHeight / ROW_PIXELS) + 20);
    rows.style.translate = `0 ${first * ROW_PIXELS}px`;
    reconcile(rows, inView, ({ name, kind }) => `${kind}/${name}`, row);
    inView.forEach((entry, index) => {
      rows.children[index].update(entry);
      rows.children[index].ariaCurrent = entry.name === chosen?.name ? "true" : null;
    });
  }

  function update(error) {
    failure = error;
    fill(banner, error && problem(error));
    const wanted = filter.value.toLowerCase();
    const rank = (entry) => (entry.kind === "directory" ? 0 : 1);
    sorted = [...entries.values()].filter((entry) => entry.name.toLowerCase().includes(wanted));
    sorted.sort((one, other) => rank(one) - rank(other) || (one.name < other.name ? -1 : 1));
    track.style.height = `${sorted.length * ROW_PIXELS}px`;
    fill(
      status,
      entries.size >= MOST_ENTRIES && "The first ",
      counted(entries.size, "entry", "entries"),
    );
    const nothing = entries.size
      ? empty("Nothing matches the filter")
      : empty("This folder is empty", hint("Drop files or folders here."));
    fill(note, !sorted.length && !error && nothing);
    if (chosen) review(error);
    paint();
  }

  viewport.onscroll = paint;
  filter.oninput = () => update(failure);
  mirror(owner, path, entries, update, signal);

  const crumbs = h("nav.crumbs", { ariaLabel: "Folder" }, h("a", { href: link("/") }, "/"));
  names.reduce((above, name) => {
    crumbs.append(h("a", { href: link(join(above, name)) }, shown(name)));
    return join(above, name);
  }, "/");
  const listing = h(".card.listing", viewport, status);
  const save = button("Download folder", () => downloadFolder(owner, path));
  const bar = h(".toolbar", crumbs, filter, uploader(owner, path, listing), save);
  return [bar, banner, h(".browser", listing, pane)];
}
