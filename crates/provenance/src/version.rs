//! Comparing versions such as `535.104.05`, `2:7:47` and `5.15.0-67-generic`.

/// The leading numbers of a version.
pub(crate) fn numbers(version: &str) -> Vec<u32> {
    version.trim().split(['.', ':', '-']).map_while(|part| part.parse().ok()).collect()
}

/// Whether `version` is certainly older than `minimum`: `2.17` is not certainly older than 2.17.5.
pub(crate) fn below(version: &str, minimum: &[u32]) -> bool {
    numbers(version).iter().zip(minimum).find(|(has, needs)| has != needs).is_some_and(|(has, needs)| has < needs)
}
