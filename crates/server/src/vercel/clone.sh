# Clones a repository. All that it needs comes on standard input, and so is in no log.
set -eu
for name in url folder revision depth SOURCE_USERNAME SOURCE_PASSWORD; do IFS= read -r "$name"; done
command -v git >/dev/null || { echo "the image has no git" >&2; exit 1; }
export SOURCE_USERNAME SOURCE_PASSWORD GIT_TERMINAL_PROMPT=0
answer='!f() { printf "username=%s\npassword=%s\n" "$SOURCE_USERNAME" "$SOURCE_PASSWORD"; }; f'

# The empty helper sets aside any of the image's that would store the password.
remote() {
    if [ -n "$SOURCE_USERNAME$SOURCE_PASSWORD" ]; then set -- -c "credential.helper=$answer" "$@"; fi
    git -c credential.helper= "$@"
}

set -- --quiet ${depth:+"--depth=$depth"}
if [ -z "$revision" ]; then
    remote clone "$@" -- "$url" "$folder"
elif remote ls-remote --exit-code -- "$url" "refs/heads/$revision" "refs/tags/$revision" >/dev/null 2>&1; then
    remote clone "$@" "--branch=$revision" -- "$url" "$folder"
else
    remote clone "$@" --no-checkout -- "$url" "$folder"
    cd "./$folder"
    if ! git rev-parse --quiet --verify "$revision^{commit}" >/dev/null; then
        remote fetch "$@" -- origin "$revision"
        revision=FETCH_HEAD
    fi
    git checkout --quiet --detach "$revision"
fi
