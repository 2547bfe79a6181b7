/** Reading a reply. Whoever is given one must read it to its end, or close it. */

import { LimitExceeded, Unauthorized, Unavailable } from "../errors.js";
import { fromReply } from "../failures.js";
import type { Wire } from "../wire.js";
import { type Call, Fault, broken } from "./call.js";
import type { Connection, KeepWaiting } from "./connection.js";

export function parseJson<T>(text: string, asItStands = false): T {
  try {
    // A file's nanoseconds have more digits than a number holds.
    if (!asItStands) text = text.replace(/"modified_ns":(-?\d+)/g, '"modified_ns":"$1"');
    return JSON.parse(text) as T;
  } catch {
    throw foreign("it is not JSON");
  }
}

export function foreign(why: string): Fault {
  const message = `the reply is not Sandbank's (${why}); check the server's URL`;
  return new Fault("broken", new Unavailable(message));
}

function foreignStatus(status: number): Fault {
  if ([401, 403, 407].includes(status)) {
    const message = `the server, or a proxy, denied access (HTTP ${status})`;
    return new Fault("final", new Unauthorized(message));
  }
  if ([413, 414, 431].includes(status)) {
    return new Fault("final", new LimitExceeded(`the request is too large (HTTP ${status})`));
  }
  // After a gateway's error, the request may have arrived.
  const fault = foreign(`HTTP ${status}`);
  return status >= 300 && status < 500 ? new Fault("final", fault.error) : fault;
}

export function refusal(error: Wire["Error"]): Fault {
  return new Fault("final", fromReply(error));
}

export class Reply {
  keepWaiting: KeepWaiting | undefined;
  #connection: Connection | undefined;
  /** Of the body, or of its present chunk. */
  #left: number;
  #hasMoreChunks: boolean;

  private constructor(
    private readonly call: Call,
    connection: Connection,
    readonly headers: Map<string, string>,
    private readonly release: (connection: Connection) => void,
  ) {
    this.#connection = connection;
    this.#hasMoreChunks = headers.get("transfer-encoding")?.toLowerCase() === "chunked";
    this.#left = this.#hasMoreChunks ? 0 : Number(headers.get("content-length"));
  }

  /** Reads the head of a successful reply. `release` gets the connection once it can be reused. */
  static async receive(
    call: Call,
    connection: Connection,
    release: (connection: Connection) => void,
    keepWaiting?: KeepWaiting,
  ): Promise<Reply> {
    let status, lines;
    do {
      lines = (await connection.takeUntil(call, "\r\n\r\n", keepWaiting)).split("\r\n");
      status = Number(/^HTTP\/1\.[01] (\d{3})/.exec(lines.shift()!)?.[1]);
    } while (status < 200);
    const headers = new Map<string, string>();
    for (const line of lines) {
      const colon = line.indexOf(":");
      headers.set(line.slice(0, colon).toLowerCase(), line.slice(colon + 1).trim());
    }
    const reply = new Reply(call, connection, headers, release);
    if (!(reply.#left >= 0)) throw foreignStatus(status);
    if (status === 200) return reply;
    const isJson = headers.get("content-type")?.includes("json");
    const error = isJson ? await reply.json<Wire["Error"] | null>() : null;
    if (typeof error?.code !== "string" || !error.message) throw foreignStatus(status);
    if (error.code === "unauthorized" && !error.message.includes("SANDBANK_API_KEY")) {
      error.message += "; set SANDBANK_API_KEY to the server's key";
    }
    throw refusal(error);
  }

  /** At most `most` bytes, which are good only until the next read. Null at the end. */
  async read(most = Infinity): Promise<Buffer | null> {
    const connection = this.#connection;
    if (!connection) return null;
    const line = () => connection.takeUntil(this.call, "\r\n", this.keepWaiting);
    if (this.#left === 0 && this.#hasMoreChunks) {
      // An empty line ends the chunk before.
      this.#left = parseInt((await line()) || (await line()), 16);
      if (!(this.#left >= 0)) throw broken("a chunk has no size");
      this.#hasMoreChunks = this.#left > 0;
      while (!this.#hasMoreChunks && (await line()));
    }
    if (this.#left === 0) {
      this.#connection = undefined;
      if (this.headers.get("connection")?.toLowerCase() === "close") connection.close();
      else this.release(connection);
      return null;
    }
    const data = await connection.take(this.call, Math.min(most, this.#left), this.keepWaiting);
    this.#left -= data.length;
    return data;
  }

  async exactly(count: number): Promise<Buffer<ArrayBuffer>> {
    const whole = Buffer.allocUnsafe(count);
    for (let done = 0; done < count;) {
      const data = await this.read(count - done);
      if (!data) throw broken("the reply ended early");
      done += data.copy(whole, done);
    }
    return whole;
  }

  async all(): Promise<Buffer> {
    const pieces = [];
    for (let data; (data = await this.read());) pieces.push(Buffer.from(data));
    return Buffer.concat(pieces);
  }

  async json<T>(): Promise<T> {
    return parseJson((await this.all()).toString());
  }

  /** The JSON of each line. These streams say when they are over, so a bare end is a fault. */
  async *lines<T>({ holdsUsersJson = false } = {}): AsyncGenerator<T, never> {
    const decoder = new TextDecoder();
    let rest = "";
    for (let data; (data = await this.read());) {
      const lines = decoder.decode(data, { stream: true }).split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop()!;
      // An empty one is a keep-alive.
      for (const line of lines) if (line) yield parseJson(line, holdsUsersJson);
    }
    throw broken("the reply ended early");
  }

  /** After a stream's last record: takes its end, so that the connection serves again. */
  async finish(): Promise<void> {
    await this.call.race(this.read(), 0.1).catch(() => {});
    this.close();
  }

  close(): void {
    this.#connection?.close();
  }
}
