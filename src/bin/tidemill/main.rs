//! The `tidemill` command.

mod flags;
mod gridded;
#[cfg(feature = "frame")]
mod tables;

use std::io::{ErrorKind, Write};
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
    /// Shows the dimensions, coordinates and variables of a dataset, or the columns of a table
    Info(Info),
    /// Reduces a variable along some dimensions, or by groups
    Reduce(gridded::Reduce),
    /// Writes a dataset or a table in another format
    Convert(Convert),
    /// Runs a query over CSV, JSON Lines, Parquet and Arrow files
    #[cfg(feature = "frame")]
    Sql(tables::Sql),
}

#[derive(clap::Args)]
struct Info {
    #[command(flatten)]
    input: gridded::Input,
    #[cfg(feature = "frame")]
    #[command(flatten)]
    reading: tables::Reading,
}

#[derive(clap::Args)]
#[group(skip)]
struct Convert {
    #[command(flatten)]
    files: gridded::Convert,
    #[cfg(feature = "frame")]
    #[command(flatten)]
    reading: tables::Reading,
}

impl Info {
    fn run(&self) -> tidemill::Result<()> {
        #[cfg(feature = "frame")]
        if let Some(pattern) = self.input.table()? {
            return tables::info(&self.reading.open(pattern, "", &[], false)?);
        }
        self.input.info()
    }
}

impl Convert {
    fn run(&self) -> tidemill::Result<()> {
        #[cfg(feature = "frame")]
        {
            let gridded::Convert { input, out, var, overwrite, .. } = &self.files;
            if let Some(pattern) = input.table()? {
                let all = self.reading.open(pattern, "", &[], *overwrite)?;
                return tables::export(
                    &if var.is_empty() { all } else { all.select(var)? },
                    out,
                    &[],
                    *overwrite,
                );
            }
            if tables::is_table(out)
                && !out.is_dir()
                && out.extension().is_some_and(|ending| ending != "csv")
            {
                return tables::export(
                    &tidemill::frame::DataFrame::from_dataset(&self.files.dataset()?)?,
                    out,
                    &[],
                    *overwrite,
                );
            }
        }
        self.files.run()
    }
}

/// Prints a line. A reader that has gone, as `head` does, is no error.
fn print(text: impl std::fmt::Display) -> tidemill::Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cause.into()),
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let Arguments { command, flags } = Arguments::parse();
    flags.run(|_| match command {
        Command::Info(info) => info.run(),
        Command::Reduce(reduce) => reduce.run(),
        Command::Convert(convert) => convert.run(),
        #[cfg(feature = "frame")]
        Command::Sql(sql) => sql.run(),
    })
}
