//! The user and the folder that a sandbox's calls have unless they name others.

use sandbank_api::{
    ChangeOwner, Context, DEFAULT_USER, Error, ErrorCode, FileKind, MakeFolder, RawPath, Result,
    StatFile, TemplateSettings, WORKSPACE,
};
use sandbank_guest::{Account, USER_ID};

use super::Sandbox;
use crate::Cancel;
use crate::lender::Defaults;

/// No folder in these is handed to the user.
const SYSTEM_TREES: [&str; 17] = [
    "/bin",
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr/bin",
    "/usr/include",
    "/usr/lib",
    "/usr/libexec",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/sbin",
];
/// Nor are these, though projects lie in them, such as `/usr/src/app`.
const SYSTEM_FOLDERS: [&str; 13] = [
    "/",
    "/home",
    "/opt",
    "/root",
    "/usr",
    "/usr/local",
    "/usr/local/lib",
    "/usr/share",
    "/usr/src",
    "/var",
    "/var/cache",
    "/var/lib",
    "/var/log",
];

/// Which of them a create gave itself. A fault in an inherited one must not keep the files out of reach.
#[derive(Clone, Copy)]
pub struct Asked {
    pub user: bool,
    pub cwd: bool,
}

impl Sandbox {
    pub fn defaults(&self) -> Defaults {
        let record = self.record.lock();
        Defaults { user: record.settings.user.clone(), cwd: record.settings.cwd.clone() }
    }

    /// All that is in force, from its image, its snapshot and its create.
    pub fn settings(&self) -> TemplateSettings {
        let record = self.record.lock();
        let path = record.image_path.clone().map(|path| ("PATH".to_owned(), path));
        let env = path.into_iter().chain(record.env.clone()).collect();
        TemplateSettings { env, ..record.settings.clone() }
    }

    /// Part of a create: sees that the user exists and has a folder to start in.
    pub(crate) async fn prepare_defaults(&self, asked: Asked, cancel: &Cancel) -> Result<()> {
        let Defaults { user, cwd } = self.defaults();
        // The image was made for root, so its folder may be of no use to `user`.
        // In a sandbox's own snapshot, owners are as it left them.
        let is_image = self.record().base.as_ref().is_none_or(|base| base.info.sandbox.is_none());
        let is_for_root = is_image && user.is_none() && !asked.cwd && self.record().has_sudo();
        let is_barred = is_for_root && self.is_in_roots_home(cwd.as_ref()).await;
        let account = match user.or(is_barred.then(|| "root".into())) {
            Some(user) => self.settle_user(user, asked.user).await?,
            None => None,
        };
        if account.as_ref().is_none_or(|it| it.name == DEFAULT_USER) && !self.record().has_sudo() {
            self.warn_of_second_name().await?;
        }
        let prepared = match (cwd.clone(), account) {
            (Some(cwd), _) => {
                let mut request = MakeFolder::new(cwd.clone());
                request.privileged = true;
                match self.files.make_folder(request, cancel).await {
                    Err(error) if error.code == ErrorCode::AlreadyExists => {
                        Err(Error::new(ErrorCode::NotADirectory, format!("{cwd} is not a folder")))
                    }
                    Ok(_) if is_for_root && !is_barred => self.hand_over_folder(cwd, cancel).await,
                    made => made.map(drop),
                }
            }
            (None, Some(account)) if ![0, USER_ID].contains(&account.uid) => {
                self.hand_over_workspace(&account, cancel).await
            }
            (None, _) => Ok(()),
        };
        match prepared {
            Err(error) if !asked.cwd && !cancel.is_cancelled() => self.warn(error.message).await,
            Err(error) => Err(error).during("cwd"),
            Ok(()) => self.warn_if_closed(cwd).await,
        }
    }

    /// Only a warning, since calls that name another user or folder work.
    async fn warn_if_closed(&self, cwd: Option<RawPath>) -> Result<()> {
        let Some(cwd) = cwd else { return Ok(()) };
        // Looking for any name in a folder takes the same right as entering it.
        match self.files.stat(StatFile::new(cwd.join("any"))).await {
            Err(error) if error.code == ErrorCode::PermissionDenied => {
                self.warn(format!("its user cannot enter {cwd}; name another user or cwd")).await
            }
            _ => Ok(()),
        }
    }

