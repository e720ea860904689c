//! Declares built-in kernels: the PTX of `kernels/<file>.cu`, and its twin that the build script compiles.

/// `kernels!("file": NAME = exported_name, ...)` defines a static [`Kernel`](gpusluice_device::Kernel) for each name.
macro_rules! kernels {
    ($file:literal: $($kernel:ident = $name:ident),+ $(,)?) => {
        static PROGRAM: gpusluice_device::Program = gpusluice_device::Program {
            ptx: $crate::kernels::c_text(concat!(
                include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $file, ".ptx")),
                "\0"
            )),
        };
        unsafe extern "C" {
            $(#[link_name = concat!(stringify!($name), "_on_host")]
            fn $name(parameters: *const std::ffi::c_void, block: u32, blocks: u32);)+
        }
        $(pub(crate) static $kernel: gpusluice_device::Kernel = gpusluice_device::Kernel {
            program: &PROGRAM,
            name: $crate::kernels::c_text(concat!(stringify!($name), "\0")),
            host: $name,
        };)+
    };
}
pub(crate) use kernels;

/// Evaluated while compiling, so the panic is a build error.
pub(crate) const fn c_text(text: &str) -> &std::ffi::CStr {
    match std::ffi::CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("a zero byte inside PTX or a kernel's name"),
    }
}
