//! `COPY` and `ADD`.

use sandbank_api::{Context, Error, ErrorCode, Result, WORKSPACE};
use sandbank_archive::DockerIgnore;
use sandbank_history::Stop;
use sandbank_history::build::{Destination, Editor, ModeChange, Picked, Source, is_tar};
use sandbank_store::Snapshot;

use super::download::Loose;
use super::store::Job;
use super::{Builder, SCRATCH, Stage};
use crate::engine::find_sent;

/// Where files are copied from.
#[derive(Clone, Default)]
pub enum Origin {
    #[default]
    Nothing,
    /// A sent folder.
    Context(String),
    /// One with rules for what to leave out.
    Screened(String, DockerIgnore),
    Stage(Box<Stage>),
}

#[derive(Clone, Default)]
pub struct CopyStep {
    pub from: Origin,
    /// Paths, with wildcards. Of a folder, only what is in it is copied.
    pub sources: Vec<String>,
    /// Names and contents.
    pub documents: Vec<(String, String)>,
    pub urls: Vec<String>,
    /// That of the one URL.
    pub checksum: Option<String>,
    pub destination: String,
    /// The default is root for a context's files, and otherwise each file's own.
    pub owner: Option<String>,
    pub mode: Option<String>,
    pub exclude: Vec<String>,
    /// Keep the folders above each source, from the top or from a `/./` in it.
    pub keeps_parents: bool,
    /// Copy a source that is a link as it is, and not what it leads to.
    pub keeps_link: bool,
    /// Unpack the sources that are tars.
    pub unpacks_sources: bool,
    pub unpacks_urls: bool,
}

/// An origin's files, and the snapshot that holds them.
pub struct Opened {
    pub source: Source,
    pub snapshot: Option<Snapshot>,
    /// Tells its image from others.
    pub image_id: String,
}

impl Origin {
    pub(super) fn open(&self, job: &Job) -> Result<Opened> {
        let (id, ignore) = match self {
            Self::Nothing => {
                return Err(Error::new(ErrorCode::NotFound, "the build has no context"));
            }
            Self::Stage(stage) => {
                let hides_image = stage.image_name == SCRATCH;
                let source = Source { hides_image, ..Source::whole(stage.view(), "/") };
                let (snapshot, image_id) = (stage.snapshot.clone(), stage.image_id.clone());
                return Ok(Opened { source, snapshot, image_id });
            }
            Self::Context(id) => (id, DockerIgnore::default()),
            Self::Screened(id, ignore) => (id, ignore.clone()),
        };
        let Job { services, viewer, .. } = job;
        let snapshot = find_sent(services, viewer, id).during("the context")?;
        let view =
            services.history.image(&services.jail, &services.host_image()?)?.under(&snapshot);
        let source = Source { ignore, ..Source::whole(view, WORKSPACE) };
        Ok(Opened { source, snapshot: Some(snapshot), image_id: String::new() })
    }

    /// The owner of its files in a copy that names none.
    pub(super) fn default_owner(&self) -> Option<&'static str> {
        (!matches!(self, Self::Stage(_))).then_some("0:0")
    }
}

/// All that a step copies.
#[derive(Default)]
struct Inputs {
    /// Each with the number of names in its path that `--parents` drops.
    picked: Vec<(Picked, usize)>,
    documents: Vec<Loose>,
    downloads: Vec<Loose>,
    snapshot: Option<Snapshot>,
    digests: Vec<String>,
}

