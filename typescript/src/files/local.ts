/** Single files on the client's own disk. */

import { randomUUID } from "node:crypto";
import { type BigIntStats, constants } from "node:fs";
import * as fs from "node:fs/promises";
import { basename, dirname, isAbsolute, join, resolve, sep } from "node:path";
import { fileURLToPath } from "node:url";

import { InvalidPath, IsADirectory, NotAFile, VersionConflict } from "../errors.js";
import { errnoOf } from "../failures.js";
import type { Call } from "../http/call.js";
import type { Client } from "../http/client.js";
import { LONE_SURROGATE, bytesOf } from "../paths.js";
import type { Download } from "./download.js";
import { RESUMABLE_ABOVE_BYTES, type Span, Upload, type WriteFile, writeBytes } from "./upload.js";

const MAX_LINKS_FOLLOWED = 40;
const WRITE_BYTES = 2 << 20;

export function localPath(path: string | URL): string {
  if (path instanceof URL) return fileURLToPath(path);
  if (typeof path !== "string") throw new TypeError(`expected a local path, not ${typeof path}`);
  if (!path || path.includes("\0")) throw new InvalidPath("the local path is empty or holds a NUL");
  return path;
}

export function unlessMissing(error: unknown): undefined {
  if (errnoOf(error) !== "ENOENT") throw error;
}

/** The absolute path that a link at `path` leads to, whether or not anything is there. */
export async function followLinks(path: string): Promise<string> {
  for (let links = 0; links <= MAX_LINKS_FOLLOWED; links++) {
    const folder = await fs.realpath(dirname(path)).catch(() => dirname(path));
    // Without a final slash, which would hide that it is a link.
    const place = resolve(folder, basename(path));
    const target = await fs.readlink(place).catch(() => undefined);
    if (target === undefined) return place;
    path = isAbsolute(target) ? target : folder + sep + target;
  }
  throw new InvalidPath(`the local path ${path} runs into a loop of links`);
}

/** A hidden name in `folder`, or in the deepest folder above it that exists. */
export async function stagingName(folder: string): Promise<string> {
  while (!(await fs.stat(folder).catch(unlessMissing)) && dirname(folder) !== folder) {
    folder = dirname(folder);
  }
  return join(folder, `.sandbank-${randomUUID()}`);
}

export async function makeFolder(path: string): Promise<void> {
  // Windows refuses the top of a drive, although it exists.
  if (dirname(path) !== path) await fs.mkdir(path, { recursive: true });
}

/** Text where that will do, since only then does Node allow long paths on Windows. */
export function below(top: string, path = ""): string | Buffer {
  const whole = path ? `${top}/${path}` : top;
  return LONE_SURROGATE.test(whole) ? bytesOf(whole) : whole;
}

export async function writeAll(file: fs.FileHandle, data: Uint8Array, position: number) {
  for (let done = 0; done < data.length;) {
    done += (await file.write(data, done, data.length - done, position + done)).bytesWritten;
  }
}

/** Node takes a number below zero for the present, but a string as it stands. */
export function asTime(seconds: number): string {
  // It also cuts to microseconds, which would turn x.000001 into x.
  return String(seconds + 2e-7);
}

/** Fills one buffer while the other is being written. */
async function receiveInto(file: fs.FileHandle, download: Download): Promise<number> {
  const buffers = [0, 1].map(() =>
    Buffer.allocUnsafeSlow(Math.min(download.left ?? Infinity, WRITE_BYTES)),
  );
  let [position, filled, writing] = [0, 0, Promise.resolve()];
  const flush = async () => {
    await writing;
    writing = writeAll(file, buffers[0]!.subarray(0, filled), position);
    writing.catch(() => {});
    [position, filled] = [position + filled, 0];
    buffers.reverse();
  };
  try {
    await download.copy(async (data) => {
      if (filled + data.length > WRITE_BYTES) await flush();
      filled += data.copy(buffers[0]!, filled);
    });
    await flush();
  } finally {
    await writing;
  }
  return position;
}

