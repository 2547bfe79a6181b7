/** Turns the server's failures, and those of this machine's disk, into typed errors. */

import * as errors from "./errors.js";
import { fromWire } from "./paths.js";
import type { Wire } from "./wire.js";

const BY_CODE: Record<errors.ErrorCode, typeof errors.SandbankError> = {
  not_found: errors.NotFound,
  already_exists: errors.AlreadyExists,
  permission_denied: errors.PermissionDenied,
  outside_roots: errors.OutsideRoots,
  read_only: errors.ReadOnly,
  is_a_directory: errors.IsADirectory,
  not_a_directory: errors.NotADirectory,
  not_empty: errors.NotEmpty,
  invalid_path: errors.InvalidPath,
  not_a_file: errors.NotAFile,
  cross_device: errors.CrossDevice,
  busy: errors.Busy,
  conflict: errors.Conflict,
  version_conflict: errors.VersionConflict,
  size_mismatch: errors.SizeMismatch,
  no_space: errors.NoSpace,
  limit_exceeded: errors.LimitExceeded,
  unsafe_archive: errors.UnsafeArchive,
  corrupt: errors.Corrupt,
  checksum_mismatch: errors.ChecksumMismatch,
  mount_failed: errors.MountFailed,
  service_failed: errors.ServiceFailed,
  build_failed: errors.BuildFailed,
  timeout: errors.Timeout,
  cancelled: errors.Cancelled,
  outcome_unknown: errors.OutcomeUnknown,
  unauthorized: errors.Unauthorized,
  sandbox_gone: errors.SandboxGone,
  not_running: errors.NotRunning,
  rolled_back: errors.RolledBack,
  invalid_argument: errors.InvalidArgument,
  unsupported: errors.Unsupported,
  unavailable: errors.Unavailable,
  internal: errors.SandbankError,
};

export function fromReply(reply: Wire["Error"]): errors.SandbankError {
  // A newer server may have more codes.
  const error = new (BY_CODE[reply.code] ?? errors.SandbankError)(reply.message);
  error.partial = reply.partial ?? false;
  if (reply.completed != null) error.completed = reply.completed;
  if (error instanceof errors.Conflict) error.paths = (reply.paths ?? []).map(fromWire);
  if (error instanceof errors.VersionConflict) error.currentVersion = reply.current_version ?? null;
  if (error instanceof errors.BuildFailed) error.snapshot = reply.snapshot ?? null;
  return error;
}

const BY_ERRNO: Record<string, typeof errors.SandbankError> = {
  EACCES: errors.PermissionDenied,
  EBUSY: errors.Busy,
  EDQUOT: errors.NoSpace,
  EEXIST: errors.AlreadyExists,
  EFBIG: errors.NoSpace,
  EISDIR: errors.IsADirectory,
  ELOOP: errors.InvalidPath,
  EMFILE: errors.LimitExceeded,
  ENAMETOOLONG: errors.InvalidPath,
  ENOENT: errors.NotFound,
  ENOSPC: errors.NoSpace,
  ENOTDIR: errors.NotADirectory,
  ENOTEMPTY: errors.NotEmpty,
  EPERM: errors.PermissionDenied,
  EROFS: errors.ReadOnly,
  EXDEV: errors.CrossDevice,
};

export function errnoOf(error: unknown): string | undefined {
  const failed = error as { code?: string; syscall?: string } | null;
  return failed?.syscall === undefined ? undefined : failed.code;
}

/** Says that a failed system call was local, since it could else be taken for the sandbox's. */
export async function locally<T>(path: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (cause) {
    const errno = errnoOf(cause);
    if (errno === undefined) throw cause;
    const kind = BY_ERRNO[errno] ?? errors.SandbankError;
    throw new kind(`local path ${path}: ${messageOf(cause)}`, { cause });
  }
}

export function messageOf(error: unknown): string {
  // What a name with several addresses, such as localhost, fails with.
  if (error instanceof AggregateError && !error.message)
    return error.errors.map(messageOf).join(", ");
  return error instanceof Error ? error.message || error.name : String(error);
}

export function outcomeUnknown(cause: unknown, why: string): errors.OutcomeUnknown {
  return new errors.OutcomeUnknown(
    `${messageOf(cause)}, and the outcome is unknown (${why}); check before repeating the call`,
    { cause },
  );
}
