//! Small text files as editors and shells save them.

use std::io::{self, Read};

/// Enough of a file's start to tell text from data.
const HEAD_BYTES: u64 = 512;

pub(crate) enum Unreadable {
    Io(io::Error),
    TooLarge,
    Binary,
}

/// Reads UTF-8 or UTF-16 of at most `limit` bytes. In another encoding only the letters outside ASCII are lost.
pub(crate) fn read_text(source: impl Read, limit: usize) -> Result<String, Unreadable> {
    let (mut source, mut bytes) = (source.take(limit as u64 + 1), Vec::new());
    source.by_ref().take(HEAD_BYTES).read_to_end(&mut bytes).map_err(Unreadable::Io)?;
    if decode(bytes.clone()).contains('\0') {
        return Err(Unreadable::Binary);
    }
    source.read_to_end(&mut bytes).map_err(Unreadable::Io)?;
    if bytes.len() > limit {
        return Err(Unreadable::TooLarge);
    }
    let mut text = decode(bytes);
    // The end-of-file mark of DOS, which `copy` still appends.
    text.truncate(text.trim_end_matches('\x1a').len());
    Ok(text)
}

/// How to read a code unit, if a text that starts with `head` is UTF-16.
pub(crate) fn utf16_unit(head: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match head {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

fn decode(bytes: Vec<u8>) -> String {
    let Some(unit) = utf16_unit(&bytes) else {
        return String::from_utf8(bytes).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into_owned());
    };
    let units = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
    char::decode_utf16(units).map(|letter| letter.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// The number, from 1, of the line that holds byte `offset`.
pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}
