/** What a sandbox is made with, and how it is described. */

import { Unsupported } from "./errors.js";
import { Mount } from "./mounts.js";
import { type NetworkRules, networkRequest } from "./network.js";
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
  several,
} from "./options.js";
import { type Path, fromWire, optionalToWire, toWire } from "./paths.js";
import { type AnySnapshot, reference } from "./results.js";
import { type AnySecret, Secret, type SecretInfo, secretChanges } from "./secrets.js";
import { type ServiceOptions, serviceRequest } from "./services.js";
import { type AnyVolume, VolumeMount, volumeRequests } from "./volumes.js";
import type { Wire } from "./wire.js";

export type OnTimeout = Wire["OnTimeout"];
export type SandboxState = Wire["SandboxState"];

/** A folder of the server's machine, shown in a sandbox. The server's config must allow it. */
export class Grant {
  /** The default is true. */
  readonly readOnly?: boolean;

  constructor(
    readonly hostPath: Path,
    readonly path: Path,
    options: { readOnly?: boolean } = {},
  ) {
    this.readOnly = only(options, ["readOnly"]).readOnly ?? true;
  }
}

/** What both `create` and `update` take. Absent limits are the server's. */
interface Changeable extends CallOptions {
  /** Notes of your own. An update replaces all of them. */
  metadata?: Record<string, string>;
  memory?: Size;
  cpus?: number;
  processes?: number;
  /** What happens at its timeout. The default is "delete". */
  onTimeout?: OnTimeout;
  /** Whether a command or a connection resumes it. */
  autoResume?: boolean;
  /** Seconds paused or stopped after which it is deleted. */
  retention?: number | null;
  /** Whether every command and file call is a step of the log, with its changes. */
  track?: boolean;
}

export interface UpdateOptions extends Changeable {
  /** For commands that start from now on. Null removes a variable. */
  env?: Record<string, string | null>;
  /** Adds or changes these, and leaves the others. Null removes a secret. */
  secrets?: Record<string, AnySecret | null>;
}

export interface CreateOptions extends Changeable, ServerOptions {
  /** An OCI image, which is pulled if it is missing, or a snapshot's name. The default is "host". */
  image?: string;
  /** It is this sandbox's alone, and serves wherever its id does. */
  name?: string;
  /** Start with these files, and on their image. */
  snapshot?: AnySnapshot;
  /** Buckets, by the path at which each shows. */
  mounts?: Record<string, Mount>;
  volumes?: Record<string, AnyVolume | VolumeMount>;
  grants?: Iterable<Grant>;
  network?: NetworkRules | boolean;
  env?: Record<string, string>;
  /** Each is a variable that holds a placeholder, which works only for the secret's hosts. */
  secrets?: Record<string, AnySecret>;
  /** These two are the defaults of its calls, in place of the image's or the snapshot's. */
  user?: string;
  cwd?: Path;
  /** With false no process can become root, though calls can still name root. */
  sudo?: boolean;
  /** Ready before `create` resolves. They add to the snapshot's: null leaves one out, false all. */
  services?: Record<string, ServiceOptions | string | null> | false;
  /** Run the image's ENTRYPOINT and CMD as a service. */
  entrypoint?: boolean;
  /** Seconds after which it is deleted, paused or stopped. */
  timeout?: number | null;
  disk?: Size;
  /** Lets commands make user namespaces and mounts, as bubblewrap and Chromium do. */
  nested?: boolean;
  /** False makes writes quicker, and promises nothing after a crash of the machine. */
  durable?: boolean;
}

const CHANGEABLE = [
  "metadata",
  "env",
  "secrets",
  "memory",
  "cpus",
  "processes",
  "onTimeout",
  "autoResume",
  "retention",
  "track",
] as const;
const FIXED = [
  "image",
  "name",
  "snapshot",
  "mounts",
  "volumes",
  "grants",
  "network",
  "user",
  "cwd",
  "sudo",
  "services",
  "entrypoint",
  "timeout",
  "disk",
  "nested",
  "durable",
] as const;

export async function createRequest(options: CreateOptions): Promise<Wire["CreateSandbox"]> {
  if ("manifest" in options) {
    throw new Unsupported(
      "this SDK reads no manifest; run `sandbank create --manifest FILE`, and connect to its id",
    );
  }
  known(options, ...SERVER, ...CHANGEABLE, ...FIXED);
  const { image, name, user, sudo, entrypoint, timeout, nested, durable, track } = options;
  const { snapshot, network, services, cpus, processes, retention } = options;
  const mounts = entries("mounts", options.mounts).map(([path, mount]) =>
    Mount.request(path, mount),
  );
  return {
    mounts: await Promise.all(mounts),
    ...{ image, name, user, sudo, entrypoint, timeout, nested, durable, track },
    snapshot: snapshot === undefined ? undefined : reference(snapshot),
    env: mapValues("env", options.env),
    metadata: mapValues("metadata", options.metadata),
    secrets: mapValues("secrets", options.secrets, (secret) => Secret.request(secret)),
    cwd: optionalToWire(options.cwd),
    // The API's description lacks the null that leaves a service out.
    services: mapValues("services", services || {}, (one) =>
      one === null ? (null as never) : serviceRequest(one),
    ),
    no_services: services === false,
    grants: several("grants", options.grants).map((grant) => {
      const { hostPath, path, readOnly } = only(grant, ["hostPath", "path", "readOnly"]);
      return { host_path: toWire(hostPath), path: toWire(path), read_only: readOnly };
    }),
    volumes: volumeRequests(options.volumes),
    network: network == null ? undefined : networkRequest(network),
    limits: { memory: parseSize(options.memory), cpus, processes, disk: parseSize(options.disk) },
    lifetime: { on_timeout: options.onTimeout, auto_resume: options.autoResume, retention },
  };
}

