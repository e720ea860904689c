//! Receipts and policies that are accepted can be printed and judged, and a receipt can be stored again.
#![no_main]

use gpusluice::{Policy, Receipt};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let usual = "[exclude]\nroutes_other_than = ['nvfs']\n[flag]\npage_cache_share_above = 0.5";
    let policy = String::from_utf8_lossy(bytes).parse::<Policy>().unwrap_or_else(|_| usual.parse().unwrap());
    for receipt in Receipt::read_all(bytes).unwrap_or_default() {
        let again = Receipt::from_json(&receipt.to_json()).unwrap();
        assert_eq!((&again.legs, policy.judge(&again).outcome), (&receipt.legs, policy.judge(&receipt).outcome));
        assert!(!receipt.to_string().is_empty());
    }
});
