//! Every fixed limit. `docs/reference/limits.md` lists them for users.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The longest path in a request, as in Linux.
pub const MAX_PATH_BYTES: usize = 4095;
/// The longest name in a path, as in Linux.
pub const MAX_NAME_BYTES: usize = 255;
/// How many links one path may lead through, as in Linux.
pub const MAX_LINKS_FOLLOWED: usize = 40;

/// The largest JSON request, a batch aside. It bounds a command's arguments and environment.
pub const MAX_JSON_BYTES: usize = 8 * MIB;
/// The longest script of a command.
pub const MAX_SCRIPT_BYTES: usize = 4 * MIB;
/// The most file content in one batch.
pub const MAX_BATCH_BYTES: usize = 64 * MIB;
/// The most files in one batch.
pub const MAX_BATCH_FILES: usize = 100_000;

/// Transfers larger than this go in chunks, and resume after a broken connection.
pub const RESUMABLE_ABOVE_BYTES: u64 = 5_000_000;
/// Unfinished uploads in one sandbox.
pub const MAX_UPLOADS: usize = 1024;

/// The default for the most members in an imported archive.
pub const DEFAULT_MAX_ARCHIVE_MEMBERS: u64 = 10_000_000;
/// The default for the most bytes that an imported archive unpacks to.
pub const DEFAULT_MAX_ARCHIVE_BYTES: u64 = 1 << 40;
/// How many skipped paths a report names; the rest are only counted.
pub const MAX_SKIPPED_LISTED: usize = 10_000;

/// The output that the server keeps of each command, for replay.
pub const OUTPUT_REPLAY_BYTES: usize = 4 * MIB;
/// How much of a command's output its `tail` has.
pub const OUTPUT_TAIL_BYTES: u64 = 128 << 10;
/// Finished commands that a sandbox remembers.
pub const MAX_FINISHED_COMMANDS: usize = 256;
/// The output that a sandbox keeps of all its finished commands together.
pub const MAX_FINISHED_OUTPUT_BYTES: usize = 32 * MIB;
/// With `keep_output`: how much of a command's output is kept from its start.
pub const KEPT_OUTPUT_BYTES: u64 = 1 << 30;
/// The disk that such output takes for one sandbox. Finished commands keep up to half of it.
pub const MAX_KEPT_OUTPUT_BYTES: u64 = 4 << 30;
/// Finished commands with `keep_output` that a sandbox remembers, beside the others.
pub const MAX_FINISHED_KEPT_COMMANDS: usize = 4096;

/// Watches in one sandbox.
pub const MAX_WATCHES: usize = 64;
/// The events that a watch keeps for replay.
pub const WATCH_REPLAY_EVENTS: usize = 65_536;
/// How long a watch goes on recording with nobody listening.
pub const WATCH_RETENTION: Duration = Duration::from_secs(300);

/// Secrets in one sandbox, and the hosts of each.
pub const MAX_SECRETS: usize = 256;
pub const MAX_SECRET_HOSTS: usize = 256;
/// The longest value of a secret.
pub const MAX_SECRET_BYTES: usize = 32 * KIB;
/// The secrets that one tenant keeps by name, outside any sandbox.
pub const MAX_VAULT_SECRETS: usize = 1000;

/// Bucket mounts in one sandbox.
pub const MAX_MOUNTS: usize = 100;
/// How many of a mount's pending changes a reply names; the rest are only counted.
pub const MAX_PENDING_LISTED: usize = 1000;

/// Volumes on one server.
pub const MAX_VOLUMES: usize = 10_000;
/// Volumes mounted in one sandbox.
pub const MAX_VOLUME_MOUNTS: usize = 100;
/// The largest size limit of a volume.
pub const MAX_VOLUME_BYTES: u64 = 4 << 40;

/// A larger file is merged whole, and not by line.
pub const MAX_LINE_MERGE_BYTES: u64 = 32 << 20;
/// How many paths an undo or a merge names as conflicts, and as kept.
pub const MAX_MERGE_PATHS: usize = 10_000;
/// How many forks, merges and restores a sandbox remembers as merge bases.
pub const MAX_ANCESTORS: usize = 256;

/// The toolchains and caches of one sandbox, and the paths hidden in each.
pub const MAX_TOOLS: usize = 100;
pub const MAX_HIDDEN_PATHS: usize = 1000;

/// Services in one sandbox.
pub const MAX_SERVICES: usize = 64;
/// How long a service may take to get ready, unless it says otherwise.
pub const READY_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a service's output is kept.
pub const SERVICE_OUTPUT_BYTES: usize = 64 << 10;
/// A template's variables and services, as JSON.
pub const MAX_TEMPLATE_BYTES: usize = 2 << 20;

/// Contexts for code in one sandbox.
pub const MAX_CONTEXTS: usize = 256;
/// All the forms of one result of a run of code, as JSON.
pub const MAX_RESULT_BYTES: usize = 32 * MIB;
/// How long interrupted code may go on before its kernel is killed.
pub const INTERRUPT_GRACE: Duration = Duration::from_secs(5);

/// Tenants on a server, and their keys.
pub const MAX_TENANTS: usize = 1000;
pub const MAX_KEYS: usize = 2000;
/// Calls on snapshots that one tenant has under way.
pub const MAX_TENANT_SNAPSHOT_CALLS: usize = 128;

/// The finished operations whose outcome the server remembers.
pub const MAX_FINISHED_OPERATIONS: usize = 50_000;

/// The longest silence on a stream of events or output; then a keep-alive is sent.
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
/// How long the server keeps a connection on which no request arrives.
pub const IDLE_CONNECTION: Duration = Duration::from_secs(20);
/// How long a private server that has opened a port for the API waits for its next connection.
pub const IDLE_WITH_PORT: Duration = Duration::from_secs(24 * 3600);

/// How often a running sandbox's use of the machine is sampled.
pub const METRICS_INTERVAL: Duration = Duration::from_secs(5);
/// How long a sample is kept.
pub const METRICS_RETENTION: Duration = Duration::from_secs(3600);

/// Also bounds one of its words, once the variables are in it.
pub const MAX_DOCKERFILE_BYTES: usize = 4 * MIB;
pub const MAX_INSTRUCTIONS: usize = 4096;
/// Of one URL in an `ADD`.
pub const MAX_DOWNLOAD_BYTES: u64 = 64 << 30;