/** `describe` is called only if a part of the sandbox's lifetime changes. */
export async function updateRequest(
  options: UpdateOptions,
  describe: () => Promise<Wire["SandboxInfo"]>,
): Promise<Wire["UpdateSandbox"]> {
  const { metadata, cpus, processes, track, onTimeout, autoResume, retention } = known(
    options,
    ...CHANGEABLE,
  );
  const parts = Object.entries({ on_timeout: onTimeout, auto_resume: autoResume, retention });
  const changed = parts.filter(([, value]) => value !== undefined);
  return {
    track,
    metadata: metadata && mapValues("metadata", metadata),
    env: mapValues("env", options.env),
    secrets: secretChanges(options.secrets),
    limits: { memory: parseSize(options.memory), cpus, processes },
    lifetime:
      changed.length > 0
        ? { ...(await describe()).lifetime, ...Object.fromEntries(changed) }
        : undefined,
  };
}

export interface SandboxInfo {
  id: string;
  name: string | null;
  state: SandboxState;
  image: string;
  metadata: Record<string, string>;
  grants: Grant[];
  volumes: Record<string, VolumeMount>;
  secrets: Record<string, SecretInfo>;
  memory: number | null;
  cpus: number | null;
  processes: number | null;
  disk: number | null;
  created: Date;
  expires: Date | null;
  /** The id of the snapshot that it started from. */
  snapshot: string | null;
  warnings: string[];
  onTimeout: OnTimeout;
  autoResume: boolean;
  retention: number | null;
  nested: boolean;
  durable: boolean;
  track: boolean;
  user: string;
  cwd: string;
  sudo: boolean;
  /** In a cluster: the node that has it. */
  node: string | null;
  /** For a fork: the id of the sandbox that it was forked from. */
  forkedFrom: string | null;
}

export function sandboxInfo(reply: Wire["SandboxInfo"]): SandboxInfo {
  const {
    id,
    name = null,
    state,
    image,
    metadata,
    secrets = {},
    snapshot = null,
    warnings,
  } = reply;
  const {
    nested = false,
    durable = false,
    track = false,
    user = "user",
    sudo = true,
    node = null,
  } = reply;
  const { memory = null, cpus = null, processes = null, disk = null } = reply.limits;
  const volumes = (reply.volumes ?? []).map(
    ({ path, volume, read_only: readOnly, frozen }) =>
      [fromWire(path), new VolumeMount(volume, { readOnly, frozen })] as const,
  );
  return {
    ...{ id, name, state, image, metadata, secrets, snapshot, warnings },
    ...{ nested, durable, track, user, sudo, node, memory, cpus, processes, disk },
    grants: reply.grants.map(
      (one) => new Grant(fromWire(one.host_path), fromWire(one.path), { readOnly: one.read_only }),
    ),
    volumes: Object.fromEntries(volumes),
    created: new Date(reply.created_at_ms),
    expires: reply.expires_at_ms == null ? null : new Date(reply.expires_at_ms),
    onTimeout: reply.lifetime?.on_timeout ?? "delete",
    autoResume: reply.lifetime?.auto_resume ?? false,
    retention: reply.lifetime?.retention ?? null,
    forkedFrom: reply.forked_from ?? null,
    cwd: fromWire(reply.cwd ?? "/workspace"),
  };
}

/** One moment's use. Sizes are bytes. A total is the sandbox's limit, or else the machine's. */
export interface Metrics {
  time: Date;
  /** Cores' worth of processor time, on average since the sample before. */
  cpusUsed: number;
  cpusTotal: number;
  memoryUsed: number;
  /** Files that the kernel can drop from memory. They are not in `memoryUsed`. */
  memoryCached: number;
  memoryTotal: number;
  /** Of its own disk. Without a `disk` limit, of the filesystem that it shares with others. */
  diskUsed: number;
  diskTotal: number;
}

export function sample(reply: Wire["Metrics"]): Metrics {
  return {
    time: new Date(reply.at_ms),
    cpusUsed: reply.cpus_used,
    cpusTotal: reply.cpus_total,
    memoryUsed: reply.memory_used,
    memoryCached: reply.memory_cached,
    memoryTotal: reply.memory_total,
    diskUsed: reply.disk_used,
    diskTotal: reply.disk_total,
  };
}
