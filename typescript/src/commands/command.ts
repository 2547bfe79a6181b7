import { InvalidArgument, NotFound, SandboxGone, Timeout } from "../errors.js";
import { messageOf, outcomeUnknown } from "../failures.js";
import { type Data, encode } from "../files/content.js";
import { Call, checkSeconds, kindOf } from "../http/call.js";
import type { Client } from "../http/client.js";
import { bodyOf, get, post, segment } from "../http/request.js";
import { Retry } from "../http/retry.js";
import { type CallOptions, known } from "../options.js";
import { type CommandInfo, type CommandResult, commandInfo } from "../results.js";
import type { Wire } from "../wire.js";
import { follow } from "./frames.js";
import { OutputStream } from "./output.js";
import { Collector, addChanges } from "./result.js";

const BETWEEN_WAITS_MS = 50;

/** By Linux's numbers, whatever this machine's are. */
const SIGNALS = {
  SIGHUP: 1,
  SIGINT: 2,
  SIGQUIT: 3,
  SIGKILL: 9,
  SIGUSR1: 10,
  SIGUSR2: 12,
  SIGTERM: 15,
  SIGCONT: 18,
  SIGSTOP: 19,
};

/** A command that runs in the background, whether or not this handle is kept. */
export class Command {
  readonly id: string;
  /** As seen inside the sandbox. */
  readonly pid: number;
  /** @internal */
  readonly route: string;
  readonly #client: Client;
  readonly #isTracked: boolean;
  readonly #asked: boolean | undefined;

  /** @internal `asked` says whether the caller asked for its changes. */
  constructor(client: Client, root: string, info: Wire["CommandInfo"], asked?: boolean) {
    [this.id, this.pid, this.route] = [info.id, info.pid, `${root}/commands/${segment(info.id)}`];
    [this.#client, this.#isTracked, this.#asked] = [client, !!(info.tracking ?? info.gap), asked];
  }

  #describe(call: Call): Promise<Wire["CommandInfo"]> {
    return this.#client.fetch(call, this.route);
  }

  /** Describes the command as it is now. */
  async info(options: CallOptions = {}): Promise<CommandInfo> {
    return commandInfo(await this.#describe(Call.of(known(options))));
  }

  /**
   * Waits for the end. The result has the output that the server kept: the last 4 MiB.
   * After `timeout` seconds this throws `Timeout`. Then, as after `signal`, the command goes on.
   */
  async wait(options: CallOptions & { timeout?: number | null } = {}): Promise<CommandResult> {
    const { timeout = null } = known(options, "timeout");
    checkSeconds(timeout);
    const [call, over] = [Call.of(options), new AbortController()];
    if (!(await this.#describe(call)).exit) {
      await call.race(this.#ended(Call.of({}, over.signal)), timeout).finally(() => over.abort());
    }
    const pieces = follow(this.#client, call, this.route, 0);
    return this.finish(
      call,
      ...(await new Collector({ maxOutput: null }).collect(call, this.id, pieces)),
    );
  }

  async #ended(call: Call): Promise<void> {
    for (const retry = Retry.lasting(call); ;) {
      try {
        const request = get(`${this.route}?wait=true`);
        if ((await this.#client.once<Wire["CommandInfo"]>(call, request)).exit) return;
      } catch (fault) {
        const isIdle = kindOf(fault) === "idle";
        if (!isIdle) await retry.after(fault).then(() => call.pause(BETWEEN_WAITS_MS));
        // A quick answer shows that the server is alive, if silent or cut off by a proxy's time limit.
        try {
          if ((await this.#describe(call)).exit) return;
          retry.renew();
        } catch (error) {
          if (isIdle) throw error;
        }
      }
    }
  }

  /** @internal */
  async finish(call: Call, result: CommandResult, exit: Wire["Exit"]): Promise<CommandResult> {
    const describe = () => this.#describe(call);
    if (this.#isTracked) await addChanges(this.#client, call, result, describe, this.#asked);
    if (!exit.timed_out) return result;
    throw Object.assign(new Timeout("the command was killed at its timeout"), { result });
  }

  /** Replays the output from byte `offset`, then follows it. */
  output(options: CallOptions & { offset?: number } = {}): OutputStream {
    const { offset = 0 } = known(options, "offset");
    if (!(offset >= 0)) throw new InvalidArgument(`offset must not be negative, but is ${offset}`);
    const closer = new AbortController();
    const pieces = follow(this.#client, Call.of(options, closer.signal), this.route, offset);
    return new OutputStream(pieces, offset, closer);
  }

  /** @internal */
  async putStdin(call: Call, data: Uint8Array, close: boolean): Promise<void> {
    const route = `${this.route}/stdin?close=${close}`;
    await this.#client.operate(call, { method: "POST", route, body: bodyOf(call, data) });
  }

  /** Writes to standard input. The command must have been started with `stdin` or `pty`. */
  async send(data: Data, options: CallOptions = {}): Promise<void> {
    await this.putStdin(Call.of(known(options)), encode(data), false);
  }

  /** Ends standard input. */
  async closeStdin(options: CallOptions = {}): Promise<void> {
    await this.putStdin(Call.of(known(options)), new Uint8Array(), true);
  }

  /** Changes the size of the command's terminal. */
  async resize(columns: number, rows: number, options: CallOptions = {}): Promise<void> {
    const request = post<Wire["TerminalSize"]>(`${this.route}/resize`, { columns, rows });
    await this.#client.fetch(Call.of(known(options)), request);
  }

  async #signal(call: Call, signal: number | undefined): Promise<void> {
    // With none, the server would kill.
    if (typeof signal !== "number") throw new InvalidArgument("that is no signal's name or number");
    await this.#client.operate(
      call,
      post<Wire["SignalCommand"]>(`${this.route}/signal`, { signal }),
    );
  }

  /** Signals the command and all its children. */
  async signal(signal: number | keyof typeof SIGNALS, options: CallOptions = {}): Promise<void> {
    await this.#signal(
      Call.of(known(options)),
      typeof signal === "string" ? SIGNALS[signal] : signal,
    );
  }

  /** Kills the command and all its children, and returns when they are gone. */
  kill(options: CallOptions = {}): Promise<void> {
    return this.signal("SIGKILL", options);
  }

  /** @internal Kills the command, and throws what the stopped call ends with. */
  async killBecause(call: Call, cause: unknown): Promise<never> {
    await this.#signal(call.forCleanup(), SIGNALS.SIGKILL).catch((error: unknown) => {
      if (error instanceof SandboxGone || error instanceof NotFound) return;
      throw outcomeUnknown(cause, `the command ${this.id} may still run: ${messageOf(error)}`);
    });
    throw cause;
  }
}