    /// `None` if calls are to act as `user` after all.
    async fn settle_user(&self, named: String, is_asked: bool) -> Result<Option<Account>> {
        let mut user = named.clone();
        let mut found = self.files.account(&user).await;
        // As in Docker, a number needs no account, and then has root's group.
        if found.is_err() && user.parse::<u32>().is_ok() {
            user += ":0";
            found = self.files.account(&user).await;
        }
        if found.as_ref().is_ok_and(|account| account.uid == 0) && !self.record().has_sudo() {
            found = Err(Error::invalid("without sudo, the default user cannot be root"));
        }
        match found {
            Ok(account) if self.defaults().user.as_ref() == Some(&user) => Ok(Some(account)),
            Ok(account) => {
                self.update(|record| record.settings.user = Some(user)).await?;
                Ok(Some(account))
            }
            Err(error)
                if !is_asked
                    && matches!(
                        error.code,
                        ErrorCode::InvalidArgument | ErrorCode::Unsupported
                    ) =>
            {
                self.update(|record| record.settings.user = None).await?;
                self.warn(format!("calls act as user, not as the image's {named:?}: {error}"))
                    .await?;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Whoever does without sudo may count on that other account's files being out of reach.
    async fn warn_of_second_name(&self) -> Result<()> {
        let Some(name) = self.files.second_name().await? else { return Ok(()) };
        self.warn(format!("user is a second name for {name}, and so has its files")).await
    }

    /// Whether it is, and that is closed to others.
    async fn is_in_roots_home(&self, folder: Option<&RawPath>) -> bool {
        folder.is_some_and(|folder| folder.is_within(&"/root".into()))
            && (self.files.stat(StatFile::new("/root")).await)
                .is_ok_and(|home| home.uid == 0 && home.mode & 0o001 == 0)
    }

    /// Gives `user` an image's `WORKDIR` that only root can write in, but nothing that is in it.
    async fn hand_over_folder(&self, folder: RawPath, cancel: &Cancel) -> Result<()> {
        let mut kept = self.record().mounted_paths();
        kept.extend(SYSTEM_TREES.map(RawPath::from));
        if kept.iter().any(|tree| folder.is_within(tree))
            || SYSTEM_FOLDERS.iter().any(|own| RawPath::from(*own).is_within(&folder))
        {
            return Ok(());
        }
        let found = self.files.stat(StatFile::new(folder.clone())).await?;
        if found.kind != FileKind::Directory || found.uid != 0 || found.mode & 0o002 != 0 {
            return Ok(());
        }
        match self.hand_over(folder, &self.files.account(DEFAULT_USER).await?, cancel).await {
            // A server without root can change nothing in `/usr` or `/var`.
            Err(error) if error.code == ErrorCode::ReadOnly => Ok(()),
            handed => handed,
        }
    }

    async fn hand_over_workspace(&self, account: &Account, cancel: &Cancel) -> Result<()> {
        if self.files.stat(StatFile::new(WORKSPACE)).await?.uid != USER_ID {
            return Ok(());
        }
        self.hand_over(WORKSPACE.into(), account, cancel).await
    }

    /// For a folder that was missing. Mounts come first, and what they made is root's.
    pub(crate) async fn hand_over_ways_to_mounts(&self, cancel: &Cancel) -> Result<()> {
        let Defaults { user, cwd: Some(cwd) } = self.defaults() else { return Ok(()) };
        let account = self.files.account(user.as_deref().unwrap_or(DEFAULT_USER)).await?;
        let mounted = self.record().mounted_paths();
        for mount in mounted.iter().filter(|mount| mount.is_within(&cwd)) {
            let mut way = cwd.clone();
            for name in mount.names().skip(cwd.names().count()) {
                if !mounted.iter().any(|other| way.is_within(other)) {
                    self.hand_over(way.clone(), &account, cancel).await?;
                }
                way = way.join(name);
            }
        }
        Ok(())
    }

    async fn hand_over(&self, folder: RawPath, account: &Account, cancel: &Cancel) -> Result<()> {
        let mut request = ChangeOwner::new(folder);
        (request.owner, request.group) =
            (Some(account.uid.to_string()), Some(account.gid.to_string()));
        request.privileged = true;
        self.files.change_owner(request, cancel).await.map(drop)
    }

    async fn warn(&self, warning: String) -> Result<()> {
        if self.record().warnings.contains(&warning) {
            return Ok(());
        }
        self.update(|record| record.warnings.push(warning)).await
    }
}
