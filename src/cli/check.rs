//! `apilb check`.

use super::Exit;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Exit {
    eprintln!("error: this command is not built yet");
    Exit::Usage
}
