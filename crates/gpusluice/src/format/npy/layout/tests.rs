use std::io::Write;

use super::*;

fn npy(version: u8, dict: &str, data: usize) -> Vec<u8> {
    let length = (dict.len() as u32 + 1).to_le_bytes();
    let length = &length[..if version == 1 { 2 } else { 4 }];
    [b"\x93NUMPY", &[version, 0][..], length, dict.as_bytes(), b"\n", &vec![0; data]].concat()
}

fn array(descr: &str, fortran: &str, shape: &str, data: usize) -> Vec<u8> {
    npy(1, &format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}"), data)
}

fn of(bytes: &[u8], hint: LayoutHint) -> Result<Layout> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Layout::of(&gpusluice_io::local::LocalFile::new(file, false).unwrap(), &hint)
}

fn hint(row_bytes: Option<u64>, dtype: Option<&str>, shape: Option<&[u64]>, offset: Option<u64>) -> LayoutHint {
    LayoutHint { row_bytes, dtype: dtype.map(|name| name.parse().unwrap()), shape: shape.map(Vec::from), offset }
}

#[test]
fn every_version_and_spelling_of_a_header_reads_alike() {
    for (version, dict) in [
        (1, "{'descr': '<f4', 'fortran_order': False, 'shape': (5, 2, 3), }    "),
        (2, "{\"shape\":[5,2,3],\"fortran_order\":False,\"descr\":\"<f4\"}"),
        (3, "{'descr': '=f4', 'fortran_order': False, 'shape': (5L, 2L, 3L), 'é\\'': None}"),
    ] {
        let bytes = npy(version, dict, 120);
        let layout = of(&bytes, LayoutHint::default()).unwrap();
        assert_eq!((layout.dtype().name(), layout.shape(), layout.row_bytes()), ("float32", &[5, 2, 3][..], 24));
        assert_eq!(layout.data_offset(), bytes.len() as u64 - 120);
    }
}

#[test]
fn unusual_tables_have_the_right_rows() {
    for (bytes, rows, row_bytes) in [
        (array("'<i8'", "False", "(0, 4)", 0), 0, 32),
        (array("'<i2'", "False", "(7,)", 14), 7, 2),
        (array("'>u1'", "True", "(7, 1)", 7), 7, 1),
        (array("'<U3'", "False", "(2,)", 24), 2, 12),
        (array("'<M8[ns]'", "False", "(2, 2)", 32), 2, 16),
    ] {
        let layout = of(&bytes, LayoutHint::default()).unwrap();
        assert_eq!((layout.rows(), layout.row_bytes()), (rows, row_bytes));
    }
}

#[test]
fn what_cannot_be_a_table_is_refused_by_name() {
    for (bytes, why) in [
        (array("'<f4'", "False", "(5, 2)", 39), "cut short"),
        (array("'<f4'", "True", "(5, 2)", 40), "Fortran"),
        (array("'>f4'", "False", "(5, 2)", 40), "big-endian"),
        (array("'|O'", "False", "(5,)", 40), "objects"),
        (array("[('a', '<f4')]", "False", "(5,)", 40), "structured"),
        (array("'<f4'", "False", "()", 4), "no rows"),
        (array("'<f4'", "False", "(5, 0)", 0), "empty"),
        (array("'<f4'", "False", "(-5,)", 0), "absurd"),
        (array("'<f4'", "False", "(4611686018427387904, 4)", 0), "absurd"),
        (array("'<f4'", "False", "(0, 4294967296, 4294967296)", 0), "absurd"),
        (array("'<f4'", "False", &format!("({})", "1,".repeat(65)), 4), "absurd"),
        (npy(2, &"(".repeat(500_000), 0), "nested"),
        (npy(4, "{}", 9), "version 4.0"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "absurd"),
        (b"PK\x03\x04....".to_vec(), "zip"),
        (b"1,2,3".to_vec(), "not a .npy"),
    ] {
        let message = of(&bytes, LayoutHint::default()).unwrap_err().to_string();
        assert!(message.contains(why), "{why}: {message}");
    }
}

#[test]
fn a_file_cut_at_any_byte_is_called_cut_short() {
    let whole = npy(2, "{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }", 8);
    for len in 1..whole.len() {
        let message = of(&whole[..len], LayoutHint::default()).unwrap_err().to_string();
        assert!(message.contains("cut short"), "{len}: {message}");
    }
}

#[test]
fn hints_describe_a_raw_file_and_must_agree_with_a_header() {
    let (raw, stored) = ([0; 48], array("'<V2'", "False", "(3, 4)", 24));
    let [halves, integers] = ["'<f2'", "'<i2'"].map(|descr| array(descr, "False", "(3, 4)", 24));
    for (bytes, hint, expected) in [
        (&raw[..], hint(Some(12), None, None, None), Ok("uint8 of shape (4, 12)")),
        (&raw, hint(Some(8), Some("fp16"), None, Some(8)), Ok("float16 of shape (5, 4)")),
        (&raw, hint(None, Some("int32"), Some(&[2, 5]), None), Ok("int32 of shape (2, 5)")),
        (&raw, hint(None, Some("int32"), None, None), Ok("int32 of shape (12,)")),
        (&raw, hint(None, None, Some(&[3, 4]), None), Err("give the dtype")),
        (&raw, hint(Some(0), None, None, None), Err("one or more")),
        (&raw, hint(Some(7), None, None, None), Err("6 are left over")),
        (&raw, hint(Some(1), None, None, Some(49)), Err("past the end")),
        (&raw, hint(None, Some("int32"), Some(&[13]), None), Err("cut short")),
        (&stored, hint(Some(8), Some("torch.bfloat16"), None, None), Ok("bfloat16 of shape (3, 4)")),
        (&stored, hint(None, Some("float32"), None, None), Err("never converted")),
        (&halves, hint(None, Some("float16"), None, None), Ok("float16 of shape (3, 4)")),
        (&halves, hint(None, Some("bfloat16"), None, None), Err("never converted")),
        (&integers, hint(None, Some("bfloat16"), None, None), Ok("bfloat16 of shape (3, 4)")),
        (&integers, hint(None, Some("float16"), None, None), Err("never converted")),
        (&stored, hint(Some(4), None, None, None), Err("rows of 8 bytes")),
        (&stored, hint(None, None, Some(&[4, 3]), None), Err("shape (4, 3)")),
    ] {
        match (of(bytes, hint), expected) {
            (Ok(layout), Ok(text)) => assert_eq!(layout.to_string(), text),
            (Err(error), Err(why)) => assert!(error.to_string().contains(why), "{why}: {error}"),
            mismatch => panic!("{mismatch:?}"),
        }
    }
}

#[test]
fn a_written_header_is_the_one_that_numpy_writes() {
    let layout = Layout::new("int16".parse().unwrap(), vec![7], 0).unwrap();
    let dict = "{'descr': '<i2', 'fortran_order': False, 'shape': (7,), }";
    assert_eq!(layout.npy_header(64), npy(1, &format!("{dict:117}"), 0));
    assert_eq!(layout.npy_header(4096), npy(1, &format!("{dict:4085}"), 0));
}
