// One sandbox: its heading, and its tabs.

import { get, route } from "./api.js";
import { dismiss, empty, fill, h, hint, reconcile, sentence } from "./dom.js";
import { forksTab } from "./family.js";
import { filesTab } from "./files.js";
import { sandboxLink } from "./fork.js";
import { age, nameOf, shown } from "./format.js";
import { follow } from "./loading.js";
import { mountsTab } from "./mounts.js";
import { networkTab } from "./network.js";
import { actions, badge, usage } from "./sandboxes.js";
import { servicesTab } from "./services.js";
import { changesTab } from "./since.js";
import { terminalTab } from "./terminal.js";
import { timelineTab } from "./timeline.js";

const TABS = {
  timeline: timelineTab,
  changes: changesTab,
  forks: forksTab,
  files: filesTab,
  terminal: terminalTab,
  services: servicesTab,
  network: networkTab,
  mounts: mountsTab,
};

export function sandboxPage(id, tab, query, leaving) {
  if (!Object.hasOwn(TABS, tab)) tab = "timeline";
  const [heading, facts, warnings, content] = [h(""), h("p.hint.facts"), h(""), h("")];
  const deleted = new AbortController();
  const signal = AbortSignal.any([leaving, deleted.signal]);
  let known;

  async function load() {
    try {
      // By its id from then on, since a name can pass to another sandbox.
      const sandbox = await get(route("sandboxes", known?.id ?? id), { signal });
      return { sandbox, used: await usage(sandbox, signal), age: age(sandbox.created_at_ms) };
    } catch (error) {
      if (error.code !== "sandbox_gone" || !known) throw error;
      return {};
    }
  }

  function showDeleted() {
    deleted.abort();
    [facts, warnings].forEach((one) => fill(one));
    fill(heading, h("h1", nameOf(known), " ", badge("deleted")));
    fill(content, empty("This sandbox has been deleted", hint("Its snapshots stay.")));
  }

  function bar(sandbox) {
    const { forked_from } = sandbox;
    const origin = forked_from && h("small.origin", " fork of ", sandboxLink(forked_from));
    const leave = () => (location.hash = "#/");
    return h(
      ".bar",
      h("h1", nameOf(sandbox), " ", badge(sandbox.state), origin),
      actions(sandbox, refresh, leave),
    );
  }

  function show({ sandbox, used, age }) {
    if (sandbox?.state !== known?.state) dismiss();
    if (!sandbox) return showDeleted();
    known = sandbox;
    document.title = `${nameOf(sandbox)} · Sandbank`;
    reconcile(heading, [sandbox], (one) => one.state, bar);
    const { name, image, node } = sandbox;
    const lasting = [name && sandbox.id, shown(image), node].filter(Boolean).join(" · ");
    const readings = [`created ${age}`, ...(used ?? []).map((one) => one && one.text)];
    // The id stays in place, so that it can be selected.
    const parts = [`${lasting} · `, readings.filter(Boolean).join(" · ")];
    reconcile(facts, parts, String, (text) => h("span", text));
    fill(
      warnings,
      sandbox.warnings.map((text) => h("p.warning", sentence(shown(text)))),
    );
    if (content.firstChild) return;
    const link = (name) =>
      h(
        "a",
        { href: `#/${id}/${name}`, ariaCurrent: name === tab ? "page" : null },
        sentence(name),
      );
    fill(content, h("nav.tabs", Object.keys(TABS).map(link)), TABS[tab](sandbox.id, signal, query));
  }

  const { banner, refresh } = follow(signal, load, show);
  return [h("a.back", { href: "#/" }, "← Sandboxes"), heading, facts, banner, warnings, content];
}
