//! The `key=value` pairs and the counts in NVIDIA's outputs.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Number;

const MAX_KEYS: usize = 32;

/// The figures on a line, by their keys in small letters.
#[derive(Debug, Clone, Default, Serialize)]
pub(super) struct Figures(BTreeMap<String, Number>);

impl Figures {
    pub(super) fn parse(text: &str) -> Self {
        let mut figures = Self::default();
        text.replace(" = ", "=").split(' ').for_each(|word| figures.insert(word));
        figures
    }

    /// Takes in one `key=value`, and passes over any other word.
    pub(super) fn insert(&mut self, word: &str) {
        let Some((key, value)) = word.split_once('=').filter(|(key, _)| key.len() <= 32 && self.0.len() < MAX_KEYS)
        else {
            return;
        };
        self.0.extend(number(value).map(|value| (key.to_ascii_lowercase(), value)));
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.0.extend(other.0.into_iter().take(MAX_KEYS.saturating_sub(self.0.len())));
    }

    pub(super) fn get(&self, key: &str) -> Option<u64> {
        self.0.get(key)?.as_u64()
    }

    /// Zero where the key is missing.
    pub(super) fn count(&self, key: &str) -> u64 {
        self.get(key).unwrap_or(0)
    }
}

/// The number at the start of a word.
pub(super) fn number(word: &str) -> Option<Number> {
    let digits = word.split(|c: char| !(c.is_ascii_digit() || c == '.')).next()?;
    digits.parse::<u64>().ok().map(Number::from).or_else(|| Number::from_f64(digits.parse().ok()?))
}

/// A sum that a text cannot overflow.
pub(super) fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}
