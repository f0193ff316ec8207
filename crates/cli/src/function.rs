//! `downstack function`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use downstack_client::{Error, Function, Place, Read, Request};
use downstack_control::Size;
use downstack_policy::abi::ENTRY_SYMBOL;
use downstack_sandbox::{Code, INSTRUCTIONS_MAX, LoadError, SourceLine};
use serde_json::json;

use crate::Verdict;
use crate::connect::{Connection, Opened};
use crate::output::{Output, note};

/// A target's own limit.
const COMPILE_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Tell whether a target's sandbox would take an object, and if not why; exit with 1 if not
    Check {
        /// An eBPF object. Built with -g, it gives source lines
        #[arg(value_name = "FILE.o")]
        object: PathBuf,
    },
    /// Run a function once, on a namespace or on a file, and print its output
    Run(Box<Run>),
}

impl Command {
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        match self {
            Self::Check { object } => check(&Function::from_file(object)?, output),
            Self::Run(args) => args.run(output),
        }
    }
}

fn check(function: &Function, output: Output) -> Result<Verdict> {
    let (object, sha256) = (function.object(), hex::encode(function.sha256()));
    let compiled = Code::link(object, ENTRY_SYMBOL).and_then(|code| {
        let count = code.instruction_count();
        code.compile(Instant::now() + COMPILE_TIME_MAX).map(|_| count)
    });
    let error = match compiled {
        Ok(count) => {
            let json = json!({ "accepted": true, "instructions": count, "sha256": sha256 });
            output.result(
                &json,
                format_args!("accepted: {count} of {INSTRUCTIONS_MAX} instructions"),
            )?;
            return Ok(Verdict::Yes);
        }
        Err(error) => error,
    };
    let (source, advice) = (SourceLine::of_refusal(object, ENTRY_SYMBOL, &error), advice(&error));
    let json = json!({
        "accepted": false,
        "reason": error.to_string(),
        "source": source.as_ref().map(|it| json!({ "file": it.file, "line": it.line, "text": it.text })),
        "advice": advice,
        "sha256": sha256,
    });
    let lines = [
        Some(format!("refused: {error}")),
        source.map(|it| format!("  at {it}")),
        advice.map(|it| format!("  {it}")),
    ];
    output.result(&json, lines.into_iter().flatten().collect::<Vec<_>>().join("\n"))?;
    Ok(Verdict::No)
}

fn advice(error: &LoadError) -> Option<&'static str> {
    Some(match error {
        LoadError::Malformed(_) => {
            "build it with `clang -target bpf -O2 -g -c`, or `cargo xtask build-bpf --crate`"
        }
        LoadError::NoEntry(_) => {
            "define it with DOWNSTACK_FUNCTION in C, or export_function! in Rust"
        }
        LoadError::Undefined(_) => "there is no library to call: define it in the same file",
        LoadError::Writable(_) => "keep what changes in the scratch area, and make the rest const",
        LoadError::Helper { .. } => {
            "a function has only its frame: return an action for whatever else it needs"
        }
        LoadError::TooLarge { what: "instructions", .. } => "unroll and inline less",
        _ => return None,
    })
}

#[derive(clap::Args)]
pub(crate) struct Run {
    /// An eBPF object
    #[arg(value_name = "FILE.o")]
    object: PathBuf,
    #[command(flatten)]
    connection: Connection,
    /// What the scratch area starts with
    #[arg(default_value = "", hide_default_value = true)]
    query: OsString,
    /// A read to make before the first call, such as 4KiB:512. May be repeated
    #[arg(long, value_name = "OFFSET:LENGTH", value_parser = first_read)]
    read: Vec<Read>,
    /// Take the query, and print the output, in hexadecimal
    #[arg(long)]
    hex: bool,
    /// Run it here, with a round trip for each read
    #[arg(long)]
    plain: bool,
}

fn first_read(text: &str) -> Result<Read> {
    let (offset, len) = text.split_once(':').context("it needs a colon")?;
    Ok(Read { file: 0, offset: offset.parse::<Size>()?.0, len: len.parse::<Size>()?.0.try_into()? })
}

impl Run {
    fn run(self, output: Output) -> Result<Verdict> {
        let function = Function::from_file(&self.object)?;
        let query = crate::keys::bytes_of(&self.query, self.hex)?;
        let request = Request::new(&query).first_reads(&self.read);
        let opened = self.connection.open()?;
        let before = opened.traffic();
        let answer = match &opened {
            Opened::Namespace(disk) if self.plain => {
                disk.run(&function, request.place(Place::Client))
            }
            Opened::Namespace(disk) => disk.run(&function, request),
            Opened::File(filesystem, path) => {
                let file = filesystem.open(path)?;
                filesystem.settle();
                match self.plain {
                    true => downstack_client::files::run_locally(&function, &[&file], request),
                    false => filesystem.run(&function, &[&file], request),
                }
            }
        };
        let answer = answer.map_err(|error| explain(&function, error))?;
        let (code, reads, round_trips) =
            (answer.code, answer.reads, (opened.traffic() - before).round_trips);
        let text = hex::encode(&answer.output);
        if output.json {
            output.result(&json!({ "code": code, "output": text, "reads": reads, "round_trips": round_trips }), "")?;
            return Ok(Verdict::Yes);
        }
        note(format_args!("code {code}, after {reads} reads in {round_trips} round trips"));
        match self.hex {
            true => output.result(&(), text)?,
            false => std::io::stdout().write_all(&answer.output)?,
        }
        Ok(Verdict::Yes)
    }
}

/// Adds the source line to a fault that names an instruction.
fn explain(function: &Function, error: Error) -> anyhow::Error {
    let line = |message: &str| {
        let digits =
            message.split_once("instruction ")?.1.split(|it: char| !it.is_ascii_digit()).next()?;
        SourceLine::of_instruction(function.object(), ENTRY_SYMBOL, digits.parse().ok()?)
    };
    match &error {
        Error::Fault { message, .. } => line(message).map(|line| anyhow!("{error}\n  at {line}")),
        Error::Refused(_) => Some(anyhow!("{error}; `downstack function check` says more")),
        _ => None,
    }
    .unwrap_or(error.into())
}
