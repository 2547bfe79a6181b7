//! Making a checkout's sandbox, or bringing it up to date.

use std::collections::{BTreeMap, HashSet};

use sandbank_api::{
    CreateSandbox, ErrorCode, NetworkRules, RawPath, Result, SandboxInfo, SandboxState,
    UpdateSandbox,
};
use sandbank_client::{Client, Sandbox};
use sandbank_manifest::Manifest;

use super::approval::{approved_text, warn_if_gone};
use super::checkout::{Checkout, MANIFEST, digest, is_local};
use super::head;
use super::home::Home;
use super::options::{self, SNAPSHOT_KEY};
use super::tools::Toolbox;
use crate::arguments::{SandboxArguments, secret_changes};
use crate::commands::create::warn;
use crate::copies::{self, Folder};
use crate::pull::pull_if_missing;
use crate::signals;
use crate::stdio::{note, printable};

// In the sandbox's metadata, where its commands cannot reach them.
const CHECKOUT_KEY: &str = "work.checkout";
/// A digest of the manifest whose settings it has.
const MANIFEST_KEY: &str = "work.manifest";
/// The names of that manifest's variables and secrets, to remove those that it drops.
const VARIABLES_KEY: &str = "work.variables";
/// A digest of its tools and its home. It is set last, so a start that was cut short is repeated.
const HOME_KEY: &str = "work.home";
/// What the user had checked out at the last entry.
const HEAD_KEY: &str = "work.head";
/// Set if it was made with `--no-tools`.
const NO_TOOLS_KEY: &str = "work.no-tools";

const HOST_IMAGE: &str = "host";

/// All that is in a bare repository and is not git's own, such as its worktrees.
const NOT_GITS: [&str; 11] = [
    "/*",
    "!/HEAD",
    "!/config",
    "!/info",
    "!/lfs",
    "!/objects",
    "!/packed-refs",
    "!/refs",
    "!/reftable",
    "!/shallow",
    "!/worktrees",
];

#[derive(clap::Args)]
pub struct Wishes {
    /// Leave out of the copy what this .gitignore line matches
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Copy the credentials that this .gitignore line matches, such as .env, which are else left out
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Bring in none of this machine's toolchains and caches, now or later
    #[arg(long)]
    no_tools: bool,
    /// Do not read the checkout's sandbank.toml
    #[arg(long, conflicts_with = "manifest")]
    no_manifest: bool,
    #[command(flatten)]
    sandbox: SandboxArguments,
}

/// A visit to the sandbox, with all that was asked of it.
struct Entry<'a> {
    client: &'a Client,
    checkout: &'a Checkout,
    folders: Vec<Folder>,
    metadata: BTreeMap<String, String>,
}

/// Gives the checkout's sandbox of that name, ready for a command.
pub fn enter(
    client: &Client,
    checkout: &Checkout,
    name: Option<&str>,
    wishes: Wishes,
) -> Result<Sandbox> {
    let own_name = checkout.sandbox_name(client, name)?;
    let mut metadata = BTreeMap::new();
    metadata.insert(CHECKOUT_KEY.into(), RawPath::from(&*checkout.root).to_string());
    metadata.extend(wishes.no_tools.then(|| (NO_TOOLS_KEY.into(), "true".into())));
    let found = checkout.root.join(MANIFEST);
    let source = match &wishes.sandbox.manifest {
        Some(file) => Some((file, Manifest::text(file)?)),
        None if wishes.no_manifest || found.symlink_metadata().is_err() => None,
        None => Some((&found, approved_text(&found)?)),
    };
    metadata.extend(source.iter().map(|(_, text)| (MANIFEST_KEY.into(), digest(text, 12))));
    let manifest = source.map(|(file, text)| Manifest::parse(file, &text)).transpose()?;
    if let Some(manifest) = &manifest {
        let CreateSandbox { env, secrets, .. } = manifest.complete(CreateSandbox::default());
        let names: Vec<_> = env.into_keys().chain(secrets.into_keys()).collect();
        metadata.insert(VARIABLES_KEY.into(), names.join(","));
    }
    let manifest = manifest.unwrap_or_default();
    let folders = folders_of(checkout, wishes.exclude, wishes.include);
    let entry = Entry { client, checkout, folders, metadata };
    loop {
        if let Some(info) = checkout.sandbox(client, name)? {
            return entry.resume(&info, &wishes.sandbox, manifest);
        }
        match entry.create(&own_name, &wishes.sandbox, &manifest) {
            Err(error)
                if error.code == ErrorCode::AlreadyExists
                    && error.message.contains(&own_name)
                    && checkout.sandbox(client, name)?.is_some() => {}
            made => return made,
        }
    }
}

