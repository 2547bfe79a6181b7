//! Writes a file into a new sandbox, runs a command on it, and reads the result back.
//!
//! With no `SANDBANK_URL`, this needs the `sandbank` program on the `PATH`.

use sandbank_client::api::{CreateSandbox, ReadFile, Result, StartCommand, WriteFile};
use sandbank_client::{Client, Control, Output, Sandbox, Stdin};

fn main() -> Result<()> {
    let control = Control::default();
    let sandbox = Client::from_env()?.create(&CreateSandbox::default(), &control)?;
    let counted = count_words(&sandbox, "the quick brown fox", &control);
    sandbox.delete(&control)?;
    println!("{} words", counted?);
    Ok(())
}

fn count_words(sandbox: &Sandbox, text: &str, control: &Control) -> Result<String> {
    sandbox.write(&WriteFile::new("text"), text.as_bytes(), control)?;

    let mut command = StartCommand::default();
    command.script = Some("wc -w < text > count".into());
    let mut show_errors = |output| {
        if let Output::Stderr(bytes) = output {
            eprint!("{}", String::from_utf8_lossy(&bytes));
        }
        Ok(())
    };
    let exit = sandbox.run(&command, Stdin::None, &mut show_errors, control)?;
    println!("wc exited with {}", exit.code);

    let count = sandbox.read(&ReadFile::new("count"), control)?;
    Ok(String::from_utf8_lossy(&count).trim().to_owned())
}
