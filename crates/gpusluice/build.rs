//! Compiles the built-in kernels for the `cpu` device. Their PTX is committed, so no CUDA toolkit is needed.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=include");
    println!("cargo::rerun-if-changed=kernels");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").opt_level(2).include("include").cpp_link_stdlib(None);
    build.flag("-xc++").flag("-fno-exceptions").flag("-fno-rtti").flag("-fno-strict-aliasing");
    for entry in std::fs::read_dir("kernels")? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "cu") {
            build.file(path);
        }
    }
    build.compile("gpusluice_kernels");
    build_trial()
}

/// The small program that tries libcufile's driver, which the library carries inside itself.
fn build_trial() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=src/cufile/trial.c");
    let program = std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap_or_default()).join("cufile-trial");
    let mut compiler = cc::Build::new().debug(false).opt_level_str("s").get_compiler().to_command();
    let status = compiler.args(["src/cufile/trial.c", "-s", "-ldl", "-o"]).arg(program).status()?;
    if status.success() { Ok(()) } else { Err(std::io::Error::other(format!("compiling trial.c: {status}"))) }
}
