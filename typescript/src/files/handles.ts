/** Open files, as web streams that also have the calls of a file. */

import { Cancelled, InvalidArgument, Unsupported } from "../errors.js";
import { type Bytes, type Data, type TextOptions, decoder, encode } from "./content.js";
import type { Download } from "./download.js";
import { type FileInfo, fileInfo } from "./types.js";
import type { Upload } from "./upload.js";

/** Small enough that the garbage of a long stream is collected while it is young. */
const STREAM_PIECE_BYTES = 64 << 10;

/** Runs steps one after another, even if the caller did not await the one before. */
class Turns {
  #last: Promise<unknown> = Promise.resolve();

  take<T>(step: () => T | Promise<T>): Promise<T> {
    const outcome = this.#last.then(step);
    this.#last = outcome.catch(() => {});
    return outcome;
  }
}

/** A file open for reading: a stream of bytes or, in a text mode, of strings. */
export class FileReader<T extends string | Uint8Array = Bytes> extends ReadableStream<T> {
  /** The version of the file that was opened. */
  readonly version: string;
  /** Of the whole file, in bytes. Null for a generated one, as in /proc. */
  readonly size: number | null;
  /** Some of TypeScript's libraries leave this out of `ReadableStream`. */
  declare [Symbol.asyncIterator]: () => AsyncGenerator<T, undefined>;
  readonly #download: Download;
  readonly #closer: AbortController;
  readonly #text: TextOptions | undefined;
  readonly #turns = new Turns();
  #decode;

  /** @internal */
  constructor(download: Download, closer: AbortController, text?: TextOptions) {
    super(
      {
        pull: async (stream) => {
          const piece = await this.#turns
            .take(() => this.#piece())
            .catch((error: unknown) => {
              // A stream that has failed is never cancelled.
              download.close();
              throw error;
            });
          if (piece.length > 0) stream.enqueue(piece);
          else stream.close();
        },
        cancel: () => this.close(),
      },
      { highWaterMark: 0 },
    );
    [this.version, this.size] = [download.version, download.size];
    [this.#download, this.#closer, this.#text] = [download, closer, text];
    this.#decode = text && decoder(text);
  }

  async #bytes(most: number): Promise<Buffer | null> {
    const data = await this.#download.read(most);
    const copy = data && Buffer.from(data);
    if (data) await this.#download.call.report(this.#download.position, this.size);
    return copy;
  }

  #given(data: Buffer, isLast: boolean): T {
    return (this.#decode ? this.#decode(data, isLast) : data) as T;
  }

  /** Empty only at the end. */
  async #piece(): Promise<T> {
    for (;;) {
      const data = await this.#bytes(this.#download.call.chunkSize ?? STREAM_PIECE_BYTES);
      const piece = this.#given(data ?? Buffer.alloc(0), !data);
      if (piece.length > 0 || !data) return piece;
    }
  }

  /** Reads `size` bytes, or all that are left. It gives fewer only at the end. */
  read(size = Infinity): Promise<T> {
    return this.#turns.take(async () => {
      if (!(size >= 0)) throw new InvalidArgument(`size must not be negative, but is ${size}`);
      const pieces = [];
      let left = size;
      for (let data; left > 0 && (data = await this.#bytes(left)); left -= data.length) {
        pieces.push(data);
      }
      const piece = this.#given(Buffer.concat(pieces), left > 0);
      // Too few bytes for one character must not read as the end.
      return piece.length === 0 && pieces.length > 0 ? this.#piece() : piece;
    });
  }

  /** Moves to a byte, counted from the start (0), the position (1) or the end (2). */
  seek(offset: number, whence: 0 | 1 | 2 = 0): Promise<number> {
    return this.#turns.take(() => {
      const start = [0, this.#download.position, this.size][whence];
      if (start === null) throw new Unsupported("a generated file has no known end");
      const position = (start ?? NaN) + offset;
      if (!(Number.isInteger(position) && position >= 0)) {
        throw new InvalidArgument(`cannot seek to ${position}`);
      }
      this.#download.seek(position);
      this.#decode = this.#text && decoder(this.#text);
      return position;
    });
  }

  tell(): number {
    return this.#download.position;
  }

  close(): Promise<void> {
    this.#closer.abort(new InvalidArgument("the file is closed"));
    return this.#turns.take(() => this.#download.close());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** A file open for writing. It commits when it is closed, as by `pipeTo`, and nowhere else. */
export class FileWriter extends WritableStream<Data> {
  /** The file as it was committed, once `close` has returned. */
  info: FileInfo | null = null;
  readonly #upload: Upload;
  readonly #stopper: AbortController;
  readonly #text: TextOptions;
  readonly #turns = new Turns();
  /** Why no more can be written, once that is so. */
  #ended: Error | undefined;

  /** @internal */
  constructor(upload: Upload, stopper: AbortController, text: TextOptions) {
    super({
      write: async (data) => void (await this.write(data)),
      close: () => this.close(),
      abort: () => this.abort(),
    });
    [this.#upload, this.#stopper, this.#text] = [upload, stopper, text];
  }

  #step<T>(step: () => Promise<T>): Promise<T> {
    return this.#turns.take(async () => {
      if (this.#ended) throw this.#ended;
      try {
        return await step();
      } catch (cause) {
        this.#ended = new Cancelled("an earlier write failed, so nothing is committed", { cause });
        throw cause;
      }
    });
  }

  /** Takes all of `data`, and says how many bytes that was. */
  write(data: Data): Promise<number> {
    return this.#step(() =>
      this.#upload.orAbort(async () => {
        const bytes = encode(data, this.#text);
        await this.#upload.write(bytes);
        return bytes.length;
      }),
    );
  }

  /** Sends what is buffered. The file still changes only at `close`. */
  flush(): Promise<void> {
    return this.#step(() => this.#upload.orAbort(() => this.#upload.flush()));
  }

  /** How many bytes have been written. */
  tell(): number {
    return this.#upload.position;
  }

  /** Commits the file. */
  override async close(): Promise<void> {
    const commit = async () => {
      this.info = fileInfo(await this.#upload.commitAfter(() => {}));
      this.#ended = new InvalidArgument("the file is closed");
    };
    await this.#step(commit).catch((error: unknown) => {
      if (!this.info) throw error;
    });
  }

  /** Closes without committing, and returns when the server has discarded the bytes. */
  override abort(): Promise<void> {
    const aborted = new Cancelled("the write was aborted, so nothing is committed");
    this.#stopper.abort(aborted);
    return this.#turns.take(async () => {
      if (!this.#ended) await this.#upload.abort();
      this.#ended ??= aborted;
    });
  }

  /** Aborts, unless it was closed: `await using` does not tell whether its block has failed. */
  async [Symbol.asyncDispose](): Promise<void> {
    if (await this.#turns.take(() => this.#ended)) return;
    process.emitWarning("a file was never closed, so nothing was written to it", "SandbankWarning");
    await this.abort();
  }
}
