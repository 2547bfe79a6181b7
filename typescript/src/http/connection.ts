/**
 * One connection to the server.
 *
 * It is a bare socket, because `fetch` and `node:http` allocate a buffer for every 64 KiB that they
 * receive, which costs a large download both its speed and its bounded memory.
 */

import { type NetConnectOpts, type Socket, connect } from "node:net";
import type { ConnectionOptions } from "node:tls";

import { messageOf } from "../failures.js";
import { type Call, Fault, broken } from "./call.js";

const BUFFER_BYTES = 1 << 20;
const MAX_HEAD_BYTES = 64 << 10;

/** Asked when nothing has come for a whole timeout: is the server still at work? */
export type KeepWaiting = () => Promise<boolean>;

export class Connection {
  /** The header lines of every request on it. */
  headers = "";
  #socket!: Socket;
  readonly #received: Buffer[] = [];
  #isConnected = false;
  #failure: Error | undefined;
  #wake = () => {};

  static async plain(call: Call, address: NetConnectOpts): Promise<Connection> {
    const connection = new Connection();
    const buffer = Buffer.allocUnsafeSlow(BUFFER_BYTES);
    // Reading pauses until the next `take`, since that overwrites the buffer.
    const callback = (count: number) => (connection.#receive(buffer.subarray(0, count)), false);
    return connection.#open(call, connect({ ...address, onread: { buffer, callback } }), "connect");
  }

  static async secure(call: Call, options: ConnectionOptions): Promise<Connection> {
    const connection = new Connection();
    const socket = (await import("node:tls")).connect(options);
    // TLS hands over all that it has decrypted, paused or not, so it cannot reuse a buffer.
    socket.on("data", (data: Buffer) => (socket.pause(), connection.#receive(data)));
    return connection.#open(call, socket, "secureConnect");
  }

  async #open(call: Call, socket: Socket, ready: string): Promise<Connection> {
    const end = (error: Error) => ((this.#failure ??= error), this.#wake());
    this.#socket = socket.setNoDelay().on("error", end);
    for (const event of ["end", "close"]) socket.on(event, () => end(new Error("it was closed")));
    socket.once(ready, () => ((this.#isConnected = true), this.#wake()));
    try {
      while (!this.#isConnected) {
        if (this.#failure) throw new Fault("unreachable", this.#failure);
        await this.#change(call);
      }
      return this;
    } catch (fault) {
      this.close();
      throw fault;
    }
  }

  #receive(data: Buffer): void {
    this.#received.push(data);
    this.#wake();
  }

  async #change(call: Call, keepWaiting?: KeepWaiting): Promise<void> {
    const inTime = await call.until((wake) => (this.#wake = wake), call.timeout);
    if (!inTime && !(await keepWaiting?.()) && this.isSilent) throw call.idle();
  }

  get isSilent(): boolean {
    return this.#received.length === 0 && !this.#failure;
  }

  get hasSentAll(): boolean {
    return this.#socket.writableLength === 0;
  }

  /** Sends without waiting. The bytes must stay as they are until the reply has come. */
  post(...parts: (string | Uint8Array)[]): void {
    this.#socket.cork();
    for (const part of parts) this.#socket.write(part);
    this.#socket.uncork();
  }

  /** Sends part of a request, and returns once the kernel has it. */
  async send(call: Call, ...parts: (string | Uint8Array)[]): Promise<void> {
    let isSent = false;
    this.post(...parts);
    this.#socket.write("", () => ((isSent = true), this.#wake()));
    while (this.isSilent && !isSent) await this.#change(call);
    if (!this.isSilent) throw broken(this.#failure ? messageOf(this.#failure) : "it spoke early");
  }

  /** At most `most` bytes, which are good only until the next `take`. */
  async take(call: Call, most: number, keepWaiting?: KeepWaiting): Promise<Buffer> {
    let data;
    while ((data = this.#received.shift()) === undefined) {
      if (this.#failure) throw broken(messageOf(this.#failure));
      this.#socket.resume();
      await this.#change(call, keepWaiting);
    }
    if (data.length > most) this.#received.unshift(data.subarray(most));
    return data.subarray(0, most);
  }

  /** The text before the next `end`, which is taken too. */
  async takeUntil(call: Call, end: string, keepWaiting?: KeepWaiting): Promise<string> {
    for (let text = ""; text.length < MAX_HEAD_BYTES;) {
      const data = await this.take(call, 512, keepWaiting);
      text += data.toString("latin1");
      const at = text.indexOf(end);
      if (at < 0) continue;
      const extra = text.length - at - end.length;
      if (extra > 0) this.#received.unshift(data.subarray(data.length - extra));
      return text.slice(0, at);
    }
    throw broken("the reply is not HTTP");
  }

  /** Listens for the server's hanging up, and lets the process end meanwhile. */
  rest(): void {
    this.#socket.unref().resume();
  }

  use(): void {
    this.#socket.ref();
  }

  close(): void {
    this.#socket.destroy();
  }
}
