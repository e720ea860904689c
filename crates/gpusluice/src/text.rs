//! From the bytes that editors, shells and spreadsheets save to text.

use std::borrow::Cow;

/// The end-of-file mark of DOS, which `copy` still appends.
pub(crate) const END_OF_FILE: char = '\x1a';

/// Reads UTF-8, UTF-16 or UTF-32. Any other encoding keeps its digits, and loses only letters of a header or comment.
pub(crate) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let (width, big_endian) = match bytes {
        [0xff, 0xfe, 0, 0, ..] => (4, false),
        [0, 0, 0xfe, 0xff, ..] => (4, true),
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => (2, false),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => (2, true),
        _ => return String::from_utf8_lossy(bytes),
    };
    let code = |unit: &[u8]| {
        let push = |code: u32, byte: &u8| code << 8 | u32::from(*byte);
        match (unit.len() == width, big_endian) {
            (false, _) => char::REPLACEMENT_CHARACTER.into(),
            (true, true) => unit.iter().fold(0, push),
            (true, false) => unit.iter().rev().fold(0, push),
        }
    };
    let codes = bytes.chunks(width).map(code);
    match width {
        2 => String::from_utf16_lossy(&codes.map(|code| code as u16).collect::<Vec<_>>()).into(),
        _ => codes.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect(),
    }
}
