import { type Call, errorOf, kindOf } from "./call.js";

/** How often, and after what pauses, a safe request is sent again. */
export class Retry {
  #failures = 0;
  #firstFailure: number | undefined;

  /** Once it is `underWay`, the server has been reached, so a refusal may be a passing outage. */
  private constructor(
    private readonly call: Call,
    private readonly allowed: number,
    private underWay: boolean,
  ) {}

  /** For a single request: five tries in under a second. */
  static brief(call: Call): Retry {
    return new Retry(call, 4, false);
  }

  /** For a transfer or a stream that has begun: about ten seconds of tries without progress. */
  static lasting(call: Call): Retry {
    return new Retry(call, 10, true);
  }

  /** Records progress, which restores the whole budget. */
  renew(): void {
    this.#failures = 0;
    this.#firstFailure = undefined;
  }

  /** Returns after a pause if the fault is worth another try; else throws its error. */
  async after(fault: unknown, kind = kindOf(fault)): Promise<void> {
    this.#firstFailure ??= performance.now();
    const stalled = (performance.now() - this.#firstFailure) / 1000;
    const passing = kind === "broken" || (kind === "unreachable" && this.underWay);
    if (!passing || this.#failures === this.allowed || stalled > (this.call.timeout ?? Infinity)) {
      throw errorOf(fault);
    }
    this.underWay = true;
    if (this.#failures++ > 0) await this.call.pause(Math.min(25 << (this.#failures - 1), 2000));
  }

  /** For a stream with keep-alives, whose silence means that the connection is dead. */
  afterListening(fault: unknown): Promise<void> {
    return this.after(fault, kindOf(fault) === "idle" ? "broken" : kindOf(fault));
  }
}
