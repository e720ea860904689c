//! Any text is explained or refused, and an explanation can be printed.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(explanation) = gpusluice::provenance::explain::explain(bytes) {
        assert!(!explanation.to_string().is_empty() && explanation.to_json().starts_with('{'));
    }
});
