/** Connections out of a sandbox and into it. */

import { only, several } from "./options.js";
import type { Wire } from "./wire.js";

/** Where a sandbox may connect. An entry is an address, a CIDR, a name, or `*.` and a name. */
export interface NetworkRules {
  enabled?: boolean;
  /** If given, nothing else is allowed. No entry opens what the server keeps closed. */
  allow?: Iterable<string> | null;
  /** This wins over `allow`. */
  deny?: Iterable<string>;
}

/** Rules with their defaults filled in. A plain object serves as well. */
export class Network implements NetworkRules {
  readonly enabled: boolean;
  readonly allow: string[] | null;
  readonly deny: string[];

  constructor(rules: NetworkRules = {}) {
    const { enabled = true, allow, deny } = only(rules, ["enabled", "allow", "deny"]);
    // Null would be left out of the request, which turns the network on.
    if (typeof enabled !== "boolean") throw new TypeError("enabled takes a boolean");
    this.enabled = enabled;
    this.allow = allow == null ? null : several("allow", allow);
    this.deny = several("deny", deny);
  }
}

/** A connection or a look-up that was not let out. */
export interface Refusal {
  /** When it last happened. */
  at: Date;
  target: string;
  reason: string;
  count: number;
}

export interface NetworkInfo extends Network {
  /** The latest, oldest first, since the server started. */
  refusals: Refusal[];
  /** The latest hosts that it has contacted since the server started, sorted. */
  contacted: string[];
}

export interface PortInfo {
  port: number;
  public: boolean;
  /** Scheme and host, with no token and no final slash. */
  url: string;
  /** Good for this port alone, as the header, query parameter or cookie `sandbank-token`. */
  token: string;
}

export function networkRequest(network: NetworkRules | boolean): Wire["NetworkRules"] {
  if (network === undefined) throw new TypeError("expected network rules or a boolean");
  return new Network(typeof network === "boolean" ? { enabled: network } : network);
}

export function networkInfo(reply: Wire["NetworkInfo"]): NetworkInfo {
  const { enabled, allow = null, deny, refusals, contacted = [] } = reply;
  const listed = refusals.map(({ at_ms, ...rest }) => ({ at: new Date(at_ms), ...rest }));
  return { enabled, allow, deny, refusals: listed, contacted };
}

export function portUrl(port: PortInfo, path: string): string {
  // What is already escaped, or has a meaning in a URL, stays as it is.
  const escaped = path.replace(/^\//, "").replace(/[^!-~]|["<>\\^`{|}]/gu, encodeURIComponent);
  if (port.public) return `${port.url}/${escaped}`;
  const token = `sandbank-token=${encodeURIComponent(port.token)}`;
  const withToken = (start: string) => `${start}${start.includes("?") ? "&" : "?"}${token}`;
  return `${port.url}/${escaped.replace(/^[^#]*/, withToken)}`;
}
