//! What a name stands for: a local path, a broker's grant or a URL.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpusluice_io::Source;
use gpusluice_io::local::LocalFile;

use crate::{Error, Mode, Result, Settings, Url};

/// With one slash, as it is after a library for paths has tidied it.
pub(crate) const GRANT_SCHEME: &[u8] = b"nvme:/";

/// Where bytes are kept. Every `open` takes one, or a path or text that becomes one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Location {
    /// A file or a folder on this machine.
    Path(PathBuf),
    /// A broker's grant, `nvme://GRANT`.
    Grant(PathBuf),
    /// Any other address with a scheme. Linux would take it for a relative path whose first folder has a colon.
    Url(Url),
    /// A source that is open already, and the name by which errors call it.
    Source(PathBuf, Arc<dyn Source>),
}

impl<P: AsRef<Path>> From<P> for Location {
    fn from(name: P) -> Self {
        let name = name.as_ref();
        match scheme_of(name) {
            None => Self::Path(name.into()),
            Some(_) if has_grant_scheme(name) => Self::Grant(name.into()),
            Some(_) => Self::Url(Url::new(name.to_string_lossy().into())),
        }
    }
}

impl From<&Location> for Location {
    fn from(location: &Location) -> Self {
        location.clone()
    }
}

impl Location {
    /// The name as it was given, less a URL's secrets.
    pub fn name(&self) -> &Path {
        match self {
            Self::Path(name) | Self::Grant(name) | Self::Source(name, _) => name,
            Self::Url(url) => url.name(),
        }
    }

    /// Opens a URL, so that everything which opens the result gets that same version of it. Others stay as they are.
    pub fn at_one_version(&self, mode: Mode, settings: &Settings) -> Result<Self> {
        match self {
            Self::Url(_) if mode.is_writable() => {
                Err(Error::invalid("it is a URL, which can only be read or saved to as a checkpoint").on(self.name()))
            }
            Self::Url(url) => Ok(Self::Source(url.name().into(), url.open(settings)?.0)),
            other => Ok(other.clone()),
        }
    }

    /// Whether it is a broker's grant.
    pub fn is_grant(&self) -> bool {
        matches!(self, Self::Grant(_))
    }

    /// The path, for what works only on local files and folders.
    pub fn local_path(&self) -> Result<&Path> {
        let problem = match self {
            Self::Path(path) => return Ok(path),
            Self::Grant(_) => "a grant is not a file: open it alone, as a Volume or a Table".into(),
            Self::Source(..) => "it is not a local path".into(),
            Self::Url(url) => format!(
                "it is a URL, and only a local path will do here (for a local folder named \"{}:\", give its absolute path)",
                url.scheme()
            ),
        };
        Err(Error::invalid(problem).on(self.name()))
    }

    /// Opens its bytes, once it has been [pinned](Location::pinned). [`Mode::Create`] does not empty a file yet, so
    /// that the caller can still fail and leave it.
    pub(crate) fn open(&self, mode: Mode) -> Result<Arc<dyn Source>> {
        if let (Self::Source(_, source), Mode::Read | Mode::Update) = (self, mode) {
            return Ok(source.clone());
        }
        let file = LocalFile::new(mode.open_or_device(self.local_path()?)?, mode.is_writable());
        Ok(Arc::new(file.map_err(|error| Error::io("open it", error).on(self.name()))?))
    }
}

/// Refuses a URL or a grant. Call it before the path is made absolute.
pub fn require_local(path: impl AsRef<Path>) -> Result<()> {
    Location::from(path).local_path().map(drop)
}

fn has_grant_scheme(name: &Path) -> bool {
    name.as_os_str().as_bytes().get(..GRANT_SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(GRANT_SCHEME))
}

/// Path libraries shorten `s3://bucket` to `s3:/bucket` and `memory://` to `memory:`, so the slashes are not counted.
fn scheme_of(path: &Path) -> Option<&str> {
    let first = path.as_os_str().as_bytes().split(|&byte| byte == b'/').next()?;
    let scheme = str::from_utf8(first).ok()?.trim_start().strip_suffix(':')?;
    // Beyond RFC 3986, fsspec has underscores in schemes, and chains them with `::`.
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "+-._:".contains(letter);
    (scheme.starts_with(|letter: char| letter.is_ascii_alphabetic()) && scheme.chars().all(is_allowed))
        .then_some(scheme)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_refused_however_it_is_spelled_and_a_path_with_a_colon_is_not() {
        let urls = ["s3://b/k", "S3:/b", "memory:", "file:///a", " gs://b", "git+ssh://h", "simplecache::s3://b"];
        for url in urls {
            assert!(require_local(url).unwrap_err().to_string().contains("is a URL"), "{url}");
        }
        assert!(require_local("nvme://data").unwrap_err().to_string().contains("a grant"));
        let is_grant = |name| Location::from(name).is_grant();
        assert_eq!(
            ["nvme://a", "nvme:/a", "nvme", "./nvme:/a", "nvme:a"].map(is_grant),
            [true, true, false, false, false]
        );
        for path in ["", "-", ":", "a", "./s3:/b", "/s3:/b", "a/s3://b", "run:1/a", "12:/a", "step 1:/a"] {
            assert!(require_local(path).is_ok(), "{path}");
        }
    }
}
