//! Requests and replies of the file calls.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::RawPath;

/// As whom a file call acts, and where it must stay.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub user: Option<String>,
    pub roots: Vec<RawPath>,
    pub read_only_roots: Vec<RawPath>,
}

/// What all requests about a path have in common.
pub trait FileRequest {
    fn path(&self) -> &RawPath;
    fn path_mut(&mut self) -> &mut RawPath;
    fn access(&self) -> Access;
    fn set_access(&mut self, access: Access);
    fn is_privileged(&self) -> bool {
        false
    }
}

/// Declares a request about a path. The shared fields are repeated rather than flattened, because
/// serde cannot refuse unknown fields, or read numbers from a query, through `flatten`.
macro_rules! file_request {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[derive(utoipa::ToSchema, utoipa::IntoParams)]
        #[serde(deny_unknown_fields)]
        #[into_params(parameter_in = Query)]
        #[non_exhaustive]
        pub struct $name {
            /// Relative paths start at the sandbox's `cwd`.
            pub path: $crate::RawPath,
            /// Whose access the kernel checks: a name, a number or `USER:GROUP`. The default is the sandbox's.
            #[serde(default, skip_serializing_if = "Option::is_none")]
            pub user: Option<String>,
            /// Pass permission checks as root does. What the call makes still belongs to the user.
            #[serde(default, skip_serializing_if = "crate::file::is_default")]
            pub privileged: bool,
            /// If any root is named, the path must be under one once links are followed.
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            pub roots: Vec<$crate::RawPath>,
            /// Roots under which nothing may be changed. The deepest root decides.
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            pub read_only_roots: Vec<$crate::RawPath>,
            $(
                $(#[$field_doc])*
                #[serde(default, skip_serializing_if = "crate::file::is_default")]
                pub $field: $kind,
            )*
        }

        impl $name {
            /// The request for `path`, with every option at its default.
            pub fn new(path: impl Into<$crate::RawPath>) -> Self {
                Self { path: path.into(), ..Self::default() }
            }
        }

        impl $crate::FileRequest for $name {
            fn path(&self) -> &$crate::RawPath {
                &self.path
            }

            fn path_mut(&mut self) -> &mut $crate::RawPath {
                &mut self.path
            }

            fn access(&self) -> $crate::Access {
                $crate::Access {
                    user: self.user.clone(),
                    roots: self.roots.clone(),
                    read_only_roots: self.read_only_roots.clone(),
                }
            }

            fn is_privileged(&self) -> bool {
                self.privileged
            }

            fn set_access(&mut self, access: $crate::Access) {
                self.user = access.user;
                self.roots = access.roots;
                self.read_only_roots = access.read_only_roots;
            }
        }
    };
}
pub(crate) use file_request;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    Device,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    pub name: RawPath,
    /// Absolute, and spelt as the request spelt it.
    pub path: RawPath,
    pub kind: FileKind,
    pub size: u64,
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// The owner's name, or the number if it has none.
    pub owner: String,
    pub group: String,
    pub uid: u32,
    pub gid: u32,
    /// Nanoseconds since the Unix epoch.
    pub modified_ns: i64,
    pub symlink_target: Option<RawPath>,
    /// The same for two paths that name one file at this moment. Absent in a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
    /// Changes whenever the content or the metadata does. Compare it only for equality.
    pub version: String,
    /// With `resolve`, unless the path leads nowhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved: Option<Box<Resolved>>,
}

/// What a path leads to once every link is followed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Resolved {
    /// With no link and no `..` in it.
    pub path: RawPath,
    pub kind: FileKind,
    pub mode: u32,
    /// When it was last read, in nanoseconds since the Unix epoch.
    pub accessed_ns: i64,
    /// When its content or its metadata last changed.
    pub changed_ns: i64,
    /// The extended attributes under `user.`. Their bytes are spelt as a path's are.
    #[schema(value_type = BTreeMap<String, String>)]
    pub xattrs: BTreeMap<RawPath, RawPath>,
}

/// What a write does to a file that is already there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overwrite {
    /// Changes the file itself, as a shell's `>` does.
    #[default]
    InPlace,
    /// Puts a new file in its place, in one step.
    Replace,
    /// Fails with `already_exists`.
    Never,
}

