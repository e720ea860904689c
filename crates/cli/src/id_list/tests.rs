use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const ROWS: u64 = 1_000_000;

fn read(bytes: impl AsRef<[u8]>) -> Result<IdList> {
    IdList::read(bytes.as_ref(), ROWS)
}

fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let dict = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(dict.len() as u16).to_le_bytes()[..], dict.as_bytes(), data].concat()
}

#[test]
fn text_reads_the_same_however_it_was_typed_or_saved() {
    for text in [
        "3\n1500\n0\n42\n",
        "3\r\n1500\r\n\r\n0\r\n42\x1a",
        "3\r1500\r0\r42",
        "\u{feff} 3 \n\t1500\u{a0}\n+0\n\u{feff}042\n\n",
        "3 1500\t0  42",
        "3,1500,0,42,\n",
        "3; 1500; 0; 42",
        "3, 1500,\n0, 42\n",
        "3 1500 0\n42\n",
        "Rows to fetch,,\n,,\nnode_id (row),,\n3,,\n1500,,\n0,,\n42,,\n",
        "\"col1\"\n\"3\"\n'1500'\n“0”\n'42\n",
        "# ids, 4 of them\n3 # first\n1500 // second\n#7\n0\n42",
        "[3,1500,0,42]",
        "[\n  \"3\",\n  1500,\n  0,\n  42\n]\n",
        "[   3 1500\n    0   42]",
        "tensor([3, 1500, 0, 42], device='cuda:0')",
        "[np.int64(3), np.int64(1500), np.int64(0), np.int64(42)]",
        "3.0\n1500.\n-0.0\n42.00\n",
        "3.000\n1500.000\n0.000\n42.000\n",
        "3.000000000000000000e+00\n1.500000000000000000e+03\n0.000000000000000000e+00\n4.200000000000000000e+01\n",
        "3\n15e2\n0\n420E-1",
        "```text\n3\n1500\n0\n42\n```\n",
        "note,ID,weight\n\"a, b\",3,0.5\n,1500,1\nc,0\nd,42,1 # last\n",
        "note,id\n\"two\nlines, 7\",3\n\"a \"\"b\"\"\r\n\r\n8,9\",1500\nhttp://x/#y,0\n5\" disk,42\n",
        "Export\n\"the\nnote\";id\n\n# 2 more\nx;3\n;\ny;1500 # a; b\nz;0\nw;42",
        "id,paid,GRID\n3,1,2\n1500,0,2\n0,1,2\n42,1,2",
        "id,2023,Price ($)\n3,1,2\n1500,0,2\n0,1,2\n42,1,2",
        "lang,id\nC#,3\nhttp://a,1500\nGo,0\nc,42",
        "id, note\n3, \"a, b\"\n#7, gone\n1500, c\n0,\n42, d\n",
        "```\n| note | id |\n|---|--:|\n| a | 3 |\n| b | 1500 |\n| c | 0 |\n| d | 42 |\n```",
        "\tnode\n0\t3\n1\t1500\n2\t0\n3\t42\n",
        "Rows, as sampled\n3\n1500\n0\n42\n",
        ",0\n0,3\n1,1500\n2,0\n3,42\n",
        "\"\",\"x\"\n\"1\",3\n\"2\",1500\n\"3\",0\n\"4\",42\n",
    ] {
        let units = || "\u{feff}".encode_utf16().chain(text.encode_utf16());
        let (little, big) = (units().flat_map(u16::to_le_bytes), units().flat_map(u16::to_be_bytes));
        for bytes in [text.as_bytes().to_vec(), little.collect(), big.collect()] {
            let list = read(bytes).unwrap_or_else(|error| panic!("{text:?}: {error}"));
            assert_eq!((list.ids(), list.shape()), (&[3, 1500, 0, 42][..], &[4][..]), "{text:?}");
        }
    }
    assert_eq!(read(b"n\xfamero\n7\n").unwrap().ids(), [7]);
}

#[test]
fn utf32_and_utf16_without_a_mark_are_refused_with_the_fix() {
    for bytes in [&b"7\0\n\08\0"[..], b"\x007\0\n", b"\xff\xfe\0\x007\0\0\0", b"\0\0\xfe\xff\0\0\x007"] {
        assert!(read(bytes).unwrap_err().to_string().contains("save it as UTF-8"), "{bytes:?}");
    }
}