impl Builder {
    pub async fn copy(&mut self, stage: &mut Stage, step: CopyStep) -> Result<()> {
        let mode = step.mode.as_deref().map(ModeChange::parse).transpose()?.unwrap_or_default();
        let asked = step.clone();
        let mut inputs = self.work(move |job| gather(&job, &asked)).await?;
        // A checksum says what a URL holds, so a cached step needs no download.
        for url in step.urls.iter().filter(|_| step.checksum.is_none()) {
            let loose = self.download(stage, url, None).await?;
            inputs.digests.push(loose.digest.clone());
            inputs.downloads.push(loose);
        }
        let CopyStep { destination, owner, keeps_parents, .. } = &step;
        let path = stage.absolute(destination);
        let is_folder = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        let key = stage.key_for((
            ("copy", &inputs.digests, &step.sources, &step.urls, &step.checksum),
            (&path, is_folder, owner, step.from.default_owner(), &step.mode),
            (keeps_parents, step.unpacks_sources, step.unpacks_urls),
        ));
        if self.reuse(stage, &key).await? {
            return Ok(());
        }
        for url in step.urls.iter().filter(|_| step.checksum.is_some()) {
            inputs.downloads.push(self.download(stage, url, step.checksum.as_deref()).await?);
        }
        let (sources, cancel) = (Vec::from_iter(inputs.snapshot.clone()), self.cancel.clone());
        self.edit(stage, key, sources, move |stage, editor| {
            let owner = stage.owner(step.owner.as_deref())?;
            let to = Destination { path, is_folder, owner, mode };
            let default_owner = stage.owner(step.from.default_owner())?;
            put(editor, &step, &inputs, (to, default_owner), &|| cancel.is_cancelled())
        })
        .await
    }
}

fn gather(job: &Job, step: &CopyStep) -> Result<Inputs> {
    let mut inputs = Inputs::default();
    if !step.sources.is_empty() {
        let Opened { source, snapshot, image_id } = step.from.open(job)?;
        let source = Source { keeps_link: step.keeps_link, ..source };
        let exclude = DockerIgnore::new(&step.exclude.join("\n"))?;
        for pattern in &step.sources {
            let above = pattern.split_once("/./").map_or("", |(above, _)| above);
            let dropped = above.split('/').filter(|name| !matches!(*name, "" | ".")).count();
            let all = source.pick(pattern, step.keeps_parents, &exclude, job.stop)?;
            inputs.picked.extend(all.into_iter().map(|picked| (picked, dropped)));
        }
        inputs.digests = inputs.picked.iter().map(|(picked, _)| picked.digest()).collect();
        inputs.digests.push(image_id);
        inputs.snapshot = snapshot;
    }
    for (name, content) in &step.documents {
        let loose = Loose::new(job, name, 0o644, &mut content.as_bytes())?;
        inputs.digests.extend([name.clone(), loose.digest.clone()]);
        inputs.documents.push(loose);
    }
    Ok(inputs)
}

fn put(
    editor: &mut Editor,
    step: &CopyStep,
    Inputs { picked, documents, downloads, .. }: &Inputs,
    (to, default_owner): (Destination, Option<(u32, u32)>),
    stop: Stop,
) -> Result<()> {
    let mut plain_files = 0;
    let mut count_file = |editor: &Editor| {
        plain_files += 1;
        if plain_files == 1 || editor.is_folder(&to)? {
            return Ok(());
        }
        Err(Error::invalid("with several files, the destination must be a folder; end it with /"))
    };
    for (picked, dropped) in picked {
        let mut own = Destination { owner: to.owner.or(default_owner), ..to.clone() };
        let mut file = picked.open()?.filter(|_| step.unpacks_sources);
        if let Some(file) = &mut file
            && is_tar(file, stop)?
        {
            file.rewind()?;
            editor.unpack(file, &to).during(format_args!("cannot unpack {}", picked.path))?;
            continue;
        } else if step.keeps_parents {
            let mut names: Vec<_> = picked.path.names().skip(*dropped).collect();
            names.truncate(names.len().saturating_sub(usize::from(!picked.is_folder())));
            (own.path, own.is_folder) = (own.path.join(names.join(&b'/')), true);
        } else if !picked.is_folder() {
            count_file(editor)?;
        }
        editor.copy(picked, &own)?;
    }
    let loose = documents.iter().map(|it| (it, false));
    for (loose, unpacks) in loose.chain(downloads.iter().map(|it| (it, step.unpacks_urls))) {
        if unpacks && is_tar(&mut loose.open()?, stop)? {
            editor.unpack(&mut loose.open()?, &to).during(&loose.name)?;
        } else {
            count_file(editor)?;
            editor.add_file(&loose.name, loose.open()?, loose.mode, &to)?;
        }
    }
    Ok(())
}
