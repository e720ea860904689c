use crate::sandbox::{Sandbox, devices, npy, random, text};

fn rows(data: &[u8], row_bytes: usize, ids: &[usize]) -> Vec<u8> {
    ids.iter().flat_map(|id| &data[id * row_bytes..][..row_bytes]).copied().collect()
}

#[test]
fn rows_of_any_width_arrive_in_the_order_of_the_ids() {
    let sandbox = Sandbox::new();
    let mut generator = fastrand::Rng::with_seed(1);
    let ids: Vec<usize> = (0..998).map(|_| generator.usize(..500)).chain([0, 499]).collect();
    sandbox.write(
        "ids.npy",
        npy("<u2", "(10, 100)", &ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect::<Vec<_>>()),
    );
    for device in devices() {
        for (columns, window) in [(1, "1GiB"), (3, "1000"), (129, "64k")] {
            let data = random(500 * columns * 4);
            sandbox.write("table.npy", npy("<f4", &format!("(500, {columns})"), &data));
            let args = format!("gather table.npy --ids ids.npy --out out.npy --window {window} --device {device}");
            let receipt = sandbox.json(&args);
            let expected = npy("<f4", &format!("(10, 100, {columns})"), &rows(&data, columns * 4, &ids));
            assert!(sandbox.read("out.npy") == expected, "{args}");
            assert_eq!((&receipt["operation"], &receipt["bytes"]), (&"gather".into(), &(4000 * columns).into()));
            assert_eq!(receipt["device"]["kind"], *device);
        }
    }
}

#[test]
fn ids_read_the_same_from_any_text_and_from_standard_input() {
    let (sandbox, data) = (Sandbox::new(), random(80));
    sandbox.write("table.npy", npy("<i8", "(10,)", &data));
    let expected = npy("<i8", "(3,)", &rows(&data, 8, &[9, 0, 9]));
    let utf16: Vec<u8> = "\u{feff}id\r\n9\r\n0\r\n9\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for ids in [&b"9\n0\n9\n"[..], &utf16, b"[9, 0, 9]", b"9.0e+00\n0.0e+00\n9.0e+00", &npy("|i1", "(3,)", &[9, 0, 9])]
    {
        sandbox.write("ids", ids);
        sandbox.ok("gather table.npy --ids ids --out file.npy");
        sandbox.succeeds(sandbox.shell("cat ids | \"$0\" gather table.npy --ids - --out piped.npy"));
        assert_eq!([sandbox.read("file.npy"), sandbox.read("piped.npy")], [&expected[..]; 2]);
    }
}

#[test]
fn raw_tables_and_empty_lists_have_the_right_header() {
    let (sandbox, data) = (Sandbox::new(), random(120));
    sandbox.write("raw", &data);
    sandbox.write("none.npy", npy("<f4", "(0, 3)", &[]));
    sandbox.write("ids", "2\n1\n");
    sandbox.write("empty", "\n");
    for (args, expected) in [
        ("raw --ids ids --row-bytes 12", npy("|u1", "(2, 12)", &rows(&data, 12, &[2, 1]))),
        (
            "raw --ids ids --dtype fp16 --shape 4,2,5 --offset 7",
            npy("<f2", "(2, 2, 5)", &rows(&data[7..], 20, &[2, 1])),
        ),
        ("raw --ids empty --row-bytes 12", npy("|u1", "(0, 12)", &[])),
        ("none.npy --ids empty", npy("<f4", "(0, 3)", &[])),
    ] {
        let said = sandbox.succeeds(sandbox.command(&format!("gather {args} --out out.npy"))).stderr;
        assert_eq!(text(&said).contains("warning: empty holds no ids"), args.contains("empty"));
        assert_eq!(sandbox.read("out.npy"), expected, "{args}");
    }
}

#[test]
fn bad_ids_name_their_file_and_line() {
    let sandbox = Sandbox::new();
    sandbox.write("table.npy", npy("|u1", "(2000,)", &random(2000)));
    sandbox.write("out.npy", "old");
    for (ids, cause) in [
        (&b"1\n2000\n"[..], "line 2: id 2000 is out of range: the table has 2000 rows"),
        (b"-1", "line 1: id -1 is out of range"),
        (b"1\n1,234\n", "line 2: \"1,234\" could be one id or several"),
        (&npy("<i4", "(1,)", &2000_i32.to_le_bytes()), "id 2000 at position 0 is out of range"),
        (&npy("<f4", "(1,)", &[0; 4]), "ids are integers"),
    ] {
        sandbox.write("ids", ids);
        sandbox.refuses("gather table.npy --ids ids --out out.npy", 1, &[&format!("ids: {cause}")]);
    }
    sandbox.refuses("gather table.npy --ids missing --out out.npy", 1, &["missing: ", "No such file"]);
    sandbox.refuses("gather table.npy --ids . --out out.npy", 1, &[".: ", "directory"]);
}

#[test]
fn a_bad_table_is_refused_by_gather_and_by_pack() {
    let sandbox = Sandbox::new();
    sandbox.write("ids", "0");
    sandbox.write("out.npy", "old");
    let mut fortran = npy("<f4", "(2, 2)", &[0; 16]);
    let at = fortran.windows(5).position(|word| word == b"False").unwrap();
    fortran[at..at + 5].copy_from_slice(b"True ");
    for (table, cause) in [
        (npy("<f4", "(2, 2)", &[0; 15]), "cut short"),
        (fortran, "Fortran"),
        (npy(">f4", "(2, 2)", &[0; 16]), "big-endian"),
        (npy("|O", "(2,)", &[0; 16]), "objects"),
        (npy("<f4", "(1000000000000000, 128)", &[]), "cut short"),
        (npy("<f4", "(9223372036854775807, 2)", &[]), "absurd"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "absurd"),
        (random(64), "not a .npy file"),
    ] {
        sandbox.write("table", table);
        sandbox.refuses("gather table --ids ids --out out.npy", 1, &["table: ", cause]);
        sandbox.refuses("pack table out.npy", 1, &["table: ", cause]);
    }
    sandbox.refuses("gather table --row-bytes 7 --ids ids --out out.npy", 1, &["table: ", "whole number of rows"]);
    sandbox.refuses("gather table --row-bytes 0 --ids ids --out out.npy", 2, &["table: ", "0 bytes"]);
}
