//! One line of a list of ids: its comment, and whether it is a header.

use std::fmt::Display;

use gpusluice::Error;
use gpusluice::npy_header::quoted;

use super::{END_OF_FILE, malformed, number};

/// Words for a value that is missing. On a first line they must not pass for a header.
const MISSING: &[&str] = &["nan", "na", "n/a", "<na>", "null", "none", "nil", "inf", "-inf", "true", "false"];
/// A spreadsheet's failed cells, which must not pass for comments.
const FAILED_CELLS: &[&str] = &["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"];

pub(super) fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | END_OF_FILE)
}

pub(super) fn is_delimiter(c: char) -> bool {
    matches!(c, ',' | ';' | '|')
}

/// A no-break space is not among these: between digits it marks thousands.
pub(super) fn ends_a_word(c: char) -> bool {
    is_delimiter(c) || matches!(c, ' ' | '\t' | '[' | ']' | '(' | ')' | '{' | '}')
}

pub(super) fn separates_cells(c: char) -> bool {
    is_delimiter(c) || c == '\t'
}

pub(super) fn is_name_of_ids(cell: &str) -> bool {
    ["id", "ids"].iter().any(|name| cell.trim_matches(|c| is_blank(c) || c == '"').eq_ignore_ascii_case(name))
}

pub(super) fn without_comment(line: &str) -> &str {
    let hash = line.find('#').filter(|&at| !FAILED_CELLS.iter().any(|cell| line[at..].starts_with(cell)));
    let line = &line[..hash.unwrap_or(line.len())];
    line.split_once("//").map_or(line, |(before, _)| before)
}

#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub(super) number: u64,
    /// Without its comment and the space around it. Tabs stay, since they may stand for empty cells.
    pub(super) text: &'a str,
}

impl<'a> Line<'a> {
    /// None if it holds no value: it is blank, a comment, empty cells, or the fence around text from Markdown.
    pub(super) fn of(number: u64, raw: &'a str) -> Option<Self> {
        let text = without_comment(raw).trim_matches(|c| is_blank(c) && c != '\t');
        let is_fence = text.strip_prefix("```").is_some_and(|language| language.chars().all(char::is_alphabetic));
        let is_empty = text.chars().all(|c| is_blank(c) || is_delimiter(c) || c == '"');
        (!is_fence && !is_empty).then_some(Self { number, text })
    }

    pub(super) fn refuse(&self, why: impl Display) -> Error {
        malformed(format!("line {}: {why}", self.number))
    }

    /// Whether it is a title or names columns. Unless a cell is `id`, nothing in it may be an id, not even a mistyped one such as `l7`.
    pub(super) fn is_header(&self) -> bool {
        let is_name = |word: &str| match word.find(|c: char| c.is_numeric()) {
            Some(digit) => word[..digit].chars().filter(|c| c.is_alphabetic()).count() > 1 || word == "V1",
            None => !MISSING.iter().chain(FAILED_CELLS).any(|missing| word.eq_ignore_ascii_case(missing)),
        };
        let mut words = self.text.split(|c| ends_a_word(c) || matches!(c, '"' | '\'' | ':' | '='));
        let closed = self.text.matches(['[', '(', '{']).count() == self.text.matches([']', ')', '}']).count();
        // pandas calls a column that has no name 0.
        matches!(self.text, ",0" | "\t0")
            || self.text.split(separates_cells).any(is_name_of_ids)
            || (self.text.contains(char::is_alphabetic) && closed && words.all(is_name))
    }

    /// The first part of it that may be one number with commas between its thousands.
    pub(super) fn grouped_number(&self) -> Option<&str> {
        let pieces = self.text.split(|c| c != ',' && ends_a_word(c));
        pieces.map(|piece| piece.trim_matches(',')).find(|piece| {
            let unsigned = piece.trim_start_matches(['+', '\'']);
            number::is_grouped(unsigned.split_once('.').map_or(unsigned, |(whole, _)| whole), ',')
        })
    }

    pub(super) fn refuse_as_grouped(&self, fix: &str) -> Error {
        let number = quoted(self.grouped_number().unwrap_or(self.text));
        self.refuse(format_args!("{number} could be one id or several; write one without separators, or {fix}"))
    }
}
