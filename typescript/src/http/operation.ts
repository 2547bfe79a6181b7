/**
 * Calls that change something, and how their outcome is learnt when no reply comes.
 *
 * A request is sent again only once the server has said that it did nothing and never will.
 */

import { randomUUID } from "node:crypto";

import { SandbankError } from "../errors.js";
import { fromReply, messageOf, outcomeUnknown } from "../failures.js";
import type { Wire } from "../wire.js";
import { type Call, Fault, errorOf, kindOf } from "./call.js";
import type { Endpoint } from "./endpoint.js";
import { refusal } from "./reply.js";
import { type Request, type Tracked, send } from "./request.js";

type Status = Wire["OperationStatus"];

/** Whether the server's error says only that it was stopped, or that the body broke. */
export function wasCutShort(error: Wire["Error"]): boolean {
  return error.code === "cancelled" || error.code === "unavailable";
}

export class Operation implements Tracked {
  isSentWhole = false;
  readonly #id = randomUUID();
  #sentAt = performance.now();

  constructor(
    private readonly endpoint: Endpoint,
    private readonly call: Call,
  ) {}

  begin(): string {
    this.#sentAt = performance.now();
    return this.#id;
  }

  async #ask(call: Call, method: Request["method"], action = ""): Promise<Status> {
    const route = `/operations/${this.#id}${action}`;
    const reply = await send(this.endpoint, call, { method, route });
    return reply.json<Status>().finally(() => reply.close());
  }

  async isRunning(): Promise<boolean> {
    const status = await this.#ask(this.call, "GET").catch(() => undefined);
    return status?.state === "running";
  }

  /** Waits, for as long as the call allows, until the operation has ended. */
  ended(): Promise<Status> {
    return this.#ask(this.call, "GET", "?wait=true");
  }

  /** Cancels and waits. Nothing stops this but a server that no longer answers. */
  async cancel(): Promise<Status> {
    const call = this.call.forCleanup();
    let heard = performance.now();
    for (let pause = 5; ; pause = Math.min(pause * 2, 500)) {
      try {
        return await this.#ask(call, "POST", "/cancel");
      } catch (fault) {
        const kind = kindOf(fault);
        const isPatient = performance.now() - heard < call.timeout! * 1000;
        if (kind === "idle" && (await this.#ask(call, "GET").catch(() => false))) {
          heard = performance.now();
        } else if ((kind === "broken" || kind === "unreachable") && isPatient) {
          await call.pause(pause);
        } else {
          throw errorOf(fault);
        }
      }
    }
  }

  /** Learns what came of a request that ended in `fault`. "broken" means: safe to send again. */
  async settle(fault: unknown): Promise<unknown> {
    const [kind, cause] = [kindOf(fault), errorOf(fault)];
    if (kind === "final" || kind === "unreachable") throw fault;
    const isLost = kind === "broken";
    let status = isLost && this.isSentWhole ? await this.ended().catch(() => undefined) : undefined;
    if (status?.state !== "succeeded" && status?.state !== "failed") {
      status = await this.cancel().catch((error: unknown) => {
        throw new Fault("final", outcomeUnknown(cause, messageOf(error)));
      });
    }
    if (status.state === "succeeded") return status.result;
    const hadNoEffect = new Fault(isLost ? "broken" : "final", cause);
    if (status.state === "failed") {
      const { error } = status;
      if (error.partial && wasCutShort(error) && cause instanceof SandbankError) {
        throw new Fault("final", fromReply({ ...error, code: cause.code }));
      }
      throw error.partial || (isLost && !wasCutShort(error)) ? refusal(error) : hadNoEffect;
    }
    // The age is taken after the answer, so a server that started in between cannot pass for the
    // one that the request went to.
    const age = performance.now() - this.#sentAt;
    if (status.state === "not_seen" && status.known_for_ms > age) throw hadNoEffect;
    throw new Fault("final", outcomeUnknown(cause, "the server has restarted or forgotten it"));
  }
}
