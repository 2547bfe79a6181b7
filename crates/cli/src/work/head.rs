//! Keeps the sandbox's git on the commit that the user is on.
//!
//! The merge knows no commit's parents, so it leaves a repository alone once both sides have added
//! to it. Git itself can tell when the sandbox has nothing of its own left.

use std::path::Path;

use sandbank_api::{RawPath, Result, StartCommand};
use sandbank_client::{Sandbox, Stdin};
use sandbank_manifest::ask_git;

use crate::signals;

/// Takes the checkout's root, the user's last head and their new one. It changes no working file,
/// and succeeds if the sandbox ends up on the new head.
const FOLLOW: &str = r#"
cd "$1"; old=$2 old_name=$3 new=$4 name=$5
at=$(git rev-parse --symbolic-full-name HEAD)
[ "$at $(git rev-parse HEAD)" != "$name $new" ] || exit 0
[ "$at" = "$old_name" ] || [ "$at" = "$name" ]
[ -z "$(git rev-parse -q --verify MERGE_HEAD)" ]
tree=$(git rev-parse "$new^{tree}")
for tip in HEAD "$name"; do
    own=$(git rev-list -1 --ignore-missing "$tip" --not "$old" "$new")
    [ -n "$own" ] || continue
    # Its own commits must have been applied, and the user's must hold all that they changed.
    unapplied=$(git rev-list -1 "$tip" --not --glob=refs/sandbank/host/heads/sandbank)
    [ -z "$unapplied" ]
    [ "$(git merge-tree --write-tree "$tip" "$new")" = "$tree" ]
done
if [ "$name" = HEAD ]; then git update-ref --no-deref HEAD HEAD; else git symbolic-ref HEAD "$name"; fi
git reset -q "$new" --
"#;

/// The commit and the ref that the checkout is on, with a space between them.
pub fn of(root: &Path) -> Option<String> {
    root.join(".git").symlink_metadata().ok()?;
    let answer = ask_git(root, ["rev-parse", "HEAD", "--symbolic-full-name", "HEAD"]);
    let answer = String::from_utf8_lossy(&answer);
    answer.trim().split_once('\n').map(|(commit, name)| format!("{commit} {name}"))
}

/// Says whether the sandbox is now on `new`. Both heads are from [`of`].
pub fn follow(sandbox: &Sandbox, root: &Path, [old, new]: [&str; 2]) -> Result<bool> {
    let mut request = StartCommand::default();
    request.argv = ["sh", "-ec", FOLLOW, "sh"].map(RawPath::from).into();
    request.argv.push(root.into());
    request.argv.extend(old.split(' ').chain(new.split(' ')).map(RawPath::from));
    request.timeout = Some(60.0);
    // An image with no shell or git can still be entered.
    let ended = sandbox.run(&request, Stdin::None, &mut |_| Ok(()), &signals::control());
    signals::check().map(|()| ended.is_ok_and(|exit| exit.code == 0))
}
