/** Packs a local folder: each folder before its content. Links are stored, never followed. */

import { type BigIntStats, constants } from "node:fs";
import * as fs from "node:fs/promises";
import { sep } from "node:path";

import { below, changed, modeOf, openLocal, unlessMissing } from "../files/local.js";
import { type TransferReport, skip } from "../files/types.js";
import { textOf } from "../paths.js";
import type { Excludes } from "./exclude.js";
import { BLOCK, type Member, header, padding } from "./tar.js";

const PIECE_BYTES = 1 << 20;

function seconds(nanoseconds: bigint): string {
  const digits = String(nanoseconds < 0 ? -nanoseconds : nanoseconds).padStart(10, "0");
  return `${nanoseconds < 0 ? "-" : ""}${digits.slice(0, -9)}.${digits.slice(-9)}`;
}

function headerOf(path: string, kind: Member["kind"], status: BigIntStats, link = ""): Buffer {
  const stored = kind === "file" ? Number(status.size) : 0;
  return header({
    path,
    kind,
    stored,
    link,
    mode: modeOf(status),
    modified: seconds(status.mtimeNs),
  });
}

class Packer {
  /** The name under which each file with several was packed. */
  readonly #firstNames = new Map<string, string>();
  readonly #buffer = Buffer.allocUnsafeSlow(PIECE_BYTES);

  constructor(
    private readonly top: string,
    private readonly excludes: Excludes,
    private readonly report: TransferReport,
  ) {}

  #local(path: string): string | Buffer {
    return below(this.top, path);
  }

  async *folder(folder: string, status: BigIntStats): AsyncGenerator<Uint8Array> {
    yield headerOf(folder, "folder", status);
    const names = await fs.readdir(this.#local(folder), { encoding: "buffer" });
    for (const name of names.sort((one, other) => one.compare(other))) {
      const path = folder ? `${folder}/${textOf(name)}` : textOf(name);
      const status = await fs.lstat(this.#local(path), { bigint: true }).catch(unlessMissing);
      if (!status) continue;
      if (this.excludes(path, status.isDirectory())) skip(this.report, path, "excluded");
      else if (status.isDirectory()) yield* this.folder(path, status);
      else if (status.isFile()) yield* this.#file(path);
      else if (status.isFIFO()) yield headerOf(path, "fifo", status);
      else if (status.isSymbolicLink()) {
        const target = textOf(await fs.readlink(this.#local(path), { encoding: "buffer" }));
        yield headerOf(path, "symlink", status, target.replaceAll(sep, "/"));
      } else skip(this.report, path, status.isSocket() ? "a socket" : "a device");
    }
  }

  /** A file that changes while it is read fails, unless it only grew: that is cut at its first size. */
  async *#file(path: string): AsyncGenerator<Uint8Array> {
    const file = await openLocal(this.#local(path), constants.O_NOFOLLOW);
    try {
      const before = await file.stat({ bigint: true });
      if (!before.isFile()) throw changed(path);
      if (before.nlink > 1) {
        const identity = [before.dev, before.ino, before.size, before.mtimeNs].join();
        const first = this.#firstNames.get(identity);
        if (first !== undefined) {
          yield headerOf(path, "hardLink", before, first);
          return;
        }
        this.#firstNames.set(identity, path);
      }
      yield headerOf(path, "file", before);
      const size = Number(before.size);
      for (let done = 0; done < size;) {
        const { bytesRead } = await file.read(
          this.#buffer,
          0,
          Math.min(PIECE_BYTES, size - done),
          done,
        );
        if (bytesRead === 0) throw changed(path);
        done += bytesRead;
        yield this.#buffer.subarray(0, bytesRead);
      }
      const after = await file.stat({ bigint: true });
      if (after.mtimeNs !== before.mtimeNs && after.size <= before.size) throw changed(path);
      yield Buffer.alloc(padding(size));
    } finally {
      await file.close();
    }
  }
}

/** Gives the tar in large pieces, each good only until the next. `report` gets what is left out. */
export async function* pack(
  top: string,
  excludes: Excludes,
  report: TransferReport,
): AsyncGenerator<Uint8Array> {
  const gathered = Buffer.allocUnsafeSlow(PIECE_BYTES);
  let filled = 0;
  const status = await fs.stat(top, { bigint: true });
  for await (const piece of new Packer(top, excludes, report).folder("", status)) {
    if (filled + piece.length > gathered.length) {
      yield gathered.subarray(0, filled);
      filled = 0;
    }
    gathered.set(piece, filled);
    filled += piece.length;
  }
  yield gathered.subarray(0, filled);
  yield Buffer.alloc(2 * BLOCK);
}
