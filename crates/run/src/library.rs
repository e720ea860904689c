//! Finding the library that stands in for libcufile.

use std::env::{current_exe, split_paths, var_os};
use std::path::{Path, PathBuf};

use gpusluice::{Error, Result};

const NAMED: &str = "GPUSLUICE_DROPIN";
/// As cargo builds it.
const BUILT: &str = "libgpusluice_dropin.so";
/// As the wheel installs it.
const PACKAGED: &str = "gpusluice/lib/dropin/libcufile.so.0";

/// The file that `GPUSLUICE_DROPIN` names, or else the library that was built or installed with this program.
pub(crate) fn find_library() -> Result<PathBuf> {
    let found = match var_os(NAMED).filter(|path| !path.is_empty()) {
        Some(path) => PathBuf::from(path),
        None => {
            let program = current_exe().map_err(|error| Error::io("find this program's folder", error))?;
            let folder = program.parent().unwrap_or(Path::new("/"));
            places(folder).find(|path| path.is_file()).ok_or_else(|| missing(folder))?
        }
    };
    // The loader would pass over a file that it cannot use, and run the program without it.
    let mut magic = [0; 4];
    let usable = std::fs::File::open(&found).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic));
    let usable = usable.and_then(|()| match (&magic, found.canonicalize()?) {
        (b"\x7fELF", path) if !path.to_string_lossy().contains([':', '$']) => Ok(path),
        (b"\x7fELF", _) => Err(std::io::Error::other("the loader takes no path with a `:` or a `$` in it")),
        _ => Err(std::io::Error::other("it is not a shared library")),
    });
    usable.map_err(|error| Error::io("use it in libcufile's place", error).on(&found))
}

/// `folder` holds the command.
fn places(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let prefix = folder.parent().unwrap_or(folder).to_owned();
    let pythons = ["lib", "lib64"].into_iter().filter_map(|lib| prefix.join(lib).read_dir().ok()).flatten().flatten();
    let pythons = pythons.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let mut sites: Vec<_> =
        pythons.flat_map(|it| ["site-packages", "dist-packages"].map(|site| it.path().join(site))).collect();
    sites.sort();
    // `pip install --target` puts the command's folder beside the package.
    sites.push(prefix.clone());
    // A relative entry would make the working folder a source of code for every program that is started.
    sites.extend(var_os("PYTHONPATH").iter().flat_map(split_paths).filter(|site| site.is_absolute()));
    [folder.join(BUILT), prefix.join("lib").join(BUILT)]
        .into_iter()
        .chain(sites.into_iter().map(|site| site.join(PACKAGED)))
}

fn missing(folder: &Path) -> Error {
    let advice = format!(
        "it is not beside this command in {}, nor in a Python package near it. The wheel carries it (`pip install .` \
         in the source tree); `cargo install` does not. To build it, run `cargo build --release -p gpusluice-dropin`, then copy \
         target/release/{BUILT} to that folder or name it in {NAMED}",
        folder.display()
    );
    Error::io("find the library that stands in for libcufile", std::io::Error::other(advice))
}