/** Makes `local` a copy of the file. It appears whole, or not at all. */
export async function saveFile(download: Download, local: string): Promise<number> {
  const present = await fs.stat(local).catch(unlessMissing);
  if (present?.isDirectory() || local.endsWith("/") || local.endsWith(sep)) {
    throw new IsADirectory(`the local path ${local} is a folder; name the file to make in it`);
  }
  if (present && !present.isFile()) {
    throw new NotAFile(`the local path ${local} is not a file; use files.open and a stream`);
  }
  const target = await followLinks(local);
  const staged = await stagingName(dirname(target));
  const file = await fs.open(staged, "wx", 0o600);
  try {
    const bytes = await receiveInto(file, download);
    await file.chmod(download.mode & 0o777);
    await file.utimes(new Date(), asTime(Number(download.modifiedNs / 1000n) / 1e6));
    await file.close();
    download.call.check();
    await makeFolder(dirname(target));
    await fs.rename(staged, target);
    return bytes;
  } catch (error) {
    await file.close();
    await fs.rm(staged, { force: true });
    throw error;
  }
}

export function changed(path: string): VersionConflict {
  return new VersionConflict(
    `the local file ${path} changed during the upload; send it when it is complete`,
  );
}

/** Reads one piece while the one before it is on its way. */
function spanOf(call: Call, file: fs.FileHandle, size: number, path: string): Span {
  const buffers = [0, 1].map(() => Buffer.allocUnsafeSlow(call.pieceBytes));
  async function* part(position: number, length: number): AsyncGenerator<Uint8Array> {
    const end = position + length;
    const read = () => {
      const buffer = buffers.reverse()[0]!;
      const reading = file.read(buffer, 0, Math.min(buffer.length, end - position), position);
      reading.catch(() => {});
      return reading;
    };
    let reading = read();
    try {
      while (position < end) {
        const { buffer, bytesRead } = await reading;
        if (bytesRead === 0) throw changed(path);
        position += bytesRead;
        if (position < end) reading = read();
        yield buffer.subarray(0, bytesRead);
      }
    } finally {
      await reading.catch(() => {});
    }
  }
  return { length: size, part };
}

/** Opens without waiting for the writer of a FIFO. */
export function openLocal(path: string | Buffer, flags = 0): Promise<fs.FileHandle> {
  return fs.open(path, constants.O_RDONLY | constants.O_NONBLOCK | flags);
}

/** Makes the sandbox's file a copy of `local`, with its mode and time. Gives its size. */
export async function sendFile(
  client: Client,
  call: Call,
  root: string,
  request: WriteFile,
  local: string,
): Promise<number> {
  const file = await openLocal(local);
  try {
    const before = await file.stat({ bigint: true });
    if (!before.isFile()) {
      throw new NotAFile(`the local path ${local} is not a file; pass its stream to files.write`);
    }
    const checkUnchanged = async () => {
      const stamp = (of: BigIntStats) => [of.size, of.mtimeNs, of.ctimeNs].join();
      if (stamp(await file.stat({ bigint: true })) !== stamp(before)) throw changed(local);
    };
    if (!request.append) {
      request = { ...request, new_file_mode: modeOf(before) & 0o777, modified_ns: before.mtimeNs };
    }
    const size = Number(before.size);
    if (size <= RESUMABLE_ABOVE_BYTES) {
      // Read to its end, because the size of a generated file (`/proc`) says nothing.
      const data = await file.readFile();
      await checkUnchanged();
      await writeBytes(client, call, root, request, data);
      return data.length;
    }
    const upload = await Upload.begin(client, call, root, { ...request, size });
    await upload.commitAfter(() =>
      upload.send(spanOf(call, file, size, local)).then(checkUnchanged),
    );
    return size;
  } finally {
    await file.close();
  }
}

export function modeOf(status: BigIntStats): number {
  // Windows has no such bits, and Node makes up ones that let nobody enter a folder.
  if (process.platform === "win32") return status.isFile() ? 0o644 : 0o755;
  return Number(status.mode) & 0o7777;
}
