//! Text for a terminal.

use std::fmt;

const WIDTH: usize = 100;

/// Receipts, captures and pasted output are someone else's text, which must not steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Starts a new line with `label`, and hangs `text` beside it. Paths and options stay whole, so they can be copied.
pub(crate) fn paragraph(f: &mut fmt::Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    let indent = " ".repeat(label.len());
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(label)
        .subsequent_indent(&indent)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    write!(f, "\n{}", textwrap::fill(&printable(text), options))
}
