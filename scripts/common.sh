# Set-up that the scripts share. Source it from the top of the checkout.

# Installs those of the named Debian packages that are missing.
install_packages() {
    if ! command -v dpkg-query >/dev/null; then
        echo "No apt here. Going on as if this system's versions of these are installed: $*" >&2
        return
    fi
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed" ]] ||
            missing+=("$package")
    done
    if ((${#missing[@]})); then
        apt-get update -q
        DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
    fi
}

# Unpacks Debian's image registry. To install the package would start a server on every address.
install_registry() {
    local folder=$CARGO_TARGET_DIR/tools/registry
    PATH=$PATH:$folder/usr/bin
    command -v docker-registry >/dev/null && return
    mkdir -p "$folder"
    apt-get update -q
    (cd "$folder" && apt-get download docker-registry && dpkg-deb -x docker-registry_*.deb .)
}

# Unpacks QEMU, with the libraries that this system lacks. To install the package could remove a
# newer qemu-utils.
install_qemu() {
    local folder=$CARGO_TARGET_DIR/tools/emulator/qemu package
    [[ -d $folder ]] && return
    mkdir -p "$folder.new/partial"
    apt-get update -q
    apt-get install -qy --download-only --reinstall --no-install-recommends \
        -o Dir::Cache::archives="$folder.new" qemu-system-{x86,common,data} seabios qemu-utils-
    for package in "$folder.new"/*.deb; do dpkg-deb -x "$package" "$folder.new"; done
    mv "$folder.new" "$folder"
}

# Makes a virtual environment with the pinned test tools, or brings it up to date.
make_venv() {
    [[ -x $1/bin/pip ]] || python3 -m venv "$1"
    if ! cmp -s tests/requirements.txt "$1/requirements.txt"; then
        "$1/bin/pip" install -q --no-compile -r tests/requirements.txt
        cp tests/requirements.txt "$1/requirements.txt"
    fi
}

# Installs packages of conda-forge's into the named folder, with micromamba or else without.
conda_install() {
    if command -v micromamba >/dev/null; then
        micromamba create -qy --override-channels -c conda-forge -p "$@"
    else
        .venv/bin/pip install -q py-rattler==0.30.0 && .venv/bin/python scripts/conda_install.py "$@"
    fi
}

# Installs MinIO, the S3 server that the tests of buckets start, unless it is there.
install_minio() {
    local tools=$CARGO_TARGET_DIR/tools
    [[ -x $tools/bin/minio ]] || conda_install "$tools" minio-server
}

# Installs actionlint, which checks the workflows for GitHub.
install_actionlint() {
    local folder=$CARGO_TARGET_DIR/tools/actionlint
    [[ -x $folder/bin/actionlint ]] || conda_install "$folder" actionlint
}

# Installs the API server, etcd and Helm, which the tests of a cluster start.
install_kubernetes() {
    local folder=$CARGO_TARGET_DIR/tools/kube
    [[ -x $folder/bin/kube-apiserver ]] ||
        conda_install "$folder" kubernetes-server etcd kubernetes-helm
}

# Installs a package into the named folder.
npm_install() {
    command -v npm >/dev/null || install_packages nodejs npm || return
    mkdir -p "$1"
    npm install --prefix "$1" --loglevel=error --no-audit --no-fund --no-update-notifier \
        --ignore-scripts "$2"
}

# Installs Azurite, the Azure server that the tests of buckets start, unless it is there.
install_azurite() {
    # Later releases need a newer Node.js than Debian has.
    local folder=$CARGO_TARGET_DIR/tools/azurite version=3.35.0
    [[ -e $folder/installed-$version ]] && return
    npm_install "$folder" "azurite@$version" && touch "$folder/installed-$version"
}

# Installs the releases of E2B's SDKs that cannot live in the tests' own environment.
install_e2b_sdks() {
    local folder=$CARGO_TARGET_DIR/tools/e2b python=2.45.0 javascript=2.52.0
    [[ -e $folder/installed-$python-$javascript ]] && return
    mkdir -p "$folder"
    .venv/bin/pip install -q --no-compile --upgrade --target "$folder/python" "e2b==$python" &&
        npm_install "$folder" "e2b@$javascript" && touch "$folder/installed-$python-$javascript"
}

# Installs the Jupyter kernels that the tests put in a template, and E2B's code interpreter for Node.js.
install_kernels() {
    local folder=$CARGO_TARGET_DIR/tools/kernels javascript=2.8.0
    local packages=(ipykernel==7.4.0 matplotlib==3.11.2 pandas==3.1.2)
    packages+=(bash_kernel==0.10.0 deno==2.9.9 jjava==1.0a8)
    [[ $(cat "$folder/installed" 2>/dev/null) == "$javascript ${packages[*]}" ]] && return
    rm -rf "$folder/python"
    .venv/bin/pip --python /usr/bin/python3 install -q --no-compile --root-user-action=ignore \
        --target "$folder/python" "${packages[@]}" || return
    # Each test server stores a copy, so drop what no test runs, and compile what they all do.
    rm -rf "$folder"/python/{debugpy,jedi,pandas/tests,numpy/*/tests}
    PYTHONPATH=$folder/python MPLCONFIGDIR=$folder/cache /usr/bin/python3 -c \
        'import ipykernel.kernelapp, matplotlib.pyplot, pandas.io.formats.html' &&
        npm_install "$folder" "@e2b/code-interpreter@$javascript" &&
        echo "$javascript ${packages[*]}" >"$folder/installed"
}

# Installs OpenAI's client for Node.js, which the tests of secrets run in a sandbox.
install_openai_for_node() {
    # Later releases need a newer Node.js than Debian has.
    local folder=$CARGO_TARGET_DIR/tools/openai version=6.49.0
    [[ -e $folder/installed-$version ]] && return
    npm_install "$folder" "openai@$version" && touch "$folder/installed-$version"
}

# Installs Codex, the coding agent that a test of `sandbank work` runs.
install_codex() {
    local folder=$CARGO_TARGET_DIR/tools/codex version=0.177.4
    [[ -e $folder/installed-$version ]] && return
    npm_install "$folder" "@openai/codex@$version" && touch "$folder/installed-$version"
}

# Installs the TypeScript SDK's tools, and a Node.js for them where the system's is too old.
install_typescript() {
    node -e 'process.exit(+(parseInt(process.versions.node) < 20))' 2>/dev/null ||
        conda_install "$CARGO_TARGET_DIR/tools/node" nodejs=20
    hash -r
    cmp -s typescript/package-lock.json typescript/node_modules/.installed.json && return
    npm ci --prefix typescript --loglevel=error --no-audit --no-fund --no-update-notifier \
        --ignore-scripts && cp typescript/package-lock.json typescript/node_modules/.installed.json
}

# Installs LangChain's backend for E2B with its tests, whose pytest plugins must stay out of ours.
install_langchain() {
    local folder=$CARGO_TARGET_DIR/tools/langchain backend=0.0.6 tests=1.1.9
    [[ -e $folder/installed-$backend-$tests ]] && return
    .venv/bin/uv pip install -q --python .venv/bin/python --target "$folder" \
        -c tests/requirements.txt "langchain-e2b==$backend" "langchain-tests==$tests" &&
        touch "$folder/installed-$backend-$tests"
}

# Installs Harbor, which needs a newer Python than Debian has.
install_harbor() {
    local folder=$CARGO_TARGET_DIR/tools/harbor version=0.26.0
    [[ -e $folder/installed-$version ]] && return
    [[ -x $folder/bin/python ]] || conda_install "$folder" python=3.13 || return
    .venv/bin/uv pip install -q --python "$folder/bin/python" "harbor[e2b]==$version" e2b==2.68.0 &&
        touch "$folder/installed-$version"
}

# Installs all that the tests run, but for Sandbank itself.
install_test_tools() {
    local browser='chromium chromium-headless-shell'
    ! command -v chromium-browser >/dev/null || browser=
    install_packages attr build-essential busybox-static curl e2fsprogs fuse3 git iproute2 \
        libarchive-tools musl openssl procps python3 python3-pip python3-venv rsync sqlite3 \
        uidmap wget xfsprogs zstd $browser
    install_packages adduser firefox-esr fontconfig gnupg iputils-ping libcap2-bin netbase rpm
    install_packages bubblewrap default-jdk-headless redis-tools
    # Sandboxes see only the host's /usr.
    [[ -x /usr/bin/npm || -x /usr/local/bin/npm ]] || install_packages nodejs npm
    make_venv .venv
    install_minio
    install_kubernetes
    install_azurite
    install_openai_for_node
    install_codex
    install_typescript
    install_kernels
    install_langchain
    install_harbor
    install_registry
    [[ $(uname -m) != x86_64 ]] || scripts/emulator-image stable
}

PATH=$PATH:$HOME/.cargo/bin
if ! command -v cargo >/dev/null; then
    echo "Building Sandbank needs Rust. Get it at https://rustup.rs" >&2
    exit 1
fi
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
[[ $PATH == "$CARGO_TARGET_DIR/tools/node/bin:"* ]] || PATH=$CARGO_TARGET_DIR/tools/node/bin:$PATH
