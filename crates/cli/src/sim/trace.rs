//! `downstack trace`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use downstack_control::Size;
use downstack_sim::{Format, Sequence, Survey};
use serde_json::json;

use super::input::Flags;
use super::save::Destination;
use crate::Verdict;
use crate::output::{Output, grouped, note};

/// Endings of a file's name that promise what `convert` does not write.
const UNWRITTEN: [&str; 14] = [
    "zst", "zstd", "gz", "gzip", "tgz", "xz", "lzma", "bz2", "lz4", "zip", "7z", "tsv", "xlsx",
    "parquet",
];

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Count a trace's requests, accesses and distinct pages
    Info(Flags),
    /// Write the accesses that `downstack sim` would replay, in another format
    Convert {
        #[command(flatten)]
        flags: Flags,
        /// The file to write; - is standard output
        #[arg(long, short, value_name = "FILE", default_value = "-")]
        output: PathBuf,
        /// txt, csv or oracle-general [default: from the file's name; csv for standard output]
        #[arg(long, value_name = "FORMAT")]
        to: Option<Format>,
    },
}

impl Command {
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        match self {
            Self::Info(flags) => info(flags, output)?,
            Self::Convert { flags, output: path, to } => convert(flags, &path, to, output)?,
        }
        Ok(Verdict::Yes)
    }
}

fn info(flags: Flags, output: Output) -> Result<()> {
    let page_size = flags.page_size;
    let (format, survey) =
        flags.open()?.read("counting", |trace| Ok((trace.format(), Survey::of(trace)?)))?;
    let format = format.map_or("generated".into(), |format| format.to_string());
    let Survey { requests, accesses, distinct, is_exact, .. } = survey;
    let text = format!(
        "{format}: {} requests, {} accesses, {}{} distinct pages ({})",
        grouped(requests),
        grouped(accesses),
        if is_exact { "" } else { "about " },
        grouped(distinct),
        Size(distinct.saturating_mul(page_size.0)),
    );
    let json = json!({"format": format, "requests": requests, "accesses": accesses, "distinct": distinct, "exact": is_exact});
    Ok(output.result(&json, text)?)
}

fn convert(flags: Flags, path: &Path, to: Option<Format>, output: Output) -> Result<()> {
    let is_stdout = path.as_os_str() == "-";
    anyhow::ensure!(!(is_stdout && output.json), "with --json, name a file with --output");
    let named = path.extension().unwrap_or_default();
    anyhow::ensure!(
        !UNWRITTEN.iter().any(|it| named.eq_ignore_ascii_case(it)),
        "{} cannot be written; use `--output -` and a pipe",
        path.display()
    );
    let format =
        to.or(Format::of_name(&path.to_string_lossy())).or(is_stdout.then_some(Format::Csv));
    let format = format.context("the file's name does not show its format; give --to")?;
    Sequence::can_write(format)?;
    let mut input = flags.open()?;
    let destination = Destination::open(path, &input)?;
    let sequence = input.read("reading", Sequence::of)?;
    if sequence.is_renumbered() {
        note("the ids are strings or have volumes, so they are written as 1, 2, 3 and so on");
    }
    if sequence.has_classes() && format != Format::Csv {
        note(format_args!("{format} has no classes, so they are left out"));
    }
    if !sequence.has_times() && format != Format::Txt {
        note("the trace has no times in seconds, so they are written as 0");
    }
    destination.save(|file| match sequence.write(format, file) {
        Err(downstack_sim::Error::Io(error)) => Err(error.into()),
        written => Ok(written?),
    })?;
    if !is_stdout {
        let json = json!({"format": format.to_string(), "accesses": sequence.accesses()});
        output.result(
            &json,
            format_args!("wrote {} accesses as {format}", grouped(sequence.accesses())),
        )?;
    }
    Ok(())
}