#[test]
fn brackets_give_the_shape() {
    for (text, shape) in [
        ("", &[0][..]),
        ("[]", &[0]),
        ("7", &[1]),
        ("[[1, 2, 3],\n [4, 5, 6]]", &[2, 3]),
        ("[1,2]\n[3,4]\n[5,6]", &[3, 2]),
        ("array([[[1], [2]]], dtype=int32)", &[1, 2, 1]),
    ] {
        assert_eq!(read(text).unwrap().shape(), shape, "{text}");
    }
}

#[test]
fn doubtful_text_is_refused_with_its_line() {
    for (text, expected) in [
        ("5\n1,234\n7\n", "line 2: \"1,234\" could be one id or several"),
        ("5\n1 234\n7\n", "line 2: \"1 234\" could be one id or several"),
        ("1,234", "line 1: \"1,234\" could be one id or several"),
        ("1,234,567\n", "line 1: \"1,234,567\" could be one id or several"),
        ("id\n+1,234.0", "line 2: \"+1,234.0\" could be one id or several"),
        ("7 1,234,567", "line 1: \"1,234,567\" could be one id or several"),
        ("1,234,\n5,678", "line 1: \"1,234\" could be one id or several"),
        ("[5, 1,234]", "line 1: \"1,234\" could be one id or several"),
        ("[1,000]", "line 1: \"1,000\" could be one id or several"),
        ("5\n1\u{a0}234\n", "line 2: \"1\\u{a0}234\" is not an id"),
        ("\"1,234\",\"5\"", "line 1: \"1,234\" is not an id"),
        ("5\n12.000\n", "line 2: \"12.000\" could be 12 or 12000"),
        ("0,5\n1,7\n", "line 1: there are 2 columns"),
        ("3,0\n7,0\n", "line 1: there are 2 columns"),
        (",0,1\n0,5,6\n1,7,8\n", "line 1: there are 3 columns"),
        ("\t0\t1\n0\t5\t6\n1\t7\t8\n", "line 1: there are 3 columns"),
        ("5,10\n6,\n7,30\n", "line 1: there are 2 columns"),
        ("id,nodeId\n5,1\n", "line 2: there are 2 columns"),
        ("id,nodeID\n5,1\n", "line 2: there are 2 columns"),
        ("id,5,6\n", "line 1: \"id,5,6\" is not an id"),
        ("node,label\n5,1\n", "line 2: there are 2 columns"),
        ("id,node_id\n5,1\n", "line 2: there are 2 columns"),
        ("id,note\n1,234,x\n", "line 2: there are 3 columns, and the header has 2"),
        ("id,note\n5,x\n,y\n", "line 3: the column of ids does not hold one id"),
        ("id,note\n5,\"a\nb\"\n\n\nx,c\n", "line 6: \"x\" is not an id"),
        ("id,note\n5,\"never closed\n6,b\n", "line 2: a quote is never closed"),
        ("id,note\n\"1,234\",b\n", "line 2: the column of ids does not hold one id"),
        ("color,id\n#f00,1\nred,3\n", "line 2: it could be a comment or a row"),
        ("tag,id\na,5\n#b,6\n", "line 3: it could be a comment or a row"),
        (",id\n0,5,6\n1,7,8", "line 2: there are 3 columns"),
        ("1\n\n2.5\n", "line 3: \"2.5\" is not a whole number"),
        ("1.2346E+05", "line 1: \"1.2346E+05\" may have lost"),
        ("l7\n8\n", "line 1: \"l7\" is not an id"),
        ("nan\n8\n", "line 1: \"nan\" is not an id"),
        ("ids: 1 2\n3\n", "line 1: \"ids:\" is not an id"),
        ("1\n#N/A\n", "line 2: \"#N/A\" is not an id"),
        ("1\nid\n2", "line 2: \"id\" is not an id"),
        ("1-5", "line 1: \"1-5\" is not an id"),
        ("hello", "line 1: \"hello\" is not an id, and none follows"),
        ("1,,3", "line 1: a value is missing"),
        ("[1 2 ... 9]", "line 1: \"...\" stands for ids that were left out"),
        ("[1, 2,\n3", "line 2: a bracket is never closed"),
        ("[[1, 2], [3]]", "line 1: the brackets do not make an array"),
        ("[1] 5 7", "line 1: the brackets do not make an array"),
        (&"[".repeat(100_000), "line 1: the brackets are nested too deeply"),
        ("1\r\n-1\r\n", "line 2: id -1 is out of range"),
        ("1000000", "line 1: id 1000000 is out of range: the table has 1000000 rows"),
        ("1e999", "line 1: \"1e999\" is out of range"),
        ("\x05\0\0\0\0\0\0\0", "it is not text"),
    ] {
        let message = read(text).expect_err(text).to_string();
        assert!(message.starts_with(expected), "{text:?}: {message}");
    }
}

