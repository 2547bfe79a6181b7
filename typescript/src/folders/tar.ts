/**
 * The pax format, as far as the server writes it. Tar libraries for Node know neither its sparse
 * files nor names that are not UTF-8.
 */

import { Corrupt } from "../errors.js";
import type { Export } from "../files/archives.js";
import { broken } from "../http/call.js";
import { bytesOf, textOf } from "../paths.js";

export const BLOCK = 512;
const NAME_BYTES = 100;
const MAX_OCTAL = 0o777_7777_7777;
const MAX_PAX_BYTES = 16 << 20;
const TYPES = { file: "0", hardLink: "1", symlink: "2", folder: "5", fifo: "6" } as const;

export interface Member {
  path: string;
  kind: keyof typeof TYPES;
  mode: number;
  /** Seconds, in decimal. */
  modified: string;
  /** How many bytes follow the header. */
  stored: number;
  link: string;
}

export function padding(size: number): number {
  return (BLOCK - (size % BLOCK)) % BLOCK;
}

function checksum(block: Buffer): number {
  return block.reduce((sum, byte, at) => sum + (at >= 148 && at < 156 ? 32 : byte), 0);
}

function block(name: Buffer, type: string, mode: number, size: number, link?: Buffer): Buffer {
  const header = Buffer.alloc(BLOCK);
  const octal = (at: number, digits: number, value: number) =>
    header.write(value.toString(8).padStart(digits, "0"), at);
  name.copy(header, 0, 0, NAME_BYTES);
  link?.copy(header, 157, 0, NAME_BYTES);
  octal(100, 7, mode);
  for (const owner of [108, 116]) octal(owner, 7, 0);
  octal(124, 11, size > MAX_OCTAL ? 0 : size);
  octal(136, 11, 0);
  header.write(type, 156);
  header.write("ustar\x0000", 257);
  octal(148, 7, checksum(header));
  return header;
}

function record(key: string, value: Buffer | string): Buffer {
  const rest = Buffer.concat([Buffer.from(` ${key}=`), Buffer.from(value), Buffer.from("\n")]);
  // The length counts its own digits.
  const length = rest.length + String(rest.length + String(rest.length).length).length;
  return Buffer.concat([Buffer.from(String(length)), rest]);
}

/** All that comes before a member's content. */
export function header({ path, kind, mode, modified, stored, link }: Member): Buffer {
  const [name, target] = [bytesOf(path || "."), bytesOf(link)];
  const records = [record("mtime", modified)];
  if (name.length > NAME_BYTES) records.push(record("path", name));
  if (target.length > NAME_BYTES) records.push(record("linkpath", target));
  if (stored > MAX_OCTAL) records.push(record("size", String(stored)));
  const pax = Buffer.concat(records);
  return Buffer.concat([
    block(Buffer.from("PaxHeader"), "x", 0o644, pax.length),
    pax,
    Buffer.alloc(padding(pax.length)),
    block(name, TYPES[kind], mode, stored, target),
  ]);
}

function malformed(what: string): Corrupt {
  return new Corrupt(`the server's archive has a malformed ${what}`);
}

function numberIn(field: Buffer): number {
  // GNU's binary form, for what octal cannot hold.
  if (field[0] === 0x80) return field.subarray(1).reduce((sum, byte) => sum * 256 + byte, 0);
  return parseInt(field.toString("latin1"), 8) || 0;
}

function nameIn(field: Buffer): string {
  return textOf(field.includes(0) ? field.subarray(0, field.indexOf(0)) : field);
}

export interface Found extends Member {
  /** Of the whole file, holes included. */
  size: number;
  isSparse: boolean;
  hasXattrs: boolean;
}

export class TarReader {
  /** Of the present member, with its padding. */
  #left = 0;

  constructor(private readonly tar: Pick<Export, "read">) {}

  async #some(most: number): Promise<Buffer> {
    const data = await this.tar.read(most);
    if (!data) throw broken("the archive ended early");
    this.#left -= data.length;
    return data;
  }

  async #exactly(count: number): Promise<Buffer> {
    const whole = Buffer.allocUnsafe(count);
    for (let done = 0; done < count;) done += (await this.#some(count - done)).copy(whole, done);
    return whole;
  }

  /** The next member, or null at the end marker. Content that was not read is passed over. */
  async next(): Promise<Found | null> {
    for (const pax = new Map<string, string>(); ;) {
      while (this.#left > 0) await this.#some(this.#left);
      const header = await this.#exactly(BLOCK);
      if (header.every((byte) => byte === 0)) return null;
      const field = (at: number, length: number) => header.subarray(at, at + length);
      if (numberIn(field(148, 8)) !== checksum(header)) throw malformed("header");
      const type = header.toString("latin1", 156, 157);
      const stored = Number(pax.get("size") ?? numberIn(field(124, 12)));
      this.#left = stored + padding(stored);
      if (type === "x") {
        await this.#readRecords(stored, pax);
        continue;
      }
      const kind = (Object.keys(TYPES) as Member["kind"][]).find((kind) => TYPES[kind] === type);
      if (!kind) throw malformed("type of member");
      return {
        path: pax.get("GNU.sparse.name") ?? pax.get("path") ?? nameIn(field(0, NAME_BYTES)),
        link: pax.get("linkpath") ?? nameIn(field(157, NAME_BYTES)),
        kind,
        stored,
        mode: numberIn(field(100, 8)),
        modified: pax.get("mtime") ?? String(numberIn(field(136, 12))),
        size: Number(pax.get("GNU.sparse.realsize") ?? stored),
        isSparse: pax.has("GNU.sparse.major"),
        hasXattrs: [...pax.keys()].some((key) => key.includes(".xattr.")),
      };
    }
  }

  async #readRecords(size: number, pax: Map<string, string>): Promise<void> {
    if (size > MAX_PAX_BYTES) throw malformed("extended header");
    for (let rest = await this.#exactly(size); rest.length > 0;) {
      const [space, equals] = [rest.indexOf(" "), rest.indexOf("=")];
      const length = Number(rest.toString("latin1", 0, space));
      if (!(space > 0 && equals > space && length > equals)) throw malformed("extended header");
      pax.set(
        rest.toString("utf8", space + 1, equals),
        textOf(rest.subarray(equals + 1, length - 1)),
      );
      rest = rest.subarray(length);
    }
  }

  /** Hands `write` the present file's bytes, each with its place. Holes are left out. */
  async content(file: Found, write: (data: Buffer, position: number) => Promise<void>) {
    const map = file.isSparse ? await this.#readMap() : [0, file.stored];
    for (let at = 0; at < map.length; at += 2) {
      for (let position = map[at]!, end = position + map[at + 1]!; position < end;) {
        if (this.#left <= 0) throw malformed("map of a sparse file");
        const data = await this.#some(Math.min(end - position, this.#left));
        await write(data, position);
        position += data.length;
      }
    }
  }

  /** A count, and then offsets and lengths in turn, one to a line. */
  async #readMap(): Promise<number[]> {
    const numbers: number[] = [];
    for (let rest = ""; numbers.length <= 2 * (numbers[0] ?? 0);) {
      if (this.#left <= 0) throw malformed("map of a sparse file");
      const lines = (rest + (await this.#exactly(BLOCK)).toString("latin1")).split("\n");
      rest = lines.pop()!;
      numbers.push(...lines.map(Number));
    }
    if (!numbers.every(Number.isSafeInteger)) throw malformed("map of a sparse file");
    return numbers.slice(1);
  }
}
