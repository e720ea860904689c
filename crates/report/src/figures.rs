//! Numbers as people read them.

pub(crate) const UNKNOWN: &str = "unknown";

/// Three significant digits, or all of the whole part.
pub(crate) fn number(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        1e-6..1e9 => format!("{value:.*}", (2.0 - value.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.2e}"),
    }
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    format!("{} {}", number(value), units[unit])
}

pub(crate) fn size(bytes: u64) -> String {
    if bytes < 1024 { format!("{bytes} B") } else { scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"]) }
}

pub(crate) fn time(seconds: f64) -> String {
    scaled(seconds * 1e6, 1000.0, &["µs", "ms", "s"])
}

/// "run 2", or "runs 1–3, 7", for rising places that are counted from 0.
pub(crate) fn run_numbers(places: &[usize]) -> String {
    let spans = places.chunk_by(|a, b| a + 1 == *b).map(|span| match span {
        [first, _, .., last] => format!("{}–{}", first + 1, last + 1),
        few => few.iter().map(|place| (place + 1).to_string()).collect::<Vec<_>>().join(", "),
    });
    format!("{} {}", if places.len() == 1 { "run" } else { "runs" }, spans.collect::<Vec<_>>().join(", "))
}
