/** Keys that a sandbox can use but not read. */

import { mapValues, only, several } from "./options.js";
import type { Wire } from "./wire.js";

/** A value that the server puts in place of its placeholder, in HTTPS requests to `hosts`. */
export class Secret {
  /** Each is a name, or `*.` and a name. */
  readonly hosts: string[];
  // Private, so that loggers and test runners do not print it.
  readonly #value: string;

  constructor(value: string, hosts: Iterable<string> | { hosts: Iterable<string> }) {
    if (typeof value !== "string") {
      throw new TypeError(`a secret's value must be a string, not ${typeof value}`);
    }
    const isOptions = typeof hosts === "object" && "hosts" in hosts;
    this.#value = value;
    this.hosts = several("hosts", isOptions ? only(hosts, ["hosts"]).hosts : hosts);
  }

  /** @internal */
  static request(secret: AnySecret): Wire["SandboxSecret"] {
    if (typeof secret !== "object" || !secret?.hosts) {
      throw new TypeError("a secret must be a new Secret(value, { hosts })");
    }
    if (secret instanceof Secret) return { value: secret.#value, hosts: secret.hosts };
    return Secret.request(new Secret(only(secret, ["value", "hosts"]).value, secret.hosts));
  }
}

export type AnySecret = Secret | { value: string; hosts: Iterable<string> };

export interface SecretInfo {
  hosts: string[];
  /** What its variable holds inside the sandbox. */
  placeholder: string;
}

export function secretChanges(secrets: Record<string, AnySecret | null> | undefined) {
  return mapValues("secrets", secrets, (secret) =>
    secret === null ? null : Secret.request(secret),
  );
}
