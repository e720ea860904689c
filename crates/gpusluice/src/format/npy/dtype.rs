//! The type of an array's elements.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use super::quoted;
use crate::{Error, Result};

/// Name, spelling in a .npy header, and width. A header has no word for the last types, so it holds them as plain bytes.
const NAMED: &[(&str, &str, u64)] = &[
    ("bool", "|b1", 1),
    ("int8", "|i1", 1),
    ("int16", "<i2", 2),
    ("int32", "<i4", 4),
    ("int64", "<i8", 8),
    ("uint8", "|u1", 1),
    ("uint16", "<u2", 2),
    ("uint32", "<u4", 4),
    ("uint64", "<u8", 8),
    ("float16", "<f2", 2),
    ("float32", "<f4", 4),
    ("float64", "<f8", 8),
    ("float128", "<f16", 16),
    ("complex64", "<c8", 8),
    ("complex128", "<c16", 16),
    ("complex256", "<c32", 32),
    ("bfloat16", "|V2", 2),
    ("float8_e4m3fn", "|V1", 1),
    ("float8_e4m3fnuz", "|V1", 1),
    ("float8_e5m2", "|V1", 1),
    ("float8_e5m2fnuz", "|V1", 1),
    ("float8_e8m0fnu", "|V1", 1),
];

/// Names on which numpy and torch agree, and those of model cards. `float` is missing because they disagree on it.
const ALIASES: &[(&str, &str)] = &[
    ("half", "float16"),
    ("fp16", "float16"),
    ("bf16", "bfloat16"),
    ("single", "float32"),
    ("fp32", "float32"),
    ("double", "float64"),
    ("fp64", "float64"),
    ("long", "int64"),
];

/// The type of an array's elements: little-endian, and of a fixed width.
///
/// It parses from a name (`float32`, `torch.bfloat16`) or from a .npy header's spelling (`<f4`, `|S12`).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dtype {
    name: Cow<'static, str>,
    descr: Cow<'static, str>,
    bytes: u64,
}

impl Dtype {
    pub(super) const UINT8: Self = Self { name: Cow::Borrowed("uint8"), descr: Cow::Borrowed("|u1"), bytes: 1 };

    /// The width of an element; never zero.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The name that `numpy.dtype` takes, such as `float32` or `S12`. For `bfloat16` and the `float8` types, which
    /// numpy lacks, it is torch's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The spelling in a .npy header, such as `<f4`. The types that numpy lacks are plain bytes there, as in `|V2`.
    pub fn descr(&self) -> &str {
        &self.descr
    }

    /// Whether elements of this type may be how a file holds those of `other`. Plain bytes hold any type of their
    /// width, and integers hold the types that numpy lacks.
    pub(super) fn may_hold(&self, other: &Self) -> bool {
        let is_integer = self.descr[1..].starts_with(['i', 'u']);
        self == other
            || (self.bytes == other.bytes
                && (self.name.starts_with('V') || (is_integer && other.descr.starts_with("|V"))))
    }

    fn find(matches: impl Fn(&str, &str) -> bool) -> Option<Self> {
        let &(name, descr, bytes) = NAMED.iter().find(|(name, descr, _)| matches(name, descr))?;
        Some(Self { name: name.into(), descr: descr.into(), bytes })
    }

    fn from_name(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let bare = ["torch.", "numpy.", "np."].iter().find_map(|module| text.strip_prefix(module)).unwrap_or(&text);
        let wanted = ALIASES.iter().find(|(alias, _)| *alias == bare).map_or(bare, |(_, name)| name);
        Self::find(|name, _| name == wanted)
    }

    /// `code` is a header's spelling without its byte order.
    fn from_code(code: &str) -> Option<Self> {
        let (kind, size) = code.split_at_checked(1)?;
        let count = || size.parse::<u32>().ok().filter(|&count| count > 0 && !size.starts_with('+')).map(u64::from);
        let is_time = || {
            let unit = size.strip_prefix("8[").and_then(|rest| rest.strip_suffix(']'));
            size == "8" || unit.is_some_and(|unit| unit.len() < 16 && unit.bytes().all(|c| c.is_ascii_alphanumeric()))
        };
        let (order, bytes) = match kind {
            "S" | "V" => ('|', count()?),
            "U" => ('<', count()? * 4),
            "M" | "m" if is_time() => ('<', 8),
            _ => return Self::find(|_, descr| &descr[1..] == code),
        };
        Some(Self { name: code.to_owned().into(), descr: format!("{order}{code}").into(), bytes })
    }
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let code = text.strip_prefix(['<', '>', '|', '=']).unwrap_or(text);
        let refuse = |why: &str| Err(Error::invalid(format!("the dtype {} {why}", quoted(text))));
        match Self::from_name(text).or_else(|| Self::from_code(code)) {
            Some(dtype) if text.starts_with('>') && dtype.descr.starts_with('<') => {
                refuse("is big-endian; save the array again as array.astype(array.dtype.newbyteorder('<'))")
            }
            Some(dtype) => Ok(dtype),
            None if matches!(code, "O" | "O4" | "O8" | "object") => {
                refuse("holds pickled Python objects, which have no fixed width; save an array of numbers instead")
            }
            None => refuse("is not known; use a name such as float32, bfloat16, int64 or uint8"),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}
