//! Makes API calls on one inode take turns, which is what makes `if_version` exact among them.

use parking_lot::{Condvar, Mutex};
use rustix::fs::Stat;

type Inode = (u64, u64);

static LOCKED: Mutex<Vec<Inode>> = Mutex::new(Vec::new());
static RELEASED: Condvar = Condvar::new();

pub struct InodeLock(Vec<Inode>);

impl InodeLock {
    /// Takes all the locks in one step, so that two callers cannot each hold one and wait.
    pub fn on<'a>(stats: impl IntoIterator<Item = &'a Stat>) -> Self {
        let inodes: Vec<_> = stats.into_iter().map(|stat| (stat.st_dev, stat.st_ino)).collect();
        let mut locked = LOCKED.lock();
        RELEASED.wait_while(&mut locked, |locked| inodes.iter().any(|one| locked.contains(one)));
        locked.extend(&inodes);
        Self(inodes)
    }
}

impl Drop for InodeLock {
    fn drop(&mut self) {
        LOCKED.lock().retain(|inode| !self.0.contains(inode));
        RELEASED.notify_all();
    }
}
