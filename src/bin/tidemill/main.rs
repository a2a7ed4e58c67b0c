//! The `tidemill` command.

mod flags;
mod gridded;

use std::process::ExitCode;

use clap::Parser;

/// Computes on data larger than memory, inside the memory it is given.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Runtime")]
    flags: flags::Flags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Shows the dimensions, coordinates and variables of a dataset
    Info(gridded::Input),
    /// Reduces a variable along some dimensions, or by groups
    Reduce(gridded::Reduce),
    /// Writes a dataset in another format or in other chunks
    Convert(gridded::Convert),
}

fn main() -> ExitCode {
    let Arguments { command, flags } = Arguments::parse();
    flags.run(|_| match command {
        Command::Info(input) => input.info(),
        Command::Reduce(reduce) => reduce.run(),
        Command::Convert(convert) => convert.run(),
    })
}
