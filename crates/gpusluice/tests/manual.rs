//! The manual's examples in Rust. The test has a process of its own, since they name files in the working folder.

use std::error::Error;

fn files() -> Result<(), Box<dyn Error>> {
    use gpusluice::{Device, DeviceChoice, File, Memory};

    let file = File::open("weights.bin")?;
    let memory = Memory::new(Device::open(DeviceChoice::Auto)?, file.len()? as usize)?;
    println!("{}", file.read_into(&memory, 0)?);
    file.close()?;

    assert_eq!(memory.to_vec()?, std::fs::read("weights.bin")?);
    Ok(())
}

fn tables() -> Result<(), Box<dyn Error>> {
    use gpusluice::{Memory, Table};

    let table = Table::open("embeddings.npy")?;
    let ids = [7_i64, 7, 123_456];
    let rows = Memory::new(table.device(), ids.len() * table.layout().row_bytes() as usize)?;
    println!("{}", table.gather(&ids[..], &rows)?);

    assert_eq!(rows.to_vec()?, ids.map(i64::to_le_bytes).concat());
    Ok(())
}

#[test]
fn the_examples_run_as_they_are_printed() -> Result<(), Box<dyn Error>> {
    let unindented = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    for page in [include_str!("../../../docs/files.md"), include_str!("../../../docs/tables.md")] {
        let example = page.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next()).ok_or("no example")?;
        assert!(unindented(include_str!("manual.rs")).contains(&unindented(example)), "this file lacks\n{example}");
    }

    let folder = tempfile::tempdir()?;
    std::env::set_current_dir(&folder)?;
    let numbers: Vec<u8> = (0..200_000_i64).flat_map(i64::to_le_bytes).collect();
    let header = format!("{:<117}\n", "{'descr': '<i8', 'fortran_order': False, 'shape': (200000, 1)}");
    std::fs::write("weights.bin", &numbers)?;
    std::fs::write("embeddings.npy", [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &numbers].concat())?;
    files()?;
    tables()
}
