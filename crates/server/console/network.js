// Where a sandbox may connect, which hosts it has contacted, and what it was refused.

import { get, route } from "./api.js";
import { fill, h, hint, section } from "./dom.js";
import { counted, shown, when } from "./format.js";
import { follow } from "./loading.js";

const listed = (hosts) => shown(hosts.join(", ")) || "nothing";

function rules({ enabled, allow, deny }) {
  if (!enabled) return hint("The network is off.");
  const allowed = allow ? listed(allow) : "all that the server allows";
  return [hint(`Allowed: ${allowed}`), hint(`Denied: ${listed(deny)}`)];
}

const refusal = ({ target, reason, count, at_ms }) => [
  h("code", shown(target)),
  h("span.bad", shown(reason)),
  h("span.hint", `${counted(count, "time")}, last ${when(at_ms)}`),
];

export function networkTab(id, signal) {
  const cards = h("");
  function show(info) {
    const none = hint("None since the server started.");
    const contacted = info.contacted.map((host) => h("code", shown(host)));
    fill(
      cards,
      section("Contacted hosts", contacted, none),
      section("Refused", info.refusals.toReversed().map(refusal), none.cloneNode(true)),
      section("Rules", [], rules(info)),
    );
  }
  const load = () => get(route("sandboxes", id, "network"), { signal });
  return [follow(signal, load, show).banner, cards];
}
