// The programs that a sandbox keeps running.

import { get, post, route } from "./api.js";
import { button, empty, fill, h, hint, problem, reconcile } from "./dom.js";
import { counted, plainLines, shown, when } from "./format.js";
import { follow } from "./loading.js";

const TONES = { ready: ".running", starting: ".paused", restarting: ".failed" };

export function servicesTab(id, signal) {
  const [path, list, none] = [route("sandboxes", id, "services"), h(""), h("")];

  function card({ name, command, state, started_at_ms, restarts, exit, error }) {
    const isStopped = state === "stopped";
    const start = () => post(path, isStopped ? {} : { restart: name }).finally(refresh);
    const facts = [
      started_at_ms && `started ${when(started_at_ms)}`,
      restarts && counted(restarts, "restart"),
      exit && `last exit ${exit.code}`,
    ];
    const title = h("", h("h2", shown(name)), h("code", shown(command)));
    const badge = h(`span.badge${TONES[state] ?? ""}`, state);
    return h(
      ".card.section",
      h(".bar", title, h(".actions", badge, button(isStopped ? "Start all" : "Restart", start))),
      hint(facts.filter(Boolean).join(" · ")),
      error && problem({ message: error }),
      h(".tail", h("pre.text")),
    );
  }

  function show(services) {
    // Output comes all the time, and must not take a button from under the pointer.
    reconcile(list, services, (one) => JSON.stringify({ ...one, output: null }), card);
    list.querySelectorAll("pre").forEach((pre, index) => {
      const text = plainLines(services[index].output).join("\n");
      if (pre.textContent !== text) fill(pre, text);
    });
    const advice = hint("A sandbox gets them when it is made, from its options or its template.");
    fill(none, !services.length && h(".card", empty("No services", advice)));
  }

  const { banner, refresh } = follow(signal, () => get(path, { signal }), show);
  return [banner, list, none];
}
