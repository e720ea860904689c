//! `gpusluice_receipt`.

use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use gpusluice::{ErrorKind, Receipt, Result};

use crate::arguments::{Out, Text, cleared, given};
use crate::status::{Status, c_string, guard};

/// A receipt, and the texts of it that the caller has been lent.
pub(crate) struct Held {
    receipt: Receipt,
    outcome: OnceLock<CString>,
    json: OnceLock<CString>,
    text: OnceLock<CString>,
}

pub(crate) type ReceiptOut<'a> = Out<'a, Option<Box<Held>>>;

/// Runs `call`, and hands over its receipt, which an excluded run has too.
pub(crate) fn with_receipt(out: ReceiptOut, call: impl FnOnce() -> Result<Receipt>) -> Status {
    let out = cleared(out);
    guard(|| {
        let (receipt, result) = match call() {
            Ok(receipt) => (receipt, Ok(())),
            Err(error) => match error.kind() {
                ErrorKind::Excluded(receipt) => ((**receipt).clone(), Err(error)),
                _ => return Err(error),
            },
        };
        if let Some(out) = out {
            *out = Some(Box::new(Held {
                receipt,
                outcome: OnceLock::new(),
                json: OnceLock::new(),
                text: OnceLock::new(),
            }));
        }
        result
    })
}

fn lend(held: Option<&Held>, cell: fn(&Held) -> &OnceLock<CString>, make: fn(&Receipt) -> String) -> *const c_char {
    let mut text = c"".as_ptr();
    guard(|| {
        given("receipt", held).map(|held| text = cell(held).get_or_init(|| c_string(make(&held.receipt))).as_ptr())
    });
    text
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_receipt_bytes(held: Option<&Held>) -> u64 {
    held.map_or(0, |held| held.receipt.bytes)
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_receipt_seconds(held: Option<&Held>) -> f64 {
    held.map_or(0.0, |held| held.receipt.seconds)
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_receipt_bytes_by(held: Option<&Held>, route: Text, bytes: Out<u64>) -> Status {
    let bytes = cleared(bytes);
    guard(|| {
        *given("bytes", bytes)? = given("receipt", held)?.receipt.bytes_by(route.named("route")?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_receipt_outcome(held: Option<&Held>) -> *const c_char {
    lend(held, |held| &held.outcome, |receipt| receipt.verdict.outcome.to_string())
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_receipt_json(held: Option<&Held>) -> *const c_char {
    lend(held, |held| &held.json, Receipt::to_json)
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_receipt_text(held: Option<&Held>) -> *const c_char {
    lend(held, |held| &held.text, Receipt::to_string)
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_receipt_free(held: Option<Box<Held>>) {
    drop(held);
}
