//! The doctor, together with what only the CUDA driver can tell it.

use gpusluice_device::{self as device, Device, DeviceChoice};
use gpusluice_provenance::doctor::{CudaProbe, Diagnosis, DoctorError, Examination, GpuProbe, Target};

use crate::gpu_facts;

/// Which routes are possible for a path and a device, and what blocks the others. Creates no CUDA context.
pub fn diagnose(examination: Examination, device: DeviceChoice) -> Result<Diagnosis, DoctorError> {
    let target = match device {
        DeviceChoice::Auto => Target::Auto,
        DeviceChoice::Cpu => Target::Cpu,
        DeviceChoice::Cuda(ordinal) => Target::Cuda(ordinal.unwrap_or(0)),
    };
    examination.target(target).run_with(ask_cuda)
}

fn ask_cuda() -> CudaProbe {
    let probe = |info| GpuProbe { facts: gpu_facts(info), registers_read_only: Some(info.registers_read_only) };
    match Device::gpus() {
        Ok(gpus) => CudaProbe { gpus: gpus.iter().map(probe).collect(), error: None },
        Err(device::Error::NoCuda(cause)) => CudaProbe { gpus: Vec::new(), error: Some(cause) },
        Err(error) => CudaProbe { gpus: Vec::new(), error: Some(error.to_string()) },
    }
}
