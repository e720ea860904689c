//! A safetensors header: a little-endian length, and then JSON that places each tensor in the data that follows.

use std::collections::BTreeMap;

use gpusluice_io::{Source, Version};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Element;
use crate::format::malformed;
use crate::{Error, Result};

/// The format's limit on the JSON.
const LONGEST: u64 = 100_000_000;
pub(crate) const METADATA: &str = "__metadata__";

/// A checkpoint's `__metadata__`.
pub type Metadata = BTreeMap<String, String>;

/// What a header says of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub element: Element,
    /// Its extents, in C order.
    pub shape: Vec<u64>,
    /// Where it starts in its file.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}

#[derive(Debug)]
pub(crate) struct Header {
    /// In file order. They fill the file from the header to its end.
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) metadata: Option<Metadata>,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

impl Header {
    pub(crate) fn read(source: &dyn Source, version: Version) -> Result<Self> {
        let len = version.len;
        let read = |bytes: &mut [u8], offset| {
            source.read_exact_at(version, bytes, offset).map_err(|error| Error::io("read its header", error))
        };
        if len < 8 {
            return Err(malformed(format!("it has {len} bytes, too few for a safetensors header; copy it again")));
        }
        let mut start = [0; 8];
        read(&mut start, 0)?;
        let claimed = u64::from_le_bytes(start);
        if claimed > LONGEST {
            return Err(malformed(match &start {
                b"version " => "it is a Git LFS pointer, not a safetensors file; run `git lfs pull`".into(),
                [b'P', b'K', 3, 4, ..] => "it is a zip archive, as torch.save writes, not a safetensors file".into(),
                [0x93, b'N', b'U', b'M', ..] => "it is a .npy file, not a safetensors file".into(),
                _ => {
                    format!("its header claims {claimed} bytes, over the limit of {LONGEST}; is it a safetensors file?")
                }
            }));
        }
        if claimed > len - 8 {
            return Err(malformed(format!("it is cut short: {len} bytes cannot hold its header of {claimed}")));
        }
        let mut json = vec![0; claimed as usize];
        read(&mut json, 8)?;
        Self::parse(&json, len)
    }

    fn parse(json: &[u8], len: u64) -> Result<Self> {
        let mut entries: BTreeMap<String, &RawValue> =
            serde_json::from_slice(json).map_err(|error| malformed(format!("its header is damaged: {error}")))?;
        let metadata = entries.remove(METADATA).map_or(Ok(None), |text| serde_json::from_str(text.get()));
        let metadata =
            metadata.map_err(|error| malformed(format!("its {METADATA} must hold only strings: {error}")))?;
        let start = 8 + json.len() as u64;
        let mut tensors: Vec<_> = entries
            .into_iter()
            .map(|(name, text)| {
                Tensor::parse(&name, text, start).map_err(|problem| malformed(format!("tensor {name:?}: {problem}")))
            })
            .collect::<Result<_>>()?;
        tensors.sort_by_key(|tensor| (tensor.offset, tensor.bytes));

        let (mut end, mut last) = (start, "");
        for Tensor { name, offset, bytes, .. } in &tensors {
            if *offset < end {
                return Err(malformed(format!("tensor {name:?} overlaps tensor {last:?}")));
            }
            if *offset > end {
                return Err(malformed(format!("there is a hole of {} bytes before tensor {name:?}", offset - end)));
            }
            (end, last) = (offset + bytes, name);
            if end > len {
                let problem = format!("it is cut short: tensor {name:?} ends at byte {end}, and the file has {len}");
                return Err(malformed(problem));
            }
        }
        if end < len {
            return Err(malformed(format!("{} bytes at its end belong to no tensor", len - end)));
        }
        Ok(Self { tensors, metadata })
    }

    /// The bytes that precede `tensors`, whose offsets count from the end of those bytes.
    pub(crate) fn encode(tensors: &[Tensor], metadata: Option<&Metadata>) -> Result<Vec<u8>> {
        use serde_json::json;
        let entries = tensors.iter().map(|Tensor { name, element, shape, offset, bytes }| {
            let entry = json!({"dtype": element.code(), "shape": shape, "data_offsets": [offset, offset + bytes]});
            format!("{}:{entry}", json!(name))
        });
        let entries: Vec<_> =
            metadata.map(|all| format!("\"{METADATA}\":{}", json!(all))).into_iter().chain(entries).collect();
        let json = format!("{{{}}}", entries.join(","));
        // Data that starts on a page takes direct I/O from its first byte.
        let alignment = if tensors.iter().map(|tensor| tensor.bytes).sum::<u64>() >= 1 << 20 { 4096 } else { 8 };
        let padded = (8 + json.len()).next_multiple_of(alignment);
        let claimed = padded as u64 - 8;
        if claimed > LONGEST {
            return Err(Error::invalid(format!("a header of {claimed} bytes is over the format's limit of {LONGEST}")));
        }
        let mut bytes = [&claimed.to_le_bytes(), json.as_bytes()].concat();
        bytes.resize(padded, b' ');
        Ok(bytes)
    }
}

impl Tensor {
    fn parse(name: &str, text: &RawValue, start: u64) -> std::result::Result<Self, String> {
        let Entry { dtype, shape, data_offsets: (from, to) } =
            serde_json::from_str(text.get()).map_err(|error| error.to_string())?;
        let element = Element::from_code(&dtype).ok_or_else(|| format!("{dtype:?} is not a dtype of the format"))?;
        let bytes = element.bytes_of(&shape)?;
        if to.checked_sub(from) != Some(bytes) {
            return Err(format!(
                "{element} of shape {shape:?} takes {bytes} bytes, but its offsets are {from} to {to}"
            ));
        }
        start.checked_add(to).ok_or_else(|| format!("the offset {to} overflows"))?;
        Ok(Self { name: name.into(), element, shape, offset: start + from, bytes })
    }
}
