//! What the fuzz targets share.

use std::path::PathBuf;

/// Writes a file into this process's own folder, under the temporary one.
pub fn file(name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let folder = std::env::temp_dir().join(format!("gpusluice-fuzz-{}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(name), bytes).unwrap();
    folder.join(name)
}
