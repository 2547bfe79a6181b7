/** Every failure that Sandbank reports. */

import type { Execution } from "./code.js";
import type { CommandResult } from "./results.js";
import type { Wire } from "./wire.js";

export type ErrorCode = Wire["ErrorCode"];

/** The base of all others. Unless `partial` is set, the call that failed changed nothing. */
export class SandbankError extends Error {
  override name = this.constructor.name;
  /** The name of this failure in the HTTP API. */
  readonly code: ErrorCode = "internal";
  /** The call changed something before it failed; the message says what. */
  partial = false;
  /** From `files.batch`: how many files, counted from the first, were written. */
  declare completed?: number;
  /** From a command that was killed at its timeout, or whose changes could not be learnt. */
  declare result?: CommandResult;
  /** From code that was interrupted at its timeout. */
  declare execution?: Execution;
}

/** There is nothing at the path, or no such program, command, upload or snapshot. */
export class NotFound extends SandbankError {
  override readonly code = "not_found";
}

/** Something is already at the path. */
export class AlreadyExists extends SandbankError {
  override readonly code = "already_exists";
}

/** The kernel does not allow this user to do that. */
export class PermissionDenied extends SandbankError {
  override readonly code: ErrorCode = "permission_denied";
}

/** Once links are followed, the path is under none of the roots that the call named. */
export class OutsideRoots extends PermissionDenied {
  override readonly code = "outside_roots";
}

/** The path is on a read-only mount, or under a read-only root. */
export class ReadOnly extends SandbankError {
  override readonly code = "read_only";
}

/** The call needs a file, and found a folder. */
export class IsADirectory extends SandbankError {
  override readonly code = "is_a_directory";
}

/** The call needs a folder, and found something else. */
export class NotADirectory extends SandbankError {
  override readonly code = "not_a_directory";
}

/** The folder has content. */
export class NotEmpty extends SandbankError {
  override readonly code = "not_empty";
}

/** The path is empty, too long, holds a NUL, or runs into a loop of links. */
export class InvalidPath extends SandbankError {
  override readonly code: ErrorCode = "invalid_path";
}

/** The path is a FIFO, a socket or a device. */
export class NotAFile extends InvalidPath {
  override readonly code = "not_a_file";
}

/** A rename would cross from one mount to another. */
export class CrossDevice extends SandbankError {
  override readonly code = "cross_device";
}

/** Something else is using the target. The same call may work later. */
export class Busy extends SandbankError {
  override readonly code = "busy";
}

/** Both sides of an undo or a merge changed the same thing. Nothing was changed. */
export class Conflict extends SandbankError {
  override readonly code = "conflict";
  /** The first 10,000, absolute. */
  paths: string[] = [];
}

/** The file does not have the version that the call named. */
export class VersionConflict extends SandbankError {
  override readonly code = "version_conflict";
  /** The version now, or null if there is no file. */
  currentVersion: string | null = null;
}

/** More or fewer bytes were written than `size` announced. */
export class SizeMismatch extends SandbankError {
  override readonly code = "size_mismatch";
}

/** The disk is full. */
export class NoSpace extends SandbankError {
  override readonly code = "no_space";
}

/** The call went past a stated limit, which the message names. */
export class LimitExceeded extends SandbankError {
  override readonly code = "limit_exceeded";
}

/** A member of the archive would land outside the target. */
export class UnsafeArchive extends SandbankError {
  override readonly code = "unsafe_archive";
}

/** The data is damaged, or not in the format that it should have. */
export class Corrupt extends SandbankError {
  override readonly code: ErrorCode = "corrupt";
}

/** The bytes that arrived do not have the checksum that the call named. */
export class ChecksumMismatch extends Corrupt {
  override readonly code = "checksum_mismatch";
}

/** A mount could not be made. */
export class MountFailed extends SandbankError {
  override readonly code = "mount_failed";
}

/** A service ended, or ran out of time, before it was ready. The message has its output. */
export class ServiceFailed extends SandbankError {
  override readonly code = "service_failed";
}

/** A step of a build failed. The message has its line, and the end of its output. */
export class BuildFailed extends SandbankError {
  override readonly code = "build_failed";
  /** The files as the step left them, for `Sandbox.create`. A failed FROM has none. */
  snapshot: string | null = null;
}

/** Time ran out. */
export class Timeout extends SandbankError {
  override readonly code = "timeout";
}

/** The operation was cancelled by something other than this caller. */
export class Cancelled extends SandbankError {
  override readonly code = "cancelled";
}

/** The reply was lost, and the server cannot say whether the call took effect. */
export class OutcomeUnknown extends SandbankError {
  override readonly code = "outcome_unknown";
}

/** The API key is missing or wrong. */
export class Unauthorized extends SandbankError {
  override readonly code = "unauthorized";
}

/** The sandbox has been deleted, or never existed. */
export class SandboxGone extends SandbankError {
  override readonly code = "sandbox_gone";
}

/** The call needs a running sandbox, and this one is paused or stopped. */
export class NotRunning extends SandbankError {
  override readonly code = "not_running";
}

/** The sandbox's node was lost, and it has resumed from the snapshot that the message names. */
export class RolledBack extends SandbankError {
  override readonly code = "rolled_back";
}

/** An argument has a value that makes no sense. */
export class InvalidArgument extends SandbankError {
  override readonly code = "invalid_argument";
}

/** This server or machine cannot do what was asked. */
export class Unsupported extends SandbankError {
  override readonly code = "unsupported";
}

/** The server cannot be reached, is stopping, or the connection to it broke. */
export class Unavailable extends SandbankError {
  override readonly code = "unavailable";
}
