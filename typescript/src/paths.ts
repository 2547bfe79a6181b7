/**
 * Names as Linux has them: any bytes but NUL. In a string, a byte that is not part of valid UTF-8
 * is the lone surrogate U+DC00 plus that byte, as in Python.
 */

import { isUtf8 } from "node:buffer";

import { InvalidPath } from "./errors.js";

/** A path in a sandbox. */
export type Path = string | Uint8Array;

const STRAY_BYTE = /([\udc80-\udcff])/u;
export const LONE_SURROGATE = /\p{Surrogate}/u;

/** @internal */
export function asBuffer(view: ArrayBufferView): Buffer {
  return Buffer.from(view.buffer, view.byteOffset, view.byteLength);
}

export function textOf(data: Uint8Array): string {
  const bytes = asBuffer(data);
  if (isUtf8(bytes)) return bytes.toString();
  let [text, start] = ["", 0];
  for (let at = 0; at < bytes.length;) {
    const first = bytes.readUInt8(at);
    const length = first < 0x80 ? 1 : first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
    if (length === 1 || isUtf8(bytes.subarray(at, at + length))) {
      at += length;
    } else {
      text += bytes.toString("utf8", start, at) + String.fromCharCode(0xdc00 + first);
      start = ++at;
    }
  }
  return text + bytes.toString("utf8", start);
}

/** @internal */
export function bytesOf(text: string): Buffer {
  const pieces = text.split(STRAY_BYTE);
  return Buffer.concat(
    pieces.map((piece, at) =>
      at % 2 ? Buffer.of(piece.charCodeAt(0) & 0xff) : Buffer.from(piece),
    ),
  );
}

/** The API spells NUL and each stray byte as U+0000 and two hex digits. */
export function toWire(path: Path): string {
  if (typeof path !== "string" && !(path instanceof Uint8Array)) {
    throw new TypeError(`expected a string or bytes, not ${typeof path}`);
  }
  const wire = (typeof path === "string" ? path : textOf(path)).replace(
    /[\0\udc80-\udcff]/gu,
    (odd) => "\0" + (odd.charCodeAt(0) & 0xff).toString(16).padStart(2, "0"),
  );
  if (LONE_SURROGATE.test(wire)) {
    throw new InvalidPath(`${JSON.stringify(path)} holds half of a character`);
  }
  return wire;
}

export function fromWire(wire: string): string {
  return wire.replace(/\0([0-9a-f]{2})/g, (_, hex: string) =>
    hex === "00" ? "\0" : String.fromCharCode(0xdc00 + parseInt(hex, 16)),
  );
}

export function optionalToWire(path: Path | null | undefined): string | undefined {
  return path == null ? undefined : toWire(path);
}

export function optionalFromWire(wire: string | null | undefined): string | null {
  return wire == null ? null : fromWire(wire);
}
