//! The way from the top of a tree down to one folder in it.
//!
//! Only the deepest few folders stay open. One that was closed is reopened through `..` and must
//! be the same folder as before, so a rename cannot lead the walk into a folder it never entered.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::{Identity, open_folder};

const MAX_OPEN: usize = 24;

/// A stack of folders, each with the walker's own `State`, such as the names still to visit.
pub struct Descent<'top, State> {
    top: BorrowedFd<'top>,
    top_state: State,
    /// For each folder below the top: its state, and where its name starts in `path`.
    levels: Vec<(State, usize)>,
    /// The shallower levels.
    parked: Vec<Parked>,
    /// The deeper levels. Empty only at the top.
    open: VecDeque<(OwnedFd, Way)>,
    path: Vec<u8>,
}

/// How a folder was entered.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Child,
    Link,
}

enum Parked {
    Closed(Identity, Way),
    /// The next level was entered through a link, so its `..` does not lead here.
    Kept(OwnedFd, Way),
}

/// The folder that [`Descent::leave`] came out of.
pub struct Left<State> {
    pub name: Vec<u8>,
    pub folder: OwnedFd,
    pub state: State,
}

impl<'top, State> Descent<'top, State> {
    pub fn new(top: BorrowedFd<'top>, state: State) -> Self {
        let (levels, parked, open, path) = Default::default();
        Self { top, top_state: state, levels, parked, open, path }
    }

    /// The present folder.
    pub fn folder(&self) -> BorrowedFd<'_> {
        self.open.back().map_or(self.top, |(folder, _)| folder.as_fd())
    }

    /// The state of the present folder.
    pub fn state(&mut self) -> &mut State {
        self.levels.last_mut().map_or(&mut self.top_state, |(state, _)| state)
    }

    /// How many folders were entered and not yet left.
    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    /// The names that lead from the top to here, joined by slashes. Empty at the top.
    pub fn path(&self) -> &[u8] {
        &self.path
    }

    /// The path from the top to `name` in the present folder.
    pub fn path_of(&self, name: &[u8]) -> Vec<u8> {
        let slash: &[u8] = if self.path.is_empty() { b"" } else { b"/" };
        [&self.path, slash, name].concat()
    }

    /// Goes down into `folder`, which the caller opened as `name` in the present folder.
    pub fn enter(&mut self, name: &[u8], folder: OwnedFd, state: State) -> io::Result<()> {
        self.push(name, folder, Way::Child, state)
    }

    /// Like [`Self::enter`], where `name` is a link that the caller followed. Each such level
    /// holds one more descriptor, so the caller bounds their number.
    pub fn enter_link(&mut self, name: &[u8], folder: OwnedFd, state: State) -> io::Result<()> {
        self.push(name, folder, Way::Link, state)
    }

    fn push(&mut self, name: &[u8], folder: OwnedFd, way: Way, state: State) -> io::Result<()> {
        if self.open.len() == MAX_OPEN {
            let (oldest, oldest_way) = &self.open[0];
            self.parked.push(match self.open[1].1 {
                Way::Child => Parked::Closed(Identity::of(oldest.as_fd())?, *oldest_way),
                Way::Link => Parked::Kept(oldest.try_clone()?, *oldest_way),
            });
            self.open.pop_front();
        }
        if !self.levels.is_empty() {
            self.path.push(b'/');
        }
        self.levels.push((state, self.path.len()));
        self.path.extend_from_slice(name);
        self.open.push_back((folder, way));
        Ok(())
    }

    /// Goes up one folder; `None` at the top.
    ///
    /// Fails with `ResourceBusy`, and stays where it is, if a rename has cut the way back.
    pub fn leave(&mut self) -> io::Result<Option<Left<State>>> {
        if let (1, Some(parked)) = (self.open.len(), self.parked.last()) {
            let parent = match parked {
                Parked::Closed(identity, way) => (open_parent(self.folder(), *identity)?, *way),
                Parked::Kept(folder, way) => (folder.try_clone()?, *way),
            };
            self.parked.pop();
            self.open.push_front(parent);
        }
        Ok(self.levels.pop().zip(self.open.pop_back()).map(|((state, start), (folder, _))| {
            let name = self.path.split_off(start);
            self.path.pop();
            Left { name, folder, state }
        }))
    }
}

fn open_parent(folder: BorrowedFd, expected: Identity) -> io::Result<OwnedFd> {
    let parent = open_folder(folder, b"..")?;
    if Identity::of(parent.as_fd())? != expected {
        let message = "a folder was moved while it was being walked";
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
    }
    Ok(parent)
}
