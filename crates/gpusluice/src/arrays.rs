//! Loading whole .npy files, any number at a time.

use crate::format::Contents;
use crate::format::npy::NpyHeader;
use crate::provenance::Operation;
use crate::record::Recorder;
use crate::{Buffer, Device, Error, ErrorKind, FileOptions, Location, ManyFiles, Memory, Mode, Receipt, Result};

/// .npy files whose headers have been read and checked. None of them is kept open.
///
/// ```
/// use gpusluice::{Device, Dtype, FileOptions, Layout};
///
/// let (folder, layout) = (tempfile::tempdir()?, Layout::new("uint8".parse::<Dtype>()?, vec![1, 3], 0)?);
/// std::fs::write(folder.path().join("a.npy"), [layout.npy_header(64), vec![7, 8, 9]].concat())?;
///
/// let files = FileOptions::new().open_npy([folder.path().join("a.npy")])?;
/// let (arrays, _receipt) = files.load(Device::Cpu)?;
/// assert_eq!((&files.headers()[0].shape[..], arrays[0].to_vec()?), (&[1, 3][..], vec![7, 8, 9]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct NpyFiles {
    options: FileOptions,
    files: Vec<(Location, Contents)>,
    headers: Vec<NpyHeader>,
}

impl FileOptions {
    /// Reads the header of each .npy file. The error of a file that is damaged or cut short names it.
    pub fn open_npy(&self, locations: impl IntoIterator<Item = impl Into<Location>>) -> Result<NpyFiles> {
        let locations: Vec<Location> = locations.into_iter().map(Into::into).collect();
        crate::bulk::wait_for_writes(&locations)?;
        let examine = |location: &Location| {
            let location = location.at_one_version(Mode::Read, &self.settings)?;
            let source = location.open(Mode::Read)?;
            let contents = Contents::of(&*source)?;
            NpyHeader::read(&*source, contents.version()).map(|header| ((location, contents), header))
        };
        let named = |location: &Location| examine(location).map_err(|error: Error| error.on(location.name()));
        let found = self.for_each_file(&locations, |location| location, named);
        let (files, headers) =
            Recorder::new(&self.settings).count_failure(Operation::Read, found)?.0.into_iter().unzip();
        Ok(NpyFiles { options: self.clone(), files, headers })
    }
}

impl NpyFiles {
    /// In the order of the files.
    pub fn headers(&self) -> &[NpyHeader] {
        &self.headers
    }

    /// Loads each array into an allocation of its own, in the order that its header names.
    pub fn load(&self, device: Device) -> Result<(Vec<Memory>, Receipt)> {
        let allocate = |header: &NpyHeader| Ok(Memory::new(device, header.data_bytes as usize)?);
        let arrays: Vec<_> = self.headers.iter().map(allocate).collect::<Result<_>>()?;
        self.load_into(arrays.iter().map(Buffer::from).collect()).map(|receipt| (arrays, receipt))
    }

    /// Fills a buffer of just its length with each array, through [`FileOptions::read_many`].
    pub fn load_into(&self, buffers: Vec<Buffer>) -> Result<Receipt> {
        if buffers.len() != self.files.len() {
            return Err(Error::invalid(format!(
                "{} files need as many buffers, not {}",
                self.files.len(),
                buffers.len()
            )));
        }
        let mut many = ManyFiles::new();
        for (((location, _), header), buffer) in self.files.iter().zip(&self.headers).zip(buffers) {
            if buffer.len() as u64 != header.data_bytes {
                let problem = format!("its array has {} bytes, and the buffer {}", header.data_bytes, buffer.len());
                return Err(Error::invalid(problem).on(location.name()));
            }
            many.add(location, buffer, header.data_offset);
        }
        let receipt = self.options.read_many(many)?;
        let require_same = |(location, contents): &(Location, Contents)| match Contents::at(location) {
            Ok(now) if now == *contents => Ok(()),
            _ => {
                Err(Error::from(ErrorKind::Changed("it changed while it was being loaded".into())).on(location.name()))
            }
        };
        self.options.for_each_file(&self.files, |(location, _)| location, require_same).map(|_| receipt)
    }
}
