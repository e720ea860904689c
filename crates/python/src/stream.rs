//! CUDA streams as the frameworks spell them.

use gpusluice::{Device, DeviceChoice, Place, Stream};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::error::{OrRaise, invalid};

/// The stream that a call's `stream=` names.
pub(crate) struct NamedStream<'py> {
    pub(crate) object: Bound<'py, PyAny>,
    pub(crate) handle: usize,
    /// Its GPU, where the object says.
    ordinal: Option<u32>,
}

impl<'py> NamedStream<'py> {
    pub(crate) fn of(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let ordinal = |name| object.getattr(name).and_then(|number| number.extract()).ok();
        let (handle, ordinal) = if object.is_instance_of::<PyInt>() {
            (object.clone(), None)
        } else if let Some(handle) = object.getattr_opt(intern!(py, "cuda_stream"))? {
            (handle, ordinal(intern!(py, "device_index")))
        } else if let Some(protocol) = object.getattr_opt(intern!(py, "__cuda_stream__"))? {
            // An attribute in the protocol's first edition, a method since.
            let pair = if protocol.is_callable() { protocol.call0()? } else { protocol };
            (pair.get_item(1)?, ordinal(intern!(py, "device_id")))
        } else if let Some(handle) = object.getattr_opt(intern!(py, "ptr"))? {
            (handle, ordinal(intern!(py, "device_id")))
        } else {
            return Err(PyTypeError::new_err(format!(
                "stream must be a torch or CuPy stream, have __cuda_stream__, or be an integer handle, not {}",
                object.get_type().name()?
            )));
        };
        let handle = handle.extract().map_err(|_| invalid(format!("{handle} is not a CUDA stream's handle")))?;
        Ok(Self { object: object.clone(), handle, ordinal })
    }

    /// The stream, for work on memory in `place`.
    pub(crate) fn for_memory(&self, place: Place) -> PyResult<Stream> {
        let device = match (place.device().info(), self.ordinal) {
            (None, ordinal) => Device::open(DeviceChoice::Cuda(ordinal)).or_raise()?,
            (Some(info), Some(ordinal)) if info.ordinal != ordinal => {
                return Err(invalid(format!("the stream is on cuda:{ordinal} and the array on {}", place.device())));
            }
            (Some(_), _) => place.device(),
        };
        // SAFETY: the program names it as a stream, and its object is kept with the array.
        Ok(unsafe { Stream::from_raw(device, self.handle) })
    }
}
