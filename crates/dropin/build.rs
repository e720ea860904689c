//! Gives the library libcufile's soname. It is never unloaded, since its threads and signal handler outlive a call.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcufile.so.0,-z,nodelete");
}