file_request! {
    /// Reads a file, or a range of it.
    ReadFile {
        offset: u64,
        /// At most this many bytes. The default is all to the end.
        length: Option<u64>,
        /// Fail with `version_conflict` unless the file has this version.
        if_version: Option<String>,
        /// Break off before the last byte if the file changes while it is sent.
        stable: bool,
    }
}

file_request! {
    /// Writes a file, making the folders above it.
    WriteFile {
        /// The permission bits. By default a new file gets 0644 and an old one keeps its own.
        mode: Option<u32>,
        /// The permission bits for a new file only, if `mode` is not given.
        new_file_mode: Option<u32>,
        overwrite: Overwrite,
        /// Add to the end of the file. Needs `in_place`.
        append: bool,
        /// Fail with `version_conflict` unless the file has this version.
        if_version: Option<String>,
        /// Fail with `size_mismatch` unless exactly this many bytes arrive.
        size: Option<u64>,
        /// `sha256:HEX` or `blake3:HEX` of the bytes sent; else `checksum_mismatch`.
        checksum: Option<String>,
        /// The modification time to set, in nanoseconds since the Unix epoch. The default is now.
        /// The user need only be able to write the file.
        modified_ns: Option<i64>,
        /// Give the file to the user and the user's group, even one that exists. Needs `privileged`.
        take_ownership: bool,
        /// Extended attributes to set, each as `user.NAME=VALUE`. A bucket keeps none.
        xattrs: Vec<String>,
        /// Remove the other extended attributes whose names start with this, such as `user.`.
        clear_xattrs: Option<String>,
        /// Return only once the file would outlive a power cut.
        sync: bool,
    }
}

file_request! {
    /// Describes a path.
    StatFile {
        /// Describe what a link at the path points to, not the link.
        follow_symlinks: bool,
        /// Add what the path leads to, with its extended attributes.
        resolve: bool,
    }
}

file_request! {
    /// Lists a folder: sorted by name, each folder before its content.
    ListFolder {
        /// How many levels to list. The default is 1.
        depth: Option<u32>,
        /// Add what each entry leads to, with its extended attributes.
        resolve: bool,
    }
}

file_request! {
    /// Removes a file, a link or a folder.
    RemoveFile {
        /// Remove a folder with all that is in it.
        recursive: bool,
        /// Succeed if there is nothing at the path.
        missing_ok: bool,
    }
}

file_request! {
    /// Makes a folder.
    MakeFolder {
        /// The permission bits. The default is 0755.
        mode: Option<u32>,
        /// Make missing folders above it. The default is true.
        parents: Option<bool>,
        /// Succeed if the folder is there. The default is true.
        exist_ok: Option<bool>,
    }
}

file_request! {
    /// Moves `path` to `target`, in one step.
    RenameFile {
        target: RawPath,
        /// Replace what is at the target. The default is true.
        overwrite: Option<bool>,
    }
}

file_request! {
    /// Sets permission bits, following a link.
    ChangeMode {
        /// Required.
        mode: Option<u32>,
    }
}

file_request! {
    /// Sets the owner, the group or both, following a link. Each is a name or a number.
    ChangeOwner {
        owner: Option<String>,
        group: Option<String>,
    }
}

file_request! {
    /// Gives the path with every link followed. Its last names need not exist.
    RealPath {
        /// Fail with `read_only` if it is under a read-only root.
        to_change: bool,
    }
}

file_request! {
    /// Makes a link at `path` that points to `target`.
    MakeSymlink {
        target: RawPath,
    }
}

/// Many small writes, done in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteBatch {
    pub files: Vec<BatchFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchFile {
    pub write: WriteFile,
    /// The content, in base64.
    #[serde(with = "base64_text")]
    #[schema(value_type = String, format = Byte)]
    pub data: Vec<u8>,
}

/// A write whose bytes arrive in several requests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UploadInfo {
    pub id: String,
    /// How many bytes the server holds. The next chunk starts here.
    pub offset: u64,
}

/// One line of a streamed listing. A stream that ends without `end` was cut.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ListLine {
    Entry(FileInfo),
    Error(crate::Error),
    End {},
}

mod base64_text {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
