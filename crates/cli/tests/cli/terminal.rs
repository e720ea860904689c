use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::Stdio;

use crate::sandbox::{Sandbox, random, text};

/// The screen's side and the program's side of a terminal.
fn terminal() -> (File, File) {
    let (mut screen, mut program) = (0, 0);
    let size = libc::winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are to locals, and the two new descriptors get one owner each.
    unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut program, std::ptr::null_mut(), std::ptr::null(), &size), 0);
        (File::from_raw_fd(screen), File::from_raw_fd(program))
    }
}

/// Every other test shows that without a terminal nothing is printed on standard error.
#[test]
fn a_terminal_shows_a_bar_while_the_work_lasts() {
    let (sandbox, data) = (Sandbox::new(), random(2 << 20));
    sandbox.write("in", &data);
    let (mut screen, program) = terminal();
    // The work cannot end before this test drains its output.
    let mut command = sandbox.shell("exec timeout 60 \"$0\" read in --out - --window 1MiB");
    let child = command.env("TERM", "xterm").stdout(Stdio::piped()).stderr(program).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    while !text(&shown).contains("1.00 MiB of 2.00 MiB") {
        let mut more = [0; 4096];
        let len = screen.read(&mut more).unwrap_or_else(|_| panic!("no bar in {:?}", text(&shown)));
        shown.extend(&more[..len]);
    }
    assert!(text(&shown).contains("reading [====="));
    assert!(child.wait_with_output().unwrap().stdout == data);
}
