//! Ids as people type and save them. Text that could mean two things is refused, with its line and a fix.

use gpusluice::Result;
use gpusluice::npy_header::{MAX_DIMENSIONS, quoted};
use gpusluice::provenance::text::with_plain_line_ends;

use super::line::{Line, ends_a_word, is_blank, is_delimiter, separates_cells};
use super::{IdList, columns, number};

/// What Python prints around values, as in `tensor([3, 5])` and `np.int64(3)`.
const WRAPPERS: &[&str] = &["array", "tensor", "int32", "int64", "uint32", "uint64"];
/// Marks a wrapper's parenthesis, which adds no dimension.
const WRAPPED: char = 'w';

pub(super) fn parse(text: &str, rows: u64, is_csv: bool) -> Result<IdList> {
    let text = with_plain_line_ends(text);
    let mut lines = lines_of(&text).peekable();
    if let Some(first) = lines.peek().filter(|line| is_csv && line.text.trim_matches('"') == "0") {
        return Err(first.refuse(
            "0 could be an id, or the name that pandas gives a column without one; make the first line `id`, \
             above the 0 or in its place",
        ));
    }
    let headers: Vec<_> = std::iter::from_fn(|| lines.next_if(Line::is_header)).collect();
    if let Some(ids) = columns::delimiter_of(&headers).map_or(Ok(None), |mark| columns::ids_alone(&text, mark))? {
        let mut reader = Reader { rows, ..Reader::default() };
        for line in
            (1..).zip(ids.split('\n')).filter(|(_, id)| !id.is_empty()).map(|(number, text)| Line { number, text })
        {
            if reader.read(line)? != 1 {
                return Err(line.refuse(columns::NOT_ONE_ID));
            }
        }
        return reader.finish();
    }
    if let (Some(header), None) = (headers.last(), lines.peek()) {
        return Err(header.refuse(format_args!("{} is not an id, and none follows it", quoted(header.text))));
    }
    let mut reader = Reader { rows, ..Reader::default() };
    for line in lines {
        headers.last().map_or(Ok(()), |&header| columns::require_one_cell(header, line))?;
        reader.read(line)?;
    }
    reader.finish()
}

fn lines_of(text: &str) -> impl Iterator<Item = Line<'_>> {
    (1..).zip(text.split('\n')).filter_map(|(number, raw)| Line::of(number, raw))
}

#[derive(Default)]
struct Reader<'a> {
    rows: u64,
    ids: Vec<i64>,
    nest: Nest,
    plain: Plain<'a>,
    last: Option<Line<'a>>,
    /// The first id such as `12.000`, which is 12000 in much of the world.
    dotted: Option<(Line<'a>, &'a str)>,
    /// Whether some id shows that a point starts decimals.
    has_decimals: bool,
}

impl<'a> Reader<'a> {
    /// Gives the number of ids on the line.
    fn read(&mut self, line: Line<'a>) -> Result<usize> {
        let (before, mut rest) = (self.ids.len(), line.text);
        let mut delimiters = 0;
        while let Some(first) = rest.chars().next() {
            let mut used = first.len_utf8();
            match first {
                _ if is_blank(first) => {}
                _ if is_delimiter(first) => delimiters += 1,
                '[' | '(' | '{' => self.nest.open(first).map_err(|why| line.refuse(why))?,
                ']' | ')' | '}' => {
                    self.nest.close(first).map_err(|why| line.refuse(why))?;
                    delimiters = 0;
                }
                _ if delimiters > 1 && self.ids.len() > before && !rest.starts_with("\"\"") => {
                    return Err(line.refuse("a value is missing between two separators; add it or remove one"));
                }
                _ => (used, delimiters) = (self.word(line, rest)?, 0),
            }
            rest = &rest[used..];
        }
        self.plain.add(line, self.ids.len() - before);
        self.last = Some(line);
        Ok(self.ids.len() - before)
    }

    /// Takes the word that `rest` starts with, and gives its length.
    fn word(&mut self, line: Line<'a>, rest: &'a str) -> Result<usize> {
        let quotes = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’'), ('`', '`')];
        let in_quotes = quotes.iter().find_map(|&(open, close)| rest.strip_prefix(open)?.split_once(close));
        let (word, after) = in_quotes.unwrap_or_else(|| rest.split_at(rest.find(ends_a_word).unwrap_or(rest.len())));
        let used = rest.len() - after.len();
        if after.starts_with('(') && WRAPPERS.contains(&word.rsplit('.').next().unwrap_or(word)) {
            return self.nest.open(WRAPPED).map(|()| used + 1).map_err(|why| line.refuse(why));
        }
        // A spreadsheet keeps a number as text behind an apostrophe.
        let word = word.trim_matches(is_blank).trim_start_matches('\'');
        if word.is_empty() || (self.nest.closers.last() == Some(&WRAPPED) && word.contains('=')) {
            return Ok(used);
        }
        let id = number::whole(word).map_err(|why| line.refuse(format_args!("{} {why}", quoted(word))))?;
        if !u64::try_from(id).is_ok_and(|id| id < self.rows) {
            return Err(line.refuse(format_args!("id {id} is out of range: the table has {} rows", self.rows)));
        }
        if number::is_grouped(word, '.') {
            self.dotted = self.dotted.or(Some((line, word)));
        } else {
            self.has_decimals |= word.contains('.');
        }
        self.nest.value().map_err(|why| line.refuse(why))?;
        self.ids.push(id);
        Ok(used)
    }

