/** Where the server is, and the connections to it. No message here holds the key. */

import { readFile } from "node:fs/promises";
import { isIP } from "node:net";
import type { SecureContext } from "node:tls";

import { InvalidArgument, Unavailable } from "../errors.js";
import { messageOf } from "../failures.js";
import type { ServerOptions } from "../options.js";
import { type Call, Fault, errorOf, kindOf } from "./call.js";
import { Connection } from "./connection.js";
import { PrivateServer, connectUnix, variable } from "./private-server.js";

const MAX_IDLE_CONNECTIONS = 64;
/** Half of the time after which the server hangs up. */
const MAX_IDLE_MS = 10_000;

function parseUrl(text: string): URL {
  if (/^https?:\/\/[^\s@?#]+$/i.test(text) && URL.canParse(text)) return new URL(text);
  // Leaves the URL out, because a mistaken one may hold a secret.
  throw new InvalidArgument(
    "the server's URL (SANDBANK_URL) must look like http://HOST:PORT, https://HOST or " +
      "unix:///PATH, with no user or query; the key goes in SANDBANK_API_KEY",
  );
}

function headers(host: string, key: string | undefined): string {
  if (key && /\p{Control}/u.test(key.trim())) {
    throw new InvalidArgument("the API key holds a line break or another control character");
  }
  return `host: ${host}\r\n${key ? `authorization: Bearer ${key.trim()}\r\n` : ""}`;
}

async function trusting(caFile: string): Promise<SecureContext> {
  const { createSecureContext, rootCertificates } = await import("node:tls");
  try {
    const pem = await readFile(caFile, "utf8");
    if (!pem.includes("-----BEGIN CERTIFICATE-----")) throw new Error("it holds no certificate");
    return createSecureContext({ ca: [...rootCertificates, pem] });
  } catch (cause) {
    throw new InvalidArgument(`cannot use the CA file ${caFile}: ${messageOf(cause)}`, { cause });
  }
}

export class Endpoint {
  /** What a reverse proxy puts before every route. */
  readonly prefix: string = "";
  readonly #url: string;
  readonly #host: string = "localhost";
  readonly #open: (call: Call) => Promise<[Connection, string | undefined]>;
  readonly #idle: { connection: Connection; since: number }[] = [];

  constructor(options: ServerOptions) {
    const text = options.url?.toString().trim() ?? variable("SANDBANK_URL");
    const key = options.apiKey ?? variable("SANDBANK_API_KEY");
    if (text === undefined) {
      const server = new PrivateServer();
      this.#url = `unix://${server.socket}`;
      this.#open = (call) => server.connect(call);
      return;
    }
    this.#url = text;
    headers("", key);
    if (/^unix:\/\/./i.test(text)) {
      this.#open = async (call) => [await connectUnix(call, text.slice("unix://".length)), key];
      return;
    }
    const url = parseUrl(text);
    const host = url.hostname.replace(/^\[|\]$/g, "");
    [this.#host, this.prefix] = [url.host, url.pathname.replace(/\/+$/, "")];
    if (url.protocol === "http:") {
      const port = Number(url.port || 80);
      this.#open = async (call) => [await Connection.plain(call, { host, port }), key];
      return;
    }
    const caFile = options.caFile ?? variable("SANDBANK_CA_FILE");
    const address = { host, port: Number(url.port || 443), servername: isIP(host) ? "" : host };
    let secureContext: SecureContext | undefined;
    this.#open = async (call) => {
      if (caFile) secureContext ??= await trusting(caFile);
      return [await Connection.secure(call, { ...address, secureContext }), key];
    };
  }

  /** A kept connection may have just been closed, so what cannot be sent again needs a new one. */
  async take(call: Call, mustBeNew: boolean): Promise<Connection> {
    for (let kept; !mustBeNew && (kept = this.#idle.pop()); kept.connection.close()) {
      if (kept.connection.isSilent && performance.now() - kept.since < MAX_IDLE_MS) {
        kept.connection.use();
        return kept.connection;
      }
    }
    try {
      const [connection, key] = await this.#open(call);
      connection.headers = headers(this.#host, key);
      return connection;
    } catch (fault) {
      if (kindOf(fault) !== "unreachable") throw new Fault("final", errorOf(fault));
      const cause = errorOf(fault);
      const remedy = /certificate/i.test(messageOf(cause))
        ? "to trust a private certificate, name its PEM file in SANDBANK_CA_FILE"
        : "check the URL, and that `sandbank serve` runs there";
      const message = `cannot reach the server at ${this.#url}: ${messageOf(cause)}; ${remedy}`;
      throw new Fault("unreachable", new Unavailable(message, { cause }));
    }
  }

  readonly release = (connection: Connection): void => {
    if (connection.isSilent && connection.hasSentAll && this.#idle.length < MAX_IDLE_CONNECTIONS) {
      connection.rest();
      this.#idle.push({ connection, since: performance.now() });
    } else {
      connection.close();
    }
  };
}