fn folders_of(checkout: &Checkout, exclude: Vec<String>, include: Vec<String>) -> Vec<Folder> {
    let root = checkout.root.clone();
    let git = checkout.outer_git_folder().map(|local| {
        let exclude = if root.starts_with(&local) { &NOT_GITS[..] } else { &[] };
        let exclude = exclude.iter().map(ToString::to_string).collect();
        Folder { remote: (*local).into(), local, exclude, include: Vec::new() }
    });
    // Last, since it may lie in the other.
    git.into_iter()
        .chain([Folder { remote: (*root).into(), local: root, exclude, include }])
        .collect()
}

impl Entry<'_> {
    fn create(&self, name: &str, asked: &SandboxArguments, manifest: &Manifest) -> Result<Sandbox> {
        let (mut request, control) =
            (asked.clone().request_over(manifest, None)?, signals::control());
        warn_if_gone(&self.checkout.root.join(MANIFEST));
        pull_if_missing(self.client, request.image.as_deref())?;
        let mut metadata = self.metadata.clone();
        metadata.extend(request.snapshot.clone().map(|name| (SNAPSHOT_KEY.into(), name)));
        metadata.extend(head::of(&self.checkout.root).map(|head| (HEAD_KEY.into(), head)));
        let tools = self.toolbox(request.image.as_deref().unwrap_or(HOST_IMAGE), &metadata)?;
        (request.name, request.metadata) = (Some(name.into()), metadata.clone());
        request.tools = tools.mounts.clone();
        // Setting it up is no step that anyone should undo.
        request.track = Some(false);
        // Its home and its tools are that user's, whoever the image names.
        request.user.get_or_insert(sandbank_api::DEFAULT_USER.into());
        request.defer_services = true;
        let sandbox = copies::create_linked(self.client, request.clone(), &self.folders)?;
        let set_up = || {
            // Or the server's default would delete it, with the work in it.
            sandbox.set_timeout(None, &control)?;
            warn(&manifest.fill(&sandbox, &control)?);
            note(format_args!(
                "made the sandbox {name}, with a copy of {}",
                RawPath::from(&*self.checkout.root)
            ));
            self.settle(&sandbox, &request, &tools, metadata)?;
            sandbox.start_services(&Default::default(), &control).map(drop)
        };
        match set_up() {
            Ok(()) => Ok(sandbox),
            Err(error) => Err(sandbox.delete_after(error, &control)),
        }
    }

    fn resume(
        &self,
        info: &SandboxInfo,
        asked: &SandboxArguments,
        mut manifest: Manifest,
    ) -> Result<Sandbox> {
        let (sandbox, control) = (self.client.sandbox(&info.id), signals::control());
        // Else it would undo the options that were given over it before.
        if info.metadata.get(MANIFEST_KEY) == self.metadata.get(MANIFEST_KEY) {
            manifest = manifest.only_variables();
        }
        let rules = NetworkRules::from(sandbox.network(&control)?);
        let mut request = asked.clone().request_over(&manifest, Some(rules.clone()))?;
        let mut seen = HashSet::new();
        request.network.iter_mut().for_each(|it| it.deny.retain(|name| seen.insert(name.clone())));
        let new_mounts = options::check(&request, &sandbox, info)?;
        if manifest.has_entries() {
            note("the manifest's files, folders and repositories come only into a new sandbox");
        }
        if let Some(wanted) = request.network.as_ref().filter(|wanted| **wanted != rules) {
            sandbox.set_network(wanted, &control)?;
        }
        self.remove_dropped_variables(&sandbox, info)?;
        let mut metadata = info.metadata.clone();
        metadata.extend(self.metadata.clone());
        if info.state != SandboxState::Running {
            sandbox.resume(&control)?;
        }
        new_mounts.into_iter().try_for_each(|mount| sandbox.mount(mount, &control).map(drop))?;
        self.settle(&sandbox, &request, &self.toolbox(&info.image, &metadata)?, metadata)?;
        self.bring_in(&sandbox, info.metadata.get(HEAD_KEY))?;
        Ok(sandbox)
    }

    fn remove_dropped_variables(&self, sandbox: &Sandbox, info: &SandboxInfo) -> Result<()> {
        let names = info.metadata.get(VARIABLES_KEY).zip(self.metadata.get(VARIABLES_KEY));
        let Some((old, new)) = names.filter(|(old, new)| old != new) else { return Ok(()) };
        let mut update = UpdateSandbox::default();
        for name in old.split_terminator(',').filter(|it| !new.split(',').any(|kept| kept == *it)) {
            match info.secrets.contains_key(name) {
                true => drop(update.secrets.insert(name.into(), None)),
                false => drop(update.env.insert(name.into(), None)),
            }
        }
        sandbox.update(&update, &signals::control()).map(drop)
    }

    fn bring_in(&self, sandbox: &Sandbox, last_head: Option<&String>) -> Result<()> {
        let (root, control) = (&self.checkout.root, signals::control());
        // Read first, so that its commit is among what is sent.
        let moved = head::of(root).filter(|head| Some(head) != last_head);
        let Some(mut refs) = copies::bring_in(sandbox, &self.folders)? else { return Ok(()) };
        if let Some(new) = moved {
            if head::follow(sandbox, root, [last_head.unwrap_or(&new), &new])? {
                refs.retain(|name| !new.ends_with(&format!("/{name}")));
            } else {
                let commit = printable(new.get(..12).unwrap_or(&new));
                note(format_args!("you are on {commit}, but the sandbox stays on its own commit"));
            }
            let mut metadata = sandbox.info(&control)?.metadata;
            metadata.insert(HEAD_KEY.into(), new);
            let mut update = UpdateSandbox::default();
            update.metadata = Some(metadata);
            sandbox.update(&update, &control)?;
        }
        for name in refs {
            note(format_args!("both sides made commits; yours are at sandbank/host/{name}"));
        }
        Ok(())
    }

    fn toolbox(&self, image: &str, metadata: &BTreeMap<String, String>) -> Result<Toolbox> {
        Ok(Toolbox::left_behind(if metadata.contains_key(NO_TOOLS_KEY) {
            "--no-tools was given".into()
        } else if !is_local(self.client)
            || self.client.status(&signals::control())?.process.is_none()
        {
            format!(
                "the server at {} is remote, so the sandbox has only its image's",
                self.client.url()
            )
        } else if image != HOST_IMAGE {
            format!("they may not run on the image {image}")
        } else {
            return Ok(Toolbox::find(self.checkout));
        }))
    }

    /// Gives the sandbox its tools, its home, and those of `request`'s settings that can change.
    fn settle(
        &self,
        sandbox: &Sandbox,
        request: &CreateSandbox,
        tools: &Toolbox,
        mut metadata: BTreeMap<String, String>,
    ) -> Result<()> {
        let control = signals::control();
        let mut update = UpdateSandbox::default();
        (update.tools, update.limits) = (Some(tools.mounts.clone()), request.limits);
        update.env = tools.env.clone();
        update
            .env
            .extend(request.env.iter().map(|(name, value)| (name.clone(), Some(value.clone()))));
        update.secrets = secret_changes(request.secrets.clone());
        update.metadata = Some(metadata.clone());
        let mut info = sandbox.update(&update, &control)?;
        let home = Home::new(self.checkout, tools);
        let fingerprint = digest(format!("{home:?} {:?}", tools.mounts), 12);
        if metadata.insert(HOME_KEY.into(), fingerprint.clone()) != Some(fingerprint) {
            home.furnish(sandbox)?;
            let mut update = UpdateSandbox::default();
            (update.metadata, update.track) = (Some(metadata), Some(true));
            info = sandbox.update(&update, &control)?;
            tools.tell(&info.warnings);
        }
        warn(&info.warnings);
        Ok(())
    }
}
