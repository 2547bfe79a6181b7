/**
 * Unpacks into a local folder: first into a hidden one, and then by renames, which are taken back
 * if one fails.
 *
 * A sandbox chose the names. So a member is made only in a folder that this unpack made itself, and
 * only where nothing is yet, which leaves no way through a link.
 */

import * as fs from "node:fs/promises";
import { dirname } from "node:path";

import { IsADirectory, NotADirectory, SandbankError, UnsafeArchive } from "../errors.js";
import { messageOf } from "../failures.js";
import type { Export } from "../files/archives.js";
import {
  asTime,
  below,
  followLinks,
  makeFolder,
  stagingName,
  unlessMissing,
  writeAll,
} from "../files/local.js";
import { type TransferReport, combined, newReport, skip } from "../files/types.js";
import type { Call } from "../http/call.js";
import { bytesOf, textOf } from "../paths.js";
import type { Excludes } from "./exclude.js";
import { type Found, TarReader } from "./tar.js";

/** Separators, streams, devices, and endings that it drops. */
const NOT_ON_WINDOWS = /[\\:]|^(con|prn|aux|nul|(com|lpt)[\d¹²³]|conin\$|conout\$) *(\.|$)|[. ]$/i;

function unsafe(path: string, why: string): UnsafeArchive {
  return new UnsafeArchive(`${JSON.stringify(path)} is refused: ${why}`);
}

function clean(path: string): string {
  const names = path.split("/").filter((name) => name && name !== ".");
  if (path.startsWith("/") || path.includes("\0") || names.includes("..")) {
    throw unsafe(path, "it would land outside the target");
  }
  if (process.platform === "win32" && names.some((name) => NOT_ON_WINDOWS.test(name))) {
    throw unsafe(path, "no file can have this name on Windows");
  }
  return names.join("/");
}

const parentOf = (path: string) => path.slice(0, Math.max(path.lastIndexOf("/"), 0));
type Place = ReturnType<typeof below>;

class Unpacker {
  readonly report = newReport();
  readonly #tree: string;
  /** Those that were made, each before its content. */
  readonly #folders = new Map<string, Found | undefined>([["", undefined]]);
  readonly #moves: [from: Place, to: Place][] = [];

  constructor(
    private readonly staging: string,
    private readonly target: string,
  ) {
    this.#tree = `${staging}/tree`;
  }

