//! Receipts as they are stored.

use serde::Deserialize;

use super::Receipt;

/// Why a text is not a receipt.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReceiptError {
    /// Not JSON, or not JSON of a receipt's shape.
    #[error("not a receipt: {0}")]
    Malformed(String),
    /// Written by a later release.
    #[error("the receipt has schema {0}, and this release reads up to {max}; upgrade gpusluice", max = Receipt::SCHEMA)]
    NewerSchema(u64),
    /// Longer than [`Receipt::MAX_JSON_BYTES`].
    #[error("the text has {0} bytes, and a receipt has at most {max}", max = Receipt::MAX_JSON_BYTES)]
    TooLarge(usize),
    /// Its figures contradict each other.
    #[error("the receipt claims {claimed} bytes, but its legs add up to {legs}")]
    LegsDisagree {
        /// The receipt's `bytes`.
        claimed: u64,
        /// The sum over its legs.
        legs: u128,
    },
}

/// Read first, because a later schema may have another shape.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Version {
    schema: u64,
}

impl Receipt {
    /// The longest text that [`Receipt::from_json`] reads.
    pub const MAX_JSON_BYTES: usize = 1 << 20;

    /// The receipt as one line of JSON, without a line ending.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a receipt has only string keys and plain values")
    }

    /// Reads a stored receipt. A byte-order mark, letter case in names, and unknown keys make no difference.
    pub fn from_json(text: &str) -> Result<Self, ReceiptError> {
        if text.len() > Self::MAX_JSON_BYTES {
            return Err(ReceiptError::TooLarge(text.len()));
        }
        let text = text.trim_start_matches('\u{feff}');
        let malformed = |error: serde_json::Error| ReceiptError::Malformed(format!("{error}{}", context(text, &error)));
        match serde_json::from_str::<Version>(text).map_err(malformed)?.schema {
            0 => return Err(ReceiptError::Malformed("there is no schema 0".into())),
            schema if schema > Self::SCHEMA.into() => return Err(ReceiptError::NewerSchema(schema)),
            _ => {}
        }
        let receipt: Self = serde_json::from_str(text).map_err(malformed)?;
        let legs: u128 = receipt.legs.iter().map(|leg| u128::from(leg.bytes)).sum();
        if legs != receipt.bytes.into() {
            return Err(ReceiptError::LegsDisagree { claimed: receipt.bytes, legs });
        }
        receipt.require_possible_figures().map(|()| receipt)
    }

    /// A negative figure would pass every limit of a policy.
    fn require_possible_figures(&self) -> Result<(), ReceiptError> {
        let figures = [
            ("seconds", Some(self.seconds), f64::MAX),
            ("cpu_seconds", self.cpu_seconds, f64::MAX),
            ("page_cache_share", self.page_cache_share, 1.0 + 1e-9),
            ("p50_seconds", self.latency.p50_seconds, f64::MAX),
            ("p99_seconds", self.latency.p99_seconds, f64::MAX),
        ];
        figures.into_iter().try_for_each(|(key, value, most)| match value {
            Some(value) if !(0.0..=most).contains(&value) => {
                Err(ReceiptError::Malformed(format!("{key} cannot be {value}")))
            }
            _ => Ok(()),
        })
    }
}

/// What leads up to a wrong value, since serde does not name its key and a receipt is one long line.
fn context(text: &str, error: &serde_json::Error) -> String {
    let line = text.lines().nth(error.line().wrapping_sub(1)).unwrap_or_default().as_bytes();
    let end = error.column().min(line.len());
    let before = String::from_utf8_lossy(&line[end.saturating_sub(32)..end]).replace(char::is_control, " ");
    if before.trim().is_empty() { String::new() } else { format!(", after `{}`", before.trim()) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_published_schema_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../schema/receipt.schema.json");
        let current = serde_json::to_value(schemars::schema_for!(super::Receipt)).unwrap();
        if std::env::var_os("UPDATE_SCHEMA").is_some() {
            std::fs::write(path, format!("{current:#}\n")).unwrap();
        }
        let published: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert!(published == current, "stale; run UPDATE_SCHEMA=1 cargo test -p gpusluice-provenance --lib");
    }
}
