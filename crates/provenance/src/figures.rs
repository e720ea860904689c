//! Numbers as people read them.

/// Three significant digits, or all of the whole part.
pub fn number(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        1e-6..1e9 => format!("{value:.*}", (2.0 - value.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.2e}"),
    }
}

/// In the largest of `units`, each `step` times the last, that leaves a whole part.
pub fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    format!("{} {}", number(value), units[unit])
}

/// In binary units.
pub fn size(bytes: u64) -> String {
    if bytes < 1024 { format!("{bytes} B") } else { scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"]) }
}

/// In µs, ms or s.
pub fn time(seconds: f64) -> String {
    scaled(seconds * 1e6, 1000.0, &["µs", "ms", "s"])
}