  async stage(tar: TarReader, excludes: Excludes): Promise<void> {
    await fs.mkdir(this.#tree);
    for (let member; (member = await tar.next());) {
      const path = clean(member.path);
      const isInFolder = this.#folders.has(parentOf(path));
      if (path === "" && member.kind === "folder") {
        this.#folders.set("", member);
      } else if (path !== "" && excludes(path, member.kind === "folder")) {
        if (isInFolder) skip(this.report, path, "excluded");
      } else if (path === "" || !isInFolder) {
        throw unsafe(member.path, "it is in no folder of the archive");
      } else if (member.kind === "fifo") {
        skip(this.report, path, "a FIFO");
      } else if (member.kind === "symlink" && process.platform === "win32") {
        // Making one takes a privilege, and Node would first visit its target, even on another host.
        skip(this.report, path, "a symlink");
      } else if (member.kind === "hardLink" && excludes(clean(member.link), false)) {
        skip(this.report, path, "a hard link to a file that was left out");
      } else {
        await this.#make(tar, path, member);
        this.report.entries++;
        if (member.hasXattrs) skip(this.report, path, "its extended attributes");
      }
    }
  }

  async #make(tar: TarReader, path: string, member: Found): Promise<void> {
    const [place, time] = [below(this.#tree, path), asTime(Number(member.modified))];
    if (member.kind === "folder") {
      await fs.mkdir(place, 0o700);
      this.#folders.set(path, member);
    } else if (member.kind === "symlink") {
      await fs.symlink(bytesOf(member.link), place);
      await fs.lutimes(place, time, time);
    } else if (member.kind === "hardLink") {
      const first = clean(member.link);
      const isOurs = this.#folders.has(parentOf(first));
      const status = isOurs
        ? await fs.lstat(below(this.#tree, first)).catch(unlessMissing)
        : undefined;
      // Some systems' `link` follows a symlink, so that is made anew.
      if (status?.isSymbolicLink()) {
        await fs.symlink(
          await fs.readlink(below(this.#tree, first), { encoding: "buffer" }),
          place,
        );
      } else if (status?.isFile()) await fs.link(below(this.#tree, first), place);
      else if (isOurs) skip(this.report, path, "a hard link to a file that was left out");
      else throw unsafe(path, "it links to something outside the archive");
    } else {
      const file = await fs.open(place, "wx", 0o600);
      try {
        await tar.content(member, (data, position) => writeAll(file, data, position));
        if (member.isSparse) await file.truncate(member.size);
        await Promise.all([file.chmod(member.mode & 0o1777), file.utimes(time, time)]);
      } finally {
        await file.close();
      }
      this.report.bytes += member.size;
      if (member.mode & 0o6000) skip(this.report, path, "its setuid and setgid bits");
    }
  }

  async #move(from: Place, to: Place): Promise<void> {
    await fs.rename(from, to);
    this.#moves.push([from, to]);
  }

  async #merge(path: string): Promise<void> {
    const [from, to] = [below(this.#tree, path), below(this.target, path)];
    const present = await fs.lstat(to).catch(unlessMissing);
    if (!this.#folders.has(path)) {
      if (present?.isDirectory())
        throw new IsADirectory(`the local path ${String(to)} is a folder`);
      if (present) await this.#move(to, below(this.staging, `replaced-${this.#moves.length}`));
      return this.#move(from, to);
    }
    if (!present) return this.#move(from, to);
    // A link may be one that an earlier download made, so it is never followed.
    if (present.isSymbolicLink()) throw unsafe(path, "the local folder has a link in its place");
    if (!present.isDirectory())
      throw new NotADirectory(`the local path ${String(to)} is no folder`);
    for (const name of await fs.readdir(from, { encoding: "buffer" })) {
      await this.#merge(path ? `${path}/${textOf(name)}` : textOf(name));
    }
  }

  /** Says whether the target is new. After a failure it is as it was, unless `partial` is set. */
  async commit(): Promise<boolean> {
    await makeFolder(dirname(this.target));
    try {
      await this.#merge("");
      return String(this.#moves[0]?.[1]) === String(below(this.target));
    } catch (cause) {
      for (const [from, to] of this.#moves.reverse()) {
        await fs.rename(to, from).catch(() => {
          const message = `${messageOf(cause)}; what was replaced is in ${this.staging}`;
          throw Object.assign(new SandbankError(message, { cause }), { partial: true });
        });
      }
      throw cause;
    }
  }

  /** Last, and the deepest first, since a folder may forbid writing, and writing sets its time. */
  async finishFolders(isNew: boolean): Promise<void> {
    for (const [path, member] of [...this.#folders].reverse()) {
      if (!member || (path === "" && !isNew)) continue;
      const [place, time] = [below(this.target, path), asTime(Number(member.modified))];
      try {
        await fs.utimes(place, time, time);
        await fs.chmod(place, member.mode & 0o7777);
      } catch {
        skip(this.report, path, "its mode and time");
      }
    }
  }
}

/** Makes `local` a copy of the exported folder, or merges that into it. */
export async function unpack(
  call: Call,
  tar: Pick<Export, "read" | "report">,
  local: string,
  excludes: Excludes,
): Promise<TransferReport> {
  const target = await followLinks(local);
  const staging = await stagingName(target);
  await fs.mkdir(staging, 0o700);
  const unpacker = new Unpacker(staging, target);
  const clear = () => fs.rm(staging, { recursive: true, force: true });
  let packed, isNew;
  try {
    await unpacker.stage(new TarReader(tar), excludes);
    packed = await tar.report();
    call.check();
    isNew = await unpacker.commit();
  } catch (error) {
    if (!(error instanceof SandbankError && error.partial)) await clear();
    throw error;
  }
  await clear();
  await unpacker.finishFolders(isNew);
  return combined(packed, unpacker.report);
}
