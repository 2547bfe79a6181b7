import { type Bytes, decoder } from "../files/content.js";
import type { OutputKind, Piece } from "./frames.js";

/** A piece of a command's output. */
export interface Output {
  kind: OutputKind;
  data: Bytes;
  /** `data` as UTF-8. A character that is split between two pieces comes with the second. */
  text: string;
}

/**
 * A command's output, which ends when the command has. Use it with `for await`, or as a stream.
 * Once reading has begun, a command that prints faster than this is read is made to wait.
 */
export class OutputStream extends ReadableStream<Output> {
  /** Pass this to `output` to go on from here. */
  offset: number;
  /** How many bytes were passed over because the server no longer had them. */
  dropped = 0;
  /** Some of TypeScript's libraries leave this out of `ReadableStream`. */
  declare [Symbol.asyncIterator]: () => AsyncGenerator<Output, undefined>;
  readonly #closer: AbortController;
  readonly #outputs: AsyncGenerator<Output, void>;

  /** @internal */
  constructor(pieces: AsyncIterable<Piece>, offset: number, closer: AbortController) {
    super(
      {
        pull: async (stream) => {
          const { done, value } = await this.#outputs.next();
          if (done) stream.close();
          else stream.enqueue(value);
        },
        cancel: () => this.close(),
      },
      { highWaterMark: 0 },
    );
    [this.offset, this.#closer, this.#outputs] = [offset, closer, this.#decoded(pieces)];
  }

  async *#decoded(pieces: AsyncIterable<Piece>): AsyncGenerator<Output, void> {
    const decode = {
      stdout: decoder({ errors: "replace" }),
      stderr: decoder({ errors: "replace" }),
    };
    try {
      for await (const piece of pieces) {
        if ("dropped" in piece) {
          this.offset += piece.dropped;
          this.dropped += piece.dropped;
        } else if ("data" in piece) {
          this.offset += piece.data.length;
          yield { ...piece, text: decode[piece.kind](piece.data, false) };
        }
      }
    } catch (error) {
      if (this.#closer.signal.aborted) return;
      throw error;
    }
    for (const kind of ["stdout", "stderr"] as const) {
      const data = new Uint8Array();
      const text = decode[kind](data, true);
      if (text) yield { kind, data, text };
    }
  }

  /** Stops reading. The command goes on. */
  async close(): Promise<void> {
    this.#closer.abort();
    await this.#outputs.return();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
