//! `downstack kv get`.

use std::ffi::OsString;
use std::io::Write;

use anyhow::{Context, Result, anyhow};
use downstack_client::Place;
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::Verdict;
use crate::connect::Connection;
use crate::output::{Output, note};

/// Each may hold a value of 16 MiB.
const GETS_IN_FLIGHT: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    connection: Connection,
    /// An absent key prints no line, and is named on standard error. Put -- before a key that
    /// starts with a dash
    #[arg(required = true, value_name = "KEY")]
    keys: Vec<OsString>,
    /// Walk the tree here, with a round trip for each level
    #[arg(long)]
    plain: bool,
    /// Take keys, and print values, in hexadecimal
    #[arg(long)]
    hex: bool,
}

impl Args {
    pub(super) fn run(self, output: Output) -> Result<Verdict> {
        let bytes = |key: &OsString| match self.hex {
            true => hex::decode(key.as_encoded_bytes())
                .with_context(|| format!("the key {key:?} is not hexadecimal")),
            false => Ok(key.as_encoded_bytes().to_vec()),
        };
        let keys = self.keys.iter().map(bytes).collect::<Result<Vec<_>>>()?;
        let disk = self.connection.open()?;
        let store = super::open(&disk)?.with_place(if self.plain {
            Place::Client
        } else {
            Place::Anywhere
        });

        let mut values = stream::iter(&keys).map(|key| store.get(key)).buffered(GETS_IN_FLIGHT);
        let (mut verdict, mut rows, mut out) = (Verdict::Yes, Vec::new(), std::io::stdout().lock());
        for key in &self.keys {
            let value = disk
                .block_on(values.next())
                .transpose()
                .with_context(|| format!("key {key:?}"))?
                .flatten();
            let value =
                value.map(|value| if self.hex { hex::encode(value).into_bytes() } else { value });
            if value.is_none() {
                verdict = Verdict::No;
            }
            match value {
                _ if output.json => {
                    let not_text = || {
                        anyhow!(
                            "the key {key:?} or its value is not UTF-8, which JSON needs; use --hex"
                        )
                    };
                    let value = value.map(String::from_utf8).transpose().map_err(|_| not_text())?;
                    rows.push(json!({ "key": key.to_str().ok_or_else(not_text)?, "value": value }));
                }
                Some(value) => out.write_all(&value).and_then(|()| out.write_all(b"\n"))?,
                None => note(format_args!("not found: {key:?}")),
            }
        }
        if output.json {
            output.result(&rows, "")?;
        }
        Ok(verdict)
    }
}
