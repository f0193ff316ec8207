//! The keys of a `get`, and the printing of their values.

use std::ffi::{OsStr, OsString};
use std::io::Write;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;

use crate::Verdict;
use crate::output::{Output, note};

pub(crate) fn bytes_of(word: &OsStr, hex: bool) -> Result<Vec<u8>> {
    match hex {
        true => hex::decode(word.as_encoded_bytes())
            .with_context(|| format!("{word:?} is not hexadecimal")),
        false => Ok(word.as_encoded_bytes().to_vec()),
    }
}

pub(crate) struct Keys {
    words: Vec<OsString>,
    pub(crate) bytes: Vec<Vec<u8>>,
    hex: bool,
}

impl Keys {
    pub(crate) fn new(words: Vec<OsString>, hex: bool) -> Result<Self> {
        let bytes = |key: &OsString| bytes_of(key, hex);
        Ok(Self { bytes: words.iter().map(bytes).collect::<Result<_>>()?, words, hex })
    }

    /// Prints `values`, which has one for each key. Of several keys, each gets exactly one line.
    pub(crate) fn print<E: std::error::Error + Send + Sync + 'static>(
        &self,
        output: Output,
        values: impl IntoIterator<Item = Result<Option<Vec<u8>>, E>>,
    ) -> Result<Verdict> {
        let (mut verdict, mut rows, mut out) = (Verdict::Yes, Vec::new(), std::io::stdout().lock());
        let is_several = self.words.len() > 1;
        for (key, value) in self.words.iter().zip(values) {
            let value = value.with_context(|| format!("key {key:?}"))?;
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
                Some(value) if is_several && value.contains(&b'\n') => bail!(
                    "the value of {key:?} has more than one line, so the lines would not match the keys; get it alone, or use --json or --hex"
                ),
                Some(value) => out.write_all(&value).and_then(|()| out.write_all(b"\n"))?,
                None => {
                    note(format_args!("not found: {key:?}"));
                    if is_several {
                        out.write_all(b"\n")?;
                    }
                }
            }
        }
        if output.json {
            output.result(&rows, "")?;
        }
        Ok(verdict)
    }
}
