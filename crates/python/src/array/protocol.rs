//! Python's buffer protocol.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use gpusluice::Place;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::description::{Description, Item, holds_objects};

pub(super) fn describe<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Description<'py>>> {
    // SAFETY: the object is alive.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(None);
    }
    // A view of our own holds the export, and fills in whatever the exporter left out.
    let owner = PyMemoryView::from(object)?.into_any();
    let mut view = MaybeUninit::<ffi::Py_buffer>::uninit();
    // SAFETY: on success the view is filled in, with `ndim` extents and strides and a format, until it is released.
    unsafe {
        if ffi::PyObject_GetBuffer(owner.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let view = view.assume_init_mut();
        let (axes, bytes) = (0..view.ndim as usize, view.itemsize as usize);
        let described = item(CStr::from_ptr(view.format).to_bytes(), bytes).map(|item| Description {
            address: view.buf as u64,
            place: Place::Host,
            writable: view.readonly == 0,
            item,
            item_bits: bytes * 8,
            shape: axes.clone().map(|axis| *view.shape.add(axis) as usize).collect(),
            strides: Some(axes.map(|axis| *view.strides.add(axis)).collect()),
            stream: None,
            owner,
        });
        ffi::PyBuffer_Release(view);
        described.map(Some)
    }
}

/// Reads a format of the `struct` module.
fn item(format: &[u8], bytes: usize) -> PyResult<Item> {
    // The names of a record's fields stand between colons.
    if format.split(|&letter| letter == b':').step_by(2).any(|codes| codes.contains(&b'O')) {
        return Err(holds_objects());
    }
    Ok(match format {
        [code] | [b'@' | b'=' | b'<', code] if b"bhilqn".contains(code) => Item::Signed(bytes),
        [code] | [b'@' | b'=' | b'<', code] if b"BHILQN".contains(code) => Item::Unsigned(bytes),
        _ => Item::Other,
    })
}
