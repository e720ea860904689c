use crate::sandbox::{Sandbox, devices, npy, npy_aligned, random};

#[test]
fn the_same_array_starts_at_byte_4096() {
    let (sandbox, data) = (Sandbox::new(), random(1001 * 258));
    sandbox.write("table.npy", npy("<i2", "(1001, 129)", &data));
    sandbox.write("raw", &data);
    let expected = npy_aligned("<i2", "(1001, 129)", &data, 4096);
    for device in devices() {
        for table in ["table.npy", "table.npy --window 10000", "raw --dtype int16 --row-bytes 258"] {
            sandbox.write("out.npy", "old");
            assert_eq!(sandbox.json(&format!("pack {table} out.npy --device {device}"))["bytes"], data.len());
            assert!(sandbox.read("out.npy") == expected, "{device} {table}");
        }
    }
}

#[test]
fn a_table_packs_in_place_unless_bytes_would_be_lost() {
    let (sandbox, data) = (Sandbox::new(), random(24));
    sandbox.write("table.npy", npy("<f4", "(3, 2)", &data));
    for _ in 0..2 {
        sandbox.ok("pack table.npy table.npy");
        assert_eq!(sandbox.read("table.npy"), npy_aligned("<f4", "(3, 2)", &data, 4096));
    }
    sandbox.write("two.npy", npy("<f4", "(3, 2)", &data).repeat(2));
    sandbox.refuses("pack two.npy two.npy", 2, &["would overwrite"]);
    sandbox.write("raw", &data);
    sandbox.refuses("pack raw raw --row-bytes 4 --offset 8", 2, &["would overwrite"]);
    sandbox.refuses("pack table.npy - >> table.npy", 2, &["would overwrite"]);
}
