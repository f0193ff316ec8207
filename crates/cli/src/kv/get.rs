//! `downstack kv get`.

use std::ffi::OsString;

use anyhow::Result;
use downstack_client::Place;
use futures_util::{StreamExt, stream};

use crate::Verdict;
use crate::connect::Connection;
use crate::keys::Keys;
use crate::output::Output;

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
        let keys = Keys::new(self.keys, self.hex)?;
        let disk = self.connection.open()?;
        let store = super::open(&disk)?.with_place(if self.plain {
            Place::Client
        } else {
            Place::Anywhere
        });
        super::note_ordinary_reads(&disk, &store);

        let mut values =
            stream::iter(&keys.bytes).map(|key| store.get(key)).buffered(GETS_IN_FLIGHT);
        keys.print(output, std::iter::from_fn(|| disk.block_on(values.next())))
    }
}
