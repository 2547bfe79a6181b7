// A list of changed paths. Source comes first, and noise and crowded folders are folded.

import { difference } from "./diff.js";
import { button, fill, h, hint, problem } from "./dom.js";
import { counted } from "./format.js";
import { later } from "./loading.js";
import { paged } from "./paged.js";
import { short, some } from "./words.js";

const [FIRST_PATHS, MOST_PATHS] = [5000, 100_000];
const [OPEN_UP_TO, FILTER_FROM, FOLD_FROM, FOLDER_FROM, PAGE] = [4, 10, 25, 6, 100];
const NOISE = {
  git: "git",
  cache: "cache",
  temporary: "temporary",
  log: "logs",
  ignored: "ignored",
};

const parent = (path) => path.slice(0, path.lastIndexOf("/"));

/** A folder that came or went with its content needs no row of its own. */
function withoutImplied(items) {
  const parents = new Set(items.map(({ path }) => parent(path)));
  return items.filter(({ path, kind }) => kind === "modified" || !parents.has(path));
}

/** Groups changes by the name that follows the deepest folder which holds them all. */
function byFolder(items) {
  let top = parent(items[0].path);
  while (!items.every(({ path }) => path.startsWith(`${top}/`))) top = parent(top);
  return Map.groupBy(items, ({ path }) => `${top}/${path.slice(top.length + 1).split("/")[0]}`);
}

/** Builds its content when it is first opened. */
function expandable(style, line, content, open = false) {
  const details = h(`details${style}`, { open }, h("summary.line", line));
  details.ontoggle = () => details.children.length === 1 && details.append(content());
  return details;
}

/**
 * The changes between the snapshots `from` and `to` of the sandbox `id`, which `load` lists as
 * `compared` does. `actions` maps a label to what is done with a path.
 */
export function changes({ id, from, to, load, actions, none = "No file changed." }) {
  const [list, rest] = [h(".changes"), h("")];
  const filter = h("input.filter", {
    type: "search",
    placeholder: "Filter paths",
    ariaLabel: "Filter paths",
  });
  const open = () => list.querySelectorAll(".change").forEach((row) => (row.open = true));
  const [sums, openAll] = [hint(), button("Open all", open, ".quiet")];
  const bar = h(".actions", filter, sums, openAll);
  let [found, most] = [undefined, FIRST_PATHS];

  const buttons = (path) =>
    Object.entries(actions || {}).map(([label, act]) => button(label, () => act(path), ".quiet"));

  function row(change, isOpen) {
    const { path, kind, file_kind } = change;
    const history = `#/${id}/timeline?${new URLSearchParams({ path })}`;
    const line = [
      h(`span.kind.${kind}`, kind),
      h("code", short(path), file_kind === "directory" && "/"),
      h(".links", id && h("a", { href: history }, "History"), buttons(path)),
    ];
    const content = () => later(() => difference(from, to, change));
    return expandable(".change", line, content, isOpen && kind !== "removed");
  }

  function fold(label, name, items, path) {
    const count = h("span.hint", counted(items.length, "path"));
    // An action takes the whole folder, so it must hide no source: by a filter, or as a fold of noise.
    const hidesSource = () =>
      filter.value ||
      (items[0].noise && found.items.some((one) => !one.noise && one.path.startsWith(`${path}/`)));
    const line = [
      h("span.kind", label),
      h("code", name),
      count,
      path && !hidesSource() && h(".links", buttons(path)),
    ];
    return expandable(".fold", line, () => h(".folded", rows(withoutImplied(items))));
  }

  function rows(items, isOpen = false) {
    if (items.length < FOLD_FROM) return items.map((change) => row(change, isOpen));
    const [folds, single] = [[], []];
    for (const [path, group] of byFolder(items)) {
      const inside = group.filter((change) => change.path !== path);
      const isFolded = inside.length >= FOLDER_FROM;
      if (isFolded) folds.push(() => fold("folder", `${short(path)}/`, inside, path));
      for (const change of group)
        if (!isFolded || change.path === path) single.push(() => row(change, false));
    }
    const element = h("");
    return [element, paged(element, [...folds, ...single], PAGE, (build) => build())];
  }

  function show() {
    const wanted = filter.value.trim().toLowerCase();
    const items = found.items.filter(({ path }) => short(path).toLowerCase().includes(wanted));
    const isFew = wanted && items.length < FOLD_FROM;
    const kinds = Map.groupBy(items, ({ noise }) => (isFew ? undefined : noise?.kind));
    const source = withoutImplied(kinds.get(undefined) ?? []);
    const noise = [...kinds].filter(([kind]) => kind);
    const tops = (group) => some([...new Set(group.map(({ noise }) => noise.top))], 3);
    const isShort = source.length <= OPEN_UP_TO;
    fill(
      list,
      rows(source, isShort && !wanted),
      noise.map(([kind, group]) => fold(NOISE[kind] ?? kind, tops(group), group)),
    );
    bar.hidden = isShort && found.items.length < FILTER_FROM;
    openAll.hidden = isShort;
    const byKind = [...Map.groupBy(source, ({ kind }) => kind)];
    fill(sums, byKind.map(([kind, { length }]) => `${length.toLocaleString()} ${kind}`).join(", "));
    const cut = `Only the first ${counted(found.items.length, "path")} are listed.`;
    const more = most < MOST_PATHS && button("List more", loadAll, ".quiet");
    fill(
      rest,
      !items.length && hint(wanted ? "No path matches the filter." : none),
      found.more && h(".actions", hint(cut), more),
    );
  }

  async function loadAll() {
    most = MOST_PATHS;
    found = await load(most);
    show();
  }

  filter.oninput = () => {
    show();
    if (found.more && most < MOST_PATHS) loadAll().catch((error) => fill(rest, problem(error)));
  };
  // In a dialog, Enter would say yes.
  filter.onkeydown = (event) => event.key !== "Enter";
  return later(async () => {
    found = await load(most);
    show();
    return h(".review", bar, list, rest);
  });
}
