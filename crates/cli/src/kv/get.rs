//! `downstack kv get`.

use std::ffi::OsString;

use anyhow::Result;
use downstack_client::Place;
use futures_util::{StreamExt, stream};

use crate::Verdict;
use crate::connect::Connection;
use crate::keys::Keys;
use crate::output::Output;

/// Keys are asked for together while their values are likely to have no more than this.
const BATCH_BYTES: u64 = 16 << 20;
const BATCH_KEYS_MAX: u64 = 128;
const GETS_IN_FLIGHT: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    connection: Connection,
    /// An absent key is named on standard error, and among several it prints an empty line. Put --
    /// before a key that starts with a dash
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

        let row_bytes = store.info().size / store.info().keys.max(1);
        let at_once = (BATCH_BYTES / row_bytes.max(1)).clamp(1, BATCH_KEYS_MAX) as usize;
        let get = |keys: &[Vec<u8>]| match keys.len() > 1 && !self.plain {
            true => disk.block_on(store.get_many(keys)).ok(),
            false => None,
        };
        // One at a time after an error too, to tell which key it is.
        let values = keys.bytes.chunks(at_once).flat_map(|keys| match get(keys) {
            Some(values) => values.into_iter().map(Ok).collect::<Vec<_>>(),
            None => {
                let gets = stream::iter(keys).map(|key| store.get(key));
                disk.block_on(gets.buffered(GETS_IN_FLIGHT).collect())
            }
        });
        keys.print(output, values)
    }
}
