//! `downstack function`.

mod check;
mod profile;
mod replay;
mod run;

use std::path::PathBuf;

use anyhow::Result;
use downstack_client::{EngineKind, Function};
use serde_json::json;

use crate::Verdict;
use crate::connect::Connection;
use crate::output::{Output, grouped, table};

/// How much of a SHA-256 is shown, in bytes.
const SHOWN_BYTES: usize = 6;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Tell whether an object would be accepted, and if not why; exit with 1 if not
    Check(check::Args),
    /// Run a function once, on a namespace or on a file, and print its output
    Run(Box<run::Run>),
    /// Record a program's requests, replay them, and tell what each step costs
    Profile(Box<profile::Args>),
    /// Show each function of a target: its engine, calls, reads and failures
    List(Box<Connection>),
    /// Have a target check and compile an object. It keeps it only while a host is using it
    Load {
        #[command(flatten)]
        connection: Box<Connection>,
        /// An eBPF object
        #[arg(value_name = "FILE.o")]
        object: PathBuf,
    },
}

impl Command {
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        match self {
            Self::Check(args) => args.run(output),
            Self::Run(args) => args.run(output),
            Self::Profile(args) => args.run(output),
            Self::List(connection) => list(&connection, output),
            Self::Load { connection, object } => {
                let (function, opened) = (Function::from_file(object)?, connection.open()?);
                let disk = opened.namespace()?;
                anyhow::ensure!(
                    disk.as_async().offers_pushdown(),
                    downstack_client::Error::PushdownUnsupported
                );
                disk.load(&function)?;
                let sha256 = hex::encode(function.sha256());
                output.result(&json!({ "sha256": sha256 }), &sha256)?;
                Ok(Verdict::Yes)
            }
        }
    }
}

/// The name of a function that Downstack ships, or else the start of the SHA-256.
fn label(sha256: [u8; 32]) -> String {
    let is_it = |object: &[u8]| Function::from_object(object).sha256() == sha256;
    let shipped = downstack_objects::FUNCTIONS.iter().find(|(_, object)| is_it(object));
    shipped.map_or_else(|| hex::encode(&sha256[..SHOWN_BYTES]), |(name, _)| (*name).into())
}

fn list(connection: &Connection, output: Output) -> Result<Verdict> {
    let opened = connection.open()?;
    let functions = opened.block_on(opened.namespace()?.as_async().functions())?;
    let mut rows =
        vec![["name", "object", "engine", "calls", "reads", "failures"].map(String::from).to_vec()];
    let mut json = Vec::new();
    for it in functions {
        let engine = if it.engine == EngineKind::Kernel { "kernel" } else { "sandbox" };
        json.push(json!({
            "name": it.name, "sha256": hex::encode(it.sha256), "engine": engine,
            "calls": it.calls, "reads": it.reads, "failures": it.failures,
        }));
        let texts = [it.name.unwrap_or("(sent by a host)".into()), label(it.sha256), engine.into()];
        rows.push(
            texts.into_iter().chain([it.calls, it.reads, it.failures].map(grouped)).collect(),
        );
    }
    output.result(&json, table(&rows, 3))?;
    Ok(Verdict::Yes)
}
