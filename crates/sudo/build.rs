//! Compiles `src/program`. Cargo cannot yet make one crate's program a part of another.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/program");
    let variable = |name| env::var(name).expect("cargo sets it for build scripts");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["src/program/main.rs", "--crate-name=sudo", "--edition=2024", "-Dwarnings"]);
    rustc.args(["--target", &variable("TARGET"), "--out-dir", &variable("OUT_DIR")]);
    rustc.args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Coverflow-checks", "-Cstrip=symbols"]);
    rustc.arg("-Crelocation-model=static");
    rustc.arg("-Clink-args=-static -nostdlib -nostartfiles");
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    assert!(rustc.status().expect("rustc runs").success(), "sudo did not compile");
}
