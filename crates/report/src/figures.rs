//! Numbers as people read them.

pub(crate) use gpusluice_provenance::figures::{number, size, time};

pub(crate) const UNKNOWN: &str = "unknown";

/// "run 2", or "runs 1–3, 7", for rising places that are counted from 0.
pub(crate) fn run_numbers(places: &[usize]) -> String {
    let spans = places.chunk_by(|a, b| a + 1 == *b).map(|span| match span {
        [first, _, .., last] => format!("{}–{}", first + 1, last + 1),
        few => few.iter().map(|place| (place + 1).to_string()).collect::<Vec<_>>().join(", "),
    });
    format!("{} {}", if places.len() == 1 { "run" } else { "runs" }, spans.collect::<Vec<_>>().join(", "))
}
