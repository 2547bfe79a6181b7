//! The steps that turn one view into another.

use std::collections::{HashMap, HashSet};

use sandbank_api::{Error, ErrorCode, RawPath, Result};

use crate::{Body, Diff, Difference, FileData, Node, Scope, Standing, Stop, View};

pub struct Plan {
    /// `/` first, and each folder before its content.
    pub steps: Vec<Step>,
    pub changed: u64,
}

pub struct Step {
    pub depth: usize,
    pub name: Vec<u8>,
    pub action: Action,
}

pub enum Action {
    /// The folder stays, and steps follow for its content. With a node, it takes its attributes.
    Enter(Option<Node>),
    /// This takes the place of whatever is there. For a folder, steps follow for its content.
    Put(Node, Option<SharedInode>),
    Remove,
}

/// Steps with the same one are hard links.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SharedInode {
    Stored(usize),
    Image(u64),
}

/// A folder that must go, whose content is still being looked through.
struct Doomed {
    step: usize,
    path: RawPath,
}

impl Plan {
    pub fn new(old: &View, new: &View, scope: &mut Scope, stop: Stop) -> Result<Self> {
        let (old_links, new_links) = (old.links()?, new.links()?);
        // A file is made afresh if its set of names has changed, even where its bytes have not.
        let [before, after] =
            [&old_links, &new_links].map(|links| links.iter().collect::<HashSet<_>>());
        scope.forced =
            before.symmetric_difference(&after).flat_map(|group| group.iter().cloned()).collect();
        let group_of: HashMap<_, _> = (new_links.iter().enumerate())
            .flat_map(|(index, group)| {
                group.iter().map(move |path| (path, SharedInode::Stored(index)))
            })
            .collect();

        let mut plan = Self { steps: Vec::new(), changed: 0 };
        let mut doomed: Vec<Doomed> = Vec::new();
        let mut diff = Diff::new(old, new, scope, stop);
        while let Some(Difference { path, depth, standing, old, new }) = diff.next().transpose()? {
            plan.settle(&mut doomed, depth);
            let [was_folder, is_folder] =
                [&old, &new].map(|node| node.as_ref().and_then(Node::folder).is_some());
            let action = match (standing, new) {
                (Standing::HalfExcluded, _) if was_folder => return Err(cannot_clear(&path)),
                (Standing::Excluded | Standing::HalfExcluded, _) => {
                    if old.is_some() {
                        plan.spare(&mut doomed)?;
                    }
                    continue;
                }
                (Standing::OnTheWay, _) if was_folder => Action::Enter(None),
                (Standing::OnTheWay, _) if !is_folder => continue,
                (Standing::OnTheWay, _) if old.is_some() => {
                    let message = format!("{path} is no longer a folder; restore that path too");
                    return Err(Error::new(ErrorCode::NotADirectory, message));
                }
                (_, new) if was_folder && is_folder => Action::Enter(new),
                (_, Some(new)) => {
                    let shared = match &new.body {
                        Body::File(FileData::Image { shared_inode, .. }) => {
                            shared_inode.map(SharedInode::Image)
                        }
                        Body::Folder(_) => None,
                        _ => group_of.get(&path).copied(),
                    };
                    Action::Put(new, shared)
                }
                (_, None) => Action::Remove,
            };
            plan.changed += u64::from(standing == Standing::Changed);
            let name = path.names().next_back().unwrap_or_default().to_vec();
            let goes = was_folder && !matches!(action, Action::Enter(_));
            plan.steps.push(Step { depth, name, action });
            if goes {
                let holds_mount = scope.exclusions.has_mount_within(&path);
                doomed.push(Doomed { step: plan.steps.len() - 1, path });
                if holds_mount {
                    plan.spare(&mut doomed)?;
                }
            }
        }
        plan.settle(&mut doomed, 0);
        Ok(plan)
    }

    /// A folder that was looked through and held nothing to spare goes in one step.
    fn settle(&mut self, doomed: &mut Vec<Doomed>, depth: usize) {
        while let Some(folder) = doomed.pop_if(|folder| self.steps[folder.step].depth >= depth) {
            self.steps.truncate(folder.step + 1);
        }
    }

    /// Keeps the folders around something that must be left alone.
    fn spare(&mut self, doomed: &mut Vec<Doomed>) -> Result<()> {
        doomed.drain(..).try_for_each(|Doomed { step, path }| {
            let action = &mut self.steps[step].action;
            if !matches!(action, Action::Remove) {
                return Err(cannot_clear(&path));
            }
            (*action, self.changed) = (Action::Enter(None), self.changed - 1);
            Ok(())
        })
    }
}

fn cannot_clear(folder: &RawPath) -> Error {
    let message = format!("{folder} must become a file, but holds a mount or excluded files");
    Error::new(ErrorCode::NotEmpty, message)
}
