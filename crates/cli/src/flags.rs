//! Values of flags that several commands have.

use std::convert::Infallible;

use downstack_kv::input::Column;

pub(crate) fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"space" => Ok(b' '),
        b"tab" | br"\t" => Ok(b'\t'),
        [b'"' | b'\r' | b'\n'] => Err("a quote or a line's end cannot separate columns"),
        &[byte] => Ok(byte),
        _ => Err("it must be one ASCII character, `tab` or `space`"),
    }
}

pub(crate) fn column(text: &str) -> Result<Column, Infallible> {
    Ok(text.parse().map_or_else(|_| Column::Name(text.into()), Column::Number))
}
