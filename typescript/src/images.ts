/** A server's images. */

import { createReadStream } from "node:fs";
import { readdir, stat } from "node:fs/promises";

import { type BuildOptions, build } from "./builds.js";
import { InvalidArgument } from "./errors.js";
import { locally } from "./failures.js";
import { sendArchive, sendContent } from "./files/archives.js";
import type { Content } from "./files/content.js";
import { localPath } from "./files/local.js";
import { newReport } from "./files/types.js";
import { excluding } from "./folders/exclude.js";
import { pack } from "./folders/pack.js";
import { Call } from "./http/call.js";
import { Client } from "./http/client.js";
import { type Reply, refusal } from "./http/reply.js";
import { post, query } from "./http/request.js";
import {
  type CallOptions,
  type Leading,
  PACE,
  type PaceOptions,
  type Progress,
  SERVER,
  type ServerOptions,
  gather,
  known,
  only,
} from "./options.js";
import { optionalFromWire } from "./paths.js";
import type { Wire } from "./wire.js";

export interface ImageInfo {
  /** The digest of its config, which is the same however it came. If built, its snapshot. */
  id: string;
  names: string[];
  platform: string;
  /** Bytes, unpacked. */
  size: number;
  added: Date;
  /** This and the next four are its ENV, USER, WORKDIR, ENTRYPOINT and CMD. */
  env: Record<string, string>;
  user: string | null;
  cwd: string | null;
  entrypoint: string[];
  cmd: string[];
}

export interface PullOptions extends CallOptions {
  /** The credentials are not kept. */
  username?: string;
  password?: string;
  /** Called with the compressed bytes done, and the total of the layers so far. */
  progress?: Progress;
}

function imageInfo(reply: Wire["ImageInfo"]): ImageInfo {
  const { id, names, platform, size } = reply;
  const { env = {}, user = null, cwd, entrypoint, cmd } = reply.settings ?? {};
  return {
    ...{ id, names, platform, size, env, user },
    added: new Date(reply.added_at_ms),
    cwd: optionalFromWire(cwd),
    entrypoint: entrypoint ?? [],
    cmd: cmd ?? [],
  };
}

/** The images of a server, on which sandboxes can stand. */
export class Images {
  readonly #client: Client;

  constructor(options: ServerOptions = {}) {
    this.#client = Client.of(only(options, SERVER));
  }

  /** Describes those that the server has. */
  async list(options: CallOptions = {}): Promise<ImageInfo[]> {
    return (await this.#client.fetch<Wire["ImageInfo"][]>(Call.of(known(options)), "/images")).map(
      imageInfo,
    );
  }

  /**
   * Builds a Dockerfile into a template, so that `Sandbox.create(name)` starts from it.
   * A step that fails throws `BuildFailed`.
   */
  async build(
    contextFolder: string | URL,
    name: string,
    ...args: Leading<string | URL, BuildOptions>
  ): Promise<ImageInfo> {
    return imageInfo(await build(this.#client, contextFolder, name, gather(args, ["dockerfile"])));
  }

  /** Has the server fetch an image from its registry. */
  async pull(name: string, options: PullOptions = {}): Promise<ImageInfo> {
    const { username, password } = known(options, "username", "password", "progress");
    const call = new Call(options);
    const layers = new Map<string, { done: number; total: number }>();
    const sum = (of: "done" | "total") =>
      [...layers.values()].reduce((all, layer) => all + layer[of], 0);
    const read = async (reply: Reply) => {
      // Unpacking can be silent for long. The server itself gives up on a registry.
      reply.keepWaiting = () =>
        this.#client.fetch(call, "/server").then(
          () => true,
          () => false,
        );
      let image;
      for await (const event of reply.lines<Wire["PullEvent"]>()) {
        if (event.kind === "failed") throw refusal(event.error);
        if (event.kind === "done" && (image = event.image)) break;
        if (event.kind !== "progress") continue;
        layers.set(event.layer, event);
        await call.report(sum("done"), sum("total"));
      }
      await reply.finish();
      return image;
    };
    const request = post<Wire["PullImage"]>("/images/pull", { name, username, password });
    return imageInfo((await this.#client.operate(call, request, read))!);
  }

  /**
   * Adds the images in an OCI layout, as a folder or a tar, or in a tar from `docker save`.
   * A string is a local path. `name` takes the place of the names of the archive's one image.
   */
  async importArchive(
    source: Content | URL,
    options: PaceOptions & { name?: string } = {},
  ): Promise<ImageInfo[]> {
    const { name } = known(options, ...PACE, "name");
    const [client, call] = [this.#client, new Call(options)];
    const request = post(query<Wire["import_image_query"]>("/images/import", { name }));
    type Replies = Wire["ImageInfo"][];
    if (typeof source !== "string" && !(source instanceof URL)) {
      return (await sendContent<Replies>(client, call, request, source)).map(imageInfo);
    }
    const path = localPath(source);
    const replies = await locally(path, async () => {
      if (!(await stat(path)).isDirectory()) {
        return sendContent<Replies>(client, call, request, createReadStream(path));
      }
      // So that a wrong folder is not sent whole only to be refused.
      if (!(await readdir(path)).some((name) => ["index.json", "manifest.json"].includes(name))) {
        throw new InvalidArgument(`${path} is no OCI layout: it has no index.json`);
      }
      const pieces = () => pack(path, excluding([]), newReport());
      return sendArchive<Replies>(client, call, request, { pieces, repeatable: true });
    });
    return replies.map(imageInfo);
  }

  /** Removes an image, by name or id. `force` does so although snapshots stand on it. */
  async remove(name: string, options: CallOptions & { force?: boolean } = {}): Promise<void> {
    const route = query<Wire["remove_image_query"]>("/images", {
      name,
      force: known(options, "force").force,
    });
    await this.#client.operate(Call.of(options), { method: "DELETE", route });
  }
}
