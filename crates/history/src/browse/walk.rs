//! Goes through a tree in order, each folder before its content, with no recursion.

use std::vec;

use sandbank_api::RawPath;

type Named<T> = (Vec<u8>, T);

/// The caller says what each folder holds, and which folders are entered.
pub struct Walk<T> {
    /// Of the item that was yielded last.
    path: Vec<u8>,
    /// For each open folder: the length of its path, and what is left of it.
    levels: Vec<(usize, vec::IntoIter<Named<T>>)>,
}

impl<T> Walk<T> {
    pub fn new(top: Vec<Named<T>>) -> Self {
        Self { path: Vec::new(), levels: vec![(0, top.into_iter())] }
    }

    /// Makes `children` the content of the item that was yielded last.
    pub fn enter(&mut self, children: Vec<Named<T>>) {
        self.levels.push((self.path.len(), children.into_iter()));
    }

    /// 1 for an item of the top folder.
    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    /// The next item, with its path from the top folder.
    pub fn advance(&mut self) -> Option<(RawPath, T)> {
        loop {
            let (length, children) = self.levels.last_mut()?;
            let Some((name, item)) = children.next() else {
                self.levels.pop();
                continue;
            };
            let path = RawPath::from(&self.path[..*length]).join(name);
            path.as_bytes().clone_into(&mut self.path);
            return Some((path, item));
        }
    }
}
