//! Names the library as programs look for it. It is never unloaded, since its threads and signal handler outlive a call.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgpusluice.so,-z,nodelete");
}
