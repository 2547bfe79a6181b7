//! A server with one sandbox, for one test.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use sandbank_client::api::*;
use sandbank_client::{Client, ClientOptions, Control, Output, Sandbox, Stdin};
use tempfile::TempDir;

use crate::proxy::Proxy;

const KEY: &str = "a-key-for-these-tests-only";
/// Enough to go in chunks.
pub const LARGE: usize = 12_000_000;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        self.0.wait().unwrap();
    }
}

pub struct Bench {
    pub sandbox: Sandbox,
    pub address: String,
    _server: Server,
    folder: TempDir,
}

pub fn client(url: String, key: &str) -> Client {
    let mut options = ClientOptions::default();
    (options.url, options.api_key) = (Some(url), Some(key.into()));
    Client::new(options).unwrap()
}

impl Bench {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_sandbank"));
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--data-dir"])
            .arg(folder.path().join("data"));
        command.env("SANDBANK_API_KEY", KEY).stdout(Stdio::piped());
        let log = folder.path().join("log");
        let mut server =
            Server(command.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap());
        let mut line = String::new();
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let Some(address) = line.trim().strip_prefix("listening on http://") else {
            panic!("the server did not start: {}", std::fs::read_to_string(log).unwrap());
        };
        let sandbox =
            client(format!("http://{address}"), KEY).create(&small_sandbox(), &plain()).unwrap();
        std::fs::create_dir(folder.path().join("local")).unwrap();
        Self { sandbox, address: address.into(), _server: server, folder }
    }

    /// The same sandbox, reached through a proxy.
    pub fn proxied(&self) -> (Proxy, Sandbox) {
        let proxy = Proxy::new(&self.address);
        let sandbox = client(format!("http://{}", proxy.address), KEY).sandbox(self.sandbox.id());
        (proxy, sandbox)
    }

    /// A path in a local folder that starts empty.
    pub fn local(&self, name: &str) -> PathBuf {
        self.folder.path().join("local").join(name)
    }

    pub fn local_names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.local("")).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    pub fn write(&self, path: &str, data: &[u8]) -> FileInfo {
        self.sandbox.write(&WriteFile::new(path), data, &plain()).unwrap()
    }

    pub fn read(&self, path: &str) -> Vec<u8> {
        self.sandbox.read(&ReadFile::new(path), &plain()).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.sandbox.list(&ListFolder::new("."), &plain()).unwrap();
        entries.iter().map(|entry| entry.name.to_string()).collect()
    }

    /// The output of a script that must succeed.
    pub fn shell(&self, text: &str) -> String {
        let (exit, output) = run(&self.sandbox, text, Stdin::None).unwrap();
        assert_eq!(exit.code, 0, "{text}");
        String::from_utf8(output).unwrap()
    }
}

pub fn small_sandbox() -> CreateSandbox {
    let mut request = CreateSandbox::default();
    request.limits.disk = Some(256 << 20);
    request
}

pub fn plain() -> Control {
    Control::default()
}

pub fn on_progress(callback: impl Fn(u64) -> Result<()> + Send + Sync + 'static) -> Control {
    let mut control = plain();
    control.progress = Some(Arc::new(move |done, _| callback(done)));
    control
}

pub fn script(text: &str) -> StartCommand {
    let mut request = StartCommand::default();
    request.script = Some(text.into());
    request
}

/// How the script ended, and its standard output.
pub fn run(sandbox: &Sandbox, text: &str, stdin: Stdin) -> Result<(Exit, Vec<u8>)> {
    let mut stdout = Vec::new();
    let mut sink = |output| {
        if let Output::Stdout(bytes) = output {
            stdout.extend(bytes);
        }
        Ok(())
    };
    Ok((sandbox.run(&script(text), stdin, &mut sink, &plain())?, stdout))
}

/// Bytes in which any shift or repeat shows.
pub fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length + 4);
    for word in 0..length.div_ceil(4) as u32 {
        bytes.extend_from_slice(&word.wrapping_mul(2_654_435_761).to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

#[track_caller]
pub fn code<T>(result: Result<T>) -> ErrorCode {
    result.map(drop).unwrap_err().code
}
