/** Volumes: named folders that outlive sandboxes. */

import { Files } from "./files/files.js";
import { Call } from "./http/call.js";
import { Client } from "./http/client.js";
import { post, query, segment } from "./http/request.js";
import {
  type CallOptions,
  SERVER,
  type ServerOptions,
  type Size,
  entries,
  known,
  mapValues,
  only,
  parseSize,
} from "./options.js";
import { toWire } from "./paths.js";
import type { Wire } from "./wire.js";

/** A `Volume` or a `VolumeInfo`, or a volume's id or name. */
export type AnyVolume = { id: string } | string;

export interface VolumeInfo {
  id: string;
  name: string;
  metadata: Record<string, string>;
  sizeLimit: number | null;
  /** The id of the volume that it was copied from. */
  copyOf: string | null;
  created: Date;
  /** The ids of the sandboxes that mount it, stopped ones too. */
  sandboxes: string[];
}

export interface VolumeOptions extends ServerOptions, CallOptions {
  metadata?: Record<string, string>;
  /** The default is that of `copyOf`, or none. */
  sizeLimit?: Size;
  /** Start with the files that this one has now. */
  copyOf?: AnyVolume;
}

/** How a sandbox sees a volume. In a `SandboxInfo`, `volume` is its name. */
export class VolumeMount {
  readonly readOnly?: boolean;
  /** A read-only copy, made when the sandbox starts or resumes after a stop. */
  readonly frozen?: boolean;

  constructor(
    readonly volume: AnyVolume,
    options: { readOnly?: boolean; frozen?: boolean } = {},
  ) {
    this.readOnly = only(options, ["readOnly", "frozen"]).readOnly ?? false;
    this.frozen = options.frozen ?? false;
  }
}

function reference(volume: AnyVolume): string {
  const id = typeof volume === "string" ? volume : volume?.id;
  if (typeof id !== "string") throw new TypeError("expected a volume, or its id or name");
  return id;
}

export function volumeRequests(
  volumes: Record<string, AnyVolume | VolumeMount> | undefined,
): Wire["VolumeMount"][] {
  return entries("volumes", volumes).map(([path, given]) => {
    const mount = typeof given === "object" && "volume" in given ? given : new VolumeMount(given);
    const { volume, readOnly, frozen } = only(mount, ["volume", "readOnly", "frozen"]);
    return { volume: reference(volume), path: toWire(path), read_only: readOnly, frozen };
  });
}

function volumeInfo(reply: Wire["VolumeInfo"]): VolumeInfo {
  const {
    id,
    name,
    metadata,
    sandboxes,
    size_limit: sizeLimit = null,
    copy_of: copyOf = null,
  } = reply;
  return {
    id,
    name,
    metadata,
    sizeLimit,
    copyOf,
    created: new Date(reply.created_at_ms),
    sandboxes,
  };
}

/** Get one from `create` or `connect`. It stays until it is deleted. */
export class Volume {
  readonly id: string;
  readonly name: string;
  /** Its files, with no sandbox. Paths start at its top, and no link leads out of it. */
  readonly files: Files;
  readonly #client: Client;
  readonly #route: string;

  private constructor(client: Client, { id, name }: Wire["VolumeInfo"]) {
    [this.#client, this.#route, this.id, this.name] = [client, `/volumes/${segment(id)}`, id, name];
    this.files = new Files(client, this.#route);
  }

  /** Makes a volume. */
  static async create(name: string, options: VolumeOptions = {}): Promise<Volume> {
    const { metadata, sizeLimit, copyOf } = known(
      options,
      ...SERVER,
      "metadata",
      "sizeLimit",
      "copyOf",
    );
    const request = post<Wire["CreateVolume"]>("/volumes", {
      name,
      metadata: mapValues("metadata", metadata),
      size_limit: parseSize(sizeLimit),
      copy_of: copyOf == null ? undefined : reference(copyOf),
    });
    const client = Client.of(options);
    return new Volume(client, await client.operate(Call.of(options), request));
  }

  /** Finds a volume that exists. */
  static async connect(
    idOrName: string,
    options: ServerOptions & CallOptions = {},
  ): Promise<Volume> {
    const client = Client.of(known(options, ...SERVER));
    return new Volume(
      client,
      await client.fetch(Call.of(options), `/volumes/${segment(idOrName)}`),
    );
  }

  /** Describes all of the server's volumes. */
  static async list(options: ServerOptions & CallOptions = {}): Promise<VolumeInfo[]> {
    const client = Client.of(known(options, ...SERVER));
    return (await client.fetch<Wire["VolumeInfo"][]>(Call.of(options), "/volumes")).map(volumeInfo);
  }

  /** Describes the volume as it is now. */
  async info(options: CallOptions = {}): Promise<VolumeInfo> {
    return volumeInfo(await this.#client.fetch(Call.of(known(options)), this.#route));
  }

  /** Removes it and its files. `force` does so while running or paused sandboxes mount it. */
  async delete(options: CallOptions & { force?: boolean } = {}): Promise<void> {
    const route = query<Wire["delete_volume_query"]>(this.#route, {
      force: known(options, "force").force,
    });
    await this.#client.operate(Call.of(options), { method: "DELETE", route });
  }
}
