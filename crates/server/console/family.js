// A sandbox's family of forks, any of which can be compared with it or merged into it.

import { get } from "./api.js";
import { changes } from "./changes.js";
import { compared, mountsOf, present } from "./compared.js";
import { button, empty, fill, h, hint } from "./dom.js";
import { nameOf, when } from "./format.js";
import { follow, later } from "./loading.js";
import { badge } from "./sandboxes.js";
import { merge } from "./undo.js";
import { uncovered } from "./words.js";

/** The tree that `id` is in. A deleted parent has only an id, and hangs from the root. */
function familyOf(id, all) {
  const byId = new Map(all.map((one) => [one.id, one]));
  for (const { forked_from: parent, family } of all) {
    if (parent !== family && !byId.has(parent))
      byId.set(parent, { id: parent, forked_from: family });
  }
  const forks = Map.groupBy(byId.values(), (one) => one.forked_from);
  let root = id;
  while (byId.get(root)?.forked_from) root = byId.get(root).forked_from;
  const tree = (id) => {
    const { name, state, created_at_ms, forked_from } = byId.get(id) ?? {};
    const own = (forks.get(id) ?? []).map((fork) => tree(fork.id));
    return { id, name, state, created_at_ms, forked_from, forks: own };
  };
  return tree(root);
}

const members = (tree) => [tree, ...tree.forks.flatMap(members)];

export function forksTab(id, signal) {
  const [list, comparison] = [h(""), h(".comparison")];
  let own;

  function compare(other) {
    const [ours, theirs] = [own, other].map(nameOf);
    const differences = later(async () => {
      const [from, to] = await Promise.all([id, other.id].map(present));
      const [load, none] = [compared(from.id, to.id), "They have the same files."];
      return [
        changes({ id: other.id, from: from.id, to: to.id, load, none }),
        uncovered(mountsOf(to)),
      ];
    });
    const legend = hint(`From ${ours} (−) to ${theirs} (+), as both are now.`);
    fill(comparison, h("h2", `How ${theirs} differs from ${ours}`), legend, differences);
    comparison.scrollIntoView({ block: "nearest" });
  }

  function branch(one) {
    const isOther = one.state && one.id !== id;
    const name = isOther ? h("a", { href: `#/${one.id}` }, nameOf(one)) : h("strong", nameOf(one));
    const since =
      one.state && `${one.forked_from ? "forked" : "created"} ${when(one.created_at_ms)}`;
    const bringIn = () => merge(own, one).then(() => fill(comparison));
    const actions = h(
      ".actions",
      one.id === id && hint("This sandbox"),
      isOther && [
        h("a", { href: `#/${one.id}/changes` }, "Its changes"),
        button("Compare", () => compare(one)),
        button("Merge", bringIn),
      ],
    );
    const row = h(".member.card", name, badge(one.state ?? "deleted"), h("time", since), actions);
    return h("li", row, one.forks.length > 0 && h("ul", one.forks.map(branch)));
  }

  function show(tree) {
    own = members(tree).find((one) => one.id === id);
    const none = empty(
      "No forks yet",
      hint("Fork it to try something apart, and merge what works."),
    );
    fill(list, tree.forks.length ? h("ul.family", branch(tree)) : none);
  }

  const load = async () => familyOf(id, await get("sandboxes", { signal }));
  return [follow(signal, load, show).banner, list, comparison];
}
