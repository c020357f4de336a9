//! `apilb man` and `apilb completions`: the files that a package installs beside the binary.

use std::io;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use super::{Cli, Exit, output};

const CLOSING_SECTIONS: &str = r".SH EXIT STATUS
0 is success, 1 a failed check or run, and 2 bad usage or bad configuration.
Under systemd, run exits 3 after SIGQUIT, so that the unit does not restart it.
.SH SEE ALSO
The manual, in \fI/usr/share/doc/apilb\fR or in the \fIdocs\fR folder of the source.
";

#[derive(clap::Args)]
pub(crate) struct CompletionsArgs {
    /// The shell that will read the script
    #[arg(value_enum)]
    shell: Shell,
}

pub(crate) fn completions(args: CompletionsArgs) -> Exit {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "apilb", &mut script);
    output(String::from_utf8_lossy(&script));
    Exit::Success
}

/// Prints one page that has every command.
pub(crate) fn man() -> Exit {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let whole = Man::new(cli.clone()).title("APILB");
    let mut page = roff(|out| whole.render_title(out));
    page += &format!(".SH NAME\n{}", body(|out| whole.render_name_section(out)));
    page += &format!(".SH SYNOPSIS\n{}.SH COMMANDS\n", body(|out| whole.render_synopsis_section(out)));
    for command in cli.get_subcommands().filter(|command| !command.is_hide_set()) {
        let part = Man::new(command.clone());
        page += &format!(".SS {}\n{}", command.get_name(), body(|out| part.render_synopsis_section(out)));
        page += &format!(".PP\n{}", body(|out| part.render_description_section(out)));
        page += &body(|out| part.render_options_section(out));
    }
    output(page + CLOSING_SECTIONS);
    Exit::Success
}

fn roff(render: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut text = Vec::new();
    render(&mut text).expect("writing to memory cannot fail");
    String::from_utf8_lossy(&text).into_owned()
}

/// A section without its heading, and without the preamble that comes before that.
fn body(render: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    roff(render).split_inclusive('\n').skip_while(|line| !line.starts_with(".SH")).skip(1).collect()
}