#[test]
fn doubt_does_not_depend_on_the_length_of_the_table() {
    for text in ["12,345", "12.000", "100,200,300"] {
        assert!(IdList::read(text.as_bytes(), 400).unwrap_err().to_string().contains("could be"), "{text}");
    }
}

#[test]
fn a_list_that_leaves_no_doubt_reads_although_its_ids_have_three_digits() {
    for text in ["100, 200, 300", "100 200 300", "[100,200,300]", "100;200;300", "100\n200\n300"] {
        assert_eq!(read(text).unwrap().ids(), [100, 200, 300], "{text}");
    }
    assert_eq!(read("100,200,300,400,500,600,700,\n800,900").unwrap().ids().len(), 9);
}

#[test]
fn the_name_that_pandas_gives_an_unnamed_column_is_not_taken_for_an_id() {
    let folder = tempfile::tempdir().unwrap();
    let open = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        IdList::open(folder.path().join(name), ROWS)
    };
    assert!(open("ids.CSV", "0\n7\n").unwrap_err().to_string().contains("line 1: 0 could be an id"));
    assert_eq!(open("ids.csv", "id\n0\n7\n").unwrap().ids(), [0, 7]);
    assert_eq!(open("ids.csv", "7\n0\n").unwrap().ids(), [7, 0]);
    assert_eq!(open("ids.txt", "0\n7\n").unwrap().ids(), [0, 7]);
}

#[test]
fn an_endless_binary_source_is_refused_at_once() {
    assert!(IdList::read(std::io::repeat(0), ROWS).unwrap_err().to_string().contains("binary"));
}

#[test]
fn arrays_of_every_integer_type_and_order_read_in_c_order() {
    for (descr, width) in [("|i1", 1), ("|u1", 1), ("<i2", 2), (">u2", 2), ("<u4", 4), (">i4", 4), ("<i8", 8)] {
        let encode = |ids: [u64; 6]| -> Vec<u8> {
            let big = descr.starts_with('>');
            let one =
                |id: u64| if big { id.to_be_bytes()[8 - width..].to_vec() } else { id.to_le_bytes()[..width].into() };
            ids.into_iter().flat_map(one).collect()
        };
        for (fortran, stored) in [("False", [1, 2, 3, 4, 5, 127]), ("True", [1, 4, 2, 5, 3, 127])] {
            let list = read(npy(descr, fortran, "(2, 3)", &encode(stored))).unwrap();
            assert_eq!((list.ids(), list.shape()), (&[1, 2, 3, 4, 5, 127][..], &[2, 3][..]), "{descr} {fortran}");
        }
    }
    assert_eq!(read(npy("|u1", "False", "()", &[200])).unwrap(), IdList { ids: vec![200], shape: vec![] });
}

#[test]
fn arrays_that_are_not_ids_are_refused() {
    for (bytes, why) in [
        (npy("|i1", "False", "(2,)", &[1, 0xff]), "id -1 at position 1 is out of range"),
        (npy("<u8", "False", "(1,)", &[0xff; 8]), "id 18446744073709551615 at position 0"),
        (npy("<f4", "False", "(1,)", &[0; 4]), "its dtype is float32"),
        (npy("|b1", "False", "(1,)", &[0]), "mask"),
        (npy("<i8", "False", "(1000000000000000,)", &[0; 8]), "cut short"),
    ] {
        let message = read(bytes).unwrap_err().to_string();
        assert!(message.contains(why), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_text_is_accepted_fills_its_shape(text in r#"([0-9]{1,3}|[\[\](), \n]|[.e#"é-]|array\(){0,12}"#) {
        if let Ok(list) = read(&text) {
            prop_assert_eq!(list.shape().iter().product::<u64>(), list.ids().len() as u64);
        }
    }
}
