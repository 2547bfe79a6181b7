/** The handle on a server, and the two ways to ask it something. */

import type { ServerOptions } from "../options.js";
import { type Call, errorOf } from "./call.js";
import { Endpoint } from "./endpoint.js";
import { Operation } from "./operation.js";
import type { Reply } from "./reply.js";
import { type Request, get, send } from "./request.js";
import { Retry } from "./retry.js";

const MAX_SHARED = 16;
const SETTINGS = [
  ...["URL", "API_KEY", "CA_FILE", "DATA_DIR", "PROGRAM"].map((name) => `SANDBANK_${name}`),
  "XDG_DATA_HOME",
  "HOME",
];

/** @internal Takes over a reply. If it throws, the reply is closed. */
type Read<T> = (reply: Reply) => T | Promise<T>;

const asJson = <T>(reply: Reply) => reply.json<T>();

export class Client {
  static readonly #shared = new Map<string, Client>();

  private constructor(private readonly endpoint: Endpoint) {}

  /** Those who name the same server share their connections. */
  static of({ url, apiKey, caFile }: ServerOptions): Client {
    const key = JSON.stringify([url, apiKey, caFile, SETTINGS.map((name) => process.env[name])]);
    let client = this.#shared.get(key);
    if (!client) {
      if (this.#shared.size === MAX_SHARED) this.#shared.clear();
      this.#shared.set(key, (client = new Client(new Endpoint({ url, apiKey, caFile }))));
    }
    return client;
  }

  /** @internal */
  operation(call: Call): Operation {
    return new Operation(this.endpoint, call);
  }

  /** @internal One try, which throws faults. */
  async once<T>(call: Call, request: Request, read: Read<T> = asJson, operation?: Operation) {
    const reply = await send(this.endpoint, call, request, operation);
    try {
      return await read(reply);
    } catch (fault) {
      reply.close();
      throw fault;
    }
  }

  /** @internal A request that is safe to repeat. It is, if `read` meets a broken connection. */
  async fetch<T>(call: Call, request: Request | string, read: Read<T> = asJson): Promise<T> {
    for (const retry = Retry.brief(call); ;) {
      try {
        return await this.once(call, typeof request === "string" ? get(request) : request, read);
      } catch (fault) {
        await retry.after(fault);
      }
    }
  }

  /** @internal A request that changes something. If its reply is lost, this gives the operation's result. */
  async operate<T>(call: Call, request: Request, read: Read<T> = asJson): Promise<T> {
    for (const retry = Retry.brief(call); ;) {
      const operation = this.operation(call);
      try {
        return await this.once(call, request, read, operation).catch(
          (fault: unknown) => operation.settle(fault) as Promise<T>,
        );
      } catch (fault) {
        if (request.body?.repeatable === false) throw errorOf(fault);
        await retry.after(fault);
      }
    }
  }
}
