//! The column of ids in a table of text, where its header leaves no doubt. The csv crate splits the cells.

use std::iter::Peekable;

use csv::{ReaderBuilder, StringRecord};
use gpusluice::Result;

use super::line::{Line, is_blank, is_name_of_ids, without_comment};
use super::number;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
/// A last line of our own. A quote that is never closed swallows it.
const END: &str = "\0";

/// What separates the cells, by the last of `headers` that has several.
pub(super) fn delimiter_of(headers: &[Line]) -> Option<char> {
    headers.iter().rev().find_map(|header| DELIMITERS.into_iter().find(|&delimiter| header.text.contains(delimiter)))
}

/// The rows of `text`, each with the number of its first line.
fn rows(text: &str, delimiter: char) -> impl Iterator<Item = (u64, StringRecord)> {
    let mut builder = ReaderBuilder::new();
    let reader = builder.delimiter(delimiter as u8).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // Text in memory gives no error. A row's position is before any empty lines that lead to it.
    reader.into_records().flatten().map(|row| {
        let (line, byte) = row.position().map_or((1, 0), |position| (position.line(), position.byte() as usize));
        (line + text.bytes().skip(byte).take_while(|&byte| byte == b'\n').count() as u64, row)
    })
}

/// How many cells `row` has before any comment, but for empty ones at its end.
fn width(row: &StringRecord) -> usize {
    let before_comment = row.iter().position(|cell| without_comment(cell) != cell).map_or(row.len(), |last| last + 1);
    (0..before_comment).rfind(|&column| !row[column].chars().all(is_blank)).map_or(0, |last| last + 1)
}

/// A word starts after any mark or at a capital, so `node_id` and `node id` give `id`, and `nodeId` gives `Id`.
fn last_word(name: &str) -> &str {
    let word = name.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
    let lower_end = word.trim_end_matches(char::is_lowercase).trim_end_matches(char::is_uppercase).len();
    &word[lower_end..]
}

fn column_of_ids(header: &StringRecord) -> Option<usize> {
    let names: Vec<_> = header.iter().map(|name| without_comment(name).trim_matches(is_blank)).collect();
    let is_id = |name: &&str| is_name_of_ids(name);
    let is_rival = |name: &&&str| ["id", "ids", "idx", "index", "row"].contains(&&*last_word(name).to_lowercase());
    match &names[..] {
        // pandas and R leave the column of row numbers without a name.
        [index, only] if index.is_empty() && !only.is_empty() => Some(1),
        _ if names.iter().filter(|name| !name.is_empty()).count() < 2 => None,
        _ => names.iter().position(is_id).filter(|_| names.iter().filter(is_rival).count() == 1),
    }
}

/// Takes the rows that come before the data, and gives the last header among them.
fn take_header(
    rows: &mut Peekable<impl Iterator<Item = (u64, StringRecord)>>,
    delimiter: char,
) -> Option<StringRecord> {
    let mut header = None;
    while let Some((number, row)) = rows.peek().filter(|(_, row)| &row[0] != END) {
        // A row with an id in the header's column is data, even if its other cells look like a comment or a header.
        let id = header.as_ref().and_then(column_of_ids).and_then(|column| row.get(column));
        if id.is_some_and(|id| number::whole(id.trim()).is_ok()) {
            break;
        }
        let text = row.iter().collect::<Vec<_>>().join(&delimiter.to_string()).replace('\n', " ");
        match Line::of(*number, &text) {
            Some(line) if line.is_header() => header = Some(row.clone()),
            Some(_) => break,
            None => {}
        }
        rows.next();
    }
    header
}

/// The cells of the column of ids, each on its row's line, if a header names that column.
pub(super) fn ids_alone(text: &str, delimiter: char) -> Result<Option<String>> {
    // People put a space before a quote, where the format has none.
    let text = format!("{}\n{END}", text.replace(&format!("{delimiter} \""), &format!("{delimiter}\"")));
    let mut rows = rows(&text, delimiter).peekable();
    let header = take_header(&mut rows, delimiter);
    let Some((column, columns)) = header.and_then(|header| Some((column_of_ids(&header)?, header.len()))) else {
        return Ok(None);
    };
    let (mut ids, mut lines) = (String::new(), 1);
    while let Some((number, row)) = rows.next() {
        let refuse = |why: &str| Err(Line { number, text: "" }.refuse(why));
        let cell = row.get(column).map_or("", |cell| without_comment(cell).trim_matches(is_blank));
        let is_comment = without_comment(&row[0]).chars().all(is_blank) && without_comment(&row[0]) != &row[0];
        let is_rule = delimiter == '|' && cell.contains("--") && cell.chars().all(|c| matches!(c, '-' | ':'));
        match number::whole(cell) {
            _ if rows.peek().is_none() && &row[0] != END => {
                return refuse("a quote is never closed; close or remove it");
            }
            Ok(_) if is_comment => return refuse("it could be a comment or a row; remove the line or its first mark"),
            Err(_) if rows.peek().is_none() || is_comment || is_rule => continue,
            Err(_) if row.iter().all(|cell| Line::of(number, cell).is_none()) => continue,
            _ if width(&row) > columns => {
                return refuse(&format!(
                    "there are {} columns, and the header has {columns}; make them agree",
                    width(&row)
                ));
            }
            _ if cell.is_empty() || cell.contains('\n') => return refuse(NOT_ONE_ID),
            _ => {}
        }
        ids.extend((std::mem::replace(&mut lines, number)..number).map(|_| '\n'));
        ids += cell;
    }
    Ok(Some(ids).filter(|ids| !ids.is_empty()))
}

pub(super) const NOT_ONE_ID: &str = "the column of ids does not hold one id here; mend or remove the line";

/// Refuses a line of several cells under a header of several names. With one cell, that was a title with a comma.
pub(super) fn require_one_cell(header: Line, line: Line) -> Result<()> {
    let Some(delimiter) = delimiter_of(&[header]) else { return Ok(()) };
    let cells = |line: Line| rows(line.text, delimiter).next().map(|(_, row)| row).unwrap_or_default();
    let names = || cells(header).iter().filter(|name| !name.chars().all(is_blank)).count();
    let may_have_several = line.text.contains(delimiter) && !line.text.starts_with('[');
    match may_have_several.then(|| width(&cells(line))).filter(|&count| count > 1 && names() > 1) {
        Some(count) => Err(line.refuse(several(count))),
        None => Ok(()),
    }
}

/// The complaint about `count` columns of which none is known to hold the ids.
pub(super) fn several(count: usize) -> String {
    format!(
        "there are {count} columns, and nothing says which holds the ids; keep only that column, \
         or put [brackets] around the values if all are ids"
    )
}
