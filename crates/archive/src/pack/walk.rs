//! Goes through a folder a little ahead of the packer, since opening files costs as much as
//! reading them.

use std::os::fd::BorrowedFd;
use std::sync::mpsc::sync_channel;
use std::{thread, vec};

use sandbank_api::{Context, Result};
use sandbank_folder::{Descent, STAGING_PREFIX};

use super::failed;
use super::inspect::{Inspected, inspect};
use super::screen::Screen;
use crate::exclude::Exclude;

/// With the batch at each end of the queue, this makes at most 64 open files.
const BATCH: usize = 16;
const QUEUED_BATCHES: usize = 2;

/// A path, and what is there.
pub type Found = (Vec<u8>, Inspected);

pub struct Walk<'a> {
    descent: Descent<'a, vec::IntoIter<Vec<u8>>>,
    exclude: &'a Exclude,
    screen: Option<&'a dyn Screen>,
}

impl<'a> Walk<'a> {
    pub fn new(
        top: BorrowedFd<'a>,
        names: Vec<Vec<u8>>,
        exclude: &'a Exclude,
        screen: Option<&'a dyn Screen>,
    ) -> Self {
        Self { descent: Descent::new(top, names.into_iter()), exclude, screen }
    }

    /// Calls `take` on this thread, in order. The other thread inherits this one's credentials.
    pub fn run(mut self, mut take: impl FnMut(Found) -> Result<()>) -> Result<()> {
        let outcome = thread::scope(|scope| {
            let (walk, (queue, batches)) = (&mut self, sync_channel(QUEUED_BATCHES));
            let ahead = move || {
                while let Some(batch) = walk.next_batch().transpose() {
                    let has_failed = batch.is_err();
                    if queue.send(batch).is_err() || has_failed {
                        break;
                    }
                }
            };
            thread::Builder::new().name("walk".into()).spawn_scoped(scope, ahead).ok()?;
            Some(
                batches
                    .into_iter()
                    .try_for_each(|batch| batch?.into_iter().try_for_each(&mut take)),
            )
        });
        // At the limit of threads, this one does both.
        outcome.unwrap_or_else(|| {
            std::iter::from_fn(|| self.step().transpose()).try_for_each(|found| take(found?))
        })
    }

    fn next_batch(&mut self) -> Result<Option<Vec<Found>>> {
        let steps = std::iter::from_fn(|| self.step().transpose());
        let batch: Vec<_> = steps.take(BATCH).collect::<Result<_>>()?;
        Ok(Some(batch).filter(|batch| !batch.is_empty()))
    }

    fn step(&mut self) -> Result<Option<Found>> {
        let Self { descent, exclude, screen } = self;
        loop {
            let Some(name) = descent.state().next() else {
                match descent.leave().typed().map_err(failed(descent.path()))? {
                    Some(_) => continue,
                    None => return Ok(None),
                }
            };
            if name.starts_with(STAGING_PREFIX.as_bytes()) {
                continue;
            }
            let path = descent.path_of(&name);
            if screen.is_some_and(|screen| !screen.wants(&path)) {
                continue;
            }
            let is_excluded = |is_folder| exclude.matches(&path, is_folder);
            let mut found = inspect(descent.folder(), &name, is_excluded).map_err(failed(&path))?;
            if let Some((folder, names)) = found.as_mut().ok().and_then(|item| item.inside.take()) {
                descent.enter(&name, folder, names.into_iter())?;
            }
            return Ok(Some((path, found)));
        }
    }
}
