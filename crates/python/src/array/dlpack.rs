//! DLPack. We borrow from the capsule and never consume it, so its own destructor runs the deleter, under the GIL.

use std::ffi::{CStr, c_void};

use gpusluice::Place;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use super::description::{Description, Item, cuda_place};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;
const SUB_BYTE_PADDED: u64 = 4;
/// The protocol forbids the handle 0.
const LEGACY_STREAM: usize = 1;

/// `DLTensor`, with which the unversioned `DLManagedTensor` also begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

const _: () = assert!(size_of::<Tensor>() == 48 && std::mem::offset_of!(Versioned, tensor) == 32);

pub(super) fn describe<'py>(object: &Bound<'py, PyAny>, stream: Option<usize>) -> PyResult<Option<Description<'py>>> {
    let py = object.py();
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else { return Ok(None) };
    let (device_type, _): (i32, i32) = object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let stream = matches!(device_type, CUDA | CUDA_MANAGED).then(|| stream.unwrap_or(0).max(LEGACY_STREAM));
    let capsule = capsule(&export, stream)?;
    // SAFETY: a capsule of either name points to that struct while it lives, and every version begins with its number.
    let (tensor, flags) = unsafe {
        if let Some(versioned) = contents::<Versioned>(&capsule, c"dltensor_versioned") {
            if (*versioned).major != 1 {
                return Err(PyBufferError::new_err(format!("DLPack {} is not supported", (*versioned).major)));
            }
            (&(*versioned).tensor, (*versioned).flags)
        } else if let Some(tensor) = contents::<Tensor>(&capsule, c"dltensor") {
            (&*tensor, if is_immutable(object) { READ_ONLY } else { 0 })
        } else {
            return Err(PyTypeError::new_err("__dlpack__ did not return a DLPack capsule"));
        }
    };
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    let (bytes, axes) = (bits.div_ceil(8), 0..tensor.ndim.max(0) as usize);
    // SAFETY: there are `ndim` extents.
    let shape: Vec<_> = axes.clone().map(|axis| unsafe { *tensor.shape.add(axis) } as usize).collect();
    // SAFETY: and as many strides, unless the pointer is null.
    let stride = |axis| (unsafe { *tensor.strides.add(axis) } as isize).saturating_mul(bytes as isize);
    let address = tensor.data as u64 + tensor.byte_offset;
    Ok(Some(Description {
        address,
        place: match tensor.device_type {
            CPU | CUDA_HOST => Place::Host,
            CUDA | CUDA_MANAGED => cuda_place(address, &shape, tensor.device_id.try_into().ok())?,
            other => {
                return Err(PyTypeError::new_err(format!("DLPack device type {other} is neither the CPU nor CUDA")));
            }
        },
        // What is read into a copy would be lost.
        writable: flags & (READ_ONLY | IS_COPY) == 0,
        item: match (tensor.code, tensor.lanes, bits % 8) {
            (0, 1, 0) => Item::Signed(bytes),
            (1, 1, 0) => Item::Unsigned(bytes),
            _ => Item::Other,
        },
        item_bits: if flags & SUB_BYTE_PADDED == 0 { bits } else { bytes * 8 },
        shape,
        strides: (!tensor.strides.is_null()).then(|| axes.map(stride).collect()),
        stream,
        owner: capsule,
    }))
}

/// The unversioned edition has no flags, and frameworks whose arrays are immutable still use it.
fn is_immutable(object: &Bound<'_, PyAny>) -> bool {
    let flag = || object.getattr("__cuda_array_interface__")?.get_item("data")?.get_item(1)?.is_truthy();
    let module = object.get_type().module().map(|module| module.to_string()).unwrap_or_default();
    matches!(module.split('.').next(), Some("jax" | "jaxlib" | "tensorflow")) || flag().unwrap_or(false)
}

/// Has the producer export its data, ready on `stream`.
fn capsule<'py>(export: &Bound<'py, PyAny>, stream: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
    let py = export.py();
    let arguments = PyDict::new(py);
    if let Some(stream) = stream {
        arguments.set_item(intern!(py, "stream"), stream)?;
    }
    arguments.set_item(intern!(py, "max_version"), (1, 1))?;
    match export.call((), Some(&arguments)) {
        // Producers from before version 1 do not know the keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            arguments.del_item(intern!(py, "max_version"))?;
            export.call((), Some(&arguments))
        }
        exported => exported,
    }
}

fn contents<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<*const T> {
    // SAFETY: the first call takes any object, and vouches for the second.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()).cast_const().cast())
    }
}
