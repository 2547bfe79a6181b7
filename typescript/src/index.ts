/// <reference lib="esnext.disposable" preserve="true" />

/** Sandboxes for AI agents, on your own machines. */

export type { BuildOptions } from "./builds.js";
export {
  type CodeContext,
  type CodeError,
  type CodeOptions,
  type CodeResult,
  type ContextOptions,
  Contexts,
  type Execution,
} from "./code.js";
export { Command } from "./commands/command.js";
export type { OutputKind } from "./commands/frames.js";
export { type Output, OutputStream } from "./commands/output.js";
export type { CommandLine, CommandOptions, RunOptions, StartOptions } from "./commands/run.js";
export * from "./errors.js";
export * as errors from "./errors.js";
export type { ArchiveOptions } from "./files/archives.js";
export type { Bytes, Content, Data, Destination, TextOptions } from "./files/content.js";
export * from "./files/files.js";
export { FileReader, FileWriter } from "./files/handles.js";
export {
  type DownloadOptions,
  type ListOptions,
  type ReadOptions,
  ReadableFiles,
  type StatOptions,
} from "./files/readable.js";
export type { FileInfo, FileKind, Overwrite, Skipped, TransferReport } from "./files/types.js";
export { type EventKind, type FileEvent, Watch } from "./files/watch.js";
export * from "./images.js";
export { AzureBlobMount, BoxMount, GCSMount, Mount, R2Mount, S3Mount } from "./mounts.js";
export type {
  AzureBlobMountOptions,
  BoxMountOptions,
  GCSMountOptions,
  MountConflict,
  MountInfo,
  MountOptions,
  PendingChange,
  R2MountOptions,
  S3MountOptions,
} from "./mounts.js";
export {
  Network,
  type NetworkInfo,
  type NetworkRules,
  type PortInfo,
  type Refusal,
} from "./network.js";
export type {
  AccessOptions,
  CallOptions,
  PaceOptions,
  Progress,
  ServerOptions,
  Size,
  TransferOptions,
} from "./options.js";
export type { Path } from "./paths.js";
export type {
  AnySnapshot,
  Change,
  ChangeKind,
  CommandInfo,
  CommandResult,
  LogEntry,
  LogKind,
  Noise,
  NoiseKind,
  OnConflict,
  ProcessInfo,
  RestoreReport,
  Snapshot,
} from "./results.js";
export * from "./sandbox.js";
export { type AnySecret, Secret, type SecretInfo } from "./secrets.js";
export { Service, type ServiceInfo, type ServiceOptions, type ServiceState } from "./services.js";
export {
  type CreateOptions,
  Grant,
  type Metrics,
  type OnTimeout,
  type SandboxInfo,
  type SandboxState,
  type UpdateOptions,
} from "./settings.js";
export * from "./store.js";
export {
  type AnyVolume,
  Volume,
  type VolumeInfo,
  VolumeMount,
  type VolumeOptions,
} from "./volumes.js";