    fn finish(self) -> Result<IdList> {
        if let Some(last) = self.last.filter(|_| !self.nest.closers.is_empty()) {
            return Err(last.refuse("a bracket is never closed, so the list may be cut short"));
        }
        if let Some((line, word)) = self.dotted.filter(|_| !self.has_decimals) {
            let (word, small, large) = (quoted(word), word.trim_end_matches(".000"), word.replace('.', ""));
            return Err(line.refuse(format_args!("{word} could be {small} or {large}; write it without the point")));
        }
        if self.nest.lengths.is_empty() {
            self.plain.check()?;
        }
        if let Some(line) = self.plain.unevenly_spaced {
            return Err(line.refuse_as_grouped("put a space after every comma"));
        }
        Ok(IdList { ids: self.ids, shape: self.nest.shape() })
    }
}

/// What the lines look like, which decides whether ids outside brackets can be trusted.
#[derive(Default)]
struct Plain<'a> {
    lines: u64,
    /// The first line that has several values, and how many.
    several: Option<(Line<'a>, usize)>,
    /// How many lines have as many as that one.
    alike: u64,
    /// The cells of the first line, empty ones included, and how many lines have as many.
    cells: (usize, u64),
    /// How many lines end in a comma, and whether the last does.
    continued: (u64, bool),
    /// The first line that may have marks between thousands.
    grouped: Option<Line<'a>>,
    /// Whether some line has several values and no such marks.
    has_list: bool,
    /// The first line such as `5, 1,234` or `1,000`, which is doubtful even inside brackets.
    unevenly_spaced: Option<Line<'a>>,
}

impl<'a> Plain<'a> {
    fn add(&mut self, line: Line<'a>, values: usize) {
        let cells = 1 + line.text.matches(separates_cells).count();
        if self.lines == 0 {
            self.cells.0 = cells;
        }
        self.cells.1 += u64::from(cells == self.cells.0);
        let line = Line { text: line.text.trim_matches(is_blank), ..line };
        self.lines += 1;
        let continued = line.text.ends_with(',');
        self.continued = (self.continued.0 + u64::from(continued), continued);
        if values > 1 {
            self.alike += u64::from(self.several.get_or_insert((line, values)).1 == values);
            let number = line.grouped_number();
            let is_grouped = number.is_some() || number::is_grouped(line.text, ' ');
            self.grouped = self.grouped.or(is_grouped.then_some(line));
            self.has_list |= !is_grouped;
            if number.is_some_and(|number| number.contains(",0") || line.text.contains(", ")) {
                self.unevenly_spaced.get_or_insert(line);
            }
        }
    }

    fn check(&self) -> Result<()> {
        let Some((first, values)) = self.several else { return Ok(()) };
        if self.lines > 1 && self.continued == (self.lines - 1, false) && self.has_list {
            // One list, wrapped after its commas.
            return Ok(());
        }
        // A single line with spaces is how a shell prints a list.
        if let Some(line) = self.grouped.filter(|line| self.lines > 1 || line.grouped_number().is_some()) {
            return Err(line.refuse_as_grouped("put the list in [brackets]"));
        }
        match self.cells {
            _ if self.lines == 1 => Ok(()),
            _ if self.alike == self.lines => Err(first.refuse(columns::several(values))),
            (cells @ 2.., lines) if lines == self.lines => Err(first.refuse(columns::several(cells))),
            _ => Ok(()),
        }
    }
}

/// The brackets around the ids, and the shape that they give. Level 0 is the file itself.
#[derive(Default)]
struct Nest {
    closers: Vec<char>,
    /// The items so far in the file, and in each open bracket.
    outermost: u64,
    counts: Vec<u64>,
    /// The length of the brackets at each level, once one has closed.
    lengths: Vec<Option<u64>>,
    /// The level at which ids stand.
    depth: Option<usize>,
}

type Nested = std::result::Result<(), &'static str>;

const UNEVEN: &str = "the brackets do not make an array of even shape; write one list, or an id a line";

impl Nest {
    fn count(&mut self) {
        *self.counts.last_mut().unwrap_or(&mut self.outermost) += 1;
    }

    fn value(&mut self) -> Nested {
        self.count();
        let level = self.counts.len();
        if *self.depth.get_or_insert(level) == level && self.lengths.len() == level { Ok(()) } else { Err(UNEVEN) }
    }

    fn open(&mut self, bracket: char) -> Nested {
        if self.closers.len() + 1 >= MAX_DIMENSIONS {
            return Err("the brackets are nested too deeply");
        }
        self.closers.push(match bracket {
            '[' => ']',
            '(' => ')',
            '{' => '}',
            _ => WRAPPED,
        });
        if bracket != WRAPPED {
            self.count();
            self.counts.push(0);
            self.lengths.resize(self.lengths.len().max(self.counts.len()), None);
        }
        if self.depth.is_some_and(|depth| self.counts.len() > depth) { Err(UNEVEN) } else { Ok(()) }
    }

    fn close(&mut self, bracket: char) -> Nested {
        match self.closers.pop() {
            Some(WRAPPED) if bracket == ')' => Ok(()),
            Some(expected) if expected == bracket => {
                let count = self.counts.pop().unwrap_or_default();
                if *self.lengths[self.counts.len()].get_or_insert(count) == count { Ok(()) } else { Err(UNEVEN) }
            }
            _ => Err("a bracket closes that was not opened"),
        }
    }

    fn shape(&self) -> Vec<u64> {
        let is_one_list = self.outermost == 1 && !self.lengths.is_empty();
        (!is_one_list).then_some(self.outermost).into_iter().chain(self.lengths.iter().copied().flatten()).collect()
    }
}
