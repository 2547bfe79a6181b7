/** The state of one call. All waiting happens here, so that all of it can be stopped. */

import { InvalidArgument, Timeout, Unavailable } from "../errors.js";
import type { PaceOptions } from "../options.js";

/** Also long enough to miss three of a stream's keep-alives. */
const DEFAULT_TIMEOUT = 60;
const LONGEST_TIMER_MS = 2 ** 31 - 1;
const PIECE_BYTES = 1 << 20;

/**
 * Why an exchange with the server failed, which decides what may be done about it. Anything else
 * that is thrown is the caller's: the reason of a signal, or the error of a stream or callback.
 *
 * - final: the server's own answer, or a failure before anything was sent.
 * - unreachable: no connection could be made, so nothing was sent.
 * - broken: the connection broke; the request may have arrived.
 * - idle: nothing moved for the whole timeout.
 */
export class Fault extends Error {
  constructor(
    readonly kind: "final" | "unreachable" | "broken" | "idle",
    readonly error: unknown,
  ) {
    super(kind);
  }
}

export function broken(why: string): Fault {
  return new Fault("broken", new Unavailable(`the connection to the server broke: ${why}`));
}

export function kindOf(thrown: unknown): Fault["kind"] | "stopped" {
  return thrown instanceof Fault ? thrown.kind : "stopped";
}

export function errorOf(thrown: unknown): unknown {
  return thrown instanceof Fault ? thrown.error : thrown;
}

// One listener for each signal, since Node warns of a leak when many calls share one.
const waiters = new WeakMap<AbortSignal, Set<() => void>>();

function wakeAll(this: AbortSignal): void {
  waiters.get(this)?.forEach((wake) => wake());
}

function listen(signal: AbortSignal, wake: () => void): void {
  waiters.set(signal, (waiters.get(signal) ?? new Set<() => void>()).add(wake));
  signal.addEventListener("abort", wakeAll);
}

function unlisten(signal: AbortSignal, wake: () => void): void {
  const all = waiters.get(signal)!;
  all.delete(wake);
  // Node never frees a signal from `AbortSignal.any` that has a listener.
  if (all.size === 0) signal.removeEventListener("abort", wakeAll);
}

export function checkSeconds(timeout: number | null): void {
  if (timeout !== null && !(typeof timeout === "number" && timeout >= 0)) {
    throw new InvalidArgument(`timeout must be a number of seconds, not ${timeout}`);
  }
}

export class Call {
  /** Seconds without progress. */
  readonly timeout: number | null;
  readonly chunkSize: number | undefined;
  readonly #options: PaceOptions;
  readonly #signals: AbortSignal[];
  #reported = 0;

  constructor(options: PaceOptions = {}, alsoStoppedBy: AbortSignal[] = []) {
    const { timeout = DEFAULT_TIMEOUT, chunkSize, signal } = options;
    checkSeconds(timeout);
    if (chunkSize != null && !(Number.isInteger(chunkSize) && chunkSize >= 1)) {
      throw new InvalidArgument(`chunkSize must be a whole number above 0, not ${chunkSize}`);
    }
    this.timeout = timeout;
    this.chunkSize = chunkSize ?? undefined;
    this.#options = options;
    this.#signals = signal ? [signal, ...alsoStoppedBy] : alsoStoppedBy;
  }

  /** For a call whose own `timeout`, if it has one, means something else. */
  static of({ signal }: PaceOptions, ...alsoStoppedBy: AbortSignal[]): Call {
    return new Call({ signal }, alsoStoppedBy);
  }

  /** For what must be done although this call was stopped. */
  forCleanup(): Call {
    return new Call({ timeout: Math.min(Math.max(this.timeout ?? DEFAULT_TIMEOUT, 2), 10) });
  }

  /** How many bytes to move between two checks. */
  get pieceBytes(): number {
    return Math.min(this.chunkSize ?? PIECE_BYTES, PIECE_BYTES);
  }

  get isAborted(): boolean {
    return this.#signals.some((signal) => signal.aborted);
  }

  check(): void {
    for (const signal of this.#signals) signal.throwIfAborted();
  }

  /** Tells the caller of progress. Bytes sent again after a break are not told twice. */
  async report(done: number, total: number | null): Promise<void> {
    if (this.#options.progress && done >= this.#reported) {
      this.#reported = done;
      await this.race(this.#options.progress(done, total));
    }
    this.check();
  }

  /** Waits until `arm`'s argument is called. False if `seconds` passed first. */
  async until(arm: (wake: () => void) => void, seconds: number | null): Promise<boolean> {
    this.check();
    let wake!: () => void;
    let timer: NodeJS.Timeout | undefined;
    const inTime = await new Promise<boolean>((resolve) => {
      wake = () => resolve(true);
      if (seconds !== null && seconds * 1000 <= LONGEST_TIMER_MS) {
        // If the event loop was blocked meanwhile, what has arrived gets its turn first.
        timer = setTimeout(() => setImmediate(resolve, false), seconds * 1000);
      }
      for (const signal of this.#signals) listen(signal, wake);
      arm(wake);
    });
    clearTimeout(timer);
    for (const signal of this.#signals) unlisten(signal, wake);
    this.check();
    return inTime;
  }

  idle(): Fault {
    return new Fault("idle", new Timeout(`no progress for ${this.timeout} seconds`));
  }

  async pause(milliseconds: number): Promise<void> {
    await this.until(() => {}, milliseconds / 1000);
  }

  /** Awaits something that cannot be stopped itself, such as the caller's stream or callback. */
  async race<T>(value: T | PromiseLike<T>, seconds: number | null = null): Promise<T> {
    const promise = Promise.resolve(value);
    promise.catch(() => {});
    if (await this.until((wake) => void promise.then(wake, wake), seconds)) return promise;
    throw new Timeout(`gave up after ${seconds} seconds`);
  }
}
